#include "layout.h"

#include <algorithm>
#include <cmath>

#include "check.h"

namespace tsquant {

namespace {

// Keeps every index of a column in 32 bits and every byte count far from overflow.
constexpr int64_t kMaxSide = int64_t{1} << 28;

int scale_size(ScaleType type) {
  if (type == ScaleType::kFloat32) return 4;
  return type == ScaleType::kFloat16 || type == ScaleType::kBFloat16 ? 2 : 1;
}

// Levels that are small integers, such as those of FP4, can be multiplied as 5-bit codes are.
int operand_bits(const Layout& layout) {
  if (layout.element == Element::kInteger) return layout.bits;
  if (layout.level_factor == 0) return 0;
  const auto is_small = [&](float level) { return std::abs(level * layout.level_factor) <= 15; };
  return std::all_of(layout.levels, layout.levels + 16, is_small) ? 5 : 8;
}

// The weights of large channels get the smallest level, so the unit makes that one exact, and no
// other may lose more than half a percent.
float level_unit(const Layout& layout) {
  if (layout.element != Element::kLevels || layout.bits != 4 || layout.fits_int8()) return 0;
  float smallest = INFINITY, largest = 0;
  for (int i = 0; i < 16; ++i) {
    if (layout.levels[i] != 0) smallest = std::min(smallest, std::abs(layout.levels[i]));
    largest = std::max(largest, std::abs(layout.levels[i]));
  }
  const float unit = smallest / std::floor(smallest / largest * (kTwoDigitMiddle - 1));
  const auto survives = [unit](float level) {
    return std::abs(std::rint(level / unit) * unit - level) <= 0.005f * std::abs(level);
  };
  return std::all_of(layout.levels, layout.levels + 16, survives) ? unit : 0;
}

}  // namespace

Layout parse_layout(int64_t descriptor, int64_t rows, int64_t columns, const float* levels) {
  check(rows > 0 && rows <= kMaxSide && columns > 0 && columns <= kMaxSide,
        "each side of a weight must be between 1 and 2^28");
  const auto next = [&descriptor](int largest) {
    const int field = static_cast<int>(descriptor & 31);
    descriptor >>= 5;
    check(field <= largest, "the layout descriptor is not valid");
    return field;
  };

  Layout layout{};
  layout.rows = rows;
  layout.columns = columns;
  layout.element = static_cast<Element>(next(2));
  layout.bits = next(8);
  layout.group_size = 16 * next(16);
  layout.scale_type = static_cast<ScaleType>(next(8));
  layout.zero_point = static_cast<ZeroPoint>(next(2));
  layout.has_outer_scale = next(1);
  layout.level_factor = next(2);
  layout.activations = static_cast<Activations>(next(3));
  layout.backend = next(31);
  layout.super_shift = next(4);
  layout.is_rotated = next(1);
  layout.levels = levels;
  layout.zero_step = (5 << layout.bits) / 256.0f;

  const bool is_integer = layout.element == Element::kInteger;
  const bool has_levels = layout.element == Element::kLevels;
  const bool is_paired = layout.scale_type == ScaleType::kPaired;
  const int least_bits = is_integer ? 2 : has_levels ? 3 : 8, most_bits = has_levels ? 4 : 8;
  check(descriptor == 0 && least_bits <= layout.bits && layout.bits <= most_bits &&
            (is_integer || layout.zero_point == ZeroPoint::kNone) &&
            (has_levels || layout.level_factor == 0) &&
            (!is_paired || (layout.has_outer_scale && layout.zero_point == ZeroPoint::kFloat)) &&
            !(layout.is_nested() &&
              (layout.has_outer_scale || layout.zero_point == ZeroPoint::kInteger)),
        "the layout descriptor is not valid");
  check(has_levels == (levels != nullptr), "a table of levels goes with a format that has levels");

  layout.operand_bits = operand_bits(layout);
  layout.level_unit = level_unit(layout);
  layout.panels = ceil_div(rows, kPanelRows);
  layout.chunks = ceil_div(columns, kChunkColumns);
  if (layout.group_size == 0) layout.group_size = layout.chunks * kChunkColumns;
  layout.groups = ceil_div(columns, layout.group_size);
  layout.scale_size = scale_size(layout.scale_type);
  layout.zero_size = layout.zero_point == ZeroPoint::kFloat
                         ? layout.scale_size
                         : layout.zero_point == ZeroPoint::kInteger;

  if (is_paired || layout.scale_type == ScaleType::kNestedPair) layout.zero_size = 0;
  layout.super_groups = layout.is_nested() ? ceil_div(layout.groups, 1 << layout.super_shift) : 0;
  layout.outer_count = layout.has_outer_scale +
                       layout.super_groups * (layout.zero_point == ZeroPoint::kNone ? 1 : 2);
  layout.outer_size = is_paired || layout.is_nested() ? 2 : 4;

  layout.scales_at = layout.outer_count * kPanelRows * layout.outer_size;
  layout.zeros_at = layout.scales_at + layout.groups * kPanelRows * layout.scale_size;
  const int64_t zeros_end = layout.zeros_at + layout.groups * kPanelRows * layout.zero_size;
  layout.codes_at = ceil_div(zeros_end, kLineBytes) * kLineBytes;
  layout.panel_bytes = layout.codes_at + layout.chunks * layout.bits * kLineBytes;
  return layout;
}

}  // namespace tsquant
