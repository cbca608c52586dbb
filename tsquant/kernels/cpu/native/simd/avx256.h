// The SIMD wrappers that avx2.h and avx_vnni.h share. portable.h documents them.
#pragma once

constexpr int kLanes = 8;
#include "types.h"

TSQ_INLINE Floats splat(float value) { return _mm256_set1_ps(value); }
TSQ_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
TSQ_INLINE Floats square_root(Floats value) { return _mm256_sqrt_ps(value); }
TSQ_INLINE Ints round_to_int(Floats value) { return (Ints)_mm256_cvtps_epi32(value); }

template <class Vector, class Combine>
TSQ_INLINE auto fold_lanes(Vector value, Combine combine) {
  value = combine(value, (Vector)_mm256_permute2x128_si256((__m256i)value, (__m256i)value, 1));
  value = combine(value, (Vector)_mm256_shuffle_epi32((__m256i)value, 0x4e));
  return combine(value, (Vector)_mm256_shuffle_epi32((__m256i)value, 0xb1))[0];
}
template <class Vector>
TSQ_INLINE auto sum_lanes(Vector value) {
  return fold_lanes(value, [](Vector a, Vector b) { return a + b; });
}
TSQ_INLINE int32_t max_lane(Ints value) {
  return fold_lanes(value, [](Ints a, Ints b) { return a > b ? a : b; });
}
template <int kFirst>
TSQ_INLINE Ints alternate_lanes(Ints low, Ints high) {
  const __m256 in_halves = _mm256_shuffle_ps((__m256)low, (__m256)high, kFirst ? 0xdd : 0x88);
  return (Ints)_mm256_permute4x64_epi64((__m256i)in_halves, 0xd8);
}

TSQ_INLINE Words load_bytes(const void* from) {
  return (Words)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from)));
}
TSQ_INLINE Ints load_signed_bytes(const void* from) {
  return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from)));
}
TSQ_INLINE Words load_shorts(const void* from) {
  return (Words)_mm256_cvtepu16_epi32(load<__m128i>(from));
}
TSQ_INLINE Floats load_float16(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
TSQ_INLINE void store_bytes(void* to, Ints value) {
  const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)value),
                                         _mm256_extracti128_si256((__m256i)value, 1));
  store(to, _mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
}
TSQ_INLINE void store_float16(void* to, Floats value) {
  store(to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC));
}

template <int kByte>
TSQ_INLINE Words byte_of(Words word) {
  if constexpr (kByte == 0) return word & 255;
  constexpr uint32_t first = 0x80808000 + kByte;
  const Words picks = first + Words{0, 4, 8, 12, 0, 4, 8, 12};
  return (Words)_mm256_shuffle_epi8((__m256i)word, (__m256i)picks);
}

struct ByteTable {
  __m256i entries;
  TSQ_INLINE explicit ByteTable(const uint8_t* from)
      : entries(_mm256_broadcastsi128_si256(load<__m128i>(from))) {}
  TSQ_INLINE Words operator[](Words indices) const {
    return (Words)_mm256_shuffle_epi8(entries, (__m256i)indices);
  }
};

struct FloatTable {
  Floats low, high;
  TSQ_INLINE explicit FloatTable(const float* from)
      : low(load<Floats>(from)), high(load<Floats>(from + 8)) {}
  TSQ_INLINE Floats operator[](Words indices) const {
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(low, (__m256i)indices),
                            _mm256_permutevar8x32_ps(high, (__m256i)indices),
                            (Floats)(indices << 28));
  }
};

// Stores a chunk as int16 values, each four of them in the order 0, 2, 1, 3.
TSQ_INLINE void store_chunk(int16_t* to, const Ints (&codes)[4]) {
  unroll<2>([&](auto half) TSQ_LAMBDA {
    const __m256i shorts =
        _mm256_packs_epi32((__m256i)codes[2 * half], (__m256i)codes[2 * half + 1]);
    const __m256i pairs = _mm256_shufflehi_epi16(_mm256_shufflelo_epi16(shorts, 0xd8), 0xd8);
    store(to + 16 * half, _mm256_permute4x64_epi64(pairs, 0xd8));
  });
}

// Stores a chunk as int8 values, in a third of the instructions of the general store_chunk().
TSQ_INLINE void store_chunk(int8_t* to, const Ints (&codes)[4]) {
  const __m256i bytes =
      _mm256_packs_epi16(_mm256_packs_epi32((__m256i)codes[0], (__m256i)codes[1]),
                         _mm256_packs_epi32((__m256i)codes[2], (__m256i)codes[3]));
  store(to, _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}
