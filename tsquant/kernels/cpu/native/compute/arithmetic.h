// The micro-kernel's kinds of multiply-add (see kernels.h for terms). Each takes kSteps calls of
// add() for a quad, and each call reads four bytes of input, broadcast to all lanes.
#pragma once

template <bool kSumsShorts = false>
struct Int8Math {
  using Input = int8_t;
  using Sum = Ints;
  static constexpr int kSteps = 1;

  TSQ_INLINE static Sum start(int32_t initial) { return Ints{} + initial; }
  TSQ_INLINE static Sum add(Sum sum, Words weights, Words inputs) {
    return ByteDot<kSumsShorts>::add(sum, weights, inputs);
  }
  TSQ_INLINE static Floats finish(Sum sum) { return to_floats(ByteDot<kSumsShorts>::finish(sum)); }
};

// Tells whether a weight's tiled products use OffsetNibbleMath.
TSQ_INLINE bool sums_offset_nibbles(const Layout& layout) {
  return sums_shorts(layout) && layout.bits <= 4 && layout.zero_point != ZeroPoint::kNone;
}

// A chunk of 4-bit codes fits in 16 bits even with its bias. So where there is a zero point, its
// term cancels the bias too, which saves adding Block::initial.
struct OffsetNibbleMath : Int8Math<true> {
  TSQ_INLINE static Sum start(int32_t) { return Sum{}; }
};

// Multiplies two input rows by two weight rows at once, over two quads, as Arm's i8mm does. Each
// vector of sums is then a 2x2 matrix. regroup() turns two of those into one vector for each row.
struct MatrixMath : Int8Math<> {
#ifdef TSQ_MATRIX_DOT
  TSQ_INLINE static void pair_weights(Words& first, Words& second) { pair_quads(first, second); }
  TSQ_INLINE static Words pair_inputs(const Input* first, const Input* second) {
    return load_row_pair(first, second);
  }
  TSQ_INLINE static Sum add(Sum sum, Words weights, Words inputs) {
    return matrix_dot(sum, weights, inputs);
  }
  TSQ_INLINE static void regroup(Sum& first, Sum& second) { swap_halves(first, second); }
#endif
};

template <class Kind>
constexpr bool kPairsRows = std::is_same_v<Kind, MatrixMath>;

// An 11-bit weight as 7 high and 4 low bits, for levels that are not int8 values.
struct Digits {
  Words high, low;
};

struct TwoDigitMath {
  using High = ByteDot<false>;
  using Low = ByteDot<kHas16BitSums>;
  using Input = int8_t;
  struct Sum {
    Ints high, low;
  };
  static constexpr int kSteps = 1;

  TSQ_INLINE static Sum start(int32_t initial) { return {Ints{} + initial / 16, Ints{}}; }
  TSQ_INLINE static Sum add(Sum sum, Digits weights, Words inputs) {
    return {High::add(sum.high, weights.high, inputs), Low::add(sum.low, weights.low, inputs)};
  }
  TSQ_INLINE static Floats finish(Sum sum) {
    return to_floats(High::finish(sum.high) * 16 + Low::finish(sum.low));
  }
};

struct FloatSums {
  using Sum = Floats;

  TSQ_INLINE static Sum start(int32_t initial) { return (Floats)(Ints{} + initial); }
  TSQ_INLINE static Floats finish(Sum sum) { return sum; }
};

template <class Kind>
constexpr bool kIsFloat = std::is_base_of_v<FloatSums, Kind>;

struct Float32Math : FloatSums {
  using Input = float;
  static constexpr int kSteps = 4;

  TSQ_INLINE static Sum add(Sum sum, Words weights, Words inputs) {
#ifdef __FMA__
    // With fma(), GCC moves sums between registers, and so runs out of them.
    asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
    return sum;
#else
    return fma((Floats)weights, (Floats)inputs, sum);
#endif
  }
};

// In the kinds below, the first step takes columns 0 and 2 of a quad and the second takes 1 and 3,
// because that is how the quad's bytes lie in 16-bit lanes.

#ifdef TSQ_SHORT_DOT
struct Int16Math {
  using Input = int16_t;
  using Sum = Ints;
  static constexpr int kSteps = 2;

  TSQ_INLINE static Sum start(int32_t) { return Ints{}; }
  TSQ_INLINE static Sum add(Sum sum, Words weights, Words inputs) {
    return short_dot(sum, weights, inputs);
  }
  TSQ_INLINE static Floats finish(Sum sum) { return to_floats(sum); }

  typedef int16_t Shorts __attribute__((vector_size(kVectorBytes)));
  TSQ_INLINE static Shorts widen(Words bytes, int step) {
    return (Shorts)(step ? bytes : bytes << 8) >> 8;
  }
  // These return a step's operands without their bias.
  TSQ_INLINE static Words pair_weights(Words bytes, int step) {
    return (Words)widen(bytes ^ 0x80808080, step);
  }
  TSQ_INLINE static Words pair_weights(Digits digits, int step) {
    return (Words)(widen(digits.high, step) * 16 + widen(digits.low, step) - kTwoDigitMiddle);
  }
};
#endif

#ifdef TSQ_BF16_DOT
struct BFloat16Math : FloatSums {
  using Input = uint16_t;
  static constexpr int kSteps = 2;

  TSQ_INLINE static Sum add(Sum sum, Words weights, Words inputs) {
    return pair_dot(sum, weights, inputs);
  }

  TSQ_INLINE static Words lane_numbers() {
    return Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  }
  TSQ_INLINE static Words pair_weights(Floats first, Floats second) {
    return pick_shorts(round_to_bfloat16(first, second), lane_numbers() * 0x10001 + (16 << 16));
  }
  TSQ_INLINE static Words pair_inputs(Floats low, Floats high) {
    const Words first = lane_numbers() / 2 * 4 + lane_numbers() % 2;
    return pick_shorts(round_to_bfloat16(low, high), first * 0x10001 + (2 << 16));
  }
};
#endif
