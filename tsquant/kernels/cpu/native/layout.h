// The packed form of a weight, which is the same for every instruction set.
//
// Sixteen output rows form a panel: [outer scales][scales][zero points][codes], each part
// interleaved so that one vector load serves neighbouring rows. Codes come in chunks of 32 columns.
// A chunk takes `bits` lines of 64 bytes, and a line holds one 32-bit word for each row.
#pragma once

#include <cstdint>

// Files built for different instruction sets share these headers. Forced inlining keeps the linker
// from handing one file's AVX-512 copy of a function to another.
#define TSQ_INLINE inline __attribute__((always_inline))

namespace tsquant {

constexpr int kPanelRows = 16;
constexpr int kChunkColumns = 32;
constexpr int kLineBytes = 64;

// kernels/cpu/descriptor.py lists these in the same order.
enum class Element { kInteger, kLevels, kE4M3 };
enum class ScaleType { kFloat16, kBFloat16, kFloat32, kE4M3, kE8M0, kInt8 };
enum class ZeroPoint { kNone, kInteger, kFloat };
enum class Activations { kAuto, kFloat, kInt8, kFp8 };

enum class FloatType { kFloat32, kBFloat16, kFloat16 };

TSQ_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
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
  int backend;          // The first one to try.
  const float* levels;  // Sixteen, of which narrower codes use the first. Null if there are none.

  int64_t panels, chunks, groups;
  int scale_size, zero_size;
  int64_t scales_at, zeros_at, codes_at, panel_bytes;

  TSQ_INLINE bool fits_int8() const { return element == Element::kInteger || level_factor != 0; }
  // Whether products may round their input in chunks, for which they need the columns' energies.
  TSQ_INLINE bool needs_energies() const {
    return activations == Activations::kAuto && element != Element::kE4M3;
  }
  TSQ_INLINE int64_t padded_columns() const { return chunks * kChunkColumns; }
  TSQ_INLINE bool has_byte_operands() const { return element != Element::kInteger || bits == 8; }
  // Whether a group can end in the middle of a chunk.
  TSQ_INLINE bool splits_chunks() const { return group_size % kChunkColumns != 0; }
  TSQ_INLINE int64_t group_of(int64_t column) const {
    return least(column / group_size, groups - 1);
  }
};

// Throws std::invalid_argument unless the arguments describe a weight that the kernels can run.
Layout parse_layout(int64_t descriptor, int64_t rows, int64_t columns, const float* levels);

// A code is split into planes of 8, 4, 2 and 1 bits, so that no field crosses a byte. A quad is
// four neighbouring columns: they sit in the four bytes of one word, ready for a dot-product
// instruction.
struct PlaneField {
  int line;      // Within the chunk.
  int shift;     // Of the field within each byte.
  int position;  // Of the field within the code.
};

TSQ_INLINE constexpr PlaneField plane_field(int bits, int width, int quad) {
  const int wider_bits = bits & ~(2 * width - 1);
  return {wider_bits + quad * width / 8, quad * width % 8, wider_bits};
}

}  // namespace tsquant
