// The encoding of the steps that replay() runs, which runtime/encoding.py writes.
//
// Steps are a list of 32-bit words that serves all calls. Every size, stride and address in them
// refers to a table of 64-bit numbers, which is filled for each call.
#pragma once

#include "float_backend.h"
#include "threads.h"

namespace tsquant {

using Number = int32_t;  // An index into the table.

// The sum of two numbers. It is null if both are zero.
struct Address {
  Number base, offset;
};

enum class StepKind : int32_t { kLinear, kAttention, kLoop, kLookup, kQuantize };

// This header is followed by the record of its kind.
struct Step {
  StepKind kind;
  int32_t length;  // The words up to the next step.
  int32_t waits;   // If set, all earlier steps must finish before this one starts.
  Number size;     // The multiply-adds, or for the other kinds the elements that are computed.
};

// Products of one contiguous input with `count` weights, whose records follow.
constexpr int kMaxJoinedProducts = 4;
struct LinearRecord {
  Address input;
  int32_t type, count;
  Number rows, columns;
};

struct WeightRecord {
  Number descriptor, rows;
  Address packed, bias, column_scales, permutation, levels, energies, output;
};

// Dequantizes the rows of a weight that `count` int64 indices name.
struct LookupRecord {
  Address indices, packed, levels, output;
  int32_t type;
  Number count, descriptor, rows, columns;
};

struct HeadsRecord {
  Address data;
  Number strides[3];
};

struct AttentionRecord {
  HeadsRecord queries, keys, values, mask, bias;
  Address output;
  Number batch, key_heads, group, tokens, length, key_width, value_width;
  int32_t type, is_causal;
  float scale, softcap;
  Address sinks;
  int32_t key_bits, value_bits;
};

struct QuantizeRecord {
  HeadsRecord input;
  Address output;
  Number batch, heads, tokens, width;
  int32_t type, bits;
};

// The records of the operands follow, and then those of the instructions.
struct LoopRecord {
  Number sizes[kRowAxes];
  int32_t registers, operands, instructions;
};

struct OperandRecord {
  int32_t type;
  Address data;  // For a register, `base` is its number.
  Number strides[kRowAxes + 1];
};

struct InstructionRecord {
  int32_t operation;
  Number width;
  int32_t result, sources[3];
};

// Runs steps from word `begin` on, and returns the word at which it stopped. That is before `end`
// if the steps are long. Products name their own backend, and the other steps use `backend`.
// Throws std::out_of_range if a lookup names a row that does not exist.
int64_t replay(const ThreadPool&, int backend, const int32_t* words, int64_t begin, int64_t end,
               const int64_t* table);

}  // namespace tsquant
