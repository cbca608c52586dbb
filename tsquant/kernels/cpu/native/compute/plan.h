// Chooses the arithmetic, the path and the tile of a product. See kernels.h for terms.
#pragma once

#ifdef TSQ_SHORT_DOT
constexpr bool kHasShortDot = true;
#else
constexpr bool kHasShortDot = false;
#endif

// Chooses the arithmetic from the format, its activation mode and the number of input rows.
Math choose_math(const Product& product, const Tuning& tuning, bool has_bf16_dot) {
  const Layout& layout = product.layout;
  const bool is_auto = layout.activations == Activations::kAuto;
  const bool has_few_rows = product.rows <= tuning.streamed_integer_rows;
  const Math wider = product.rows <= tuning.int16_rows ? Math::kInt16 : Math::kFloat32;
  if (layout.fits_int8() && (is_auto || layout.activations == Activations::kInt8)) {
    if (!kHas16BitSums || layout.operand_bits < 8) return Math::kInt8;
    // Headroom makes steps larger, so more chunks need a second digit. The tiled path would lose
    // most of its gain to those, and be less exact than with int16.
    return is_auto && has_few_rows ? Math::kInt8 : wider;
  }
  // Other levels may be rounded to 11 bits. Split into two bytes, they take twice the
  // multiplications, but avoid the slow lookup of float levels.
  if (layout.level_unit > 0 && is_auto) {
    if (has_few_rows) return Math::kInt8;
    if (kHasShortDot && !has_bf16_dot) return wider;
  }
  const bool may_round = is_auto || product.input.type == FloatType::kBFloat16;
  const bool has_decoder = product.rows > tuning.streamed_float_rows || layout.bits == 4;
  return has_bf16_dot && may_round && has_decoder ? Math::kBFloat16 : Math::kFloat32;
}

Plan plan_product(const Product& product, const Tuning& tuning, bool has_bf16_dot) {
  const Math math = choose_math(product, tuning, has_bf16_dot);
  const bool is_int8 = math == Math::kInt8, is_integer = is_int8 || math == Math::kInt16;
  const bool decodes_once =
      product.rows > (is_integer ? tuning.streamed_integer_rows : tuning.streamed_float_rows);
  const TileShape tile = !decodes_once ? kStreamTile : is_integer ? kInt8Tile : kFloatTile;
  const int rows = least(tile.rows, most(product.rows, 1));
  const int64_t digit_bytes =
      product.layout.chunks * (is_int8                  ? record_bytes<int8_t>(rows)
                               : math == Math::kFloat32 ? record_bytes<float>(rows)
                                                        : record_bytes<int16_t>(rows));
  const int digits = is_int8 ? kMaxDigits<int8_t> : is_integer ? kMaxDigits<int16_t> : 1;
  const int task_strips =
      least(most(floor_div(tuning.input_kib * int64_t{1024}, digit_bytes), kLeastTaskStrips),
            kMaxTaskStrips);
  // The spare row is for finish_convolution(), whose vectors may run past the last one.
  const int64_t result_bytes =
      (least(product.rows, task_strips * rows) + 1) * tile.vectors * kVectorBytes;
  return {math,
          decodes_once,
          rows,
          tile.vectors / kPanelVectors,
          task_strips,
          digits * digit_bytes + static_cast<int64_t>(sizeof(RecordHeader)),
          result_bytes + (decodes_once ? tuning.decoded_kib * 1024 : 0),
          tuning};
}
