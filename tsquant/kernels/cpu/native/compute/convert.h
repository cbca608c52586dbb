// Conversions between float32 and the narrower float types, and small helpers on vectors.
#pragma once

constexpr int kVectorBytes = 4 * kLanes;
constexpr int kPanelVectors = kPanelRows / kLanes;
constexpr int kChunkVectors = kChunkColumns / kLanes;

enum Cache { kSecondLevel = 2, kFirstLevel = 3 };  // As `__builtin_prefetch` numbers them.

template <Cache kCache, int kLines = 1>
TSQ_INLINE void prefetch(uintptr_t address) {
  unroll<kLines>([&](auto line) TSQ_LAMBDA {
    __builtin_prefetch(reinterpret_cast<const void*>(address + line * kLineBytes), 0, kCache);
  });
}

template <class Vector>
TSQ_INLINE Floats to_floats(Vector integers) {
  return __builtin_convertvector((Ints)integers, Floats);
}

// Returns the bits of |value|. As integers they order like the floats, with NaN above infinity.
TSQ_INLINE Ints magnitude_bits(Floats value) { return (Ints)value & 0x7fffffff; }

template <class Vector>
TSQ_INLINE Vector larger(Vector a, Vector b) {
  return a > b ? a : b;
}

template <class Vector>
TSQ_INLINE Vector smaller(Vector a, Vector b) {
  return a < b ? a : b;
}

TSQ_INLINE Floats load_bfloat16(const void* from) { return (Floats)(load_shorts(from) << 16); }

TSQ_INLINE void store_bfloat16(void* to, Floats value) {
  const Words bits = (Words)value, rounded = bits + 0x7fff + (bits >> 16 & 1);
  store(to,
        __builtin_convertvector((value == value ? rounded : bits | 0x400000) >> 16, NarrowWords));
}

// Moving the bits of the e4m3 code in each lane's top byte gives its value / kE4M3Factor.
constexpr float kE4M3Factor = 0x1p120f;
TSQ_INLINE Floats shift_e4m3(Words top_byte) {
  return (Floats)((Words)((Ints)top_byte >> 4) & 0x87f00000);
}

// Rounds magnitudes up to 448 to the nearest e4m3 value. Adding 2^20 times the leading power of two
// pushes all but three mantissa bits out.
TSQ_INLINE Floats round_to_e4m3(Floats value) {
  const Ints exponent = larger((Ints)value & 0x7f800000, Ints{} + (121 << 23));
  const Floats shifter = (Floats)((Words)exponent + (20 << 23) + (1 << 22));
  return value + shifter - shifter;
}

TSQ_INLINE Floats load_floats(const void* from, FloatType type) {
  if (type == FloatType::kFloat32) return load<Floats>(from);
  return type == FloatType::kBFloat16 ? load_bfloat16(from) : load_float16(from);
}

TSQ_INLINE void store_floats(void* to, FloatType type, Floats value) {
  if (type == FloatType::kFloat32) return store(to, value);
  type == FloatType::kBFloat16 ? store_bfloat16(to, value) : store_float16(to, value);
}

// Calls body(type) with a constant, so that a loop within it does not branch on the type.
template <class Body>
TSQ_INLINE void with_type(FloatType type, Body body) {
  if (type == FloatType::kFloat32) return body(FloatType::kFloat32);
  type == FloatType::kBFloat16 ? body(FloatType::kBFloat16) : body(FloatType::kFloat16);
}

// Reads `count` values and fills up with zeros to `padded`, a multiple of kLanes.
inline void read_row(const uint8_t* from, FloatType type, int64_t count, float* to,
                     int64_t padded) {
  const int size = size_of(type);
  int64_t i = 0;
  with_type(type, [&](FloatType known) TSQ_LAMBDA {
    for (; i + kLanes <= count; i += kLanes)
      store(to + i, load_floats(from + i * size_of(known), known));
  });
  for (; i < padded; i += kLanes) {
    uint8_t tail[kVectorBytes] = {};
    if (i < count) __builtin_memcpy(tail, from + i * size, (count - i) * size);
    store(to + i, load_floats(tail, type));
  }
}

// Writes `count` values from a buffer that holds whole vectors.
TSQ_INLINE void write_row(const float* from, int64_t count, uint8_t* to, FloatType type) {
  const int size = size_of(type);
  int64_t i = 0;
  with_type(type, [&](FloatType known) TSQ_LAMBDA {
    for (; i + kLanes <= count; i += kLanes)
      store_floats(to + i * size_of(known), known, load<Floats>(from + i));
  });
  if (i < count) {
    uint8_t tail[kVectorBytes];
    store_floats(tail, type, load<Floats>(from + i));
    __builtin_memcpy(to + i * size, tail, (count - i) * size);
  }
}

// Returns the largest absolute value, or NaN if any value is NaN.
TSQ_INLINE float largest_magnitude(const float* values, int64_t count) {
  Ints peak{};
  for (int64_t i = 0; i < count; i += kLanes)
    peak = larger(peak, magnitude_bits(load<Floats>(values + i)));
  const int32_t bits = max_lane(peak);
  return load<float>(&bits);
}

// Returns values / step, clamped to +-limit. A step that is zero, infinite or NaN gives finite
// results, and the later multiplication by the step carries a NaN to the output.
TSQ_INLINE Floats in_steps(Floats values, float step, float limit) {
  if (!(step > 0)) return Floats{};
  return smaller(larger(values / step, splat(-limit)), splat(limit));
}
