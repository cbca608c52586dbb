// The SIMD wrappers for AVX-512 without VNNI, as on Skylake. portable.h documents them.
#pragma once

#include "avx512.h"

constexpr TileShape kStreamTile{4, 2}, kInt8Tile{6, 2}, kFloatTile{6, 4};
constexpr bool kSignedBytes = true;
constexpr int byte_dot_width(int bits) { return bits <= 5 ? 5 : bits <= 7 ? 7 : 8; }
#define TSQ_SHORT_DOT 1

// This is the ByteDot of avx2.h, except that AVX-512 moves a sign under a mask.
template <int kBits>
struct ByteDot {
  static constexpr bool kSumsShorts = kBits == 5;

  TSQ_INLINE static __m512i widen(__m512i shorts) {
    return _mm512_madd_epi16(shorts, _mm512_set1_epi16(1));
  }
  TSQ_INLINE static Ints start(int32_t initial) { return Ints{} + (kBits == 8 ? 0 : initial); }
  TSQ_INLINE static Ints add(Ints sum, Words weights, Words inputs) {
    __m512i w = (__m512i)weights, x = (__m512i)inputs;
    if constexpr (kBits == 8) {
      x = _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(w), __m512i{}, x);
      w = _mm512_abs_epi8(w);
    }
    const __m512i pairs = _mm512_maddubs_epi16(w, x);
    sum = kSumsShorts ? (Ints)_mm512_add_epi16((__m512i)sum, pairs) : sum + (Ints)widen(pairs);
    asm("" : "+v"(sum));  // Stops the compiler from regrouping sums and spilling registers.
    return sum;
  }
  TSQ_INLINE static Ints finish(Ints sum) { return kSumsShorts ? (Ints)widen((__m512i)sum) : sum; }
};

// Adds the products of the two int16 values in each lane.
TSQ_INLINE Ints short_dot(Ints sum, Words weights, Words inputs) {
  sum += (Ints)_mm512_madd_epi16((__m512i)weights, (__m512i)inputs);
  asm("" : "+v"(sum));
  return sum;
}

// Stores a chunk as int16 values, each four of them in the order 0, 2, 1, 3.
TSQ_INLINE void store_chunk(int16_t* to, const Ints (&codes)[2]) {
  const __m512i shorts = _mm512_packs_epi32((__m512i)codes[0], (__m512i)codes[1]);
  const __m512i pairs = _mm512_shufflehi_epi16(_mm512_shufflelo_epi16(shorts, 0xd8), 0xd8);
  store(to, _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), pairs));
}
