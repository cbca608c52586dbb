// The CPU kernels, as functions on raw memory whose sizes the caller has checked. Start here.
//
// A product is output = input * weight^T + bias, with a weight that pack.cpp has packed once. In
// each call, linear.cpp packs the input (compute/prepare.h) and spreads tasks (compute/multiply.h)
// over threads. Each task runs the micro-kernel (compute/tile.h). All files use these terms:
//
// code        The stored bits of one weight. It stands for an integer, an e4m3 float, or a level
//             (an entry of a lookup table). Each group of columns in a row shares a scale.
// panel       16 weight rows (output channels), packed together as a GEMM packs its B matrix.
// chunk       32 columns, which are one iteration of the K loop. A quad is 4 of them.
// tile        The panels that the micro-kernel covers at once, one weight row in each lane (NR).
// span        The consecutive tiles that a thread takes at once. With several input rows, it is
// one. strip       The input rows (tokens) that it covers at once (MR), packed as a list of
// records. record      One chunk of a strip: a header, and then a block for each input row. block
// 32 inputs with their scale and sums. Blocks of rows or of keys are cache blocks. step        The
// activation scale under which a block is rounded to integers. In kSteps and in the
//             micro-kernel's loop, a step is instead one multiply-add instruction.
// digit       One such rounding. If it loses too much, the residual is rounded too, as the next
//             digit, in an extra record. TwoDigitMath similarly splits a level into two bytes.
// headroom    The room in a 16-bit sum of byte products, which a larger step can provide.
// energies    The sums of squares of the weight's columns, which decide where digits are added.
// run         16 columns, which a rotated weight stores times a Hadamard matrix.
// patch       The inputs of one output pixel of a convolution, which are one input row of its
//             product: the channels of each tap of the window in turn. Only a strip's are gathered.
// epilogue    What a convolution applies to its results: a normalization, a sum and an activation.
// streamed    The GEMV path, for a few input rows (token generation). It decodes in registers.
// tiled       The GEMM path (prefill). It decodes a tile once, into L1, for many strips.
// segment     A run of keys. Attention for a few tokens splits a long cache into these, as tasks.
// loop        Elementwise operations and reductions that run fused, one row at a time. replay.h
//             runs loops, products and attention as the steps of one parallel region.
// vocabulary  The SIMD wrappers of one instruction set, in simd/. A backend is compute/ built with
//             one vocabulary, and backends.cpp chooses among them at run time.
#pragma once

#include "backend.h"
#include "float_backend.h"
#include "threads.h"

namespace tsquant {

struct BackendChoice {
  const char* name;
  const Backend* backend;
  const FloatBackend* floats;
  bool has_bf16_dot;
  bool is_supported;  // True if this processor can run it.
  Tuning tuning;
};

// Returns a backend of this build, or null past the end. The fastest is first, the portable last.
// Its tuning may be changed while no product runs.
BackendChoice* backend_choice(int index);

// Returns the first supported backend from `index` on, so that exported graphs run on older CPUs.
const BackendChoice& usable_backend(int index);

struct AttentionPlan {
  bool is_tiled, is_quantized, is_split;
};

// How this thread's latest calls were computed, for tests and benchmarks.
struct LatestCalls {
  const char *product_backend = nullptr, *attention_backend = nullptr;
  Plan product_plan;
  AttentionPlan attention_plan;
};
inline thread_local LatestCalls latest;

// The stored components of one matrix, each contiguous. Absent ones are null.
struct Components {
  uint8_t* codes;
  uint8_t* scales;
  uint8_t* zeros;
  uint8_t* outer_scales;  // Each row's outer scale, or its factors for nested scales.
};

// Asks the system for huge pages. This affects only memory that has not been written yet.
void prefer_huge_pages(uint8_t* memory, int64_t bytes);

void pack(const ThreadPool&, const Layout&, const Components&, uint8_t* packed);
void unpack(const ThreadPool&, const Layout&, const uint8_t* packed, const Components&);

// Writes the energy of each padded column as one byte (see compute/energies.h).
void measure_energies(const Layout&, const uint8_t* packed, uint8_t* energies);

// Computes `count` products and returns the plan that the first ran by. They must share one shape
// of input. Where their plans agree, their tiles form one list of tasks.
Plan linear(const ThreadPool&, const Product* products, int count = 1);

// Computes a product that has a `convolution`, and returns the plan that it ran by. The row strides
// of its input and output are their numbers of channels.
Plan convolve(const ThreadPool&, const Product&, int64_t groups);

// Copies [image][channel][pixel] to [image][pixel][channel].
void to_channels_last(const ThreadPool&, const uint8_t* from, uint8_t* to, FloatType,
                      int64_t images, int64_t channels, int64_t pixels);

// Computes scaled dot-product attention. Returns the plan that it ran by.
AttentionPlan attention(const ThreadPool&, int backend, const Attention&);

// Quantizes keys or values for a KV cache.
void quantize_heads(const ThreadPool&, int backend, const Quantization&);

// These take part in the same work within a parallel region, and do not wait for its end. With
// `waits`, the products start once the region's earlier tasks are finished.
void linear(Worker&, const Product* products, int count, bool waits);
void attention(Worker&, int backend, const Attention&);
void quantize_heads(Worker&, int backend, const Quantization&);

void dequantize(const ThreadPool&, const Layout&, const uint8_t* packed, const Matrix& output);

// Throws std::out_of_range unless an embedding of `rows` rows has this one.
void check_row(int64_t index, int64_t rows);
void look_up_row(const Layout&, const uint8_t* packed, int64_t index, const Matrix& output);

// Dequantizes the rows that `indices` names. Throws std::out_of_range if one does not exist.
void lookup(const ThreadPool&, const Layout&, const uint8_t* packed, const int64_t* indices,
            int64_t count, const Matrix& output);

void measure(const ThreadPool&, const Measurement&);
void search_scales(const ThreadPool&, const ScaleSearch&);
void encode(const ThreadPool&, const Encoding&);
void round_with_feedback(const ThreadPool&, const FeedbackRounding&);

}  // namespace tsquant
