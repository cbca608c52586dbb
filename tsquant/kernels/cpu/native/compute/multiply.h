// Runs one task of a product, around the micro-kernel. See kernels.h for terms.
#pragma once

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
      const int64_t to_next = (first + rows < task.rows ? record[1] : records[0]) - *record;
      unroll<kMaxRows>([&](auto index) TSQ_LAMBDA {
        if (rows == index + 1)
          *record = multiply_strip<index + 1>(weights, *record, to_next, end, totals);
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
    const int64_t block_chunks = plan.tuning.decoded_kib * 1024 / sizeof(typename Weights::Chunk);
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
    for (; weights.first_chunk < layout.chunks; weights.first_chunk += block_chunks) {
      const int64_t end = least(weights.first_chunk + block_chunks, layout.chunks);
      // The int8 kinds differ only in how they add, so one decoding routine serves them all.
      using Decoded = std::conditional_t<Kind::kSteps == 1 && !kPairsRows<Kind>, Int8Math<>, Kind>;
      decode_tile(layout, columns, kVectors, weights.first_chunk, end,
                  reinterpret_cast<DecodedChunk<Decoded>*>(decoded));
      multiply_strips<(Weights::kIsScaled ? kFloatTile : kInt8Tile).rows>(weights,
                                                                          weights.first_chunk, end);
    }
  }

  void run_tiled() const {
#ifdef TSQ_SHORT_DOT
    if (plan.math == Math::kInt16) return decode_integers_once<Int16Math>();
#endif
#ifdef TSQ_BF16_DOT
    if (plan.math == Math::kBFloat16) return decode_once<BFloat16Math>();
#endif
    if (plan.math == Math::kFloat32) return decode_once<Float32Math>();
    if constexpr (kHas16BitSums) {
      if (sums_offset_nibbles(product.layout)) return decode_integers_once<OffsetNibbleMath>();
      if (sums_shorts(product.layout)) return decode_integers_once<Int8Math<true>>();
    }
#ifdef TSQ_MATRIX_DOT
    decode_integers_once<MatrixMath>();
#else
    decode_integers_once<Int8Math<>>();
#endif
  }

  // The constant conditions only keep kernels that cannot be chosen out of the build.
  template <class Decoder>
  void stream_integers() const {
#ifdef TSQ_SHORT_DOT
    if constexpr (kHas16BitSums && Decoder::kMostOperandBits == 8)
      if (plan.math == Math::kInt16) return stream<Int16Math, Decoder>();
#endif
    if constexpr (kHas16BitSums && Decoder::kLeastOperandBits < 8)
      if (sums_shorts(product.layout)) return stream<Int8Math<true>, Decoder>();
    if constexpr (!kHas16BitSums || Decoder::kMostOperandBits > 5) stream<Int8Math<>, Decoder>();
  }

  void run_streamed() const {
#ifdef TSQ_BF16_DOT
    if (plan.math == Math::kBFloat16) return stream<BFloat16Math, NibblePairDecoder>();
#endif
    if (plan.math == Math::kInt8 && !product.layout.fits_int8())
      return stream<TwoDigitMath, TwoDigitDecoder>();
    with_decoder(product.layout, [&](auto tag) TSQ_LAMBDA {
      using Decoder = typename decltype(tag)::type;
      if (plan.math == Math::kFloat32) return stream<Float32Math, Decoder>();
      if constexpr (Decoder::kFitsInt8) stream_integers<Decoder>();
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
  const TileJob job{product, plan, task, records, bias, results};
  plan.decodes_once ? job.run_tiled() : job.run_streamed();
  if (product.convolution) finish_convolution(product, task, results, width);
}
