// The SIMD wrappers for AVX-512 with VNNI. portable.h documents them.
#pragma once

#include "avx512.h"

constexpr TileShape kStreamTile{4, 2}, kInt8Tile{6, 2}, kFloatTile{6, 4};

#define TSQ_ENCODING ""
#include "vnni.h"

// The bfloat16 instructions are assembly, so that processors without them can share this file.
#define TSQ_BF16_DOT 1

// Adds the products of the two bfloat16 values in each lane.
TSQ_INLINE Floats pair_dot(Floats sum, Words weights, Words inputs) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
  return sum;
}

// Permutes 16-bit entries: entry i of the result is entry indices[i] % 32 of the table.
TSQ_INLINE Words pick_shorts(Words table, Words indices) {
  return (Words)_mm512_permutexvar_epi16((__m512i)indices, (__m512i)table);
}

// Rounds 32 floats to bfloat16: first those of `low`, then those of `high`.
TSQ_INLINE Words round_to_bfloat16(Floats low, Floats high) {
  Words rounded;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(rounded) : "v"(low), "v"(high));
  return rounded;
}
