// Turns all rows of a packed weight, or chosen ones, back into floats.
#include <stdexcept>
#include <string>

#include "kernels.h"

namespace tsquant {

namespace {

constexpr int64_t kGrain = 1 << 14;

}  // namespace

void dequantize(const ThreadPool& pool, const Layout& layout, const uint8_t* packed,
                const Matrix& output) {
  const Backend& backend = *usable_backend(layout.backend).backend;
  const int64_t workers = workers_for(pool, layout.panels, layout.rows * layout.columns, kGrain);
  for_each_task(pool, layout.panels, workers, [&](int64_t panel, Worker&) {
    const int64_t row = panel * kPanelRows;
    backend.decode_rows(layout, packed + panel * layout.panel_bytes, 0,
                        least(kPanelRows, layout.rows - row), output.from_row(row));
  });
}

void lookup(const ThreadPool& pool, const Layout& layout, const uint8_t* packed,
            const int64_t* indices, int64_t count, const Matrix& output) {
  for (int64_t i = 0; i < count; ++i)
    if (indices[i] < 0 || indices[i] >= layout.rows)
      throw std::out_of_range("tsquant: index " + std::to_string(indices[i]) +
                              " is out of range for an embedding of " +
                              std::to_string(layout.rows) + " rows");
  const Backend& backend = *usable_backend(layout.backend).backend;
  const int64_t workers = workers_for(pool, count, count * layout.columns, kGrain);
  for_each_task(pool, count, workers, [&](int64_t i, Worker&) {
    backend.decode_rows(layout, packed + indices[i] / kPanelRows * layout.panel_bytes,
                        indices[i] % kPanelRows, 1, output.from_row(i));
  });
}

}  // namespace tsquant
