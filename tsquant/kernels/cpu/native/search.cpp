// Spreads the search for scales over the threads.
#include "kernels.h"

namespace tsquant {

void search_scales(const ThreadPool& pool, const ScaleSearch& search) {
  const Layout& layout = search.layout;
  const Backend& backend = *usable_backend(layout.backend).backend;
  const int64_t workers = workers_for(pool, layout.panels, layout.rows * layout.columns, 1 << 12);
  const Scratch scratch(workers, (kPanelRows + 1) * layout.chunks * kChunkColumns * sizeof(float));
  for_each_task(pool, layout.panels, workers, [&](int64_t panel, int64_t worker) {
    backend.search_panel(search, panel, reinterpret_cast<float*>(scratch[worker]));
  });
}

}  // namespace tsquant
