// Reads the codes, scales and zero points of kLanes neighbouring weight rows. These give one vector
// of output columns, hence the name ColumnVector. See kernels.h for terms.
#pragma once

// Reads scales of the types that are neither float16, paired nor nested.
TSQ_INLINE Floats load_scales(const uint8_t* from, ScaleType type) {
  if (type == ScaleType::kInt8) return to_floats(load_signed_bytes(from));
  if (type == ScaleType::kE8M0) return (Floats)larger(load_bytes(from) << 23, Words{} + (1 << 22));
  if (type == ScaleType::kE4M3) return shift_e4m3(load_bytes(from) << 24) * kE4M3Factor;
  if (type == ScaleType::kBFloat16) return load_bfloat16(from);
  return load<Floats>(from);
}

struct ColumnVector {
  const uint8_t *codes, *scales, *zeros, *factors;
  Floats outer_scale;

  ColumnVector() = default;
  TSQ_INLINE ColumnVector(const Layout& layout, const uint8_t* panel, int lane)
      : codes(panel + layout.codes_at + 4 * lane),
        scales(panel + layout.scales_at + layout.scale_size * lane),
        zeros(panel + layout.zeros_at + layout.zero_size * lane),
        factors(panel + 2 * lane),
        outer_scale(!layout.has_outer_scale  ? splat(1)
                    : layout.outer_size == 2 ? load_bfloat16(panel + 2 * lane)
                                             : load<Floats>(panel + 4 * lane)) {}

  // Returns vector `index` of the tile at `first_panel`. Past the end, the last panel repeats.
  TSQ_INLINE static ColumnVector in_tile(const Product& product, int64_t first_panel, int index) {
    const Layout& layout = product.layout;
    const int64_t panel = least(first_panel + index / kPanelVectors, layout.panels - 1);
    return {layout, product.packed + panel * layout.panel_bytes, index % kPanelVectors * kLanes};
  }

  // A byte of paired scales gives a scale, and the value of the middle code in units of that scale.
  TSQ_INLINE Floats paired_scale(int64_t group) const {
    return to_floats((load_bytes(scales + group * kPanelRows) & 15) + 4) * outer_scale;
  }
  TSQ_INLINE Floats paired_middle(const Layout& layout, int64_t group) const {
    return fma(to_floats(load_bytes(scales + group * kPanelRows) >> 4), splat(layout.zero_step),
               splat(0.5f - 7.5f * layout.zero_step));
  }

  // Returns the group's scale, or with kIsZero its float zero point.
  template <bool kIsZero>
  TSQ_INLINE Floats group_value(const Layout& layout, int64_t group) const {
    const ScaleType type = layout.scale_type;
    const uint8_t* values = kIsZero ? zeros : scales;
    if (__builtin_expect(type == ScaleType::kFloat16, true))
      return load_float16(values + group * kPanelRows * 2) * outer_scale;
    if (__builtin_expect(type == ScaleType::kPaired, true)) {
      if constexpr (!kIsZero) return paired_scale(group);
      return paired_scale(group) * (paired_middle(layout, group) - splat(1 << (layout.bits - 1)));
    }
    if (!layout.is_nested())
      return load_scales(values + group * kPanelRows * layout.scale_size, type) * outer_scale;
    const int64_t index = (group >> layout.super_shift) + (kIsZero ? layout.super_groups : 0);
    const Floats factor = load_float16(factors + index * kPanelRows * 2);
    if (__builtin_expect(type == ScaleType::kNested, true))
      return to_floats(load_signed_bytes(values + group * kPanelRows)) * factor;
    const Words pair = load_bytes(scales + group * kPanelRows);
    return to_floats(kIsZero ? pair >> 4 : pair & 15) * factor;
  }
  TSQ_INLINE Floats scale(const Layout& layout, int64_t group) const {
    return group_value<false>(layout, group);
  }
  TSQ_INLINE Floats float_zero(const Layout& layout, int64_t group) const {
    return group_value<true>(layout, group);
  }
  TSQ_INLINE Floats integer_zero(int64_t group) const {
    return to_floats(load_bytes(zeros + group * kPanelRows));
  }

  // Returns what the zero point adds to each weight, relative to a symmetric reading of its code.
  TSQ_INLINE Floats offset(const Layout& layout, int64_t group, Floats scale) const {
    if (layout.scale_type == ScaleType::kPaired) return scale * paired_middle(layout, group);
    const Floats middle = splat(1 << (layout.bits - 1));
    if (layout.zero_point == ZeroPoint::kInteger) return scale * (middle - integer_zero(group));
    return fma(scale, middle, float_zero(layout, group));
  }
};

// Dequantizes a chunk, rounding exactly as the format defines, and calls emit(quad, weights[4]) for
// each of its quads.
template <class Decoder, class Emit>
TSQ_INLINE void for_each_quad(const Layout& layout, const Decoder& decoder,
                              const ColumnVector& column, int64_t chunk, Emit emit) {
  const uint8_t* codes = column.codes + chunk * Decoder::kBits * kLineBytes;
  constexpr bool is_integer = std::is_same_v<Decoder, IntegerDecoder<Decoder::kBits>>;
  Floats scale, zero, offset;
  unroll<8>([&](auto quad) TSQ_LAMBDA {
    if (quad == 0 || (quad == 4 && layout.splits_chunks())) {
      const int64_t group = layout.group_of(chunk * kChunkColumns + 4 * quad);
      const bool has_offset = is_integer && layout.zero_point == ZeroPoint::kFloat;
      scale = column.scale(layout, group);
      zero = is_integer && layout.zero_point == ZeroPoint::kInteger
                 ? column.integer_zero(group)
                 : splat(has_offset ? 0 : 1 << (Decoder::kBits - 1));
      offset = has_offset ? column.float_zero(layout, group) : splat(-0.0f);
    }
    Floats weights[4];
    unroll<4>([&](auto index) TSQ_LAMBDA {
      Floats value = decoder.template value<value_of<decltype(quad)>, index>(codes);
      if constexpr (std::is_same_v<Decoder, E4M3Decoder>) value *= kE4M3Factor;
      weights[index] = is_integer ? (value - zero) * scale + offset : value * scale;
    });
    emit(quad, weights);
  });
}
