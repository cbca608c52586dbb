// Reads the arguments of the ops that kernels/cpu/ops.py declares and *_ops.cpp implement. Every
// size and type is checked before a function of kernels.h sees a pointer.
#pragma once

#include <cstring>

#include "check.h"
#include "kernels.h"
#include "torch_abi.h"

namespace tsquant {

using torch::DType;
using torch::Slot;
using torch::Tensor;

void register_attention_ops();
void register_convolution_op();
void register_product_ops();
void register_sampling_ops();
void register_weight_ops();

inline double double_in(Slot slot) {
  double value;
  std::memcpy(&value, &slot, sizeof value);
  return value;
}

inline const float* floats_in(Tensor& tensor) {
  return reinterpret_cast<const float*>(tensor.contiguous_data());
}

inline const float* table_in(Tensor& levels) {
  if (!levels) return nullptr;
  // A stack of experts repeats its table.
  check(levels.dtype() == DType::kFloat32 && levels.numel() >= 16,
        "a table of levels must have 16 float32 values");
  return floats_in(levels);
}

// The arguments that describe an op's weight: levels, descriptor, rows and columns.
struct LayoutArguments {
  Tensor levels;
  Layout layout;

  explicit LayoutArguments(const Slot* slots) : levels(Tensor::from_optional(slots[0])) {
    layout = parse_layout(static_cast<int64_t>(slots[1]), static_cast<int64_t>(slots[2]),
                          static_cast<int64_t>(slots[3]), table_in(levels));
  }
};

inline FloatType float_type(DType dtype) {
  check(dtype <= DType::kFloat16, "the CPU kernel takes float32, bfloat16 or float16");
  return static_cast<FloatType>(dtype);
}

inline const uint8_t* packed_data(Tensor& packed, const Layout& layout, int rank = 2) {
  check(packed.dtype() == DType::kUInt8 && packed.rank() == rank &&
            packed.sizes()[rank - 2] == layout.panels &&
            packed.sizes()[rank - 1] == layout.panel_bytes,
        "the packed weight does not have the size that its format needs");
  const uint8_t* data = packed.contiguous_data();
  check(reinterpret_cast<uintptr_t>(data) % sizeof(float) == 0, "the packed weight is not aligned");
  return data;
}

inline Tensor empty_matrix(int64_t rows, int64_t columns, DType dtype) {
  const int64_t sizes[] = {rows, columns};
  return Tensor::empty(sizes, 2, dtype);
}

}  // namespace tsquant
