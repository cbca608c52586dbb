// Weights of random bytes in the stored layout, decoded as docs/reference/checkpoint.md says.
#pragma once

#include "numbers.h"

namespace {

struct Weight {
  Layout layout;
  Numbers codes, scales, zeros, outer;
  std::vector<float> column_scales;
  std::vector<int32_t> permutation;

  explicit Weight(const Layout& layout)
      : layout(layout),
        codes(layout.rows * ceil_div(layout.columns * layout.bits, 8), 1),
        scales(layout.rows * layout.groups, layout.scale_size),
        zeros(layout.rows * layout.groups, layout.zero_size),
        outer(layout.rows * layout.outer_count, layout.outer_size) {
    const auto random_scale = [&]() -> uint32_t {
      if (layout.scale_type == ScaleType::kE8M0) return 124 + pick(4);
      if (layout.scale_type >= ScaleType::kInt8) return pick(256);
      return kScales[static_cast<int>(layout.scale_type)].random_code();
    };
    codes.fill([&] {
      const int code = pick(256);
      return code - (layout.element == Element::kE4M3 && code % 128 == 127);  // Not NaN.
    });
    scales.fill(random_scale);
    zeros.fill([&] {
      return layout.zero_point == ZeroPoint::kFloat ? random_scale() : pick(1 << layout.bits);
    });
    // Small enough that no output overflows float16.
    outer.fill([&] {
      if (layout.scale_type == ScaleType::kPaired) return kFloats[1].random_code() - (6 << 7);
      return layout.is_nested() ? kScales[0].random_code() - (6 << 10)
                                : kFloats[0].random_code() - (6 << 23);
    });
    if (pick(2))
      for (int64_t i = 0; i < layout.columns; ++i) column_scales.push_back((pick(5) + 4) / 8.0f);
    if (pick(2)) {
      for (int64_t i = 0; i < layout.columns; ++i) permutation.push_back(i);
      std::shuffle(permutation.begin(), permutation.end(), generator);
    }
  }

  Components components() {
    return {codes.bytes.data(), scales.bytes.data(), zeros.bytes.data(), outer.bytes.data()};
  }
  ColumnMap column_map() const {
    return {column_scales.empty() ? nullptr : column_scales.data(),
            permutation.empty() ? nullptr : permutation.data()};
  }
  double scale_value(uint32_t code, int64_t row) const {
    const double factor = layout.has_outer_scale ? kFloats[0].value(outer[row]) : 1;
    if (layout.scale_type == ScaleType::kE8M0) return std::ldexp(factor, code - 127);
    if (layout.scale_type == ScaleType::kInt8) return factor * static_cast<int8_t>(code);
    return factor * kScales[static_cast<int>(layout.scale_type)].value(code);
  }
  double group_value(int64_t row, int64_t group, bool is_zero) const {
    if (layout.scale_type == ScaleType::kPaired) {
      const uint32_t pair = scales[row * layout.groups + group];
      const double scale = (pair % 16 + 4) * kFloats[1].value(outer[row]), codes = 1 << layout.bits;
      return is_zero ? scale * ((pair / 16 - 7.5) * codes * 5 / 256 - (codes - 1) / 2) : scale;
    }
    const bool is_pair = layout.scale_type == ScaleType::kNestedPair;
    const uint32_t code = (is_zero && !is_pair ? zeros : scales)[row * layout.groups + group];
    if (!layout.is_nested()) return scale_value(code, row);
    const int64_t index = is_zero * layout.super_groups + (group >> layout.super_shift);
    const int integer = !is_pair ? static_cast<int8_t>(code) : is_zero ? code >> 4 : code & 15;
    return integer * kScales[0].value(outer[row * layout.outer_count + index]);
  }
  double at(int64_t row, int64_t column) const {
    const int64_t first = column - column % 16;
    if (!layout.is_rotated || first + 16 > layout.columns) return stored_at(row, column);
    double sum = 0;
    for (int i = 0; i < 16; ++i)
      sum += stored_at(row, first + i) * (__builtin_parity(i & column) ? -0.25 : 0.25);
    return sum;
  }
  double stored_at(int64_t row, int64_t column) const {
    const int64_t first_bit = row * ceil_div(layout.columns * layout.bits, 8) * 8;
    int code = 0;
    for (int bit = 0; bit < layout.bits; ++bit) {
      const int64_t position = first_bit + column * layout.bits + bit;
      code |= (codes[position / 8] >> position % 8 & 1) << bit;
    }
    const int64_t group = column / layout.group_size;
    const double scale = group_value(row, group, false);
    if (layout.element == Element::kLevels) return layout.levels[code] * scale;
    if (layout.element == Element::kE4M3) return kScales[3].value(code) * scale;
    if (layout.zero_point == ZeroPoint::kFloat) return code * scale + group_value(row, group, true);
    const int zero = layout.zero_size ? zeros[row * layout.groups + group] : 1 << (layout.bits - 1);
    return (code - zero) * scale;
  }
};

template <int kCount>
int64_t descriptor_of(const int (&fields)[kCount]) {
  int64_t descriptor = 0;
  for (int i = kCount - 1; i >= 0; --i) descriptor = descriptor << 5 | fields[i];
  return descriptor;
}

Layout random_layout(int backend, float (&levels)[16]) {
  const int element = std::max(pick(5) - 2, 0), scale_type = pick(8);
  const bool is_nested = scale_type > 5;
  const int fields[] = {element,
                        element == 1 ? 3 + pick(2)
                        : element    ? 8
                                     : 2 + pick(7),
                        pick(2) ? pick(4) : pick(17),
                        scale_type + is_nested,  // This skips paired scales.
                        element     ? 0
                        : is_nested ? 2 * pick(2)
                                    : pick(3),
                        !is_nested && (scale_type == 5 || pick(2)),
                        element == 1 ? pick(3) : 0,
                        pick(4),
                        backend,
                        pick(5)};
  const int reach = pick(3) ? 128 : 15;
  for (float& level : levels) level = (pick(2 * reach) - reach) / (fields[6] ?: 7.0f);
  return parse_layout(descriptor_of(fields), 1 + pick(90), 1 + pick(pick(4) ? 200 : 1500),
                      element == 1 ? levels : nullptr);
}

// Paired scales, mostly with a rotation.
Layout random_paired_layout(int backend) {
  const int fields[] = {0, 2 + pick(7), pick(5), 6, 2, 1, 0, pick(4), backend, 0, pick(4) > 0};
  return parse_layout(descriptor_of(fields), 64 + pick(30), 1 + pick(300), nullptr);
}

}  // namespace
