// The inner loop of the search for symmetric scales. Each lane works on its own weight row.
#pragma once

struct NearestInteger {
  Floats lowest, highest;
  TSQ_INLINE Floats operator()(Floats value) const {
    return to_floats(round_to_int(smaller(larger(value, lowest), highest)));
  }
};

struct NearestLevel {
  FloatTable levels, lower_edges;
  TSQ_INLINE Floats operator()(Floats value) const {
    Words index{};
    for (int stride = 8; stride; stride /= 2)
      index = value > lower_edges[index + stride] ? index + stride : index;
    return levels[index];
  }
};

// Calls body(nearest) with the function that rounds to a layout's integers or ascending levels.
template <class Body>
TSQ_INLINE void with_nearest(const Layout& layout, Body body) {
  if (const float* levels = layout.levels) {
    float edges[16] = {};
    for (int i = 1; i < 16; ++i) edges[i] = (levels[i - 1] + levels[i]) / 2;
    return body(NearestLevel{FloatTable(levels), FloatTable(edges)});
  }
  const int lowest = layout.zero_point == ZeroPoint::kNone ? -(1 << (layout.bits - 1)) : 0;
  body(NearestInteger{splat(lowest), splat(lowest + (1 << layout.bits) - 1)});
}

// Returns a group's best scale. It maps the group's peak to each target value in turn, rounds,
// refits the scale by weighted least squares, and keeps the fit that leaves the least error.
template <class Nearest>
Floats best_scale(const ScaleSearch& search, Floats* values, const float* importance, int64_t count,
                  const Nearest& nearest) {
  Floats low = values[0], high = values[0];
  for (int64_t i = 1; i < count; ++i) {
    low = smaller(low, values[i]);
    high = larger(high, values[i]);
  }
  const Floats peak = high > -low ? high : low, divisor = peak == 0 ? splat(1) : peak;
  for (int64_t i = 0; i < count; ++i) values[i] /= divisor;

  Floats best_gain{}, best_fit{};
  for (int64_t t = 0; t < search.target_count; ++t) {
    Floats overlap{}, norm{};
    for (int64_t i = 0; i < count; ++i) {
      const Floats element = nearest(values[i] * search.targets[t]),
                   weighted = element * importance[i];
      overlap = fma(weighted, values[i], overlap);
      norm = fma(weighted, element, norm);
    }
    const Floats fit = overlap / norm, gain = fit * overlap;
    best_fit = gain > best_gain ? fit : best_fit;
    best_gain = gain > best_gain ? gain : best_gain;
  }
  return best_fit * peak;
}

template <class Nearest>
void search_rows(const ScaleSearch& search, int64_t first_row, float* scratch,
                 const Nearest& nearest) {
  const Layout& layout = search.layout;
  const int64_t padded = layout.chunks * kChunkColumns;
  const int rows = least(kLanes, layout.rows - first_row);
  float* interleaved = scratch + padded;
  for (int lane = 0; lane < kLanes; ++lane) {
    read_row(search.weight.at(first_row + least(lane, rows - 1), 0), search.weight.type,
             layout.columns, scratch, padded);
    for (int64_t i = 0; i < layout.columns; ++i) interleaved[i * kLanes + lane] = scratch[i];
  }
  for (int64_t group = 0; group < layout.groups; ++group) {
    const int64_t first = group * layout.group_size;
    const Floats scales = best_scale(search, reinterpret_cast<Floats*>(interleaved) + first,
                                     search.importance + first,
                                     least(layout.group_size, layout.columns - first), nearest);
    for (int lane = 0; lane < rows; ++lane)
      search.scales[(first_row + lane) * layout.groups + group] = scales[lane];
  }
}

void search_panel(const ScaleSearch& search, int64_t panel, float* scratch) {
  const int64_t end = least((panel + 1) * kPanelRows, search.layout.rows);
  with_nearest(search.layout, [&](const auto& nearest) TSQ_LAMBDA {
    for (int64_t row = panel * kPanelRows; row < end; row += kLanes)
      search_rows(search, row, scratch, nearest);
  });
}
