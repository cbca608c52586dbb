// The SIMD wrappers for Arm NEON with the dot-product extension. portable.h documents them.
#pragma once

constexpr int kLanes = 4;
#include "types.h"

constexpr TileShape kStreamTile{2, 4}, kFloatTile{6, 4};
#ifdef TSQ_MATRIX_DOT
constexpr TileShape kInt8Tile{4, 4};
#else
constexpr TileShape kInt8Tile{3, 4};
#endif
constexpr bool kSignedBytes = true, kHas16BitSums = false;

TSQ_INLINE Floats splat(float value) { return (Floats)vdupq_n_f32(value); }
TSQ_INLINE Floats fma(Floats a, Floats b, Floats c) {
  return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}
TSQ_INLINE Floats square_root(Floats value) { return (Floats)vsqrtq_f32((float32x4_t)value); }
TSQ_INLINE Ints round_to_int(Floats value) { return (Ints)vcvtnq_s32_f32((float32x4_t)value); }
TSQ_INLINE int32_t sum_lanes(Ints value) { return vaddvq_s32((int32x4_t)value); }
TSQ_INLINE float sum_lanes(Floats value) { return vaddvq_f32((float32x4_t)value); }
TSQ_INLINE int32_t max_lane(Ints value) { return vmaxvq_s32((int32x4_t)value); }
template <int kFirst>
TSQ_INLINE Ints alternate_lanes(Ints low, Ints high) {
  const int32x4_t a = (int32x4_t)low, b = (int32x4_t)high;
  return (Ints)(kFirst ? vuzp2q_s32(a, b) : vuzp1q_s32(a, b));
}

TSQ_INLINE Words load_bytes(const void* from) {
  return (Words)vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load<uint32_t>(from)))));
}
TSQ_INLINE Ints load_signed_bytes(const void* from) {
  return (Ints)vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(from)))));
}
TSQ_INLINE Words load_shorts(const void* from) { return (Words)vmovl_u16(load<uint16x4_t>(from)); }
TSQ_INLINE Floats load_float16(const void* from) {
  return (Floats)vcvt_f32_f16(load<float16x4_t>(from));
}
TSQ_INLINE void store_bytes(void* to, Ints value) {
  const int16x4_t shorts = vmovn_s32((int32x4_t)value);
  store(to, vget_lane_u32(vreinterpret_u32_s8(vmovn_s16(vcombine_s16(shorts, shorts))), 0));
}
TSQ_INLINE void store_float16(void* to, Floats value) {
  store(to, vcvt_f16_f32((float32x4_t)value));
}

template <int kByte>
TSQ_INLINE Words byte_of(Words word) {
  return word >> 8 * kByte & 255;
}

struct ByteTable {
  uint8x16_t entries;
  TSQ_INLINE explicit ByteTable(const uint8_t* from) : entries(vld1q_u8(from)) {}
  TSQ_INLINE Words operator[](Words indices) const {
    return (Words)vqtbl1q_u8(entries, (uint8x16_t)indices);
  }
};

struct FloatTable {
  uint8x16x4_t entries;
  TSQ_INLINE explicit FloatTable(const float* from) : entries(load<uint8x16x4_t>(from)) {}
  TSQ_INLINE Floats operator[](Words indices) const {
    return (Floats)vqtbl4q_u8(entries, (uint8x16_t)((indices & 15) * 0x04040404 + 0x03020100));
  }
};

template <bool>
struct ByteDot {
  TSQ_INLINE static Ints add(Ints sum, Words weights, Words inputs) {
    return (Ints)vdotq_s32((int32x4_t)sum, (int8x16_t)weights, (int8x16_t)inputs);
  }
  TSQ_INLINE static Ints finish(Ints sum) { return sum; }
};

TSQ_INLINE Ints short_dot(Ints sum, Words weights, Words inputs) {
  const int16x8_t a = (int16x8_t)weights, b = (int16x8_t)inputs;
  return sum + (Ints)vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
}
