// Quantizes input rows to integers, within a bound on the error that this adds to the output.
//
// Each chunk is rounded under a step of its own, which gives its first digit. One outlier channel
// coarsens the step of its whole chunk, yet adds nothing to the output if its weights are small. So
// both the rounding errors and the inputs are weighted by the energies of their columns. Where a
// row's error is too large a part of its signal, its worst chunks get a further record that holds
// the next digit, which is the rounded residual. See kernels.h for terms.
//
// A rotation spreads an outlier over columns whose contributions cancel. So for a rotated weight
// the signal is measured before the rotation, and each column is taken to get the average error.
#pragma once

// We promise 1% relative error. The margin is for rounded levels and for correlated columns.
constexpr float kErrorBudget = 0.008f;

template <class Input>
constexpr int kMaxDigits = 4 / sizeof(Input);
template <class Input>
constexpr float kLargestDigit = (1 << (8 * sizeof(Input) - 1)) - 1;

// Returns in lane i the bits of the largest magnitude in chunk `first + i`, or 0 past the end.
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

// Writes the step that maps each chunk's peak to the largest digit, or with int8 activations the
// row's peak to 127. It writes whole vectors of steps.
template <class Input>
void measure_steps(const Layout& layout, const FloatRows& input, int row) {
  const bool per_token = layout.activations == Activations::kInt8;
  const float row_peak =
      per_token ? largest_magnitude(input.values(row), layout.chunks * kChunkColumns) : 0;
  for (int64_t chunk = 0; chunk < layout.chunks; chunk += kLanes) {
    const Floats peaks =
        per_token ? splat(row_peak) : (Floats)chunk_peaks(input.values(row), chunk, layout.chunks);
    store(input.steps(row) + chunk, peaks / (per_token ? 127 : kLargestDigit<Input>));
  }
  if (sizeof(Input) > 1 || !needs_headroom(layout)) return;
  for (int64_t chunk = 0; chunk < layout.chunks; ++chunk) {
    float& step = input.steps(row)[chunk];
    step = step_with_headroom(layout, input.values(row, chunk), step);
  }
}

// Sums of squares over a chunk, weighted by the columns' energies, in units of the chunk's step.
struct Rounding {
  Floats signal, error;
};

struct ChunkEnergies {
  Floats vectors[kChunkVectors];

  // Without energies no error counts, so no chunk gets a second digit.
  TSQ_INLINE ChunkEnergies(const uint8_t* energies, int64_t chunk) {
    unroll<kChunkVectors>([&](auto i) TSQ_LAMBDA {
      vectors[i] =
          energies ? load_energies(energies + chunk * kChunkColumns + i * kLanes) : Floats{};
    });
  }
};

template <int kVectors>
TSQ_INLINE void store_chunk(int8_t* to, const Ints (&codes)[kVectors]) {
  unroll<kVectors>([&](auto i) TSQ_LAMBDA { store_bytes(to + i * kLanes, codes[i]); });
}

// Writes a block's `sum` and `initial`, both of which follow from the sums of its codes.
template <class Input>
TSQ_INLINE void write_sums(const Layout& layout, const Ints (&codes)[kChunkVectors], float step,
                           Block<Input>& block) {
  if (sizeof(Input) > 1 && layout.zero_point == ZeroPoint::kNone) return;
  const int bias = operand_bias(layout, Math::kInt8);
  if (!sums_shorts(layout))
    return sum_halves(codes, layout.splits_chunks(), [&](int half, int32_t total) TSQ_LAMBDA {
      block.initial[half] = -bias * total;
      block.sum[half] = step * total;
    });
  // The last two columns of each quad move up by 16 bits, so that one sum gives both totals.
  Words shifts;
  Ints paired[kChunkVectors];
  for (int lane = 0; lane < kLanes; ++lane) shifts[lane] = lane % 4 / 2 * 16;
  unroll<kChunkVectors>([&](auto i) TSQ_LAMBDA { paired[i] = (Ints)((Words)codes[i] << shifts); });
  sum_halves(paired, layout.splits_chunks(), [&](int half, int32_t totals) TSQ_LAMBDA {
    const int16_t low = totals, high = (totals - low) >> 16;
    block.initial[half] = static_cast<uint16_t>(-bias * low) | static_cast<uint32_t>(-bias * high)
                                                                   << 16;
    block.sum[half] = step * (low + high);
  });
}

// Rounds a chunk to multiples of `step`, which must be large enough for them to fit in `Input`.
template <class Input>
TSQ_INLINE Rounding round_block(const Layout& layout, const ChunkEnergies& energies,
                                const float* values, float step, Block<Input>& block) {
  Floats exact[kChunkVectors];
  unroll<kChunkVectors>([&](auto i) TSQ_LAMBDA { exact[i] = load<Floats>(values + i * kLanes); });
  // Only a step that is not a normal number needs the guards of in_steps().
  if (__builtin_expect(__builtin_isnormal(step), true))
    unroll<kChunkVectors>([&](auto i) TSQ_LAMBDA { exact[i] /= step; });
  else
    unroll<kChunkVectors>(
        [&](auto i) TSQ_LAMBDA { exact[i] = in_steps(exact[i], step, kLargestDigit<Input>); });

  Rounding rounding{};
  Ints codes[kChunkVectors];
  unroll<kChunkVectors>([&](auto i) TSQ_LAMBDA {
    codes[i] = round_to_int(exact[i]);
    const Floats lost = exact[i] - to_floats(codes[i]);
    rounding.signal = fma(exact[i] * energies.vectors[i], exact[i], rounding.signal);
    rounding.error = fma(lost * energies.vectors[i], lost, rounding.error);
  });
  if (layout.is_rotated) {
    rounding.error = Floats{};
    unroll<kChunkVectors>([&](auto i) TSQ_LAMBDA { rounding.error += energies.vectors[i]; });
    rounding.error *= 1 / 9.0f;  // A uniform error gives 1 / 12. The rest allows for chance.
  }
  store_chunk(block.values, codes);
  block.scale = layout.level_factor == 2 ? step / 2 : step;
  write_sums(layout, codes, step, block);
  return rounding;
}

// Replaces a chunk by its residual, which is what round_block() loses of it.
template <class Input>
TSQ_INLINE void keep_rounding_error(float* values, float step) {
  for (int i = 0; i < kChunkColumns; i += kLanes) {
    const Floats exact = load<Floats>(values + i);
    const Floats codes = to_floats(round_to_int(in_steps(exact, step, kLargestDigit<Input>)));
    store(values + i, fma(codes, splat(-step), exact));
  }
}

// The error limits that decide which chunks of a row get another digit.
struct RowBudget {
  float per_unit;       // Squares are in units of the row's largest step, so that none overflows.
  float budget, limit;  // The squared error allowed in the row, and in one chunk.

  TSQ_INLINE float squared(float step) const { return (step * per_unit) * (step * per_unit); }

  // Lowers the limit until the errors of the chunks within it fit the budget. Returns false if no
  // chunk needs another digit, or on NaN.
  bool set_limit(const float* errors, int64_t chunks) {
    const auto total_error = [&] {
      Floats total{};
      for (int64_t chunk = 0; chunk < chunks; chunk += kLanes) {
        const Floats error = load<Floats>(errors + chunk);
        total += error > limit ? Floats{} : error;
      }
      return sum_lanes(total);
    };
    limit = __builtin_inff();
    const float total = total_error();
    if (!(total > budget)) return false;
    // This far over budget, a few columns may dominate the estimate and make it unsure. Aim lower.
    if (total > 16 * budget) budget /= 4;
    limit = smaller(largest_magnitude(errors, chunks), budget);
    while (total_error() > budget) limit = 0.8f * limit - __FLT_MIN__;
    return true;
  }
};

// Inserts a record for each chunk whose error is over the limit in any row. Returns the new end.
template <class Input>
uint8_t* add_digits(const Layout& layout, const uint8_t* energies, const FloatRows input, int rows,
                    const RowBudget* budgets, const uint8_t* begin, uint8_t* end) {
  const auto is_coarse = [&](int64_t chunk) {
    bool any = false;
    for (int row = 0; row < rows; ++row) any |= input.errors(row)[chunk] > budgets[row].limit;
    return any;
  };
  const int64_t bytes = record_bytes<Input>(rows);
  uint8_t* new_end = end;
  for (int64_t chunk = 0; chunk < layout.chunks; ++chunk) new_end += is_coarse(chunk) * bytes;

  // Records stay in the order of their chunks, so they move up, from the last one on.
  uint8_t* to = new_end;
  for (int64_t chunk = layout.chunks - 1; to != end; --chunk) {
    if (is_coarse(chunk)) {
      // The other rows add an exact zero, so that no row's result depends on its neighbours.
      __builtin_memset(to -= bytes, 0, bytes);
      write_header(layout, chunk, to);
      for (int row = 0; row < rows; ++row) {
        float &step = input.steps(row)[chunk], &error = input.errors(row)[chunk];
        if (!(error > budgets[row].limit)) continue;
        keep_rounding_error<Input>(input.values(row, chunk), step);
        step /= 1.9f * kLargestDigit<Input>;  // The division may have lost a bit over half a step.
        if (sizeof(Input) == 1 && needs_headroom(layout))
          step = step_with_headroom(layout, input.values(row, chunk), step);
        const Rounding rounding = round_block(layout, {energies, chunk}, input.values(row, chunk),
                                              step, blocks_of<Input>(to)[row]);
        error = sum_lanes(rounding.error) * budgets[row].squared(step);
      }
    }
    while (end != begin && load<RecordHeader>(end - bytes).chunk == chunk)
      __builtin_memmove(to -= bytes, end -= bytes, bytes);
  }
  return new_end;
}

// Writes a strip with one digit for each chunk, and more where needed. Returns the strip's end.
template <class Input>
uint8_t* write_integer_records(const Layout layout, const uint8_t* energies, const FloatRows input,
                               int rows, uint8_t* strip) {
  RowBudget budgets[kMaxStripRows];
  Floats signals[kMaxStripRows];
  for (int row = 0; row < rows; ++row) {
    measure_steps<Input>(layout, input, row);
    budgets[row] = {1 / larger(largest_magnitude(input.steps(row), layout.chunks), __FLT_MIN__), 0,
                    0};
    signals[row] = Floats{};
    store(input.errors(row) + (layout.chunks - 1) / kLanes * kLanes, Floats{});
  }

  uint8_t* end = strip;
  for (int64_t chunk = 0; chunk < layout.chunks; ++chunk, end += record_bytes<Input>(rows)) {
    write_header(layout, chunk, end);
    const ChunkEnergies weights(energies, chunk);
    for (int row = 0; row < rows; ++row) {
      const float step = input.steps(row)[chunk], squared = budgets[row].squared(step);
      const Rounding rounding =
          round_block(layout, weights, input.values(row, chunk), step, blocks_of<Input>(end)[row]);
      signals[row] = fma(rounding.signal, splat(squared), signals[row]);
      input.errors(row)[chunk] = sum_lanes(rounding.error) * squared;
    }
  }

  for (int row = 0; row < rows; ++row) {
    const float signal =
        layout.is_rotated ? budgets[row].squared(input.norms[row]) : sum_lanes(signals[row]);
    budgets[row].budget = kErrorBudget * kErrorBudget * signal;
  }
  for (int digits = 1; digits < kMaxDigits<Input>; ++digits) {
    bool needs_more = false;
    for (int row = 0; row < rows; ++row)
      needs_more |= budgets[row].set_limit(input.errors(row), layout.chunks);
    if (!needs_more) break;
    end = add_digits<Input>(layout, energies, input, rows, budgets, strip, end);
  }
  return end;
}
