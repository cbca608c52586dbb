// The SIMD wrappers for AVX2 without VNNI. portable.h documents them.
#pragma once

#include "avx256.h"

constexpr TileShape kStreamTile{4, 2}, kInt8Tile{4, 2}, kFloatTile{6, 2};

TSQ_INLINE Words maddubs(Words a, Words b) {
  return (Words)_mm256_maddubs_epi16((__m256i)a, (__m256i)b);
}
TSQ_INLINE Ints madd(Words a, Words b) { return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b); }

#include "maddubs.h"
