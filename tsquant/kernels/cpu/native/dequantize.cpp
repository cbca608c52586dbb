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

void check_row(int64_t index, int64_t rows) {
  if (index < 0 || index >= rows)
    throw std::out_of_range("tsquant: index " + std::to_string(index) +
                            " is out of range for an embedding of " + std::to_string(rows) +
                            " rows");
}

void look_up_row(const Layout& layout, const uint8_t* packed, int64_t index, const Matrix& output) {
  usable_backend(layout.backend)
      .backend->decode_rows(layout, packed + index / kPanelRows * layout.panel_bytes,
                            index % kPanelRows, 1, output);
}

void lookup(const ThreadPool& pool, const Layout& layout, const uint8_t* packed,
            const int64_t* indices, int64_t count, const Matrix& output) {
  for (int64_t i = 0; i < count; ++i) check_row(indices[i], layout.rows);
  const int64_t workers = workers_for(pool, count, count * layout.columns, kGrain);
  for_each_task(pool, count, workers, [&](int64_t i, Worker&) {
    look_up_row(layout, packed, indices[i], output.from_row(i));
  });
}

}  // namespace tsquant
