// The functions on float tensors that each instruction set provides, and their arguments: attention
// and loops. See kernels.h for terms.
#pragma once

#include "layout.h"

namespace tsquant {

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
  Heads bias{};    // A value of `type` for each key, which is added to its score. It may be null.
  // A value of `type` for each query head: the score of a key whose value is zero. It may be null.
  const uint8_t* sinks = nullptr;
  float softcap = 0;  // If it is set, a score becomes softcap * tanh(score / softcap).
  // If these are set, keys and values are quantized rows: of 8 and 8 bits, or of 5 and 4.
  int key_bits = 0, value_bits = 0;
};

// Turns float rows into the contiguous quantized rows that compute/quantized_rows.h describes.
struct Quantization {
  Heads input;
  uint8_t* output;
  FloatType type;
  int64_t batch, heads, tokens, width;
  int bits;
};

constexpr int kKeyBlock = 64, kMaxAttentionRows = 64, kPartialHeader = 16;

TSQ_INLINE constexpr int64_t padded_floats(int64_t count) { return 16 * ceil_div(count, 16); }
TSQ_INLINE constexpr int64_t padded_codes(int64_t count) { return 32 * ceil_div(count, 32); }
TSQ_INLINE constexpr int64_t quantized_row_bytes(int64_t width, int bits) {
  return padded_codes(width) * bits / 8 + sizeof(float);
}

// The floats of one row's partial result, of room to rotate a row, and of a task's whole scratch.
TSQ_INLINE constexpr int64_t partial_floats(int64_t value_width) {
  return kPartialHeader + padded_codes(value_width);
}
TSQ_INLINE constexpr int64_t spare_floats(const Attention& job) {
  return 3 * padded_codes(job.key_width) + padded_codes(job.value_width);
}
TSQ_INLINE constexpr int64_t scratch_floats(const Attention& job) {
  const int64_t widths = padded_codes(job.key_width) + partial_floats(job.value_width);
  return widths * (kKeyBlock + kMaxAttentionRows) + kKeyBlock * kMaxAttentionRows +
         partial_floats(job.value_width) + spare_floats(job);
}

// Some query rows of one KV head, and one segment of its keys. That head has `group` rows for each
// token, one per query head.
struct AttentionTask {
  int64_t batch, key_head, first_row, rows;
  int64_t segment, segments, first_key, end_key;
  bool is_tiled;
  float* scratch;
  float* partials;  // [batch][KV head][row][segment], if there are several segments.

  TSQ_INLINE float* partials_of(const Attention& job, int64_t index) const {
    const int64_t first = (batch * job.key_heads + key_head) * job.tokens * job.group + first_row;
    return partials + (first + index) * segments * partial_floats(job.value_width);
  }
};

// runtime/loops.py lists these two enumerations in the same order, and has the same limits.
// The first three types are those of FloatType. A register is a row of floats in scratch memory.
enum class OperandType { kFloat32, kBFloat16, kFloat16, kBool, kInt32, kInt64, kRegister };
// clang-format off
enum class Operation {
  kCopy, kAbs, kSqrt, kExp, kTanh, kSigmoid, kSilu, kGelu, kGeluTanh, kSin, kCos,
  kAdd, kSub, kMul, kDiv, kMaximum, kMinimum, kWhere, kSum, kMean, kAmax
};
// clang-format on
constexpr int kRowAxes = 4, kMaxOperands = 96, kMaxInstructions = 24;

// A tensor that a loop reads or writes. Strides are in bytes, and may be zero.
struct Operand {
  uint8_t* data;
  OperandType type;
  int64_t row_strides[kRowAxes], column_stride;
};

// One operation on a row. A reduction reads `width` values and writes one.
struct Instruction {
  Operation operation;
  int64_t width;
  int result, sources[3];  // Indices of operands. Unused ones are -1.
};

// Elementwise operations and reductions, which all run on one row before the next row starts.
struct Loop {
  int64_t sizes[kRowAxes], widest;
  int operand_count, instruction_count;
  Operand operands[kMaxOperands];
  Instruction instructions[kMaxInstructions];
};

// A loop needs this many padded rows of scratch memory, for operands that it has to convert.
constexpr int kConvertedRows = 4;

struct FloatBackend {
  // Runs one attention task. A streamed one on floats needs widths that are multiples of `lanes`.
  void (*attend)(const Attention&, const AttentionTask&);
  // Writes the outputs of a task's rows from the partial results of all segments.
  void (*join_segments)(const Attention&, const AttentionTask&);
  void (*quantize_row)(const uint8_t* from, FloatType, int64_t width, int bits, uint8_t* to,
                       float* scratch);
  void (*run_rows)(const Loop&, int64_t first_row, int64_t rows, float* scratch);
  int lanes, attention_rows;
};

}  // namespace tsquant
