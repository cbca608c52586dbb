// The micro-kernel: multiplies a strip by a tile, with sums in registers. See kernels.h for terms.
//
// `Weights` is one of the sources in sources.h. Its operands are either dequantized weights
// (kIsScaled), or unscaled values whose sums are scaled after each chunk, or each half of one.
#pragma once

// Calls body(row, v) for each cell of a register tile, which is one vector of one row's outputs.
// The compiler unrolls this loop late, which builds far faster than unroll() would.
template <int kRows, int kVectors, class Body>
TSQ_INLINE void for_each_cell(Body body) {
#pragma GCC unroll 24
  for (int cell = 0; cell < kRows * kVectors; ++cell) body(cell / kVectors, cell % kVectors);
}

// Returns the four bytes of input that a step reads, in all lanes.
TSQ_INLINE Words inputs_of(const void* values, int64_t step) {
  return Words{} + load<uint32_t>(static_cast<const uint8_t*>(values) + 4 * step);
}

// Adds a record's products with dequantized weights, and prefetches a record at `upcoming`. Strips
// of floats are large, and each is read too briefly for the processor's own prefetcher. Unrolled,
// the loop would outgrow the cache of decoded instructions when two threads share a core.
template <class Weights, class Input, int kRows, int kVectors>
TSQ_INLINE void add_scaled(const Weights& weights, const Block<Input>* blocks, uintptr_t upcoming,
                           Floats (&totals)[kRows][kVectors]) {
  using Arithmetic = typename Weights::Arithmetic;
  constexpr int kSteps = 8 * Arithmetic::kSteps, kUnrolled = 4;
  constexpr int kBytesPerStep = record_bytes<Input>(kRows) / kSteps;
#pragma GCC unroll 1
  for (int64_t first = 0; first < kSteps; first += kUnrolled) {
    prefetch<kSecondLevel, ceil_div(kUnrolled * kBytesPerStep, kLineBytes)>(upcoming +
                                                                            first * kBytesPerStep);
    unroll<kUnrolled>([&](auto step) TSQ_LAMBDA {
      Words operands[kVectors];
      unroll<kVectors>([&](auto v) TSQ_LAMBDA { operands[v] = weights.operand(first + step, v); });
      for_each_cell<kRows, kVectors>([&](int row, int v) TSQ_LAMBDA {
        totals[row][v] = Arithmetic::add(totals[row][v], operands[v],
                                         inputs_of(blocks[row].values, first + step));
      });
    });
  }
}

// The sums of a chunk, or of half of one, before they are scaled.
template <class Arithmetic, int kRows, int kVectors>
struct Sums {
  using Inputs = Block<typename Arithmetic::Input>;
  // With few cells, each float addition would wait for the last, so steps alternate between sums.
  static constexpr int kChains = kIsFloat<Arithmetic> && kRows * kVectors <= 2 ? 2 : 1;
  // Where rows go in pairs, an odd row is paired with itself, in a spare row of sums.
  static constexpr int kPairs = (kRows + 1) / 2;
  typename Arithmetic::Sum cells[kChains][2 * kPairs][kVectors];

  TSQ_INLINE void regroup() {
    if constexpr (kPairsRows<Arithmetic>)
      for_each_cell<kPairs, kVectors>([&](int pair, int v) TSQ_LAMBDA {
        Arithmetic::regroup(cells[0][2 * pair][v], cells[0][2 * pair + 1][v]);
      });
  }

  TSQ_INLINE void start(const Inputs* blocks, int half) {
    for_each_cell<kPairsRows<Arithmetic> ? 2 * kPairs : kRows, kVectors>(
        [&](int row, int v) TSQ_LAMBDA {
          cells[0][row][v] = Arithmetic::start(blocks[least(row, kRows - 1)].initial[half]);
          if constexpr (kChains == 2) cells[1][row][v] = Arithmetic::start(0);
        });
    regroup();
  }

  template <int kStep, class Operand>
  TSQ_INLINE void add(const Operand (&operands)[kVectors], const Inputs* blocks) {
    if constexpr (kPairsRows<Arithmetic>)
      for_each_cell<kPairs, kVectors>([&](int pair, int v) TSQ_LAMBDA {
        const Words inputs =
            Arithmetic::pair_inputs(blocks[2 * pair].values + kStep / 2 * 8,
                                    blocks[least(2 * pair + 1, kRows - 1)].values + kStep / 2 * 8);
        auto& sum = cells[0][2 * pair + kStep % 2][v];
        sum = Arithmetic::add(sum, operands[v], inputs);
      });
    else
      for_each_cell<kRows, kVectors>([&](int row, int v) TSQ_LAMBDA {
        auto& sum = cells[kStep % kChains][row][v];
        sum = Arithmetic::add(sum, operands[v], inputs_of(blocks[row].values, kStep));
      });
  }

  // Dequantizes the sums by the weight and activation scales, and adds the zero points' term.
  template <class Weights>
  TSQ_INLINE void finish(const Weights& weights, const RecordHeader& header, const Inputs* blocks,
                         int half, Floats (&totals)[kRows][kVectors]) {
    regroup();
    Floats scales[kVectors];
    unroll<kVectors>([&](auto v) TSQ_LAMBDA { scales[v] = weights.scale(v, header, half); });
    for_each_cell<kRows, kVectors>([&](int row, int v) TSQ_LAMBDA {
      Floats sum = Arithmetic::finish(cells[0][row][v]);
      if constexpr (kChains == 2) sum += Arithmetic::finish(cells[1][row][v]);
      totals[row][v] = fma(sum, scales[v] * blocks[row].scale, totals[row][v]);
    });
    if (!weights.has_offsets()) return;
    unroll<kVectors>([&](auto v)
                         TSQ_LAMBDA { scales[v] = weights.offset(v, header, half, scales[v]); });
    for_each_cell<kRows, kVectors>([&](int row, int v) TSQ_LAMBDA {
      totals[row][v] = fma(scales[v], splat(blocks[row].sum[half]), totals[row][v]);
    });
  }
};

// Adds a record's products with unscaled weights.
template <class Weights, class Input, int kRows, int kVectors>
TSQ_INLINE void add_unscaled(const Weights& weights, const RecordHeader& header,
                             const Block<Input>* blocks, Floats (&totals)[kRows][kVectors]) {
  using Arithmetic = typename Weights::Arithmetic;
  Sums<Arithmetic, kRows, kVectors> sums;
  sums.start(blocks, 0);
  unroll<8 * Arithmetic::kSteps>([&](auto step) TSQ_LAMBDA {
    constexpr int kStep = step;
    if constexpr (kStep == 4 * Arithmetic::kSteps) {
      if (weights.splits_chunks()) {
        sums.finish(weights, header, blocks, 0, totals);
        sums.start(blocks, 1);
      }
    }
    decltype(weights.operand(step, 0)) operands[kVectors];
    unroll<kVectors>([&](auto v) TSQ_LAMBDA { operands[v] = weights.operand(Index<kStep>{}, v); });
    sums.template add<kStep>(operands, blocks);
  });
  sums.finish(weights, header, blocks, weights.splits_chunks(), totals);
}

// Adds the products of the records before `end_chunk`, of which there is at least one, to
// `results`, which is [kRows][kVectors] cells. Returns the first record that it has not read. The
// next strip resumes `to_next` bytes on.
template <int kRows, class Weights>
__attribute__((noinline)) const uint8_t* multiply_strip(Weights& source, const uint8_t* record,
                                                        int64_t to_next, int64_t end_chunk,
                                                        float* results) {
  using Input = typename Weights::Arithmetic::Input;
  constexpr int kVectors = Weights::kVectors;
  Weights weights = source;  // A local copy lives in registers.
  Floats totals[kRows][kVectors];
  for_each_cell<kRows, kVectors>([&](int row, int v) TSQ_LAMBDA {
    totals[row][v] = load<Floats>(results + (row * kVectors + v) * kLanes);
  });

  do {
    const RecordHeader& header = *reinterpret_cast<const RecordHeader*>(record);
    weights.seek(header.chunk);
    if constexpr (Weights::kIsScaled)
      add_scaled(weights, blocks_of<Input>(record), reinterpret_cast<uintptr_t>(record) + to_next,
                 totals);
    else
      add_unscaled(weights, header, blocks_of<Input>(record), totals);
    record += record_bytes<Input>(kRows);
  } while (reinterpret_cast<const RecordHeader*>(record)->chunk < end_chunk);

  for_each_cell<kRows, kVectors>([&](int row, int v) TSQ_LAMBDA {
    store(results + (row * kVectors + v) * kLanes, totals[row][v]);
  });
  source.resume_after(weights);
  return record;
}
