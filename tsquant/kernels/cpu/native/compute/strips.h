// Input rows, converted and interleaved in the order that the tile loop reads them.
//
// A strip is a list of records that ends with a header of chunk kEndOfStrip. A record is a header
// and then one Block for each row.
#pragma once

constexpr int32_t kEndOfStrip = INT32_MAX;

struct RecordHeader {
  int32_t chunk;
  int32_t group[2];  // Of each half of the chunk.
};

// Where no group ends inside a chunk, entry 0 of `initial` and `sum` covers all of it.
template <class Input>
struct Block {
  Input values[kChunkColumns];
  float scale;
  int32_t initial[2];  // Bits of the accumulator's first value, which cancels the operands' bias.
  float sum[2];        // Of the inputs, for weights with a zero point.
};

template <class Input>
constexpr int64_t record_bytes(int rows) {
  return sizeof(RecordHeader) + rows * sizeof(Block<Input>);
}

template <class Input>
TSQ_INLINE Block<Input>* blocks_of(const uint8_t* record) {
  return reinterpret_cast<Block<Input>*>(const_cast<uint8_t*>(record) + sizeof(RecordHeader));
}

TSQ_INLINE void write_header(const Layout& layout, int64_t chunk, uint8_t* record) {
  const int64_t column = chunk * kChunkColumns;
  store(record, RecordHeader{static_cast<int32_t>(chunk),
                             {static_cast<int32_t>(layout.group_of(column)),
                              static_cast<int32_t>(layout.group_of(column + kChunkColumns / 2))}});
}

// Calls emit(half, sum) for each half, or once for the whole.
template <class Vector, class Emit>
TSQ_INLINE void sum_halves(const Vector (&vectors)[kChunkVectors], bool separately, Emit emit) {
  Vector halves[2] = {};
  unroll<kChunkVectors>([&](auto i) TSQ_LAMBDA { halves[2 * i / kChunkVectors] += vectors[i]; });
  if (!separately) return emit(0, sum_lanes(halves[0] + halves[1]));
  unroll<2>([&](auto half) TSQ_LAMBDA { emit(half, sum_lanes(halves[half])); });
}

// Fills in all but the values.
template <class Input>
TSQ_INLINE void describe_block(const Layout& layout, const Ints (&codes)[kChunkVectors], float step,
                               Block<Input>& block) {
  block.scale = layout.level_factor == 2 ? step / 2 : step;
  sum_halves(codes, layout.splits_chunks(), [&](int half, int32_t total) TSQ_LAMBDA {
    block.initial[half] = -operand_bias(layout, Math::kInt8) * total;
    block.sum[half] = step * total;
  });
}

// Rounds a chunk to int8 multiples of `step`.
TSQ_INLINE void round_block(const Layout& layout, const float* values, float step,
                            Block<int8_t>& block) {
  Ints codes[kChunkVectors];
  unroll<kChunkVectors>([&](auto i) TSQ_LAMBDA {
    codes[i] = round_to_int(in_steps(load<Floats>(values + i * kLanes), step, 127));
    store_bytes(block.values + i * kLanes, codes[i]);
  });
  describe_block(layout, codes, step, block);
}

// Replaces a chunk by what round_block() loses of it.
TSQ_INLINE void keep_rounding_error(float* values, float step) {
  for (int i = 0; i < kChunkColumns; i += kLanes) {
    const Floats exact = load<Floats>(values + i);
    const Floats codes = to_floats(round_to_int(in_steps(exact, step, 127)));
    store(values + i, fma(codes, splat(-step), exact));
  }
}

// Language and vision models have a few channels far larger than the rest. Those coarsen the step
// of their whole chunk, and such chunks cause most of the rounding error. A chunk whose step
// exceeds the value returned here therefore gets a second record, which holds its rounding error.
float outlier_step(const float* steps, int64_t chunks) {
  constexpr float kOutlierRatio = 3;
  float limit = __builtin_inff();
  // The second round caps each step, or one huge chunk would raise the mean and hide the others.
  for (int round = 0; round < 2; ++round) {
    Floats total{};
    Ints used{};
    for (int64_t chunk = 0; chunk < chunks; chunk += kLanes) {
      const Floats step = load<Floats>(steps + chunk);
      total += smaller(step, splat(limit));
      used -= step > 0;
    }
    limit = kOutlierRatio * sum_lanes(total) / most(sum_lanes(used), 1);
  }
  return limit;
}

// The rows of a strip as floats, each followed by the steps of its chunks.
struct FloatRows {
  float* data;
  int64_t chunks;

  TSQ_INLINE float* values(int row, int64_t chunk = 0) const {
    return data + row * scratch_floats_per_row(chunks) + chunk * kChunkColumns;
  }
  TSQ_INLINE float* steps(int row) const { return values(row, chunks); }
};

// Lane i is the largest magnitude, as bits, in chunk `first + i` of a row. Zero past its end.
template <int kCount = kLanes>
TSQ_INLINE Ints chunk_peaks(const float* values, int64_t first, int64_t chunks) {
  if constexpr (kCount == 1) {
    Ints peak{};
    if (first < chunks)
      unroll<kChunkVectors>([&](auto i) TSQ_LAMBDA {
        peak =
            larger(peak, magnitude_bits(load<Floats>(values + first * kChunkColumns + i * kLanes)));
      });
    return peak;
  } else {
    const Ints low = chunk_peaks<kCount / 2>(values, first, chunks);
    const Ints high = chunk_peaks<kCount / 2>(values, first + kCount / 2, chunks);
    return larger(alternate_lanes<0>(low, high), alternate_lanes<1>(low, high));
  }
}

// The step at which each chunk's peak, or the whole token's, becomes `limit`. Fills whole vectors.
void measure_steps(const Layout& layout, const FloatRows& input, int row, float limit) {
  const bool per_token = layout.activations == Activations::kInt8;
  const float row_peak =
      per_token ? largest_magnitude(input.values(row), layout.chunks * kChunkColumns) : 0;
  for (int64_t chunk = 0; chunk < layout.chunks; chunk += kLanes) {
    const Floats peaks =
        per_token ? splat(row_peak) : (Floats)chunk_peaks(input.values(row), chunk, layout.chunks);
    store(input.steps(row) + chunk, peaks / limit);
  }
}

uint8_t* write_int8_records(const Layout layout, const FloatRows input, int rows, uint8_t* record) {
  float limits[kMaxStripRows];
  for (int row = 0; row < rows; ++row) {
    measure_steps(layout, input, row, 127);
    limits[row] = outlier_step(input.steps(row), layout.chunks);
  }

  for (int64_t chunk = 0; chunk < layout.chunks; ++chunk) {
    bool has_outlier = false;
    write_header(layout, chunk, record);
    for (int row = 0; row < rows; ++row) {
      round_block(layout, input.values(row, chunk), input.steps(row)[chunk],
                  blocks_of<int8_t>(record)[row]);
      has_outlier |= input.steps(row)[chunk] > limits[row];
    }
    record += record_bytes<int8_t>(rows);
    if (!has_outlier) continue;
    // The other rows add an exact zero, so that no row's result depends on its neighbours.
    write_header(layout, chunk, record);
    for (int row = 0; row < rows; ++row) {
      const float step = input.steps(row)[chunk];
      keep_rounding_error(input.values(row, chunk), step);
      round_block(layout, input.values(row, chunk), step > limits[row] ? step / 254 : 0,
                  blocks_of<int8_t>(record)[row]);
    }
    record += record_bytes<int8_t>(rows);
  }
  return record;
}

#ifdef TSQ_SHORT_DOT
// Steps are fine enough that no chunk needs a second record.
uint8_t* write_int16_records(const Layout& layout, const FloatRows& input, int rows,
                             uint8_t* record) {
  const bool per_token = layout.activations == Activations::kInt8;
  const float limit = per_token ? 127 : 32767;
  for (int row = 0; row < rows; ++row) measure_steps(layout, input, row, limit);

  for (int64_t chunk = 0; chunk < layout.chunks; ++chunk, record += record_bytes<int16_t>(rows)) {
    write_header(layout, chunk, record);
    for (int row = 0; row < rows; ++row) {
      Block<int16_t>& block = blocks_of<int16_t>(record)[row];
      const float step = input.steps(row)[chunk];
      Ints codes[kChunkVectors];
      unroll<kChunkVectors>([&](auto i) TSQ_LAMBDA {
        const Floats exact = load<Floats>(input.values(row, chunk) + i * kLanes);
        codes[i] = round_to_int(in_steps(exact, step, limit));
        store_short_pairs(block.values + i * kLanes, codes[i]);
      });
      describe_block(layout, codes, step, block);
    }
  }
  return record;
}
#endif

// Per-token quantization for float arithmetic: rounds a row and scales it back.
void round_token(Activations mode, float* values, int64_t count) {
  const float limit = mode == Activations::kInt8 ? 127 : 448;
  const float step = largest_magnitude(values, count) / limit;
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats scaled = in_steps(load<Floats>(values + i), step, limit);
    store(values + i, step * (mode == Activations::kInt8 ? to_floats(round_to_int(scaled))
                                                         : round_to_e4m3(scaled)));
  }
}

// Multiplies a row by as much of kE4M3Factor as cannot overflow, and returns the rest.
float absorb_e4m3_factor(float* values, int64_t count) {
  const float peak = largest_magnitude(values, count);
  const uint32_t exponent = load<uint32_t>(&peak) & 0x7f800000;
  const float rest = larger(load<float>(&exponent) / 64, 1.0f), factor = kE4M3Factor / rest;
  for (int64_t i = 0; i < count; i += kLanes) store(values + i, load<Floats>(values + i) * factor);
  return rest;
}

template <class Input>
uint8_t* write_float_records(const Layout& layout, const Plan& plan, const FloatRows& input,
                             int rows, uint8_t* record) {
  float scales[kMaxStripRows];
  for (int row = 0; row < rows; ++row) {
    const int64_t count = layout.chunks * kChunkColumns;
    if (layout.activations == Activations::kInt8 || layout.activations == Activations::kFp8)
      round_token(layout.activations, input.values(row), count);
    const bool streams_e4m3 = layout.element == Element::kE4M3 && !plan.decodes_once;
    scales[row] = streams_e4m3 ? absorb_e4m3_factor(input.values(row), count) : 1;
  }

  for (int64_t chunk = 0; chunk < layout.chunks; ++chunk, record += record_bytes<Input>(rows)) {
    write_header(layout, chunk, record);
    for (int row = 0; row < rows; ++row) {
      Block<Input>& block = blocks_of<Input>(record)[row];
      Floats values[kChunkVectors];
      __builtin_memcpy(values, input.values(row, chunk), sizeof values);
      if constexpr (std::is_same_v<Input, float>)
        __builtin_memcpy(block.values, values, sizeof values);
#ifdef TSQ_BF16_DOT
      if constexpr (std::is_same_v<Input, uint16_t>) {
        const Words pairs = BFloat16Math::pair_inputs(values[0], values[1]);
        store(block.values, pairs);
        // The sums cancel a bias only if they are sums of the rounded values.
        for (int half = 0; half < 2; ++half)
          values[half] = load_bfloat16(block.values + half * kLanes);
      }
#endif
      if (plan.decodes_once) continue;
      block.scale = scales[row];
      const int bias = operand_bias(layout, plan.math);
      sum_halves(values, layout.splits_chunks(), [&](int half, float sum) TSQ_LAMBDA {
        block.sum[half] = sum;
        store(&block.initial[half], bias ? -bias * sum : 0.0f);
      });
    }
  }
  return record;
}

uint8_t* write_records(const Layout& layout, const Plan& plan, const FloatRows& input, int rows,
                       uint8_t* strip) {
#ifdef TSQ_SHORT_DOT
  if (plan.math == Math::kInt16) return write_int16_records(layout, input, rows, strip);
#endif
  if (plan.math == Math::kInt8) return write_int8_records(layout, input, rows, strip);
  if (plan.math == Math::kFloat32)
    return write_float_records<float>(layout, plan, input, rows, strip);
  return write_float_records<uint16_t>(layout, plan, input, rows, strip);
}

// Like read_row(), in the order of `permutation`.
template <class Bits>
void gather_row(const uint8_t* from, FloatType type, const int32_t* permutation, int64_t count,
                float* to, int64_t padded) {
  constexpr int64_t kBatch = 256;
  for (int64_t first = 0; first < padded; first += kBatch) {
    Bits batch[kBatch];
    const int64_t size = least(kBatch, count - first);
    for (int64_t i = 0; i < size; ++i)
      batch[i] = load<Bits>(from + permutation[first + i] * sizeof(Bits));
    read_row(reinterpret_cast<const uint8_t*>(batch), type, size, to + first,
             least(kBatch, padded - first));
  }
}

// A weight's column scales and permutation go onto the input, which is far smaller.
void read_input(const Product& product, int64_t row, float* to) {
  const auto [scales, permutation] = product.column_map;
  const uint8_t* from = product.input.at(row, 0);
  const FloatType type = product.input.type;
  const int64_t count = product.layout.columns, padded = product.layout.chunks * kChunkColumns;
  if (!permutation)
    read_row(from, type, count, to, padded);
  else if (type == FloatType::kFloat32)
    gather_row<uint32_t>(from, type, permutation, count, to, padded);
  else
    gather_row<uint16_t>(from, type, permutation, count, to, padded);
  if (!scales) return;
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes)
    store(to + i, load<Floats>(to + i) * load<Floats>(scales + i));
  for (; i < count; ++i) to[i] *= scales[i];
}

void prepare_strip(const Product& product, const Plan& plan, int64_t first_row, uint8_t* strip,
                   float* scratch) {
  const Layout layout = product.layout;
  const int rows = least(plan.strip_rows, product.rows - first_row);
  const FloatRows input{scratch, layout.chunks};
  for (int row = 0; row < rows; ++row) read_input(product, first_row + row, input.values(row));
  store(write_records(layout, plan, input, rows, strip), RecordHeader{kEndOfStrip, {}});
}
