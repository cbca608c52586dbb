// Reads the optional arguments that products and convolutions share. See kernels.h for terms.
#pragma once

#include <algorithm>
#include <vector>

#include "ops.h"

namespace tsquant {

// The two optional arguments that hold each matrix's ColumnMap. An empty tensor counts as absent.
struct ColumnMaps {
  Tensor scales, permutations;

  explicit ColumnMaps(const Slot* slots)
      : scales(Tensor::from_optional(slots[0])), permutations(Tensor::from_optional(slots[1])) {}

  ColumnMap of(int64_t matrix, int64_t matrices, int64_t columns) {
    const auto data = [&](Tensor& tensor, DType dtype) -> const uint8_t* {
      if (!tensor || tensor.numel() == 0) return nullptr;
      check(
          tensor.dtype() == dtype && tensor.numel() == matrices * columns,
          "column scales must be float32 and a permutation int32, with one value for each column");
      return tensor.contiguous_data() + 4 * matrix * columns;
    };
    const ColumnMap map{reinterpret_cast<const float*>(data(scales, DType::kFloat32)),
                        reinterpret_cast<const int32_t*>(data(permutations, DType::kInt32))};
    uint32_t largest = 0;
    for (int64_t i = 0; map.permutation && i < columns; ++i)
      largest = std::max<uint32_t>(largest, map.permutation[i]);
    check(largest < columns, "the permutation names a column that the weight does not have");
    return map;
  }
};

// The optional argument that holds each matrix's energies. They are measured in each call if the
// weight has too few rows to store any, or was joined from shards and holds those of each shard.
struct Energies {
  Tensor stored;
  std::vector<uint8_t> measured;

  explicit Energies(Slot slot) : stored(Tensor::from_optional(slot)) {}

  const uint8_t* of(int64_t matrix, int64_t matrices, const Layout& layout, const uint8_t* packed) {
    if (!layout.needs_energies()) return nullptr;
    const int64_t count = layout.padded_columns();
    check(!stored || stored.dtype() == DType::kUInt8, "column energies must be uint8");
    if (stored && stored.numel() == matrices * count)
      return stored.contiguous_data() + matrix * count;
    measured.resize(count);
    measure_energies(layout, packed, measured.data());
    return measured.data();
  }
};

inline void check_bias(const Tensor& bias, DType dtype, const Layout& layout) {
  check(!bias || (bias.dtype() == dtype && bias.rank() == 1 && bias.numel() == layout.rows),
        "the bias must have the input's dtype and one value for each output");
}

}  // namespace tsquant
