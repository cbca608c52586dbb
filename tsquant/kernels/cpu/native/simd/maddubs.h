// The dot products of x86 without VNNI, at either vector width. portable.h documents them.
//
// maddubs() adds the products of two unsigned and two signed bytes into 16 bits, with saturation.
// madd() adds the products of two pairs of int16 values into 32 bits.
#pragma once

constexpr bool kSignedBytes = false, kHas16BitSums = true;
#define TSQ_SHORT_DOT 1

// Stops the compiler from regrouping sums and spilling registers.
TSQ_INLINE Ints pinned(Ints sum) {
  asm("" : "+v"(sum));
  return sum;
}

template <bool kSumsShorts>
struct ByteDot {
  typedef uint16_t Shorts __attribute__((vector_size(4 * kLanes)));

  TSQ_INLINE static Ints widen(Words shorts) { return madd(shorts, Words{} + 0x10001); }
  TSQ_INLINE static Ints add(Ints sum, Words weights, Words inputs) {
    const Words pairs = maddubs(weights, inputs);
    return pinned(kSumsShorts ? (Ints)((Shorts)sum + (Shorts)pairs) : sum + widen(pairs));
  }
  TSQ_INLINE static Ints finish(Ints sum) { return kSumsShorts ? widen((Words)sum) : sum; }
};

TSQ_INLINE Ints short_dot(Ints sum, Words weights, Words inputs) {
  return pinned(sum + madd(weights, inputs));
}
