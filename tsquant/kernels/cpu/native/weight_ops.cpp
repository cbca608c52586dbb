// The ops that pack, unpack and decode a weight, or choose its scales and codes. See kernels.h for
// terms.
#include <vector>

#include "ops.h"

namespace tsquant {

namespace {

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

Matrix float_weight(Tensor& weight, const Layout& layout) {
  check_matrix(weight, weight.dtype(), layout.rows, layout.columns,
               "the weight does not have the stated size");
  const FloatType type = float_type(weight.dtype());
  return {weight.contiguous_data(), type, layout.columns};
}

// The row widths of the stored components, as bytes: codes, scales, zero points and outer scales.
struct StoredWidths {
  int64_t of[4];
  explicit StoredWidths(const Layout& layout)
      : of{ceil_div(layout.columns * layout.bits, 8), layout.groups * layout.scale_size,
           layout.groups * layout.zero_size, layout.outer_count * layout.outer_size} {}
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

void energies_op(Slot* stack, uint64_t, uint64_t) {
  Tensor packed(stack[0]);
  const auto [levels, layout] = LayoutArguments(stack + 1);
  const uint8_t* weight = packed_data(packed, layout);
  Tensor energies = empty_matrix(1, layout.padded_columns(), DType::kUInt8);
  measure_energies(layout, weight, energies.data());
  stack[0] = energies.release();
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

void measure_op(Slot* stack, uint64_t, uint64_t) {
  Tensor weight(stack[0]);
  const auto [levels, layout] = LayoutArguments(stack + 1);
  const Matrix matrix = float_weight(weight, layout);
  Tensor peaks = empty_matrix(layout.panels, 2, DType::kFloat32);
  Tensor sums = empty_matrix(layout.panels, 2 * layout.columns, DType::kFloat32);
  measure(torch::thread_pool(), {layout, matrix, reinterpret_cast<float*>(peaks.data()),
                                 reinterpret_cast<float*>(sums.data())});
  stack[0] = peaks.release();
  stack[1] = sums.release();
}

void search_op(Slot* stack, uint64_t, uint64_t) {
  Tensor weight(stack[0]), importance(stack[1]), targets(stack[2]);
  const auto [levels, layout] = LayoutArguments(stack + 3);
  check(layout.element != Element::kE4M3, "the scale search takes integers or levels");
  const Matrix matrix = float_weight(weight, layout);
  check_matrix(importance, DType::kFloat32, 1, layout.columns,
               "each column needs one float32 importance");
  check_matrix(targets, DType::kFloat32, 1, targets.numel(), "targets must be one float32 row");
  Tensor scales = empty_matrix(layout.rows, layout.groups, DType::kFloat32);
  search_scales(torch::thread_pool(), {layout, matrix, floats_in(importance), floats_in(targets),
                                       targets.numel(), reinterpret_cast<float*>(scales.data())});
  stack[0] = scales.release();
}

void encode_op(Slot* stack, uint64_t, uint64_t) {
  Tensor weight(stack[0]), scales(stack[1]), labels = Tensor::from_optional(stack[2]);
  const auto [levels, layout] = LayoutArguments(stack + 3);
  check(layout.element != Element::kE4M3 && layout.zero_point == ZeroPoint::kNone,
        "encoding takes integers without zero points, or levels");
  check(!labels == !levels, "labels go with a format that has levels");
  const Matrix matrix = float_weight(weight, layout);
  check_matrix(scales, DType::kFloat32, layout.rows, layout.groups,
               "each group needs one float32 scale");
  Tensor codes = empty_matrix(layout.rows, StoredWidths(layout).of[0], DType::kUInt8);
  encode(torch::thread_pool(), {layout, matrix, floats_in(scales), table_in(labels), codes.data()});
  stack[0] = codes.release();
}

void round_op(Slot* stack, uint64_t, uint64_t) {
  Tensor targets(stack[0]), feedback(stack[1]), costs(stack[2]), scales(stack[3]), zeros(stack[4]);
  const auto [levels, layout] = LayoutArguments(stack + 5);
  const int64_t rows = layout.rows, columns = layout.columns;
  const int64_t span = feedback.numel() / columns;
  const int64_t candidates = scales.numel() / (layout.groups * rows);
  check(rows % kPanelRows == 0 && layout.group_size <= kMaxRoundedGroup && candidates > 0 &&
            (span == columns || span == layout.group_size),
        "rounding needs whole panels, a candidate, and feedback within a row or a small group");
  const char* message = "an argument of the rounding does not have the stated size";
  check_matrix(targets, DType::kFloat32, columns, rows, message);
  check_matrix(feedback, DType::kFloat32, columns, span, message);
  check_matrix(costs, DType::kFloat32, 1, columns, message);
  check_matrix(scales, DType::kFloat32, candidates * layout.groups, rows, message);
  check_matrix(zeros, DType::kFloat32, candidates * layout.groups, rows, message);
  Tensor rounded = empty_matrix(columns, rows, DType::kFloat32);
  Tensor choices = empty_matrix(layout.groups, rows, DType::kInt64);
  round_with_feedback(torch::thread_pool(), {layout, floats_in(targets), floats_in(feedback), span,
                                             floats_in(costs), floats_in(scales), floats_in(zeros),
                                             candidates, reinterpret_cast<float*>(rounded.data()),
                                             reinterpret_cast<int64_t*>(choices.data())});
  stack[0] = rounded.release();
  stack[1] = choices.release();
}

}  // namespace

void register_weight_ops() {
  torch::register_cpu_kernel<pack_op>("cpu_pack");
  torch::register_cpu_kernel<unpack_op>("cpu_unpack");
  torch::register_cpu_kernel<energies_op>("cpu_energies");
  torch::register_cpu_kernel<dequantize_op>("cpu_dequantize");
  torch::register_cpu_kernel<lookup_op>("cpu_lookup");
  torch::register_cpu_kernel<measure_op>("cpu_measure");
  torch::register_cpu_kernel<search_op>("cpu_search");
  torch::register_cpu_kernel<encode_op>("cpu_encode");
  torch::register_cpu_kernel<round_op>("cpu_round");
}

}  // namespace tsquant
