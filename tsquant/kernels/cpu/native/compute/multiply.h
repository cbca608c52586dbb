// Plans a product, and runs one task of it around the micro-kernel. See kernels.h for terms.
#pragma once

// Products of up to this many input rows are streamed, because decoding again for each strip is
// then cheaper than writing decoded weights to the cache and reading them back.
constexpr int64_t kMaxStreamedInt8Rows = 8, kMaxStreamedFloatRows = kStreamTile.rows;
// The tiled path decodes this much of a tile at a time, which stays in L1 for all strips.
constexpr int64_t kDecodedBytes = 24576;

// Chooses the arithmetic from the format, its activation mode and the number of input rows.
Math choose_math(const Product& product, bool has_bf16_dot) {
  const Activations mode = product.layout.activations;
  if (product.layout.fits_int8() && (mode == Activations::kAuto || mode == Activations::kInt8)) {
#ifdef TSQ_SHORT_DOT
    if (product.layout.has_byte_operands() && product.rows > kMaxStreamedInt8Rows)
      return Math::kInt16;
#endif
    return Math::kInt8;
  }
  // TwoDigitMath takes twice the multiplications, but avoids the slow lookup of float levels.
  if (product.layout.element == Element::kLevels && product.layout.bits == 4 &&
      mode == Activations::kAuto && product.rows <= kMaxStreamedInt8Rows)
    return Math::kInt8;
  const bool may_round = mode == Activations::kAuto || product.input.type == FloatType::kBFloat16;
  const bool has_decoder = product.rows > kMaxStreamedFloatRows || product.layout.bits == 4;
  return has_bf16_dot && may_round && has_decoder ? Math::kBFloat16 : Math::kFloat32;
}

Plan plan_product(const Product& product, bool has_bf16_dot) {
  const Math math = choose_math(product, has_bf16_dot);
  const bool is_int8 = math == Math::kInt8;
  const bool decodes_once = product.rows > (is_int8 ? kMaxStreamedInt8Rows : kMaxStreamedFloatRows);
  const TileShape tile = !decodes_once                     ? kStreamTile
                         : is_int8 || math == Math::kInt16 ? kInt8Tile
                                                           : kFloatTile;
  const int rows = least(tile.rows, most(product.rows, 1));
  const int64_t chunk_bytes = is_int8 ? kMaxDigits<int8_t> * record_bytes<int8_t>(rows)
                              : math == Math::kInt16
                                  ? kMaxDigits<int16_t> * record_bytes<int16_t>(rows)
                              : math == Math::kFloat32 ? record_bytes<float>(rows)
                                                       : record_bytes<uint16_t>(rows);
  // The spare row is for finish_convolution(), whose vectors may run past the last one.
  const int64_t result_bytes =
      (least(product.rows, kMaxTaskStrips * rows) + 1) * tile.vectors * kVectorBytes;
  return {math,
          decodes_once,
          rows,
          tile.vectors / kPanelVectors,
          product.layout.chunks * chunk_bytes + static_cast<int64_t>(sizeof(RecordHeader)),
          result_bytes + (decodes_once ? kDecodedBytes : 0)};
}

__attribute__((noinline)) void write_rows(const float* from, int64_t stride, int64_t rows,
                                          int64_t columns, const Matrix to) {
  for (int64_t row = 0; row < rows; ++row)
    write_row(from + row * stride, columns, to.at(row, 0), to.type);
}

// The state of one task. stream() is the streamed path, and decode_once() the tiled one.
struct TileJob {
  const Product& product;
  const Plan& plan;
  const Task& task;
  const uint8_t** records;
  const float* bias;
  float* results;

  // Multiplies every strip by chunks [begin, end), resuming each at its entry in `records`. A
  // finished strip is written at once, so that its scattered stores overlap the next strip's sums.
  template <int kMaxRows, class Weights>
  void multiply_strips(Weights& weights, int64_t begin, int64_t end) const {
    constexpr int kWidth = Weights::kVectors * kLanes;
    const int64_t first_column = task.first_panel * kPanelRows;
    const int64_t columns = least(kWidth, product.layout.rows - first_column);
    const Matrix output{product.output.at(task.first_row, first_column), product.output.type,
                        product.output.row_stride};
    const int64_t finished_bytes =
        end == product.layout.chunks && !product.convolution ? columns * size_of(output.type) : 0;

    const uint8_t** record = records;
    for (int64_t first = 0; first < task.rows; first += plan.strip_rows, ++record) {
      const int64_t rows = least(plan.strip_rows, task.rows - first);
      float* totals = results + first * kWidth;
      for (int64_t row = 0; row < rows; ++row) {
        if (begin == 0) __builtin_memcpy(totals + row * kWidth, bias, kWidth * sizeof(float));
        for (int64_t byte = 0; byte < finished_bytes; byte += kLineBytes)
          __builtin_prefetch(output.at(first + row, 0) + byte, 1);
        if (product.convolution && end == product.layout.chunks)
          fetch_pixel(product, task.first_row + first + row, first_column, columns);
      }
      unroll<kMaxRows>([&](auto index) TSQ_LAMBDA {
        if (rows == index + 1) *record = multiply_strip<index + 1>(weights, *record, end, totals);
      });
      if (finished_bytes) write_rows(totals, kWidth, rows, columns, output.from_row(first));
    }
  }

  template <class Kind, class Decoder>
  void stream() const {
    PackedWeights<Kind, Decoder> weights(product, plan, task);
    multiply_strips<kStreamTile.rows>(weights, 0, product.layout.chunks);
  }

  template <class Kind>
  void decode_integers_once() const {
    product.layout.splits_chunks() ? decode_once<Kind, true>() : decode_once<Kind, false>();
  }

  template <class Kind, bool kSplitsChunks = false>
  void decode_once() const {
    using Weights = DecodedWeights<Kind, kSplitsChunks>;
    constexpr int kVectors = Weights::kVectors;
    constexpr int64_t kBlockChunks = kDecodedBytes / sizeof(typename Weights::Chunk);
    const Layout& layout = product.layout;
    auto* decoded =
        reinterpret_cast<typename Weights::Chunk*>(results + task.rows * kVectors * kLanes);
    ColumnVector columns[kVectors];
    for (int v = 0; v < kVectors; ++v)
      columns[v] = ColumnVector::in_tile(product, task.first_panel, v);

    const int64_t all_records = layout.chunks * ceil_div(task.rows, plan.strip_rows);
    Weights weights{decoded, 0, layout.zero_point != ZeroPoint::kNone,
                    reinterpret_cast<uintptr_t>(task.upcoming),
                    ceil_div(plan.tile_panels * layout.panel_bytes, all_records)};
    for (; weights.first_chunk < layout.chunks; weights.first_chunk += kBlockChunks) {
      const int64_t end = least(weights.first_chunk + kBlockChunks, layout.chunks);
      // The int8 kinds differ only in how they add, so one decoding routine serves them all.
      using Decoded = std::conditional_t<Kind::kSteps == 1, Int8Math<8>, Kind>;
      decode_tile(layout, columns, kVectors, weights.first_chunk, end,
                  reinterpret_cast<DecodedChunk<Decoded>*>(decoded));
      multiply_strips<(Weights::kIsScaled ? kFloatTile : kInt8Tile).rows>(weights,
                                                                          weights.first_chunk, end);
    }
  }

  template <class Kind, class Decoder>
  void multiply_bytes() const {
    plan.decodes_once ? decode_integers_once<Kind>() : stream<Kind, Decoder>();
  }

  void run() const {
#ifdef TSQ_SHORT_DOT
    if (plan.math == Math::kInt16) return decode_integers_once<Int16Math>();
#endif
#ifdef TSQ_BF16_DOT
    if (plan.math == Math::kBFloat16)
      return plan.decodes_once ? decode_once<BFloat16Math>()
                               : stream<BFloat16Math, NibblePairDecoder>();
#endif
    if constexpr (byte_dot_width(5) == 5)
      if (plan.math == Math::kInt8 && plan.decodes_once && sums_offset_nibbles(product.layout))
        return decode_integers_once<OffsetNibbleMath>();
    if (plan.math == Math::kFloat32 && plan.decodes_once) return decode_once<Float32Math>();
    if (plan.math == Math::kInt8 && !product.layout.fits_int8())
      return stream<TwoDigitMath, TwoDigitDecoder>();
    with_decoder(product.layout, [&](auto tag) TSQ_LAMBDA {
      using Decoder = typename decltype(tag)::type;
      if (plan.math == Math::kFloat32) return stream<Float32Math, Decoder>();
      if constexpr (Decoder::kFitsInt8) {
        if constexpr (Decoder::kOperandBits == 6 && byte_dot_width(5) == 5)
          if (sums_shorts(product.layout)) return multiply_bytes<Int8Math<5>, Decoder>();
        multiply_bytes<Int8Math<byte_dot_width(Decoder::kOperandBits)>, Decoder>();
      }
    });
  }
};

void multiply_task(const Product& product, const Plan& plan, const Task& task) {
  const int64_t width = plan.tile_panels * kPanelRows, first_column = task.first_panel * kPanelRows;
  const int64_t columns = least(width, product.layout.rows - first_column);
  const FloatType type = product.output.type;

  static_assert(most(kFloatTile.vectors, most(kInt8Tile.vectors, kStreamTile.vectors)) * kLanes <=
                kMaxTileWidth);
  alignas(kLineBytes) float bias[kMaxTileWidth] = {};
  if (product.bias)
    read_row(product.bias + first_column * size_of(type), type, columns, bias, width);

  const uint8_t* records[kMaxTaskStrips];
  for (int64_t strip = 0; strip * plan.strip_rows < task.rows; ++strip)
    records[strip] = task.strips + strip * task.strip_stride;
  float* results = reinterpret_cast<float*>(task.scratch);
  TileJob{product, plan, task, records, bias, results}.run();
  if (product.convolution) finish_convolution(product, task, results, width);
}
