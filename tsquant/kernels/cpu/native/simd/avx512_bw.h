// The SIMD wrappers for AVX-512 without VNNI, as on Skylake. portable.h documents them.
#pragma once

#include "avx512.h"

constexpr TileShape kStreamTile{4, 2}, kInt8Tile{6, 2}, kFloatTile{6, 4};

TSQ_INLINE Words maddubs(Words a, Words b) {
  return (Words)_mm512_maddubs_epi16((__m512i)a, (__m512i)b);
}
TSQ_INLINE Ints madd(Words a, Words b) { return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b); }

#include "maddubs.h"
