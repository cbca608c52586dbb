// The SIMD wrappers for AVX-VNNI, as on Intel's Alder Lake and later. portable.h documents them.
#pragma once

#include "avx256.h"

// Two dot products start in each cycle and take five, so a tile needs ten sums or more.
constexpr TileShape kStreamTile{4, 2}, kInt8Tile{6, 2}, kFloatTile{6, 2};

#define TSQ_ENCODING "%{vex%} "
#include "vnni.h"
