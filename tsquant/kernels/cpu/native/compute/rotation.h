// The Hadamard rotation of a row, as formats/codec.py defines it. See kernels.h for terms.
#pragma once

// Rotates both runs of a chunk. A stage puts the sums of neighbours first, and their differences
// last. Four stages leave the runs interleaved, so a fifth only sorts.
TSQ_INLINE void rotate_chunk(float* values) {
  constexpr int kHalf = kChunkVectors / 2;
  Floats vectors[kChunkVectors];
  unroll<kChunkVectors>([&](auto i)
                            TSQ_LAMBDA { vectors[i] = load<Floats>(values + i * kLanes) * 0.25f; });
  unroll<5>([&](auto stage) TSQ_LAMBDA {
    Floats even[kHalf], odd[kHalf];
    unroll<kHalf>([&](auto i) TSQ_LAMBDA {
      even[i] = (Floats)alternate_lanes<0>((Ints)vectors[2 * i], (Ints)vectors[2 * i + 1]);
      odd[i] = (Floats)alternate_lanes<1>((Ints)vectors[2 * i], (Ints)vectors[2 * i + 1]);
    });
    unroll<kHalf>([&](auto i) TSQ_LAMBDA {
      vectors[i] = stage < 4 ? even[i] + odd[i] : even[i];
      vectors[kHalf + i] = stage < 4 ? even[i] - odd[i] : odd[i];
    });
  });
  unroll<kChunkVectors>([&](auto i) TSQ_LAMBDA { store(values + i * kLanes, vectors[i]); });
}

// Rotates the whole runs among `count` values, in a buffer that holds whole chunks.
void rotate_row(float* values, int64_t count) {
  int64_t first = 0;
  for (; first + kChunkColumns <= count; first += kChunkColumns) rotate_chunk(values + first);
  if (first + kRotationColumns > count) return;
  float chunk[kChunkColumns];
  __builtin_memcpy(chunk, values + first, sizeof chunk);
  rotate_chunk(chunk);
  __builtin_memcpy(values + first, chunk, kRotationColumns * sizeof(float));
}
