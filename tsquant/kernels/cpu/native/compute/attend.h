// Flash attention in float32: an online softmax over blocks of keys, which skips masked blocks.
// `peak` is the running maximum, `total` the running denominator, and `keep` the factor that
// rescales earlier sums when the peak rises. See kernels.h for terms.
#pragma once

constexpr int kBlockVectors = kKeyBlock / kLanes;
constexpr int kTileVectors = kFloatTile.vectors, kTileQueries = kTileVectors * kLanes;
constexpr int kTileDepth = 4;

// Returns in lane i the sum of the lanes of `vectors[i]`.
template <int kCount = kLanes>
TSQ_INLINE Floats sum_each(const Floats* vectors) {
  if constexpr (kCount == 1) {
    return vectors[0];
  } else {
    const Ints low = (Ints)sum_each<kCount / 2>(vectors);
    const Ints high = (Ints)sum_each<kCount / 2>(vectors + kCount / 2);
    return (Floats)alternate_lanes<0>(low, high) + (Floats)alternate_lanes<1>(low, high);
  }
}

// One block of keys and values, read straight from the KV cache. This path is memory-bound.
template <FloatType kType>
struct StreamedBlock {
  static constexpr int kSize = size_of(kType);
  const Attention& job;
  const uint8_t *keys, *values;
  int64_t count;

  TSQ_INLINE static Floats read(const uint8_t* from, int64_t stride) {
    prefetch<kSecondLevel>(reinterpret_cast<uintptr_t>(from) + kKeyBlock * stride);
    return load_floats(from, kType);
  }

  template <bool kIsWhole>
  TSQ_INLINE Floats scores(const float* query, int64_t first) const {
    const int64_t stride = job.keys.token_stride, last = count - 1 - first;
    Floats sums[kLanes] = {};
    for (int64_t i = 0; i < job.key_width; i += kLanes) {
      const Floats part = load<Floats>(query + i);
      const uint8_t* key = keys + first * stride + i * kSize;
      unroll<kLanes>([&](auto lane) TSQ_LAMBDA {
        sums[lane] = fma(read(key, stride), part, sums[lane]);
        if (kIsWhole || lane < last) key += stride;
      });
    }
    return sum_each(sums) * job.scale;
  }

  template <int kVectors>
  TSQ_INLINE void add_values(const float* weights, float keep, int64_t first, float* to) const {
    const int64_t stride = job.values.token_stride;
    Floats sums[kVectors];
    unroll<kVectors>([&](auto v) TSQ_LAMBDA { sums[v] = load<Floats>(to + v * kLanes) * keep; });
    for (int64_t key = 0; key < count; ++key) {
      const uint8_t* value = values + key * stride + first * kSize;
      unroll<kVectors>([&](auto v) TSQ_LAMBDA {
        sums[v] = fma(read(value + v * kLanes * kSize, stride), splat(weights[key]), sums[v]);
      });
    }
    unroll<kVectors>([&](auto v) TSQ_LAMBDA { store(to + v * kLanes, sums[v]); });
  }

  // Adds this block to one query row's online softmax and to its weighted sum of values.
  void add(const QueryRow& row, int64_t first_key, const float* query, float& peak, Floats& total,
           float* sums) const {
    Floats weights[kBlockVectors], peaks = splat(peak);
    const int64_t vectors = ceil_div(count, kLanes);
    if (row.bias)
      read_row(row.bias + first_key * kSize, kType, count, reinterpret_cast<float*>(weights),
               vectors * kLanes);
    for (int64_t v = 0; v < vectors; ++v) {
      const int64_t first = v * kLanes;
      Floats all =
          first + kLanes <= count ? scores<true>(query, first) : scores<false>(query, first);
      if (row.bias) all += weights[v];
      weights[v] = row.visible(first_key + first) ? all : splat(kHidden);
      peaks = larger(weights[v], peaks);
    }
    const float highest = largest_lane(peaks), keep = exponential(splat(peak - highest))[0];
    peak = highest;
    total *= keep;
    for (int64_t v = 0; v < vectors; ++v) total += weights[v] = exponential(weights[v] - highest);

    const float* each = reinterpret_cast<const float*>(weights);
    int64_t i = 0;
    for (; i + 4 * kLanes <= job.value_width; i += 4 * kLanes)
      add_values<4>(each, keep, i, sums + i);
    for (; i < job.value_width; i += kLanes) add_values<1>(each, keep, i, sums + i);
  }
};

template <FloatType kType>
void attend_streamed(const Attention& job, const AttentionTask& task, const QueryRow* rows) {
  float *queries = task.scratch, *sums = queries + task.rows * job.key_width;
  float peaks[kTileQueries];
  Floats totals[kTileQueries];
  __builtin_memset(sums, 0, task.rows * job.value_width * sizeof(float));
  for (int64_t r = 0; r < task.rows; ++r) {
    read_row(rows[r].query, kType, job.key_width, queries + r * job.key_width, job.key_width);
    peaks[r] = kNoPeak;
    totals[r] = Floats{};
  }
  for (int64_t first = 0; first < rows[task.rows - 1].end; first += kKeyBlock)
    for (int64_t r = 0; r < task.rows; ++r)
      if (rows[r].count_visible(first))
        StreamedBlock<kType>{job, job.keys.at(task.batch, task.key_head, first),
                             job.values.at(task.batch, task.key_head, first),
                             least(kKeyBlock, rows[r].end - first)}
            .add(rows[r], first, queries + r * job.key_width, peaks[r], totals[r],
                 sums + r * job.value_width);
  for (int64_t r = 0; r < task.rows; ++r, sums += job.value_width) {
    const Floats inverse = inverse_of_total(splat(sum_lanes(totals[r])));
    for (int64_t i = 0; i < job.value_width; i += kLanes)
      store(sums + i, load<Floats>(sums + i) * inverse);
    write_row(sums, job.value_width, rows[r].output, kType);
  }
}

// One value for each query of a tile. With queries in the lanes, the softmax never crosses lanes.
struct PerQuery {
  Floats vectors[kTileVectors];
  TSQ_INLINE float& operator[](int64_t row) { return reinterpret_cast<float*>(vectors)[row]; }
};

// The micro-kernel of both attention products. If `keep` is null, the old results are not read.
// results[i] = results[i] * keep + the sum over k of factors[i * step + k * term_step] * terms[k]
__attribute__((noinline)) void combine(const float* factors, int64_t step, int64_t term_step,
                                       const PerQuery* terms, int64_t term_count,
                                       const PerQuery* keep, PerQuery* results, int64_t count) {
  const auto for_each_cell = [](auto body) TSQ_LAMBDA {
    unroll<kTileDepth * kTileVectors>(
        [&](auto cell) TSQ_LAMBDA { body(cell / kTileVectors, cell % kTileVectors); });
  };
  for (int64_t first = 0; first < count; first += kTileDepth) {
    Floats sums[kTileDepth][kTileVectors];
    for_each_cell([&](int i, int v) TSQ_LAMBDA {
      sums[i][v] = keep ? results[first + i].vectors[v] * keep->vectors[v] : Floats{};
    });
    const float* factor = factors + first * step;
    for (int64_t k = 0; k < term_count; ++k, factor += term_step)
      for_each_cell([&](int i, int v) TSQ_LAMBDA {
        sums[i][v] = fma(splat(factor[i * step]), terms[k].vectors[v], sums[i][v]);
      });
    for_each_cell([&](int i, int v) TSQ_LAMBDA { results[first + i].vectors[v] = sums[i][v]; });
  }
}

// Turns a block's scores into softmax weights, updates `peaks` and `totals`, and returns `keep`.
PerQuery weigh(PerQuery* scores, int64_t count, PerQuery& peaks, PerQuery& totals) {
  PerQuery keep;
  for (int v = 0; v < kTileVectors; ++v) {
    Floats highest = peaks.vectors[v], total{};
    for (int64_t key = 0; key < count; ++key) highest = larger(scores[key].vectors[v], highest);
    for (int64_t key = 0; key < count; ++key)
      total += scores[key].vectors[v] = exponential(scores[key].vectors[v] - highest);
    keep.vectors[v] = exponential(peaks.vectors[v] - highest);
    totals.vectors[v] = fma(totals.vectors[v], keep.vectors[v], total);
    peaks.vectors[v] = highest;
  }
  return keep;
}

// Attends for many rows. Each block is converted once, and both products run in register tiles.
void attend_tiled(const Attention& job, const AttentionTask& task, const QueryRow* rows) {
  const int64_t key_width = ceil_div(job.key_width, kLanes) * kLanes;
  const int64_t value_width = ceil_div(job.value_width, kLanes) * kLanes;
  PerQuery *queries = reinterpret_cast<PerQuery*>(task.scratch), *sums = queries + key_width;
  PerQuery *scores = sums + value_width, peaks, totals{};
  float *keys = reinterpret_cast<float*>(scores + kKeyBlock),
        *values = keys + kKeyBlock * key_width;
  __builtin_memset(queries, 0, (key_width + value_width) * sizeof(PerQuery));
  for (Floats& peak : peaks.vectors) peak = splat(kNoPeak);
  for (int64_t r = 0; r < task.rows; ++r) {
    read_row(rows[r].query, job.type, job.key_width, keys, key_width);
    for (int64_t i = 0; i < job.key_width; ++i) queries[i][r] = keys[i] * job.scale;
  }

  const int64_t end = rows[task.rows - 1].end;
  for (int64_t first = 0; first < end; first += kKeyBlock) {
    const int64_t count = least(kKeyBlock, end - first);
    int64_t visible = 0;
    for (int64_t r = 0; r < task.rows; ++r) visible += rows[r].count_visible(first);
    if (!visible) continue;
    for (int64_t key = 0; key < ceil_div(count, kTileDepth) * kTileDepth; ++key) {
      const int64_t source = first + least(key, count - 1);
      read_row(job.keys.at(task.batch, task.key_head, source), job.type, job.key_width,
               keys + key * key_width, key_width);
      read_row(job.values.at(task.batch, task.key_head, source), job.type, job.value_width,
               values + key * value_width, value_width);
    }
    combine(keys, key_width, 1, queries, job.key_width, nullptr, scores, count);
    for (int64_t r = 0; r < task.rows && job.bias.data; ++r) {
      float bias[kKeyBlock];
      read_row(rows[r].bias + first * size_of(job.type), job.type, count, bias, kKeyBlock);
      for (int64_t key = 0; key < count; ++key) scores[key][r] += bias[key];
    }
    for (int64_t r = 0; r < task.rows && visible < task.rows * count; ++r)
      for (int64_t key = rows[r].mask ? 0 : most(0, rows[r].end - first); key < count; ++key)
        if (!rows[r].sees(first + key)) scores[key][r] = kHidden;
    const PerQuery keep = weigh(scores, count, peaks, totals);
    combine(values, 1, value_width, scores, count, &keep, sums, value_width);
  }

  for (Floats& total : totals.vectors) total = inverse_of_total(total);
  for (int64_t r = 0; r < task.rows; ++r) {
    for (int64_t i = 0; i < value_width; ++i) values[i] = sums[i][r] * totals[r];
    write_row(values, job.value_width, rows[r].output, job.type);
  }
}

void attend(const Attention& job, const AttentionTask& task) {
  static_assert(kTileQueries <= kMaxAttentionRows);
  QueryRow rows[kTileQueries];
  for (int64_t r = 0; r < task.rows; ++r) rows[r] = QueryRow(job, task, r);
  if (task.is_tiled) return attend_tiled(job, task, rows);
  if (job.type == FloatType::kFloat32) return attend_streamed<FloatType::kFloat32>(job, task, rows);
  if (job.type == FloatType::kFloat16) return attend_streamed<FloatType::kFloat16>(job, task, rows);
  attend_streamed<FloatType::kBFloat16>(job, task, rows);
}
