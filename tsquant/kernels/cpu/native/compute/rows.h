// Dequantizes rows of one panel to a float matrix. See kernels.h for terms.
#pragma once

void decode_rows(const Layout& layout, const uint8_t* panel, int first, int count,
                 const Matrix& output) {
  using Chunk = DecodedChunk<Float32Math>;
  constexpr int kBatchChunks = 2, kBatchColumns = kBatchChunks * kChunkColumns;
  for (int lane = first / kLanes * kLanes; lane < first + count; lane += kLanes) {
    const ColumnVector column(layout, panel, lane);
    for (int64_t chunk = 0; chunk < layout.chunks; chunk += kBatchChunks) {
      Chunk decoded[kBatchChunks];
      const int64_t chunks = least(kBatchChunks, layout.chunks - chunk),
                    first_column = chunk * kChunkColumns;
      decode_tile(layout, &column, 1, chunk, chunk + chunks, decoded);
      for (int row = most(first, lane); row < least(first + count, lane + kLanes); ++row) {
        float values[kBatchColumns];
        for (int64_t i = 0; i < chunks; ++i)
          for (int k = 0; k < kChunkColumns; ++k)
            values[i * kChunkColumns + k] =
                load<float>(reinterpret_cast<const float*>(decoded[i].operands[k]) + (row - lane));
        const int64_t width = least(kBatchColumns, layout.columns - first_column);
        if (layout.is_rotated) rotate_row(values, width);
        write_row(values, width, output.at(row - first, first_column), output.type);
      }
    }
  }
}
