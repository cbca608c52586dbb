// The dot products of x86 with VNNI, at either vector width. portable.h documents them.
//
// They are assembly because GCC copies the accumulator around their intrinsics. The including file
// has defined TSQ_ENCODING, the prefix that chooses between the AVX and the AVX-512 instruction.
#pragma once

constexpr bool kSignedBytes = false, kHas16BitSums = false;
#define TSQ_SHORT_DOT 1

template <bool>
struct ByteDot {
  TSQ_INLINE static Ints add(Ints sum, Words weights, Words inputs) {
    asm(TSQ_ENCODING "vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
    return sum;
  }
  TSQ_INLINE static Ints finish(Ints sum) { return sum; }
};

TSQ_INLINE Ints short_dot(Ints sum, Words weights, Words inputs) {
  asm(TSQ_ENCODING "vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
  return sum;
}
