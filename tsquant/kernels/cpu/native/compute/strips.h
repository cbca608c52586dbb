// Input rows, converted and interleaved in the order that the tile loop reads them.
//
// A strip is a list of records that ends with a header of chunk kEndOfStrip. A record is a header
// and then one Block for each row.
#pragma once

constexpr int32_t kEndOfStrip = INT32_MAX;

struct RecordHeader {
  int32_t chunk;
  int32_t group[2];  // Of each half of the chunk.
};

// Where no group ends inside a chunk, entry 0 of `initial` and `sum` covers all of it.
template <class Input>
struct Block {
  Input values[kChunkColumns];
  float scale;
  int32_t initial[2];  // Bits of the accumulator's first value, which cancels the operands' bias.
  float sum[2];        // Of the inputs, for weights with a zero point.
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
  store(record, RecordHeader{static_cast<int32_t>(chunk),
                             {static_cast<int32_t>(layout.group_of(column)),
                              static_cast<int32_t>(layout.group_of(column + kChunkColumns / 2))}});
}

// Calls emit(half, sum) for each half, or once for the whole.
template <class Vector, class Emit>
TSQ_INLINE void sum_halves(const Vector (&vectors)[kChunkVectors], bool separately, Emit emit) {
  Vector halves[2] = {};
  unroll<kChunkVectors>([&](auto i) TSQ_LAMBDA { halves[2 * i / kChunkVectors] += vectors[i]; });
  if (!separately) return emit(0, sum_lanes(halves[0] + halves[1]));
  unroll<2>([&](auto half) TSQ_LAMBDA { emit(half, sum_lanes(halves[half])); });
}

// The rows of a strip as floats. Each is followed by the steps of its chunks and by their errors.
struct FloatRows {
  float* data;
  int64_t chunks;

  TSQ_INLINE float* values(int row, int64_t chunk = 0) const {
    return data + row * scratch_floats_per_row(chunks) + chunk * kChunkColumns;
  }
  TSQ_INLINE float* steps(int row) const { return values(row, chunks); }
  TSQ_INLINE float* errors(int row) const { return steps(row) + ceil_div(chunks, 16) * 16; }
};
