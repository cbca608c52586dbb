// The micro-kernel's two sources of weights (see kernels.h for terms). It calls seek() for each
// record, operand() for each step, and scale() and offset() to dequantize unscaled sums.
#pragma once

// Prefetches the next span for the streamed path, a little for each chunk that is multiplied. It
// advances through four equal parts of the span at once, because memory serves several streams
// faster than one.
struct Prefetcher {
  static constexpr int kTilePanels = kStreamTile.vectors / kPanelVectors;
  static constexpr int kStreams = 4, kFractionBits = 16;

  uintptr_t upcoming;
  int64_t stream_bytes;
  // How far a stream advances for each chunk, in fixed point. Each strip does its share, so that
  // memory is busy during all strips.
  int64_t pace;
  int64_t passed_chunks;
  bool to_second_level;

  TSQ_INLINE Prefetcher(const Layout& layout, const Plan& plan, const Task& task)
      : upcoming(reinterpret_cast<uintptr_t>(task.upcoming)),
        stream_bytes(task.span_tiles * kTilePanels * layout.panel_bytes / kStreams),
        pace(floor_div((kTilePanels * layout.panel_bytes / kStreams) << kFractionBits,
                       layout.chunks * ceil_div(task.rows, plan.strip_rows))),
        passed_chunks(task.tile_in_span * layout.chunks),
        to_second_level(plan.tuning.prefetch_level == 2) {}

  template <int kBits>
  TSQ_INLINE void fetch(int64_t chunk) const {
    constexpr int kLines = ceil_div(kTilePanels * kBits + 1, kStreams);
    const uintptr_t first = upcoming + ((passed_chunks + chunk) * pace >> kFractionBits);
    if (to_second_level)
      unroll<kStreams>(
          [&](auto i) TSQ_LAMBDA { prefetch<kSecondLevel, kLines>(first + i * stream_bytes); });
    else
      unroll<kStreams>([&](auto i)
                           TSQ_LAMBDA { prefetch<kFirstLevel, kLines>(first + i * stream_bytes); });
  }
};

// The streamed source, which decodes in registers. A GEMV is memory-bound, which hides that work.
template <class Kind, class Decoder>
struct PackedWeights {
  using Arithmetic = Kind;
  static constexpr int kVectors = kStreamTile.vectors;
  static constexpr bool kIsScaled = false;

  const Layout& layout;
  Decoder decoder;
  Prefetcher prefetcher;
  ColumnVector columns[kVectors];
  int64_t position = 0;

  TSQ_INLINE PackedWeights(const Product& product, const Plan& plan, const Task& task)
      : layout(product.layout), decoder(layout), prefetcher(layout, plan, task) {
    for (int v = 0; v < kVectors; ++v)
      columns[v] = ColumnVector::in_tile(product, task.first_panel, v);
  }

  TSQ_INLINE void seek(int64_t chunk) {
    position = chunk * Decoder::kBits * kLineBytes;
    prefetcher.fetch<Decoder::kBits>(chunk);
  }
  TSQ_INLINE void resume_after(const PackedWeights&) { prefetcher.passed_chunks += layout.chunks; }
  template <int kStep>
  TSQ_INLINE auto operand(Index<kStep>, int v) const {
    const uint8_t* chunk = columns[v].codes + position;
    if constexpr (Kind::kSteps == 1)
      return decoder.template bytes<kStep>(chunk);
    else if constexpr (!kIsFloat<Kind>)
      return Kind::pair_weights(decoder.template bytes<kStep / 2>(chunk), kStep % 2);
    else if constexpr (Kind::kSteps == 2)
      return decoder.template pair<kStep / 2, kStep % 2>(chunk);
    else
      return (Words)decoder.template value<kStep / 4, kStep % 4>(chunk);
  }
  TSQ_INLINE bool splits_chunks() const { return layout.splits_chunks(); }
  TSQ_INLINE bool has_offsets() const { return layout.zero_point != ZeroPoint::kNone; }
  TSQ_INLINE Floats scale(int v, const RecordHeader& header, int half) const {
    return in_units(decoder, columns[v].scale(layout, header.group[half]));
  }
  TSQ_INLINE Floats offset(int v, const RecordHeader& header, int half, Floats scale) const {
    return columns[v].offset(layout, header.group[half], scale);
  }
};

// One chunk of a tile, decoded once for many strips.
template <class Kind, bool = kIsFloat<Kind>>
struct DecodedChunk {
  static constexpr int kVectors = kFloatTile.vectors;
  Words operands[8 * Kind::kSteps][kVectors];
};

template <class Kind>
struct DecodedChunk<Kind, false> {
  static constexpr int kVectors = kInt8Tile.vectors;
  Words operands[8 * Kind::kSteps][kVectors];
  Floats scales[2][kVectors], offsets[2][kVectors];
};

// The tiled source, which reads the chunks that decode_tile() has written.
template <class Kind, bool kSplitsChunks = false>
struct DecodedWeights {
  using Arithmetic = Kind;
  using Chunk = DecodedChunk<Kind>;
  static constexpr int kVectors = Chunk::kVectors;
  static constexpr bool kIsScaled = kIsFloat<Kind>;

  const Chunk* chunks;
  int64_t first_chunk;
  bool with_offsets;
  // Each record prefetches its share of the next tile. With many strips, that is less than a line.
  uintptr_t upcoming;
  int64_t bytes_per_record;
  const Chunk* current = nullptr;

  TSQ_INLINE void seek(int64_t chunk) {
    current = chunks + (chunk - first_chunk);
    prefetch<kSecondLevel>(upcoming);
    if (__builtin_expect(bytes_per_record > kLineBytes, false))
      for (int64_t done = kLineBytes; done < bytes_per_record; done += kLineBytes)
        prefetch<kSecondLevel>(upcoming + done);
    upcoming += bytes_per_record;
  }
  TSQ_INLINE void resume_after(const DecodedWeights& copy) { upcoming = copy.upcoming; }
  TSQ_INLINE Words operand(int64_t step, int v) const { return current->operands[step][v]; }
  TSQ_INLINE constexpr bool splits_chunks() const { return kSplitsChunks; }
  TSQ_INLINE bool has_offsets() const {
    return std::is_same_v<Kind, OffsetNibbleMath> || with_offsets;
  }
  TSQ_INLINE Floats scale(int v, const RecordHeader&, int half) const {
    return current->scales[half][v];
  }
  TSQ_INLINE Floats offset(int v, const RecordHeader&, int half, Floats) const {
    return current->offsets[half][v];
  }
};

// Decodes a chunk for integer arithmetic, with its scales apart. The float overload applies them.
template <class Decoder, class Kind>
TSQ_INLINE void decode_chunk(const Layout& layout, const Decoder& decoder,
                             const ColumnVector& column, int v, int64_t chunk,
                             DecodedChunk<Kind, false>& decoded) {
  const uint8_t* codes = column.codes + chunk * Decoder::kBits * kLineBytes;
  unroll<8>([&](auto quad) TSQ_LAMBDA {
    const auto bytes = decoder.template bytes<quad>(codes);
    if constexpr (Kind::kSteps == 1)
      decoded.operands[quad][v] = bytes;
    else
      for (int step = 0; step < 2; ++step)
        decoded.operands[2 * quad + step][v] = Kind::pair_weights(bytes, step);
  });
  if constexpr (kPairsRows<Kind>)
    for (int quad = 0; quad < 8; quad += 2)
      Kind::pair_weights(decoded.operands[quad][v], decoded.operands[quad + 1][v]);
  for (int half = 0; half <= layout.splits_chunks(); ++half) {
    const int64_t group = layout.group_of(chunk * kChunkColumns + half * kChunkColumns / 2);
    const Floats scale = decoded.scales[half][v] = in_units(decoder, column.scale(layout, group));
    if (layout.zero_point != ZeroPoint::kNone)
      decoded.offsets[half][v] = column.offset(layout, group, scale);
    if (sums_offset_nibbles(layout))
      decoded.offsets[half][v] -= scale * static_cast<float>(operand_bias(layout, Math::kInt8));
  }
}

template <class Decoder, class Kind>
TSQ_INLINE void decode_chunk(const Layout& layout, const Decoder& decoder,
                             const ColumnVector& column, int v, int64_t chunk,
                             DecodedChunk<Kind, true>& decoded) {
  for_each_quad(layout, decoder, column, chunk,
                [&](int quad, const Floats(&weights)[4]) TSQ_LAMBDA {
                  unroll<Kind::kSteps>([&](auto step) TSQ_LAMBDA {
                    Words& operand = decoded.operands[quad * Kind::kSteps + step][v];
                    if constexpr (Kind::kSteps == 2)
                      operand = Kind::pair_weights(weights[step], weights[step + 2]);
                    else
                      operand = (Words)weights[step];
                  });
                });
}

// Decodes chunks [begin, end) of the first `vectors` vectors of a tile.
template <class Kind>
__attribute__((noinline)) void decode_tile(const Layout& given, const ColumnVector* columns,
                                           int vectors, int64_t begin, int64_t end,
                                           DecodedChunk<Kind>* decoded) {
  const Layout layout = given;  // A copy that the stores below cannot alias.
  const auto decode = [&](auto tag) TSQ_LAMBDA {
    using Decoder = typename decltype(tag)::type;
    if constexpr (kIsFloat<Kind> || !std::is_same_v<Decoder, E4M3Decoder>) {
      const Decoder decoder(layout);
      for (int v = 0; v < vectors; ++v) {
        const ColumnVector column = columns[v];
        for (int64_t chunk = begin; chunk < end; ++chunk)
          decode_chunk(layout, decoder, column, v, chunk, decoded[chunk - begin]);
      }
    }
  };
  if constexpr (!kIsFloat<Kind> && Kind::kSteps == 2)
    if (!layout.fits_int8()) return decode(Tag<TwoDigitDecoder>{});
  with_decoder(layout, decode);
}
