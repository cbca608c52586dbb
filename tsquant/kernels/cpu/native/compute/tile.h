// The micro-kernel: multiplies a strip by a tile, with sums in registers. See kernels.h for terms.
//
// `Weights` is one of the sources in sources.h. Its operands are either dequantized weights
// (kIsScaled), or unscaled values whose sums are scaled after each chunk, or each half of one.
#pragma once

// Adds the products of the records before `end_chunk` to `results`, which is [kRows][kVectors]
// vectors, or cells. Returns the first record that it has not read.
template <int kRows, class Weights>
__attribute__((noinline)) const uint8_t* multiply_strip(Weights& source, const uint8_t* record,
                                                        int64_t end_chunk, float* results) {
  using Arithmetic = typename Weights::Arithmetic;
  using Input = typename Arithmetic::Input;
  constexpr int kVectors = Weights::kVectors;
  // With few cells, each float addition would wait for the last, so steps alternate between sums.
  constexpr int kChains = kIsFloat<Arithmetic> && kRows * kVectors <= 2 ? 2 : 1;
  const auto for_each_cell = [](auto body) TSQ_LAMBDA {
    unroll<kRows * kVectors>([&](auto cell) TSQ_LAMBDA { body(cell / kVectors, cell % kVectors); });
  };

  Weights weights = source;  // A local copy lives in registers.
  Floats totals[kRows][kVectors];
  typename Arithmetic::Sum sums[kRows][kVectors][kChains];
  for_each_cell([&](int row, int v) TSQ_LAMBDA {
    totals[row][v] = load<Floats>(results + (row * kVectors + v) * kLanes);
  });

  for (;; record += record_bytes<Input>(kRows)) {
    const RecordHeader& header = *reinterpret_cast<const RecordHeader*>(record);
    if (header.chunk >= end_chunk) break;
    const Block<Input>* blocks = blocks_of<Input>(record);
    weights.seek(header.chunk);

    const auto start_sums = [&](int half) TSQ_LAMBDA {
      for_each_cell([&](int row, int v) TSQ_LAMBDA {
        sums[row][v][0] = Arithmetic::start(blocks[row].initial[half]);
        if constexpr (kChains == 2) sums[row][v][1] = Arithmetic::start(0);
      });
    };
    // Dequantizes the sums by the weight and activation scales, and adds the zero points' term.
    const auto scale_sums = [&](int half) TSQ_LAMBDA {
      if constexpr (!Weights::kIsScaled) {
        Floats scales[kVectors];
        unroll<kVectors>([&](auto v) TSQ_LAMBDA { scales[v] = weights.scale(v, header, half); });
        for_each_cell([&](int row, int v) TSQ_LAMBDA {
          Floats sum = Arithmetic::finish(sums[row][v][0]);
          if constexpr (kChains == 2) sum += Arithmetic::finish(sums[row][v][1]);
          totals[row][v] = fma(sum, scales[v] * blocks[row].scale, totals[row][v]);
        });
        if (!weights.has_offsets()) return;
        unroll<kVectors>(
            [&](auto v) TSQ_LAMBDA { scales[v] = weights.offset(v, header, half, scales[v]); });
        for_each_cell([&](int row, int v) TSQ_LAMBDA {
          totals[row][v] = fma(scales[v], splat(blocks[row].sum[half]), totals[row][v]);
        });
      }
    };

    if constexpr (!Weights::kIsScaled) start_sums(0);
    unroll<8 * Arithmetic::kSteps>([&](auto step) TSQ_LAMBDA {
      if constexpr (!Weights::kIsScaled && step == 4 * Arithmetic::kSteps) {
        if (weights.splits_chunks()) {
          scale_sums(0);
          start_sums(1);
        }
      }
      decltype(weights.template operand<0>(0)) operands[kVectors];
      unroll<kVectors>([&](auto v) TSQ_LAMBDA {
        operands[v] = weights.template operand<value_of<decltype(step)>>(v);
      });
      for_each_cell([&](int row, int v) TSQ_LAMBDA {
        const Words inputs =
            Words{} +
            load<uint32_t>(reinterpret_cast<const uint8_t*>(blocks[row].values) + 4 * step);
        if constexpr (Weights::kIsScaled)
          totals[row][v] = Arithmetic::add(totals[row][v], operands[v], inputs);
        else
          sums[row][v][step % kChains] =
              Arithmetic::add(sums[row][v][step % kChains], operands[v], inputs);
      });
    });
    if constexpr (!Weights::kIsScaled) scale_sums(weights.splits_chunks());
  }

  for_each_cell([&](int row, int v)
                    TSQ_LAMBDA { store(results + (row * kVectors + v) * kLanes, totals[row][v]); });
  source.resume_after(weights);
  return record;
}
