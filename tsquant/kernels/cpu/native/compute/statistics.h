// The pass over a float weight that algorithms/statistics.py defines. See kernels.h for terms.
#pragma once

// Prefetches `count` values of a row, which may lie past the end of the weight.
TSQ_INLINE void prefetch_values(const Matrix& weight, int64_t row, int64_t first, int64_t count) {
  const int size = size_of(weight.type);
  const uintptr_t start =
      reinterpret_cast<uintptr_t>(weight.data) + (row * weight.row_stride + first) * size;
  for (int64_t i = 0; i < count * size; i += kLineBytes) prefetch<kSecondLevel>(start + i);
}

void measure_panel(const Measurement& job, int64_t panel, float* values) {
  const Layout layout = job.layout;  // A copy that the stores below cannot alias.
  const int64_t padded = layout.padded_columns();
  float *totals = values + padded, *squares = totals + padded;
  __builtin_memset(totals, 0, 2 * padded * sizeof(float));
  // Peaks are compared by their bits, which puts NaN above infinity.
  int32_t largest = 0, smallest = 0x7f800000;
  for (int64_t row = panel * kPanelRows; row < least((panel + 1) * kPanelRows, layout.rows);
       ++row) {
    read_row(job.weight.at(row, 0), job.weight.type, layout.columns, values, padded);
    int32_t row_peak = 0;
    for (int64_t first = 0; first < layout.columns; first += layout.group_size) {
      prefetch_values(job.weight, row + 1, first, layout.group_size);
      const float magnitude =
          largest_magnitude(values + first, least(layout.group_size, padded - first));
      const int32_t peak = load<int32_t>(&magnitude);
      row_peak = larger(row_peak, peak);
      smallest = smaller(smallest, peak ? peak : smallest);
    }
    largest = larger(largest, row_peak);

    // In units of the peak, squares neither overflow nor vanish. The bounds keep `unit` normal.
    const float unit = 1 / smaller(larger(load<float>(&row_peak), __FLT_MIN__), 0x1p126f);
    Floats sums[kChunkVectors] = {}, sum{};
    for (int64_t i = 0; i < padded; i += kChunkColumns)
      unroll<kChunkVectors>([&](auto v) TSQ_LAMBDA {
        const Floats value = load<Floats>(values + i + v * kLanes) * unit;
        sums[v] = fma(value, value, sums[v]);
      });
    unroll<kChunkVectors>([&](auto v) TSQ_LAMBDA { sum += sums[v]; });
    const Floats factor =
        1 / larger(square_root(splat(sum_lanes(sum) / layout.columns)), splat(1e-19f));
    for (int64_t i = 0; i < padded; i += kLanes) {
      const Floats value = load<Floats>(values + i) * unit * factor;
      store(totals + i, load<Floats>(totals + i) + value);
      store(squares + i, fma(value, value, load<Floats>(squares + i)));
    }
  }
  store(job.peaks + 2 * panel, largest);
  store(job.peaks + 2 * panel + 1, smallest);
  for (int i = 0; i < 2; ++i)
    __builtin_memcpy(job.sums + (2 * panel + i) * layout.columns, totals + i * padded,
                     layout.columns * sizeof(float));
}
