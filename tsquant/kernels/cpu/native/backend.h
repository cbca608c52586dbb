// What each instruction set provides. compute/backend.cpp is compiled once for each.
#pragma once

#include "layout.h"

namespace tsquant {

// The arithmetic of the inner products.
enum class Math { kInt8, kInt16, kFloat32, kBFloat16 };

struct Matrix {
  uint8_t* data;
  FloatType type;
  int64_t row_stride;  // In elements. Columns are contiguous.

  TSQ_INLINE uint8_t* at(int64_t row, int64_t column) const {
    return data + (row * row_stride + column) * size_of(type);
  }
  TSQ_INLINE Matrix from_row(int64_t row) const { return {at(row, 0), type, row_stride}; }
};

// Column i of the codes meets input `permutation[i]` times `scales[i]`. Either may be null.
struct ColumnMap {
  const float* scales;
  const int32_t* permutation;
};

struct Product {
  Layout layout;
  const uint8_t* packed;
  Matrix input, output;
  const uint8_t* bias;  // Null, or of the output's type.
  int64_t rows;
  ColumnMap column_map;
  const uint8_t* energies;  // From measure_energies() if the layout needs them, or else null.
};

// How one product is computed. A strip is a few input rows that share registers.
struct Plan {
  Math math;
  bool decodes_once;  // Or else codes are decoded in registers, for each strip anew.
  int strip_rows, tile_panels;
  int64_t strip_bytes, task_scratch_bytes;
};

constexpr int kMaxStripRows = 6;
constexpr int kMaxTaskStrips = 64;

// One tile of weight rows against consecutive strips.
struct Task {
  int64_t first_panel, first_row, rows;
  const uint8_t* strips;
  int64_t strip_stride;
  const uint8_t* upcoming;  // The tile that this worker reads next, for prefetching.
  uint8_t* scratch;
};

// The inputs of algorithms/search.py's search for the scales of a symmetric format.
struct ScaleSearch {
  Layout layout;  // Its levels ascend.
  Matrix weight;
  const float* importance;  // Of each column.
  const float* targets;
  int64_t target_count;
  float* scales;  // [rows][groups]
};

// A tensor of [batch][head][token][contiguous values]. Strides are in bytes, and may be zero.
struct Heads {
  const uint8_t* data;
  int64_t batch_stride, head_stride, token_stride;

  TSQ_INLINE const uint8_t* at(int64_t batch, int64_t head, int64_t token) const {
    return data + batch * batch_stride + head * head_stride + token * token_stride;
  }
};

struct Attention {
  Heads queries, keys, values;
  Heads mask;       // A byte for each key, which is zero to hide it. Its data may be null.
  uint8_t* output;  // [batch][token][head][value_width]
  FloatType type;
  int64_t batch, key_heads, group, tokens, length, key_width, value_width;
  float scale;
  bool is_causal;  // Token t sees the keys up to t.
};

// The queries that share a head of keys are its rows: `group` of them for each token.
struct AttentionTask {
  int64_t batch, key_head, first_row, rows;
  bool is_tiled;
  float* scratch;
};

constexpr int kKeyBlock = 64, kMaxAttentionRows = 64;

TSQ_INLINE constexpr int64_t attention_scratch_floats(int64_t key_width, int64_t value_width) {
  const int64_t widths = 16 * (ceil_div(key_width, 16) + ceil_div(value_width, 16));
  return widths * (kKeyBlock + kMaxAttentionRows) + kKeyBlock * kMaxAttentionRows;
}

// Its values, and two for each chunk, in whole cache lines.
TSQ_INLINE constexpr int64_t scratch_floats_per_row(int64_t chunks) {
  return chunks * kChunkColumns + 2 * ceil_div(chunks, 16) * 16;
}

struct Backend {
  Plan (*plan)(const Product&, bool has_bf16_dot);
  // `scratch` has room for scratch_floats_per_row() for each row of the strip.
  void (*prepare_strip)(const Product&, const Plan&, int64_t first_row, uint8_t* strip,
                        float* scratch);
  void (*multiply)(const Product&, const Plan&, const Task&);
  // Writes `count` rows of a panel, from `first` on, to consecutive rows of `output`.
  void (*decode_rows)(const Layout&, const uint8_t* panel, int first, int count,
                      const Matrix& output);
  // `energies` and `scratch` have room for the layout's padded columns.
  void (*measure_energies)(const Layout&, const uint8_t* packed, uint8_t* energies, float* scratch);
  // `scratch` has room for 17 rows of whole chunks, as floats.
  void (*search_panel)(const ScaleSearch&, int64_t panel, float* scratch);
  // A streamed task needs widths that are multiples of `lanes`.
  void (*attend)(const Attention&, const AttentionTask&);
  int lanes, attention_rows;
};

struct BackendChoice {
  const char* name;
  const Backend* backend;
  bool has_bf16_dot;
  bool is_supported;  // By this processor.
};

// The backends of this build, fastest first. The last runs everywhere. Null past the end.
const BackendChoice* backend_choice(int index);

// The first supported backend from `index` on, so that an exported graph runs on an older
// processor.
const BackendChoice& usable_backend(int index);

// Zen 4 reads memory a fifth slower or more when it prefetches into its first-level cache.
extern const bool kStreamsToSecondLevel;

}  // namespace tsquant
