// The settings of a product whose best values depend on the processor. backends.cpp has their
// defaults, and tests/benchmarks/tuning.py measures them. See kernels.h for terms.
#pragma once

#include <cstdint>

namespace tsquant {

// kernels/cpu/tuning.py lists these in the same order.
struct Tuning {
  // Products of up to this many input rows are streamed, because decoding again for each strip is
  // then cheaper than writing decoded weights to the cache and reading them back.
  int32_t streamed_integer_rows, streamed_float_rows;
  // Products of more input rows than this use float32 in place of int16.
  int32_t int16_rows;
  // The tiled path decodes this much of a tile at a time, which stays in cache for all strips.
  int32_t decoded_kib;
  // It takes about this much packed input at a time, which stays in cache for all tiles.
  int32_t input_kib;
  // The streamed path prefetches into this level of cache. For one input row it does so a span
  // ahead, which is about this long, and otherwise one tile ahead.
  int32_t prefetch_level, prefetch_kib;
};

}  // namespace tsquant
