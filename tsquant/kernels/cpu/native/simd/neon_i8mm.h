// The SIMD wrappers for Arm NEON with the int8 matrix extension. The others are those of neon.h.
#pragma once

#define TSQ_MATRIX_DOT 1
#include "neon.h"

// Returns eight bytes of each of two input rows.
TSQ_INLINE Words load_row_pair(const void* first, const void* second) {
  return (Words)vcombine_s8(load<int8x8_t>(first), load<int8x8_t>(second));
}

// Turns two quads of four weight rows into both quads of the first two rows, and of the last two.
TSQ_INLINE void pair_quads(Words& first, Words& second) {
  const uint32x4_t a = (uint32x4_t)first, b = (uint32x4_t)second;
  first = (Words)vzip1q_u32(a, b);
  second = (Words)vzip2q_u32(a, b);
}

// Adds the 2x2 matrix of products of two input rows and two weight rows, each of eight bytes.
TSQ_INLINE Ints matrix_dot(Ints sum, Words weights, Words inputs) {
  return (Ints)vmmlaq_s32((int32x4_t)sum, (int8x16_t)inputs, (int8x16_t)weights);
}

// Turns the sums of two input rows into the two matrices that matrix_dot() adds to, or back.
TSQ_INLINE void swap_halves(Ints& first, Ints& second) {
  const int64x2_t a = (int64x2_t)first, b = (int64x2_t)second;
  first = (Ints)vzip1q_s64(a, b);
  second = (Ints)vzip2q_s64(a, b);
}
