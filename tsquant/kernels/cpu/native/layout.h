// The packed layout of a weight, which all instruction sets share. See kernels.h for terms.
//
// A panel holds [outer scales][scales][zero points][codes], each part interleaved so that one
// vector load serves neighbouring rows. An outer scale multiplies all scales of a row. It is a
// float32, or with paired scales a bfloat16. With nested scales, the outer scales are the float16
// factors of each super-group: first those of the scales, then those of the zero points. A chunk of
// codes takes `bits` lines of 64 bytes, and a line has a 32-bit word for each row.
#pragma once

#include <cstdint>

// Files built for different instruction sets share these headers. Forced inlining keeps the linker
// from handing one file's AVX-512 copy of a function to another.
#define TSQ_INLINE inline __attribute__((always_inline))

namespace tsquant {

constexpr int kPanelRows = 16;
constexpr int kChunkColumns = 32;
constexpr int kLineBytes = 64;
constexpr int kRotationColumns = 16;
constexpr int kTwoDigitMiddle = 1 << 10;  // The bias of a level that is rounded to 11 bits.

// kernels/cpu/descriptor.py lists these in the same order. A nested scale is an int8. A paired
// scale and a nested pair are a byte that has a scale in its low half and a zero point in its high.
enum class Element { kInteger, kLevels, kE4M3 };
enum class ScaleType {
  kFloat16,
  kBFloat16,
  kFloat32,
  kE4M3,
  kE8M0,
  kInt8,
  kPaired,
  kNested,
  kNestedPair
};
enum class ZeroPoint { kNone, kInteger, kFloat };
enum class Activations { kAuto, kFloat, kInt8, kFp8 };

enum class FloatType { kFloat32, kBFloat16, kFloat16 };

// Returns a / b for a >= 0 and b > 0. A 64-bit division takes older Xeons as long as a small tile.
TSQ_INLINE constexpr int64_t floor_div(int64_t a, int64_t b) {
  if (__builtin_constant_p(b)) return a / b;
  if ((b & (b - 1)) == 0) return a >> __builtin_ctzll(b);
  return (a | b) >> 32 ? a / b : static_cast<uint32_t>(a) / static_cast<uint32_t>(b);
}
TSQ_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return floor_div(a + b - 1, b); }
TSQ_INLINE constexpr int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
TSQ_INLINE constexpr int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
TSQ_INLINE constexpr int size_of(FloatType type) { return type == FloatType::kFloat32 ? 4 : 2; }

struct Layout {
  int64_t rows, columns;
  Element element;
  int bits;
  int64_t group_size;
  ScaleType scale_type;
  ZeroPoint zero_point;
  bool has_outer_scale;
  int level_factor;  // Turns every level into an int8 value; 0 if no factor does.
  Activations activations;
  int backend;          // The index of the first backend to try.
  const float* levels;  // A table of 16, or null. 3-bit codes use the first 8.
  bool is_rotated;
  float zero_step;  // The codes between two zero points of paired scales.

  int operand_bits;  // The width of an element as an integer; 0 if it does not fit int8.
  float level_unit;  // The step of other levels as 11-bit integers; 0 if that is too coarse.
  int64_t panels, chunks, groups, super_groups, outer_count;
  int super_shift;  // A super-group has 2^super_shift groups.
  int scale_size, zero_size, outer_size;
  int64_t scales_at, zeros_at, codes_at, panel_bytes;

  TSQ_INLINE bool is_nested() const { return scale_type >= ScaleType::kNested; }
  TSQ_INLINE bool fits_int8() const { return operand_bits != 0; }
  // True if products may round their input to digits, for which they need the columns' energies.
  TSQ_INLINE bool needs_energies() const {
    return activations == Activations::kAuto && element != Element::kE4M3;
  }
  TSQ_INLINE int64_t padded_columns() const { return chunks * kChunkColumns; }
  // True if a group can end in the middle of a chunk, whose halves then have different scales.
  TSQ_INLINE bool splits_chunks() const { return group_size % kChunkColumns != 0; }
  TSQ_INLINE int64_t group_of(int64_t column) const {
    return least(floor_div(column, group_size), groups - 1);
  }
};

// Unpacks a descriptor from descriptor.py. Throws std::invalid_argument if no kernel can run it.
Layout parse_layout(int64_t descriptor, int64_t rows, int64_t columns, const float* levels);

// The place of one bit plane of a quad. A code is split into planes of 8, 4, 2 and 1 bits, so that
// no field crosses a byte. A quad's columns sit in the four bytes of one word, ready for a
// dot-product instruction.
struct PlaneField {
  int line;      // The index of the line within the chunk.
  int shift;     // The field's lowest bit within each byte.
  int position;  // The field's lowest bit within the code.
};

TSQ_INLINE constexpr PlaneField plane_field(int bits, int width, int quad) {
  const int wider_bits = bits & ~(2 * width - 1);
  return {wider_bits + quad * width / 8, quad * width % 8, wider_bits};
}

}  // namespace tsquant
