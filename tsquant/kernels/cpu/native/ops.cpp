// The CPU implementations of the ops that kernels/cpu/ops.py declares, and the library's C entry
// points. Every size and type is checked here, before a kernel sees a pointer.
#include <algorithm>
#include <cstdio>
#include <cstring>
#include <vector>

#include "check.h"
#include "kernels.h"
#include "torch_abi.h"

#define TSQ_EXPORT extern "C" __attribute__((visibility("default")))

namespace tsquant {

namespace {

using torch::DType;
using torch::Slot;
using torch::Tensor;

// How this thread's latest product was computed, for tests and benchmarks.
thread_local const char* last_backend = nullptr;
thread_local Plan last_plan;

void run_product(const Product& product) {
  last_plan = linear(torch::thread_pool(), product);
  last_backend = usable_backend(product.layout.backend).name;
}

const float* floats_in(Tensor& tensor) {
  return reinterpret_cast<const float*>(tensor.contiguous_data());
}

// Every op ends with these four arguments.
struct LayoutArguments {
  Tensor levels;
  Layout layout;

  explicit LayoutArguments(const Slot* slots) : levels(Tensor::from_optional(slots[0])) {
    // A stack of experts repeats its table.
    check(!levels || (levels.dtype() == DType::kFloat32 && levels.numel() >= 16),
          "a table of levels must have 16 float32 values");
    layout = parse_layout(static_cast<int64_t>(slots[1]), static_cast<int64_t>(slots[2]),
                          static_cast<int64_t>(slots[3]), levels ? floats_in(levels) : nullptr);
  }
};

FloatType float_type(DType dtype) {
  check(dtype <= DType::kFloat16, "the CPU kernel takes float32, bfloat16 or float16");
  return static_cast<FloatType>(dtype);
}

// Arguments name a float type by its position in FloatType.
DType requested_dtype(Slot slot) {
  check(slot <= static_cast<Slot>(DType::kFloat16),
        "the CPU kernel gives float32, bfloat16 or float16");
  return static_cast<DType>(slot);
}

void check_matrix(const Tensor& tensor, DType dtype, int64_t rows, int64_t columns,
                  const char* message) {
  check(tensor && tensor.dtype() == dtype && tensor.rank() == 2 && tensor.sizes()[0] == rows &&
            tensor.sizes()[1] == columns,
        message);
}

const uint8_t* packed_data(Tensor& packed, const Layout& layout, int rank = 2) {
  check(packed.dtype() == DType::kUInt8 && packed.rank() == rank &&
            packed.sizes()[rank - 2] == layout.panels &&
            packed.sizes()[rank - 1] == layout.panel_bytes,
        "the packed weight does not have the size that its format needs");
  const uint8_t* data = packed.contiguous_data();
  check(reinterpret_cast<uintptr_t>(data) % sizeof(float) == 0, "the packed weight is not aligned");
  return data;
}

Tensor empty_matrix(int64_t rows, int64_t columns, DType dtype) {
  const int64_t sizes[] = {rows, columns};
  return Tensor::empty(sizes, 2, dtype);
}

// The row widths of the stored components, as bytes: codes, scales, zero points and outer scales.
struct StoredWidths {
  int64_t of[4];
  explicit StoredWidths(const Layout& layout)
      : of{ceil_div(layout.columns * layout.bits, 8), layout.groups * layout.scale_size,
           layout.groups * layout.zero_size, layout.has_outer_scale ? 4 : 0} {}
};

Components components_in(Tensor (&parts)[4]) {
  return {parts[0].contiguous_data(), parts[1].contiguous_data(), parts[2].contiguous_data(),
          parts[3].contiguous_data()};
}

void pack_op(Slot* stack, uint64_t, uint64_t) {
  Tensor parts[] = {Tensor(stack[0]), Tensor(stack[1]), Tensor(stack[2]), Tensor(stack[3])};
  const auto [levels, layout] = LayoutArguments(stack + 4);
  for (int i = 0; i < 4; ++i)
    check_matrix(parts[i], DType::kUInt8, layout.rows, StoredWidths(layout).of[i],
                 "a component does not have the size that its format needs");
  Tensor packed = empty_matrix(layout.panels, layout.panel_bytes, DType::kUInt8);
  pack(torch::thread_pool(), layout, components_in(parts), packed.data());
  stack[0] = packed.release();
}

void unpack_op(Slot* stack, uint64_t, uint64_t) {
  Tensor packed(stack[0]);
  const auto [levels, layout] = LayoutArguments(stack + 1);
  const uint8_t* data = packed_data(packed, layout);
  const auto part = [&layout = layout](int i) {
    return empty_matrix(layout.rows, StoredWidths(layout).of[i], DType::kUInt8);
  };
  Tensor parts[] = {part(0), part(1), part(2), part(3)};
  unpack(torch::thread_pool(), layout, data, components_in(parts));
  for (int i = 0; i < 4; ++i) stack[i] = parts[i].release();
}

// The two optional arguments that hold a ColumnMap for each matrix.
struct ColumnMaps {
  Tensor scales, permutations;

  explicit ColumnMaps(const Slot* slots)
      : scales(Tensor::from_optional(slots[0])), permutations(Tensor::from_optional(slots[1])) {}

  ColumnMap of(int64_t matrix, int64_t matrices, int64_t columns) {
    const auto data = [&](Tensor& tensor, DType dtype) -> const uint8_t* {
      if (!tensor) return nullptr;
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

void linear_op(Slot* stack, uint64_t, uint64_t) {
  Tensor input(stack[0]), packed(stack[1]), bias = Tensor::from_optional(stack[2]);
  ColumnMaps maps(stack + 3);
  const auto [levels, layout] = LayoutArguments(stack + 5);
  const DType dtype = input.dtype();
  const FloatType type = float_type(dtype);
  std::vector<int64_t> sizes(input.sizes(), input.sizes() + input.rank());
  check(!sizes.empty() && sizes.back() == layout.columns,
        "the input's last size is not the weight's width");
  check(!bias || (bias.dtype() == dtype && bias.rank() == 1 && bias.numel() == layout.rows),
        "the bias must have the input's dtype and one value for each output");
  const uint8_t* weight = packed_data(packed, layout);

  sizes.back() = layout.rows;
  Tensor output = Tensor::empty(sizes.data(), sizes.size(), dtype);
  run_product({layout,
               weight,
               {input.contiguous_data(), type, layout.columns},
               {output.data(), type, layout.rows},
               bias ? bias.contiguous_data() : nullptr,
               input.numel() / layout.columns,
               maps.of(0, 1, layout.columns)});
  stack[0] = output.release();
}

// Rows [ends[e - 1], ends[e]) of the input go to expert e. Rows past the last end give zeros.
void grouped_linear_op(Slot* stack, uint64_t, uint64_t) {
  Tensor input(stack[0]), packed(stack[1]), ends(stack[2]);
  ColumnMaps maps(stack + 3);
  const auto [levels, layout] = LayoutArguments(stack + 5);
  const FloatType type = float_type(input.dtype());
  check(input.rank() == 2 && input.sizes()[1] == layout.columns,
        "the input must be a matrix of the weight's width");
  check(ends.dtype() == DType::kInt64 && ends.rank() == 1,
        "the ends of the groups must be an int64 vector");
  const int64_t rows = input.sizes()[0], experts = ends.numel();
  check(packed.rank() == 3 && packed.sizes()[0] == experts,
        "each expert needs exactly one group of rows");
  const uint8_t* weights = packed_data(packed, layout, 3);
  const int64_t* end = reinterpret_cast<const int64_t*>(ends.contiguous_data());

  Tensor result = empty_matrix(rows, layout.rows, input.dtype());
  const Matrix from{input.contiguous_data(), type, layout.columns},
      to{result.data(), type, layout.rows};
  int64_t done = 0;
  for (int64_t expert = 0; expert < experts; done = end[expert++]) {
    check(done <= end[expert] && end[expert] <= rows,
          "the ends of the groups must ascend within the input");
    if (done == end[expert]) continue;
    run_product({layout, weights + expert * layout.panels * layout.panel_bytes, from.from_row(done),
                 to.from_row(done), nullptr, end[expert] - done,
                 maps.of(expert, experts, layout.columns)});
  }
  if (done < rows) std::memset(to.at(done, 0), 0, to.at(rows, 0) - to.at(done, 0));
  stack[0] = result.release();
}

void dequantize_op(Slot* stack, uint64_t, uint64_t) {
  Tensor packed(stack[0]);
  const DType dtype = requested_dtype(stack[1]);
  const auto [levels, layout] = LayoutArguments(stack + 2);
  const uint8_t* weight = packed_data(packed, layout);
  Tensor output = empty_matrix(layout.rows, layout.columns, dtype);
  dequantize(torch::thread_pool(), layout, weight,
             {output.data(), float_type(dtype), layout.columns});
  stack[0] = output.release();
}

void lookup_op(Slot* stack, uint64_t, uint64_t) {
  Tensor indices(stack[0]), packed(stack[1]);
  const DType dtype = requested_dtype(stack[2]);
  const auto [levels, layout] = LayoutArguments(stack + 3);
  check(indices.dtype() == DType::kInt64, "indices must be int64");
  const uint8_t* weight = packed_data(packed, layout);
  std::vector<int64_t> sizes(indices.sizes(), indices.sizes() + indices.rank());
  sizes.push_back(layout.columns);
  Tensor output = Tensor::empty(sizes.data(), sizes.size(), dtype);
  lookup(torch::thread_pool(), layout, weight,
         reinterpret_cast<const int64_t*>(indices.contiguous_data()), indices.numel(),
         {output.data(), float_type(dtype), layout.columns});
  stack[0] = output.release();
}

void search_op(Slot* stack, uint64_t, uint64_t) {
  Tensor weight(stack[0]), importance(stack[1]), targets(stack[2]);
  const auto [levels, layout] = LayoutArguments(stack + 3);
  check(layout.element != Element::kE4M3, "the scale search takes integers or levels");
  check_matrix(weight, weight.dtype(), layout.rows, layout.columns,
               "the weight does not have the stated size");
  check_matrix(importance, DType::kFloat32, 1, layout.columns,
               "each column needs one float32 importance");
  check_matrix(targets, DType::kFloat32, 1, targets.numel(), "targets must be one float32 row");
  const FloatType type = float_type(weight.dtype());
  Tensor scales = empty_matrix(layout.rows, layout.groups, DType::kFloat32);
  search_scales(torch::thread_pool(), {layout,
                                       {weight.contiguous_data(), type, layout.columns},
                                       floats_in(importance),
                                       floats_in(targets),
                                       targets.numel(),
                                       reinterpret_cast<float*>(scales.data())});
  stack[0] = scales.release();
}

}  // namespace

// Returns null, or why the kernels could not be registered.
TSQ_EXPORT const char* tsquant_register(const char* torch_library_path) {
  static std::string failure;
  try {
    torch::connect(torch_library_path);
    torch::register_cpu_kernel("cpu_pack", pack_op);
    torch::register_cpu_kernel("cpu_unpack", unpack_op);
    torch::register_cpu_kernel("cpu_linear", linear_op);
    torch::register_cpu_kernel("cpu_grouped_linear", grouped_linear_op);
    torch::register_cpu_kernel("cpu_dequantize", dequantize_op);
    torch::register_cpu_kernel("cpu_lookup", lookup_op);
    torch::register_cpu_kernel("cpu_search", search_op);
    return nullptr;
  } catch (const std::exception& error) {
    failure = error.what();
    return failure.c_str();
  }
}

TSQ_EXPORT const char* tsquant_backend_name(int index) {
  return backend_choice(index) ? backend_choice(index)->name : nullptr;
}

TSQ_EXPORT bool tsquant_backend_is_supported(int index) {
  return backend_choice(index) && backend_choice(index)->is_supported;
}

TSQ_EXPORT void tsquant_prefer_huge_pages(uint8_t* memory, int64_t bytes) {
  prefer_huge_pages(memory, bytes);
}

// Describes this thread's latest product and forgets it. Null if there has been none since.
TSQ_EXPORT const char* tsquant_take_last_product() {
  thread_local char text[64];
  if (!last_backend) return nullptr;
  const char* const maths[] = {"int8", "int16", "float32", "bfloat16"};
  std::snprintf(text, sizeof text, "%s %s %s", last_backend,
                maths[static_cast<int>(last_plan.math)],
                last_plan.decodes_once ? "tiled" : "streamed");
  last_backend = nullptr;
  return text;
}

}  // namespace tsquant
