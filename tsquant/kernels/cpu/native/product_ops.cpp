// The ops for products with a quantized weight. See kernels.h for terms.
#include <cstring>
#include <vector>

#include "weight_arguments.h"

namespace tsquant {

namespace {

// Checks the arguments of one product, allocates `output`, and returns the product to run.
Product checked_product(Tensor& input, const Layout& layout, Tensor& packed, Tensor& bias,
                        ColumnMaps& maps, Energies& energies, Tensor& output) {
  const DType dtype = input.dtype();
  const FloatType type = float_type(dtype);
  std::vector<int64_t> sizes(input.sizes(), input.sizes() + input.rank());
  check(!sizes.empty() && sizes.back() == layout.columns,
        "the input's last size is not the weight's width");
  check_bias(bias, dtype, layout);
  const uint8_t* weight = packed_data(packed, layout);

  sizes.back() = layout.rows;
  output = Tensor::empty(sizes.data(), sizes.size(), dtype);
  return {layout,
          weight,
          {input.contiguous_data(), type, layout.columns},
          {output.data(), type, layout.rows},
          bias ? bias.contiguous_data() : nullptr,
          input.numel() / layout.columns,
          maps.of(0, 1, layout.columns),
          energies.of(0, 1, layout, weight)};
}

void linear_op(Slot* stack, uint64_t, uint64_t) {
  Tensor input(stack[0]), packed(stack[1]), bias = Tensor::from_optional(stack[2]), output(0);
  ColumnMaps maps(stack + 3);
  Energies energies(stack[9]);
  const auto [levels, layout] = LayoutArguments(stack + 5);
  const Product product = checked_product(input, layout, packed, bias, maps, energies, output);
  linear(torch::thread_pool(), &product);
  stack[0] = output.release();
}

// Rows [ends[e - 1], ends[e]) of the input go to expert e. Rows past the last end give zeros.
void grouped_linear_op(Slot* stack, uint64_t, uint64_t) {
  Tensor input(stack[0]), packed(stack[1]), ends(stack[2]);
  ColumnMaps maps(stack + 3);
  Energies energies(stack[9]);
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
    const uint8_t* weight = weights + expert * layout.panels * layout.panel_bytes;
    const Product product{layout,
                          weight,
                          from.from_row(done),
                          to.from_row(done),
                          nullptr,
                          end[expert] - done,
                          maps.of(expert, experts, layout.columns),
                          energies.of(expert, experts, layout, weight)};
    linear(torch::thread_pool(), &product);
  }
  if (done < rows) std::memset(to.at(done, 0), 0, to.at(rows, 0) - to.at(done, 0));
  stack[0] = result.release();
}

}  // namespace

void register_product_ops() {
  torch::register_cpu_kernel<linear_op>("cpu_linear");
  torch::register_cpu_kernel<grouped_linear_op>("cpu_grouped_linear");
}

}  // namespace tsquant
