// Packs input rows into a strip, in the type that the plan names. See kernels.h for terms.
#pragma once

// Fake-quantizes a row under one per-token scale, for products that run in float arithmetic.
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

// Writes a strip of float32 or bfloat16 values, one record per chunk. Returns the strip's end.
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

uint8_t* write_records(const Product& product, const Plan& plan, const FloatRows& input, int rows,
                       uint8_t* strip) {
  const Layout layout = product.layout;
#ifdef TSQ_SHORT_DOT
  if (plan.math == Math::kInt16)
    return write_integer_records<int16_t>(layout, product.energies, input, rows, strip);
#endif
  if (plan.math == Math::kInt8)
    return write_integer_records<int8_t>(layout, product.energies, input, rows, strip);
  if (plan.math == Math::kFloat32)
    return write_float_records<float>(layout, plan, input, rows, strip);
  return write_float_records<uint16_t>(layout, plan, input, rows, strip);
}

// Reads a row as read_row() does, in the order of `permutation`.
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

// Reads an input row and applies the weight's column map to it, as the input is far smaller.
void read_input(const Product& product, int64_t row, float* to) {
  const auto [scales, permutation] = product.column_map;
  const FloatType type = product.input.type;
  const int64_t count = product.layout.columns, padded = product.layout.chunks * kChunkColumns;
  const uint8_t* from = product.convolution ? nullptr : product.input.at(row, 0);
  if (product.convolution)
    read_patch(product, row, to, padded);
  else if (!permutation)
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
  const int rows = least(plan.strip_rows, product.rows - first_row);
  const Layout& layout = product.layout;
  float norms[kMaxStripRows] = {};
  const FloatRows input{scratch, layout.chunks, norms};
  for (int row = 0; row < rows; ++row) {
    read_input(product, first_row + row, input.values(row));
    if (!layout.is_rotated) continue;
    if (product.energies)
      norms[row] = weighted_norm(input.values(row), product.energies, layout.padded_columns());
    rotate_row(input.values(row), layout.columns);
  }
  store(write_records(product, plan, input, rows, strip), RecordHeader{kEndOfStrip, {}});
}
