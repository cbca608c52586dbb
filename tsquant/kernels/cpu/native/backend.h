// The functions that each backend provides, and their arguments. See kernels.h for terms.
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

// Column i of the weight multiplies `input[permutation[i]] * scales[i]`. Either may be null.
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
  const uint8_t* energies;  // Null unless layout.needs_energies().
};

// The arithmetic, the path and the buffer sizes that plan_product() chooses for one product.
struct Plan {
  Math math;
  bool decodes_once;  // True on the tiled path, and false on the streamed one.
  int strip_rows, tile_panels;
  int64_t strip_bytes, task_scratch_bytes;
};

constexpr int kMaxStripRows = 6;
constexpr int kMaxTaskStrips = 64;

// A thread's unit of work: one tile of the weight, multiplied by consecutive strips.
struct Task {
  int64_t first_panel, first_row, rows;
  const uint8_t* strips;
  int64_t strip_stride;
  const uint8_t* upcoming;  // The tile that this worker reads next, for prefetching.
  uint8_t* scratch;
};

// The arguments of the search for symmetric scales in algorithms/scale_search.py.
struct ScaleSearch {
  Layout layout;  // The levels must be in ascending order.
  Matrix weight;
  const float* importance;  // The weight of each column's squared error.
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

// Some query rows of one KV head. That head has `group` rows for each token, one per query head.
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

// Returns the room for an input row, and a step and an error per chunk, in whole cache lines.
TSQ_INLINE constexpr int64_t scratch_floats_per_row(int64_t chunks) {
  return chunks * kChunkColumns + 2 * ceil_div(chunks, 16) * 16;
}

struct Backend {
  Plan (*plan)(const Product&, bool has_bf16_dot);
  // Packs one strip. `scratch` has room for scratch_floats_per_row() for each of its rows.
  void (*prepare_strip)(const Product&, const Plan&, int64_t first_row, uint8_t* strip,
                        float* scratch);
  void (*multiply)(const Product&, const Plan&, const Task&);
  // Writes `count` rows of a panel, from `first` on, to consecutive rows of `output`.
  void (*decode_rows)(const Layout&, const uint8_t* panel, int first, int count,
                      const Matrix& output);
  // `energies` and `scratch` have room for the layout's padded columns.
  void (*measure_energies)(const Layout&, const uint8_t* packed, uint8_t* energies, float* scratch);
  // Finds the scales of one panel. `scratch` has room for 17 padded rows of floats.
  void (*search_panel)(const ScaleSearch&, int64_t panel, float* scratch);
  // Runs one attention task. A streamed one needs head widths that are multiples of `lanes`.
  void (*attend)(const Attention&, const AttentionTask&);
  int lanes, attention_rows;
};

struct BackendChoice {
  const char* name;
  const Backend* backend;
  bool has_bf16_dot;
  bool is_supported;  // True if this processor can run it.
};

// Returns a backend of this build, or null past the end. The fastest is first, the portable last.
const BackendChoice* backend_choice(int index);

// Returns the first supported backend from `index` on, so that exported graphs run on older CPUs.
const BackendChoice& usable_backend(int index);

// Sends streamed prefetches to L2. Zen 4 reads memory at least a fifth slower if they go to L1.
extern const bool kStreamsToSecondLevel;

}  // namespace tsquant
