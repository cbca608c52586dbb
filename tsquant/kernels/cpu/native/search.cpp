// Spreads the search for scales, and GPTQ's loop, over the threads.
#include "kernels.h"

namespace tsquant {

void search_scales(const ThreadPool& pool, const ScaleSearch& search) {
  const Layout& layout = search.layout;
  const Backend& backend = *usable_backend(layout.backend).backend;
  const int64_t workers = workers_for(pool, layout.panels, layout.rows * layout.columns, 1 << 12);
  const int64_t bytes = (kPanelRows + 1) * layout.padded_columns() * sizeof(float);
  for_each_task(pool, layout.panels, workers, [&](int64_t panel, Worker& worker) {
    backend.search_panel(search, panel, reinterpret_cast<float*>(worker.scratch(bytes)));
  });
}

void round_with_feedback(const ThreadPool& pool, const FeedbackRounding& job) {
  const Layout& layout = job.layout;
  const Backend& backend = *usable_backend(layout.backend).backend;
  const int64_t workers = workers_for(pool, layout.panels, layout.rows * layout.columns, 1 << 12);
  const int64_t bytes = kPanelRows * layout.padded_columns() * sizeof(float);
  for_each_task(pool, layout.panels, workers, [&](int64_t panel, Worker& worker) {
    backend.round_panel(job, panel, reinterpret_cast<float*>(worker.scratch(bytes)));
  });
}

}  // namespace tsquant
