// Attention for a few query rows, as in token generation. It is bound by reading the KV cache, so
// all rows of a KV head use a block before the next is read. See attend.h for the method.
#pragma once

// Returns in lane i the sum of the lanes of `vectors[i]`.
template <int kCount = kLanes, class Vector>
TSQ_INLINE Vector sum_each(const Vector* vectors) {
  if constexpr (kCount == 1) {
    return vectors[0];
  } else {
    const Ints low = (Ints)sum_each<kCount / 2>(vectors);
    const Ints high = (Ints)sum_each<kCount / 2>(vectors + kCount / 2);
    return (Vector)alternate_lanes<0>(low, high) + (Vector)alternate_lanes<1>(low, high);
  }
}

// Rows of terms. Those that lie in the KV cache itself also fetch the next block.
template <FloatType kType, bool kIsInCache>
struct TermRows {
  const uint8_t* data;
  int64_t stride;

  TSQ_INLINE const uint8_t* at(int64_t row, int64_t term) const {
    return data + row * stride + term * size_of(kType);
  }
  TSQ_INLINE Floats vector(const uint8_t* from) const {
    if (kIsInCache) prefetch<kSecondLevel>(reinterpret_cast<uintptr_t>(from) + kKeyBlock * stride);
    return load_floats(from, kType);
  }
};

// Returns the products of a query with the keys from `first` on. None past `last` is read.
template <class Block, bool kIsWhole, class Rows>
TSQ_INLINE Floats key_products(Rows keys, int64_t first, int64_t last, const float* query,
                               int64_t terms) {
  typename Block::Sums sums[kLanes] = {};
  for (int64_t i = 0; i < terms; i += kLanes) {
    const Floats part = load<Floats>(query + i);
    const uint8_t* key = keys.at(first, i);
    unroll<kLanes>([&](auto lane) TSQ_LAMBDA {
      sums[lane] = Block::add_product(sums[lane], keys.vector(key), part);
      if (kIsWhole || first + lane < last) key += keys.stride;
    });
  }
  return __builtin_convertvector(sum_each(sums), Floats);
}

// Adds kVectors of the weighted sum of `terms` rows of values, from column `first` on.
template <class Block, int kVectors, class Rows>
TSQ_INLINE void add_values(Rows values, int64_t first, const float* weights, int64_t terms,
                           Rescaling rescaling, float* to) {
  typename Block::Sums sums[kVectors] = {};
  for (int64_t term = 0; term < terms; ++term)
    unroll<kVectors>([&](auto v) TSQ_LAMBDA {
      const Floats value = values.vector(values.at(term, first + v * kLanes));
      sums[v] = Block::add_product(sums[v], value, splat(weights[term]));
    });
  unroll<kVectors>([&](auto v) TSQ_LAMBDA {
    float* const place = to + first + v * kLanes;
    store(place, rescaling.join(load<Floats>(place), __builtin_convertvector(sums[v], Floats)));
  });
}

// Adds the block that starts at `first_key` to one row's partial result.
template <class Block, class Rows>
TSQ_INLINE void add_block(const Block& block, Rows keys, Rows values, int64_t first_key,
                          const QueryRow& row, const float* query, float factor, Partial& partial) {
  const Attention& job = block.job;
  const int64_t count = least(kKeyBlock, row.end - first_key), vectors = ceil_div(count, kLanes);
  Floats weights[kKeyBlock / kLanes], tops = splat(kNoPeak), total{};
  float* const each = reinterpret_cast<float*>(weights);
  if (row.bias) row.read_bias(job.type, first_key, count, each);
  for (int64_t v = 0; v < vectors; ++v) {
    const int64_t first = v * kLanes, terms = block.key_terms;
    Floats scores = Block::kIsQuantized || first + kLanes <= count
                        ? key_products<Block, true>(keys, first, count - 1, query, terms)
                        : key_products<Block, false>(keys, first, count - 1, query, terms);
    if constexpr (Block::kIsQuantized) scores *= load<Floats>(block.key_scales + first);
    scores *= factor;
    if (job.softcap) scores = soft_capped(scores, job.softcap);
    if (row.bias) scores += weights[v];
    weights[v] = row.visible(first_key + first) ? scores : splat(kHidden);
    tops = larger(weights[v], tops);
  }
  const float top = largest_lane(tops);
  for (int64_t v = 0; v < vectors; ++v) total += weights[v] = Block::weight_of(weights[v] - top);
  Rescaling rescaling = partial.add(top, sum_lanes(total));

  int64_t terms = count, i = 0;
  if constexpr (Block::kIsQuantized) {
    for (int64_t v = 0; v < vectors; ++v) {
      const Ints codes = round_to_int(weights[v] * load<Floats>(block.value_factors + v * kLanes));
      store(each + v * kLanes / 2, __builtin_convertvector(codes, NarrowWords));
    }
    terms = ceil_div(count, 2);
    rescaling.share *= block.value_step;
  }
  for (; i + 4 * kLanes <= block.value_width; i += 4 * kLanes)
    add_values<Block, 4>(values, i, each, terms, rescaling, partial.sums());
  for (; i < block.value_width; i += kLanes)
    add_values<Block, 1>(values, i, each, terms, rescaling, partial.sums());
}

// Floats are read straight from the cache, so their widths must be multiples of kLanes.
template <class Block, FloatType kType = FloatType::kFloat32>
void attend_streamed(const Attention& job, const AttentionTask& task, const QueryRow* rows) {
  Block block{job, task};
  const int64_t pitch = partial_floats(job.value_width);
  float *queries = block.free_scratch, *partials = queries + task.rows * block.key_terms;
  float *spare = partials + task.rows * pitch, factors[kTileQueries];
  for (int64_t r = 0; r < task.rows; ++r) {
    factors[r] = block.read_query(rows[r], queries + r * block.key_terms, spare);
    Partial::at(partials + r * pitch).clear(block.value_width);
  }

  const int64_t end = least(task.end_key, rows[task.rows - 1].end);
  for (int64_t first = task.first_key; first < end; first += kKeyBlock) {
    const uint8_t* const keys = job.keys.at(task.batch, task.key_head, first);
    const uint8_t* const values = job.values.at(task.batch, task.key_head, first);
    TermRows<kType, !Block::kIsQuantized> key_rows{keys, job.keys.token_stride},
        value_rows{values, job.values.token_stride};
    bool is_read = false;
    for (int64_t r = 0; r < task.rows; ++r) {
      if (rows[r].view_of(first, kKeyBlock) == View::kNone) continue;
      if (Block::kIsQuantized && !is_read) {
        block.read(first, end);
        key_rows = {reinterpret_cast<uint8_t*>(block.keys), 4 * block.key_terms};
        value_rows = {reinterpret_cast<uint8_t*>(block.values), 4 * block.value_width};
        is_read = true;
      }
      add_block(block, key_rows, value_rows, first, rows[r], queries + r * block.key_terms,
                factors[r], Partial::at(partials + r * pitch));
    }
  }
  for (int64_t r = 0; r < task.rows; ++r)
    hand_over(job, task, rows[r], r, partials + r * pitch, spare);
}
