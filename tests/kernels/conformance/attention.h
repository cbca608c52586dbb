// Checks attention, over float and quantized caches, against sums in double precision.
#pragma once

#include "numbers.h"

namespace {

Heads heads_of(Numbers& numbers, int64_t heads, int64_t tokens, int64_t width) {
  const int64_t row = width * numbers.size;
  return {numbers.bytes.data(), heads * tokens * row, tokens * row, row};
}

// Returns the quantized rows of keys or values, in memory of exactly their size.
Numbers quantized(int backend, FloatMatrix& floats, int64_t heads, int64_t length, int64_t width,
                  FloatType type, int bits) {
  Numbers rows(heads * length * quantized_row_bytes(width, bits), 1);
  quantize_heads(kPool, backend,
                 {heads_of(floats, heads, length, width), rows.bytes.data(), type, 1, heads, length,
                  width, bits});
  return rows;
}

bool attends(int backend, FloatType type, std::set<int>& paths) {
  const auto random_width = [] { return pick(3) ? 16 * (1 + pick(5)) : 1 + pick(70); };
  const int64_t batch = 1 + pick(2), key_heads = 1 + pick(3), group = 1 + pick(4);
  const int64_t heads = key_heads * group, tokens = pick(2) ? 1 : 1 + pick(40);
  const int64_t length = 1 + pick(pick(4) ? 150 : 900), key_width = random_width(),
                width = random_width();
  FloatMatrix queries(batch * heads * tokens, key_width, type),
      keys(batch * key_heads * length, key_width, type),
      values(batch * key_heads * length, width, type), output(batch * tokens * heads, width, type);
  Numbers mask(batch * heads * tokens * length, 1);
  mask.fill([] { return pick(4) > 0; });
  const bool is_masked = pick(2), is_causal = !is_masked && pick(2);
  Attention job{heads_of(queries, heads, tokens, key_width),
                heads_of(keys, key_heads, length, key_width),
                heads_of(values, key_heads, length, width),
                is_masked ? heads_of(mask, heads, tokens, length) : Heads{},
                output.bytes.data(),
                type,
                batch,
                key_heads,
                group,
                tokens,
                length,
                key_width,
                width,
                0.25f,
                is_causal};
  const int cache = pick(3), key_bits = cache == 1 ? 8 : 5, value_bits = cache == 1 ? 8 : 4;
  Numbers key_rows = quantized(backend, keys, batch * key_heads, length, key_width, type, key_bits),
          value_rows =
              quantized(backend, values, batch * key_heads, length, width, type, value_bits);
  if (cache) {
    job.keys = heads_of(key_rows, key_heads, length, quantized_row_bytes(key_width, key_bits));
    job.values = heads_of(value_rows, key_heads, length, quantized_row_bytes(width, value_bits));
    job.key_bits = key_bits, job.value_bits = value_bits;
  }
  const AttentionPlan plan = attention(kPool, backend, job);
  paths.insert({plan.is_tiled + 2 * plan.is_quantized, 4 + plan.is_split});

  Distance distance;
  for (int64_t row = 0; row < batch * heads * tokens; ++row) {
    const int64_t token = row % tokens, head = row / tokens, first_key = head / group * length;
    std::vector<double> sums(width);
    double total = 0;
    for (int64_t key = 0; key < length; ++key) {
      if ((is_masked && !mask[row * length + key]) || (is_causal && key > token)) continue;
      double score = 0;
      for (int64_t i = 0; i < key_width; ++i)
        score += queries.at(row, i) * keys.at(first_key + key, i);
      const double share = std::exp(score / 4);
      total += share;
      for (int64_t i = 0; i < width; ++i) sums[i] += share * values.at(first_key + key, i);
    }
    const int64_t place = (head / heads * tokens + token) * heads + head % heads;
    for (int64_t i = 0; i < width; ++i)
      distance.add(output.at(place, i), total ? sums[i] / total : 0, 0.5);
  }
  return distance.is_within(2 * rounding_of(type) + (cache == 1 ? 0.02 : cache ? 0.3 : 0));
}

}  // namespace
