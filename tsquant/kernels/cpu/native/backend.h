// The functions on packed weights that each instruction set provides, and their arguments. See
// kernels.h for terms.
#pragma once

#include "layout.h"
#include "tuning.h"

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

// One axis of a convolution: its settings, and the lengths of the input and the output.
struct Window {
  int64_t taps, stride, padding, dilation, inputs, outputs;
};

// kernels/cpu/ops.py lists these in the same order.
enum class Activation { kNone, kClamp, kLeakyRelu, kHardswish, kSilu, kGelu, kGeluTanh };

constexpr int kMaxTileWidth = 64;

// A result x becomes activation(x * factor + offset + addend). Absent parts are null.
struct Epilogue {
  const float *factors, *offsets;  // One for each channel, and then kMaxTileWidth more.
  Matrix addend;                   // A row for each pixel.
  Activation activation;
  float low, high;  // The bounds of a clamp. A leaky ReLU has its slope in `low`.
};

// A convolution's input has a row of channels for each pixel.
struct Convolution {
  Window axes[3];
  int64_t group_channels;
  bool is_channels_last;  // If this is false, the output has a plane for each channel of an image.
  Epilogue epilogue;

  TSQ_INLINE int64_t pixels() const { return axes[0].outputs * axes[1].outputs * axes[2].outputs; }
};

// Where a group's panels start in the whole weight, and how many of their rows precede the group.
struct ChannelGroup {
  int64_t first_row, skipped_rows;
};

struct Product {
  Layout layout;
  const uint8_t* packed;
  Matrix input, output;
  const uint8_t* bias;  // Null, or of the output's type.
  int64_t rows;
  ColumnMap column_map;
  const uint8_t* energies;                   // Null unless layout.needs_energies().
  const Convolution* convolution = nullptr;  // If it is set, each input row is a patch.
  ChannelGroup group{};
};

// The arithmetic, the path and the buffer sizes that plan_product() chooses for one product.
struct Plan {
  Math math;
  bool decodes_once;  // True on the tiled path, and false on the streamed one.
  int strip_rows, tile_panels, task_strips;
  int64_t strip_bytes, task_scratch_bytes;
  Tuning tuning;
};

constexpr int kMaxStripRows = 6;
// Each task decodes its tile again, so it should have several strips to multiply by it.
constexpr int kLeastTaskStrips = 8, kMaxTaskStrips = 64;

// A thread's unit of work: one tile of the weight, multiplied by consecutive strips.
struct Task {
  int64_t first_panel, first_row, rows;
  const uint8_t* strips;
  int64_t strip_stride;
  const uint8_t* upcoming;  // The span that this worker reads next, for prefetching.
  uint8_t* scratch;
  int64_t tile_in_span = 0, span_tiles = 1;
};

// The arguments of the pass over a float weight in algorithms/statistics.py.
struct Measurement {
  Layout layout;
  Matrix weight;
  float* peaks;  // [panels][2]. The largest absmax of a group, and the smallest that is not zero.
  float* sums;   // [panels][2][columns]. The sums of the normalized rows, and of their squares.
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

// The arguments of rounding to the nearest codes, in a format without zero points.
struct Encoding {
  Layout layout;  // The levels must be in ascending order.
  Matrix weight;
  const float* scales;  // [rows][groups]
  const float* labels;  // Each level's code less the midpoint of the codes, or null for integers.
  uint8_t* codes;       // As they are stored.
};

// The arguments of GPTQ's loop, which algorithms/error_feedback.py defines. In each array the last
// axis runs over the weight's rows, which fill whole panels.
struct FeedbackRounding {
  Layout layout;         // The levels must be in ascending order.
  const float* targets;  // [columns][rows]
  // [columns][span]. Column j gets a share of the errors of the earlier columns in its span.
  const float* feedback;
  int64_t span;                 // The size of a group, or else the number of columns.
  const float* costs;           // The weight of each column's squared error.
  const float *scales, *zeros;  // [candidates][groups][rows]
  int64_t candidates;
  float* rounded;    // [columns][rows]
  int64_t* choices;  // [groups][rows]
};

constexpr int kMaxRoundedGroup = 256;

// Returns the room for an input row, and a step and an error per chunk, in whole cache lines.
TSQ_INLINE constexpr int64_t scratch_floats_per_row(int64_t chunks) {
  return chunks * kChunkColumns + 2 * ceil_div(chunks, 16) * 16;
}

struct Backend {
  Plan (*plan)(const Product&, const Tuning&, bool has_bf16_dot);
  // Packs one strip. `scratch` has room for scratch_floats_per_row() for each of its rows.
  void (*prepare_strip)(const Product&, const Plan&, int64_t first_row, uint8_t* strip,
                        float* scratch);
  void (*multiply)(const Product&, const Plan&, const Task&);
  // Writes `count` rows of a panel, from `first` on, to consecutive rows of `output`.
  void (*decode_rows)(const Layout&, const uint8_t* panel, int first, int count,
                      const Matrix& output);
  // `energies` and `scratch` have room for the layout's padded columns.
  void (*measure_energies)(const Layout&, const uint8_t* packed, uint8_t* energies, float* scratch);
  // Each of these works on the rows of one panel. `scratch` has room for 16 padded rows of floats.
  void (*measure_panel)(const Measurement&, int64_t panel, float* scratch);
  void (*search_panel)(const ScaleSearch&, int64_t panel, float* scratch);
  void (*encode_panel)(const Encoding&, int64_t panel, float* scratch);
  void (*round_panel)(const FeedbackRounding&, int64_t panel, float* scratch);
  // Converts `count` values. `to` has room for kMaxTileWidth more.
  void (*read_floats)(const uint8_t* from, FloatType, int64_t count, float* to);
};

}  // namespace tsquant
