// The inner loop of the search for symmetric scales. Each lane works on its own weight row.
#pragma once

// Each sum waits for its previous term, so several targets are tried together.
constexpr int kJointTargets = 3;
constexpr int kTransposedColumns = 128;

struct NearestInteger {
  Floats lowest, highest;
  TSQ_INLINE Floats operator()(Floats value) const {
    return to_floats(round_to_int(smaller(larger(value, lowest), highest)));
  }
  // Gives the same for magnitudes below 2^22. Clamping integers leaves the multipliers free.
  TSQ_INLINE Floats of_small(Floats value) const {
    return to_floats(
        smaller(larger(round_to_int(value), round_to_int(lowest)), round_to_int(highest)));
  }
};

// A binary search. Its first three steps select among the edges, which is faster than a lookup.
struct NearestLevel {
  FloatTable results, lower_edges;
  const float* edges;
  TSQ_INLINE Floats operator()(Floats value) const {
    const Ints half = value > edges[8];
    const auto edge = [&](int i)
                          TSQ_LAMBDA { return half ? splat(edges[8 + i]) : splat(edges[i]); };
    const Ints quarter = value > edge(4), eighth = value > (quarter ? edge(6) : edge(2));
    const Words odd = (Words)((half & 8) + (quarter & 4) + (eighth & 2) + 1);
    return results[odd + (Words)(value <= lower_edges[odd])];
  }
  TSQ_INLINE Floats of_small(Floats value) const { return (*this)(value); }
};

// Calls body(nearest) with the function that rounds to a layout's integers or ascending levels. If
// there are 16 `labels`, that function returns a level's label in its place.
template <class Body>
TSQ_INLINE void with_nearest(const Layout& layout, Body body, const float* labels = nullptr) {
  if (const float* levels = layout.levels) {
    float edges[16] = {};
    for (int i = 1; i < 16; ++i) edges[i] = (levels[i - 1] + levels[i]) / 2;
    return body(NearestLevel{FloatTable(labels ? labels : levels), FloatTable(edges), edges});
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
  for (int64_t t = 0; t < search.target_count; t += kJointTargets) {
    Floats overlaps[kJointTargets] = {}, norms[kJointTargets] = {};
    for (int64_t i = 0; i < count; ++i)
      unroll<kJointTargets>([&](auto n) TSQ_LAMBDA {
        const float target = search.targets[least(t + n, search.target_count - 1)];
        const Floats element = nearest.of_small(values[i] * target),
                     weighted = element * importance[i];
        overlaps[n] = fma(weighted, values[i], overlaps[n]);
        norms[n] = fma(weighted, element, norms[n]);
      });
    unroll<kJointTargets>([&](auto n) TSQ_LAMBDA {
      const Floats fit = overlaps[n] / norms[n], gain = fit * overlaps[n];
      best_fit = gain > best_gain ? fit : best_fit;
      best_gain = gain > best_gain ? gain : best_gain;
    });
  }
  return best_fit * peak;
}

// Transposes kLanes vectors. Each stage moves one bit of a value's index from its lane to its row.
template <int kRemaining = kLanes>
TSQ_INLINE void transpose(const Ints (&rows)[kLanes], Floats* columns) {
  Ints next[kLanes];
  unroll<kLanes>([&](auto i) TSQ_LAMBDA {
    next[i] = alternate_lanes<2 * i / kLanes>(rows[2 * i % kLanes], rows[2 * i % kLanes + 1]);
    if constexpr (kRemaining == 2) columns[i] = (Floats)next[i];
  });
  if constexpr (kRemaining > 2) transpose<kRemaining / 2>(next, columns);
}

// Reads up to kLanes rows, as a vector for each column. The last row fills any spare lanes.
void read_columns(const Matrix& weight, int rows, int64_t count, Floats* columns) {
  for (int64_t first = 0; first < count; first += kTransposedColumns) {
    const int64_t width = least(kTransposedColumns, count - first);
    alignas(kLineBytes) float tile[kLanes][kTransposedColumns];
    for (int lane = 0; lane < kLanes; ++lane)
      read_row(weight.at(least(lane, rows - 1), first), weight.type, width, tile[lane],
               ceil_div(width, kLanes) * kLanes);
    for (int64_t i = 0; i < width; i += kLanes) {
      Ints square[kLanes];
      unroll<kLanes>([&](auto lane) TSQ_LAMBDA { square[lane] = load<Ints>(tile[lane] + i); });
      transpose(square, columns + first + i);
    }
  }
}

void search_panel(const ScaleSearch& search, int64_t panel, float* scratch) {
  const Layout& layout = search.layout;
  const int64_t end = least((panel + 1) * kPanelRows, layout.rows);
  Floats* columns = reinterpret_cast<Floats*>(scratch);
  for (int64_t row = panel * kPanelRows; row < end; row += kLanes) {
    const int rows = least(kLanes, end - row);
    read_columns(search.weight.from_row(row), rows, layout.columns, columns);
    with_nearest(layout, [&](const auto& nearest) TSQ_LAMBDA {
      for (int64_t group = 0; group < layout.groups; ++group) {
        const int64_t first = group * layout.group_size;
        prefetch_values(search.weight, row + kLanes, first * kLanes, layout.group_size * kLanes);
        const Floats scales = best_scale(search, columns + first, search.importance + first,
                                         least(layout.group_size, layout.columns - first), nearest);
        for (int lane = 0; lane < rows; ++lane)
          search.scales[(row + lane) * layout.groups + group] = scales[lane];
      }
    });
  }
}
