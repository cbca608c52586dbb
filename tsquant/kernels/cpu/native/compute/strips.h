// The layout of packed input, in the order that the micro-kernel reads. See kernels.h for terms.
//
// A strip's records are sorted by chunk, and a chunk has one record for each of its digits. A
// header whose chunk is kEndOfStrip ends the strip.
#pragma once

constexpr int32_t kEndOfStrip = INT32_MAX;

struct RecordHeader {
  int32_t chunk;
  int32_t group[2];  // The weight's group in each half of the chunk.
};

// One input row's part of a record. `scale` is its activation scale. `initial` and `sum` have an
// entry for each half of the chunk, but entry 0 covers both halves if no group ends inside a chunk.
template <class Input>
struct Block {
  Input values[kChunkColumns];
  float scale;
  int32_t initial[2];  // Bits of the accumulator's first value, which cancels the operands' bias.
  float sum[2];        // The sum of the inputs, for weights with a zero point.
};

template <class Input>
constexpr int64_t record_bytes(int rows) {
  return sizeof(RecordHeader) + rows * sizeof(Block<Input>);
}

template <class Input>
TSQ_INLINE Block<Input>* blocks_of(const uint8_t* record) {
  return reinterpret_cast<Block<Input>*>(const_cast<uint8_t*>(record) + sizeof(RecordHeader));
}

TSQ_INLINE void write_header(const Layout& layout, int64_t chunk, uint8_t* record) {
  const int64_t column = chunk * kChunkColumns;
  // Field by field, since copying a whole header would have to wait for the stores that build it.
  RecordHeader& header = *reinterpret_cast<RecordHeader*>(record);
  header.chunk = chunk;
  header.group[0] = layout.group_of(column);
  header.group[1] = layout.group_of(column + kChunkColumns / 2);
}

// Calls emit(half, sum) for each half of a chunk if `separately`, or else once for all of it.
template <class Vector, class Emit>
TSQ_INLINE void sum_halves(const Vector (&vectors)[kChunkVectors], bool separately, Emit emit) {
  Vector halves[2] = {};
  unroll<kChunkVectors>([&](auto i) TSQ_LAMBDA { halves[2 * i / kChunkVectors] += vectors[i]; });
  if (!separately) return emit(0, sum_lanes(halves[0] + halves[1]));
  unroll<2>([&](auto half) TSQ_LAMBDA { emit(half, sum_lanes(halves[half])); });
}

// Scratch for a strip's rows as floats. Each row is followed by its chunks' steps and errors.
struct FloatRows {
  float* data;
  int64_t chunks;
  const float* norms;  // For a rotated weight, each row's weighted_norm() before its rotation.

  TSQ_INLINE float* values(int row, int64_t chunk = 0) const {
    return data + row * scratch_floats_per_row(chunks) + chunk * kChunkColumns;
  }
  TSQ_INLINE float* steps(int row) const { return values(row, chunks); }
  TSQ_INLINE float* errors(int row) const { return steps(row) + ceil_div(chunks, 16) * 16; }
};
