// The SIMD wrappers that avx512_bw.h and avx512_vnni.h share. portable.h documents them.
#pragma once

constexpr int kLanes = 16;
#include "types.h"

TSQ_INLINE Floats splat(float value) { return _mm512_set1_ps(value); }
TSQ_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
TSQ_INLINE Floats square_root(Floats value) { return _mm512_sqrt_ps(value); }
TSQ_INLINE Ints round_to_int(Floats value) { return (Ints)_mm512_cvtps_epi32(value); }
TSQ_INLINE int32_t sum_lanes(Ints value) { return _mm512_reduce_add_epi32((__m512i)value); }
TSQ_INLINE float sum_lanes(Floats value) { return _mm512_reduce_add_ps(value); }
TSQ_INLINE int32_t max_lane(Ints value) { return _mm512_reduce_max_epi32((__m512i)value); }
template <int kFirst>
TSQ_INLINE Ints alternate_lanes(Ints low, Ints high) {
  const Ints picks = Ints{0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30} + kFirst;
  return (Ints)_mm512_permutex2var_epi32((__m512i)low, (__m512i)picks, (__m512i)high);
}

TSQ_INLINE Words load_bytes(const void* from) {
  return (Words)_mm512_cvtepu8_epi32(load<__m128i>(from));
}
TSQ_INLINE Ints load_signed_bytes(const void* from) {
  return (Ints)_mm512_cvtepi8_epi32(load<__m128i>(from));
}
TSQ_INLINE Words load_shorts(const void* from) {
  return (Words)_mm512_cvtepu16_epi32(load<__m256i>(from));
}
TSQ_INLINE Floats load_float16(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
TSQ_INLINE void store_bytes(void* to, Ints value) {
  store(to, _mm512_cvtepi32_epi8((__m512i)value));
}
TSQ_INLINE void store_float16(void* to, Floats value) {
  store(to, _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC));
}

template <int kByte>
TSQ_INLINE Words byte_of(Words word) {
  if constexpr (kByte == 0) return word & 255;
  constexpr int first = static_cast<int>(0x80808000 + kByte);
  return (Words)_mm512_shuffle_epi8((__m512i)word,
                                    _mm512_set4_epi32(first + 12, first + 8, first + 4, first));
}

struct ByteTable {
  __m512i entries;
  TSQ_INLINE explicit ByteTable(const uint8_t* from)
      : entries(_mm512_broadcast_i32x4(load<__m128i>(from))) {}
  TSQ_INLINE Words operator[](Words indices) const {
    return (Words)_mm512_shuffle_epi8(entries, (__m512i)indices);
  }
};

struct FloatTable {
  Floats entries;
  TSQ_INLINE explicit FloatTable(const float* from) : entries(load<Floats>(from)) {}
  TSQ_INLINE Floats operator[](Words indices) const {
    return _mm512_permutexvar_ps((__m512i)indices, entries);
  }
};

// Stores a chunk as int16 values, each four of them in the order 0, 2, 1, 3.
TSQ_INLINE void store_chunk(int16_t* to, const Ints (&codes)[2]) {
  const __m512i shorts = _mm512_packs_epi32((__m512i)codes[0], (__m512i)codes[1]);
  const __m512i pairs = _mm512_shufflehi_epi16(_mm512_shufflelo_epi16(shorts, 0xd8), 0xd8);
  store(to, _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), pairs));
}
