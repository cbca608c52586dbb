// The SIMD wrappers that compute/ is written in, for any processor that GCC or Clang targets. The
// other vocabularies define the same names, which are documented here. See kernels.h for terms.
#pragma once

constexpr int kLanes = 4;
#include "types.h"

// The register tiles of the streamed path, and of the tiled path in integers and in floats.
constexpr TileShape kStreamTile{1, 4}, kInt8Tile{2, 4}, kFloatTile{2, 4};
// True if ByteDot takes 8-bit weights as signed. Narrower weights are unsigned in every vocabulary.
constexpr bool kSignedBytes = true;
// True if ByteDot adds products in 16 bits, which compute/headroom.h keeps from overflowing.
constexpr bool kHas16BitSums = false;
// A vocabulary defines TSQ_SHORT_DOT, TSQ_BF16_DOT or TSQ_MATRIX_DOT if it has instructions for
// Int16Math, BFloat16Math or MatrixMath, which are in compute/arithmetic.h.

TSQ_INLINE Floats splat(float value) { return Floats{value, value, value, value}; }
TSQ_INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
TSQ_INLINE Floats square_root(Floats value) {
  for (int i = 0; i < kLanes; ++i) value[i] = __builtin_sqrtf(value[i]);
  return value;
}
// Rounds to the nearest integer, ties to even, for magnitudes below 2^22.
TSQ_INLINE Ints round_to_int(Floats value) { return (Ints)(value + 0x1.8p23f) - 0x4b400000; }

template <class Vector>
TSQ_INLINE auto sum_lanes(Vector value) {
  return value[0] + value[1] + value[2] + value[3];
}
TSQ_INLINE int32_t max_lane(Ints value) {
  return most(most(value[0], value[1]), most(value[2], value[3]));
}

// Returns every second lane of `low` and then of `high`, from lane kFirst on.
template <int kFirst>
TSQ_INLINE Ints alternate_lanes(Ints low, Ints high) {
  return Ints{low[kFirst], low[kFirst + 2], high[kFirst], high[kFirst + 2]};
}

// Loads widen kLanes values to 32 bits, and stores narrow them.
typedef uint8_t NarrowBytes __attribute__((vector_size(kLanes)));
TSQ_INLINE Words load_bytes(const void* from) {
  return __builtin_convertvector(load<NarrowBytes>(from), Words);
}
TSQ_INLINE Ints load_signed_bytes(const void* from) { return (Ints)(load_bytes(from) << 24) >> 24; }
TSQ_INLINE Words load_shorts(const void* from) {
  return __builtin_convertvector(load<NarrowWords>(from), Words);
}
TSQ_INLINE void store_bytes(void* to, Ints value) {
  store(to, __builtin_convertvector(value, NarrowBytes));
}

TSQ_INLINE Floats load_float16(const void* from) {
  const Words half = load_shorts(from), magnitude = half & 0x7fff;
  const Words subnormal = (Words)(__builtin_convertvector((Ints)magnitude, Floats) * 0x1p-24f);
  const Words normal = (magnitude << 13) + (112 << 23);
  const Words bits = magnitude < 0x400    ? subnormal
                     : magnitude < 0x7c00 ? normal
                                          : normal | 0x7f800000;
  return (Floats)(bits | (half & 0x8000) << 16);
}

TSQ_INLINE void store_float16(void* to, Floats value) {
  const Words magnitude = (Words)value & 0x7fffffff;
  const Words subnormal = (Words)((Floats)magnitude + 0.5f) - 0x3f000000;
  const Words normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const Words beyond = magnitude > 0x7f800000 ? Words{} + 0x7e00 : Words{} + 0x7c00;
  const Words half = magnitude < (113 << 23)   ? subnormal
                     : magnitude < (143 << 23) ? normal
                                               : beyond;
  store(to, __builtin_convertvector(half | ((Words)value >> 16 & 0x8000), NarrowWords));
}

template <int kByte>
TSQ_INLINE Words byte_of(Words word) {
  return word >> 8 * kByte & 255;
}

// Replaces every byte, which is below 16, by its entry.
struct ByteTable {
  uint8_t entries[16];
  TSQ_INLINE explicit ByteTable(const uint8_t* from) {
    __builtin_memcpy(entries, from, sizeof entries);
  }
  Words operator[](Words indices) const {
    uint8_t bytes[sizeof indices];
    store(bytes, indices);
    for (uint8_t& byte : bytes) byte = entries[byte];
    return load<Words>(bytes);
  }
};

// Replaces every lane by the entry that its low four bits name.
struct FloatTable {
  float entries[16];
  TSQ_INLINE explicit FloatTable(const float* from) {
    __builtin_memcpy(entries, from, sizeof entries);
  }
  TSQ_INLINE Floats operator[](Words indices) const {
    indices &= 15;
    return Floats{entries[indices[0]], entries[indices[1]], entries[indices[2]],
                  entries[indices[3]]};
  }
};

// Adds in each lane the dot product of four weights and four int8 inputs. With kSumsShorts, which
// needs kHas16BitSums, a lane holds two 16-bit sums until finish(): one for the first two columns
// of each quad, and one for the last two.
template <bool kSumsShorts>
struct ByteDot {
  typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));

  TSQ_INLINE static Shorts odd_bytes(Words word) { return (Shorts)word >> 8; }
  TSQ_INLINE static Ints add(Ints sum, Words weights, Words inputs) {
    const Words pairs = (Words)(odd_bytes(weights) * odd_bytes(inputs) +
                                odd_bytes(weights << 8) * odd_bytes(inputs << 8));
    return sum + ((Ints)pairs >> 16) + ((Ints)(pairs << 16) >> 16);
  }
  TSQ_INLINE static Ints finish(Ints sum) { return sum; }
};

// Adds the products of the two int16 values in each lane.
TSQ_INLINE Ints short_dot(Ints sum, Words weights, Words inputs) {
  return sum + ((Ints)(weights << 16) >> 16) * ((Ints)(inputs << 16) >> 16) +
         ((Ints)weights >> 16) * ((Ints)inputs >> 16);
}
