// Vector types of kLanes 32-bit lanes. The including file has defined kLanes.
#pragma once

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef uint16_t NarrowWords __attribute__((vector_size(2 * kLanes)));

template <class Value>
TSQ_INLINE Value load(const void* from) {
  Value value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class Value>
TSQ_INLINE void store(void* to, Value value) {
  __builtin_memcpy(to, &value, sizeof value);
}

// The shape of the micro-kernel's register tile: input rows (MR) by vectors of outputs (NR).
struct TileShape {
  int rows, vectors;
};
