// Decoders turn a chunk's codes into the micro-kernel's weight operands. See kernels.h for terms.
//
// bytes() returns a quad for integer arithmetic, and value() one column as floats, both unscaled.
// They may exceed the true value by operand_bias(), which Block::initial cancels.
#pragma once

// Returns the four codes of a quad, one in each byte.
template <int kBits, int kQuad>
TSQ_INLINE Words quad_codes(const uint8_t* chunk) {
  Words codes{};
  unroll<4>([&](auto plane) TSQ_LAMBDA {
    constexpr int width = 8 >> plane;
    if constexpr (kBits & width) {
      constexpr PlaneField field = plane_field(kBits, width, kQuad);
      constexpr uint32_t mask = (((1u << width) - 1) << field.position) * 0x01010101u;
      const Words line = load<Words>(chunk + field.line * kLineBytes);
      if constexpr (field.shift >= field.position)
        codes |= line >> (field.shift - field.position) & mask;
      else
        codes |= line << (field.position - field.shift) & mask;
    }
  });
  return codes;
}

// Returns one column's 4-bit code in the low bits of each lane. The higher bits are not cleared.
template <int kQuad, int kColumn>
TSQ_INLINE Words unmasked_nibble(const uint8_t* chunk) {
  constexpr PlaneField field = plane_field(4, 4, kQuad);
  return load<Words>(chunk + field.line * kLineBytes) >> (8 * kColumn + field.shift);
}

// Returns the constant by which a decoder's operands exceed the values that the codes stand for.
TSQ_INLINE int operand_bias(const Layout& layout, Math math) {
  if (math != Math::kInt8) return layout.element == Element::kInteger ? 1 << (layout.bits - 1) : 0;
  if (!layout.fits_int8()) return kTwoDigitMiddle;
  return layout.operand_bits == 8 && kSignedBytes ? 0 : 1 << (layout.operand_bits - 1);
}

template <int kCodeBits>
struct IntegerDecoder {
  static constexpr int kBits = kCodeBits;
  // The range that Layout::operand_bits can have with this decoder.
  static constexpr int kLeastOperandBits = kBits, kMostOperandBits = kBits;
  static constexpr bool kFitsInt8 = true;

  TSQ_INLINE explicit IntegerDecoder(const Layout&) {}
  template <int kQuad>
  TSQ_INLINE Words bytes(const uint8_t* chunk) const {
    return quad_codes<kBits, kQuad>(chunk) ^ (kBits == 8 && kSignedBytes ? 0x80808080 : 0);
  }
  template <int kQuad, int kColumn>
  TSQ_INLINE Floats value(const uint8_t* chunk) const {
    return to_floats(byte_of<kColumn>(quad_codes<kBits, kQuad>(chunk)));
  }
};

template <int kCodeBits>
struct LevelDecoder {
  static constexpr int kBits = kCodeBits, kLeastOperandBits = 5, kMostOperandBits = 8;
  static constexpr bool kFitsInt8 = true;
  FloatTable levels;
  ByteTable operands;

  TSQ_INLINE static ByteTable operand_table(const Layout& layout) {
    uint8_t table[16];
    for (int i = 0; i < 16; i += kLanes) {
      const Floats level =
          load<Floats>(layout.levels + i) * static_cast<float>(layout.level_factor);
      const Ints entries = round_to_int(smaller(larger(level, splat(-128)), splat(127)));
      const Words biased = (Words)(entries + operand_bias(layout, Math::kInt8));
      store_bytes(table + i, (Ints)(biased << 24) >> 24);
    }
    return ByteTable(table);
  }
  TSQ_INLINE explicit LevelDecoder(const Layout& layout)
      : levels(layout.levels), operands(operand_table(layout)) {}
  template <int kQuad>
  TSQ_INLINE Words bytes(const uint8_t* chunk) const {
    return operands[quad_codes<kBits, kQuad>(chunk)];
  }
  template <int kQuad, int kColumn>
  TSQ_INLINE Floats value(const uint8_t* chunk) const {
    if constexpr (kBits == 4) return levels[unmasked_nibble<kQuad, kColumn>(chunk)];
    return levels[quad_codes<kBits, kQuad>(chunk) >> 8 * kColumn];
  }
};

// Decodes 16 levels as 11-bit multiples of the layout's level_unit.
struct TwoDigitDecoder {
  static constexpr int kBits = 4;
  float unit;
  ByteTable high, low;

  TSQ_INLINE ByteTable digit_table(const float* levels, int shift, int mask) const {
    uint8_t table[16];
    for (int i = 0; i < 16; i += kLanes) {
      const Floats units = in_steps(load<Floats>(levels + i), unit, kTwoDigitMiddle - 1);
      store_bytes(table + i, (round_to_int(units) + kTwoDigitMiddle) >> shift & mask);
    }
    return ByteTable(table);
  }
  TSQ_INLINE explicit TwoDigitDecoder(const Layout& layout)
      : unit(layout.level_unit),
        high(digit_table(layout.levels, 4, 127)),
        low(digit_table(layout.levels, 0, 15)) {}
  template <int kQuad>
  TSQ_INLINE Digits bytes(const uint8_t* chunk) const {
    const Words codes = quad_codes<4, kQuad>(chunk);
    return {high[codes], low[codes]};
  }
};

// Returns the scale that applies to a decoder's integer operands.
template <class Decoder>
TSQ_INLINE Floats in_units(const Decoder& decoder, Floats scale) {
  if constexpr (std::is_same_v<Decoder, TwoDigitDecoder>) return scale * decoder.unit;
  return scale;
}

// Decodes e4m3 to its value / kE4M3Factor. A streamed product folds that factor into the input.
struct E4M3Decoder {
  static constexpr int kBits = 8;
  static constexpr bool kFitsInt8 = false;

  TSQ_INLINE explicit E4M3Decoder(const Layout&) {}
  template <int kQuad, int kColumn>
  TSQ_INLINE Floats value(const uint8_t* chunk) const {
    return shift_e4m3(quad_codes<8, kQuad>(chunk) << (24 - 8 * kColumn));
  }
};

#ifdef TSQ_BF16_DOT
// Decodes any 4-bit codes to bfloat16, two columns at a time.
struct NibblePairDecoder {
  static constexpr int kBits = 4;
  Words table;

  TSQ_INLINE explicit NibblePairDecoder(const Layout& layout) {
    const Floats values = layout.element == Element::kLevels
                              ? load<Floats>(layout.levels)
                              : to_floats(BFloat16Math::lane_numbers());
    table = round_to_bfloat16(values, values);
  }
  template <int kQuad, int kStep>
  TSQ_INLINE Words pair(const uint8_t* chunk) const {
    return pick_shorts(table, unmasked_nibble<kQuad, kStep>(chunk));
  }
};
#endif

template <class Type>
struct Tag {
  using type = Type;
};

// Calls body(Tag<Decoder>{}) with the decoder of a layout.
template <class Body>
TSQ_INLINE void with_decoder(const Layout& layout, Body body) {
  if (layout.element == Element::kLevels)
    return layout.bits == 4 ? body(Tag<LevelDecoder<4>>{}) : body(Tag<LevelDecoder<3>>{});
  if (layout.element == Element::kE4M3) return body(Tag<E4M3Decoder>{});
  unroll<7>([&](auto index) TSQ_LAMBDA {
    if (layout.bits == index + 2) body(Tag<IntegerDecoder<index + 2>>{});
  });
}
