// A block of keys and values, brought into L1 in the form in which attention multiplies them.
//
// Both kinds of block have the same members. A term is what one lane multiplies in one instruction:
// a float, or a pair of int16 values. Terms of either kind are kept in arrays of floats.
#pragma once

struct FloatBlock {
  static constexpr bool kIsQuantized = false;
  using Sums = Floats;
  const Attention& job;
  const AttentionTask& task;
  const int64_t key_width = ceil_div(job.key_width, kLanes) * kLanes;
  const int64_t value_width = ceil_div(job.value_width, kLanes) * kLanes;
  const int64_t key_terms = key_width;
  float *const keys = task.scratch, *const values = keys + kKeyBlock * key_terms;
  float* const free_scratch = values + kKeyBlock * value_width;

  TSQ_INLINE static Floats add_product(Floats sums, Floats a, Floats b) { return fma(a, b, sums); }
  TSQ_INLINE static Floats weight_of(Floats below_top) { return exponential(below_top); }

  // Writes a query's terms, and returns the factor that turns their products into scores.
  float read_query(const QueryRow& row, float* terms, float*) const {
    read_row(row.query, job.type, job.key_width, terms, key_width);
    return job.scale;
  }

  // Reads the keys from `first` on, and none from `end` on. The last is repeated to fill a tile.
  void read(int64_t first, int64_t end) {
    const int64_t count = least(kKeyBlock, end - first);
    for (int64_t key = 0; key < ceil_div(count, kTileDepth) * kTileDepth; ++key) {
      const int64_t source = first + least(key, count - 1);
      read_row(job.keys.at(task.batch, task.key_head, source), job.type, job.key_width,
               keys + key * key_width, key_width);
      read_row(job.values.at(task.batch, task.key_head, source), job.type, job.value_width,
               values + key * value_width, value_width);
    }
  }
};

// The codes of a quantized cache, widened to int16. Queries and softmax weights are rounded to
// int16 too, so both products run in integers, and the scales apply to their results.
struct CodeBlock {
  static constexpr bool kIsQuantized = true;
  static constexpr float kLargestShort = 32767;
  using Sums = Ints;
  const Attention& job;
  const AttentionTask& task;
  const int64_t key_width = padded_codes(job.key_width);
  const int64_t value_width = padded_codes(job.value_width);
  const int64_t key_terms = key_width / 2;
  float *const keys = task.scratch, *const values = keys + kKeyBlock * key_terms;
  float* const free_scratch = values + kKeyBlock / 2 * value_width;
  // A softmax weight, which is at most 1, times its value's factor is an int16 in `value_step`s.
  float key_scales[kKeyBlock] = {}, value_factors[kKeyBlock] = {}, value_step = 0;

  TSQ_INLINE static Ints add_product(Ints sums, Floats a, Floats b) {
    return short_dot(sums, (Words)a, (Words)b);
  }

  // Returns e^x for x <= 0, to about one part in 10,000, in half the instructions of exponential().
  // The least result is 2^-60, which rounds to zero as an int16. NaN stays NaN.
  TSQ_INLINE static Floats weight_of(Floats below_top) {
    constexpr float kShifter =
        0x1.8p23f + 127;  // Adding it leaves a biased exponent in the low bits.
    const Floats power = larger(splat(-60), below_top * 1.44269504f), shifted = power + kShifter;
    const Floats rest = power - (shifted - kShifter);
    return polynomial(rest, 0.05500893f, 0.24221097f, 0.69328293f, 1.0f) *
           (Floats)((Words)shifted << 23);
  }

  float read_query(const QueryRow& row, float* terms, float* spare) const {
    read_row(row.query, job.type, job.key_width, spare, key_width);
    rotate(spare, key_width, spare + key_width);
    // The product with a key, whose codes reach 128, must fit in an int32.
    const float limit = least(kLargestShort, floor_div((1 << 24) - 1, key_width));
    const float step = largest_magnitude(spare, key_width) / limit;
    const auto codes = [&](int64_t i) TSQ_LAMBDA {
      return round_to_int(in_steps(load<Floats>(spare + i), step, limit));
    };
    for (int64_t i = 0; i < key_terms; i += kLanes)
      store(terms + i, pair_of(codes(i), codes(key_terms + i)));
    return step * job.scale;
  }

  template <int kKeyBits, int kValueBits>
  void read_codes(int64_t first, int64_t count) {
    const uint8_t* const first_key = job.keys.at(task.batch, task.key_head, first);
    const uint8_t* const first_value = job.values.at(task.batch, task.key_head, first);
    const int64_t key_stride = job.keys.token_stride, value_stride = job.values.token_stride;
    const int64_t key_units = key_terms, value_units = value_width / 2;
    float *key_pairs = keys, *value_pairs = values;
    for (int64_t key = 0; key < ceil_div(count, kLanes) * kLanes; key += 2) {
      QuantizedRow<kValueBits> two_values[2];
      unroll<2>([&](auto i) TSQ_LAMBDA {
        const int64_t source = least(key + i, count - 1);
        const QuantizedRow<kKeyBits> row{first_key + source * key_stride, key_units};
        two_values[i] = {first_value + source * value_stride, value_units};
        row.store_pairs(key_pairs);
        key_pairs += key_units;
        key_scales[key + i] = row.scale();
        value_factors[key + i] = two_values[i].scale();
      });
      two_values[0].store_pairs_with(two_values[1], value_pairs);
      value_pairs += 2 * value_units;
    }
  }

  // It reads a whole block whatever the task's end, or rounding would depend on the thread count.
  void read(int64_t first, int64_t) {
    const int64_t count = least(kKeyBlock, job.length - first);
    job.key_bits == 8 ? read_codes<8, 8>(first, count) : read_codes<5, 4>(first, count);
    value_step = largest_magnitude(value_factors, count) / kLargestShort;
    for (int64_t i = 0; i < count; i += kLanes)
      store(value_factors + i,
            in_steps(load<Floats>(value_factors + i), value_step, kLargestShort));
  }
};
