// The op for a convolution with a quantized weight. See kernels.h for terms.
#include <algorithm>
#include <cmath>

#include "weight_arguments.h"

namespace tsquant {

namespace {

constexpr int64_t kMaxSetting = 1 << 28;

// Reads the taps, stride, padding and dilation of three axes. Those that the input lacks are first.
void read_axes(const Slot* slots, const Tensor& input, Window (&axes)[3]) {
  for (int axis = 0; axis < 3; ++axis) {
    const int64_t* given = reinterpret_cast<const int64_t*>(slots) + 4 * axis;
    const int64_t place = input.rank() - 3 + axis;
    Window& along = axes[axis];
    along = {given[0], given[1], given[2], given[3], place < 2 ? 1 : input.sizes()[place], 0};
    check(least(least(along.taps, along.stride), along.dilation) > 0 && along.padding >= 0 &&
              *std::max_element(given, given + 4) <= kMaxSetting,
          "a convolution's window, stride and dilation must be positive, and its padding not less "
          "than zero");
    const int64_t spare = along.inputs + 2 * along.padding - (along.taps - 1) * along.dilation - 1;
    check(spare >= 0, "the convolution's window is larger than its padded input");
    along.outputs = spare / along.stride + 1;
    check(place >= 2 || along.outputs == 1, "the input lacks an axis of the convolution");
  }
}

// Returns the strides of a dense tensor of [image][channel][axes] in one of the two orders.
std::vector<int64_t> dense_strides(const int64_t* sizes, int64_t rank, bool is_channels_last) {
  std::vector<int64_t> strides(rank, 1);
  int64_t stride = is_channels_last ? sizes[1] : 1;
  for (int64_t axis = rank - 1; axis > 1; stride *= most(sizes[axis--], 1)) strides[axis] = stride;
  strides[1] = is_channels_last ? 1 : stride;
  strides[0] = is_channels_last ? stride : stride * sizes[1];
  return strides;
}

// Returns a tensor's values with the channels last. If it has to copy them, `copy` holds them.
uint8_t* channels_last_data(Tensor& images, Scratch& copy) {
  const int64_t rank = images.rank(), count = images.sizes()[0], channels = images.sizes()[1];
  const std::vector<int64_t> wanted = dense_strides(images.sizes(), rank, true);
  bool is_so = true;
  for (int64_t axis = 0; axis < rank; ++axis)
    is_so &= images.sizes()[axis] == 1 || images.strides()[axis] == wanted[axis];
  if (is_so || images.numel() == 0) return images.strided_data();
  const FloatType type = float_type(images.dtype());
  to_channels_last(torch::thread_pool(), images.contiguous_data(),
                   copy.reserve(images.numel() * size_of(type)), type, count, channels,
                   images.numel() / count / channels);
  return copy.data();
}

// The optional arguments of a batch normalization, which become a factor and an offset per channel.
struct Normalization {
  Tensor mean, variance, gain, shift;
  double epsilon;
  std::vector<float> factors, offsets;

  explicit Normalization(const Slot* slots)
      : mean(Tensor::from_optional(slots[0])),
        variance(Tensor::from_optional(slots[1])),
        gain(Tensor::from_optional(slots[2])),
        shift(Tensor::from_optional(slots[3])),
        epsilon(double_in(slots[4])) {}

  void fold_into(Epilogue& epilogue, const Layout& layout) {
    const int64_t channels = layout.rows;
    if (!mean && !variance && !gain && !shift) return;
    const auto read = [&](Tensor& tensor, float absent) {
      std::vector<float> values(channels + kMaxTileWidth, absent);
      if (!tensor) return values;
      check(tensor.numel() == channels, "a normalization must have one value for each channel");
      usable_backend(layout.backend)
          .backend->read_floats(tensor.contiguous_data(), float_type(tensor.dtype()), channels,
                                values.data());
      return values;
    };
    factors = read(gain, 1), offsets = read(shift, 0);
    const std::vector<float> means = read(mean, 0), variances = read(variance, 1);
    for (int64_t i = 0; i < channels; ++i) {
      factors[i] /= std::sqrt(variances[i] + static_cast<float>(epsilon));
      offsets[i] -= means[i] * factors[i];
    }
    epilogue.factors = factors.data(), epilogue.offsets = offsets.data();
  }
};

void convolution_op(Slot* stack, uint64_t, uint64_t) {
  Tensor input(stack[0]), packed(stack[1]), bias = Tensor::from_optional(stack[2]);
  ColumnMaps maps(stack + 3);
  Energies energies(stack[9]);
  Normalization normalization(stack + 24);
  Tensor addend = Tensor::from_optional(stack[29]);
  const auto [levels, layout] = LayoutArguments(stack + 5);

  const DType dtype = input.dtype();
  const FloatType type = float_type(dtype);
  const int64_t rank = input.rank(), groups = stack[22];
  check(3 <= rank && rank <= 5, "a convolution's input must have 3 to 5 axes");
  Convolution convolution{};
  read_axes(stack + 10, input, convolution.axes);
  const int64_t channels = input.sizes()[1];
  check(groups > 0 && channels % groups == 0 && layout.rows % groups == 0,
        "a convolution's groups must divide its input and output channels");
  double columns = convolution.group_channels = channels / groups;
  for (const Window& along : convolution.axes) columns *= along.taps;
  check(columns == layout.columns, "the input's channels are not those of the weight");
  check_bias(bias, dtype, layout);
  const ColumnMap map = maps.of(0, 1, layout.columns);
  check(!map.permutation, "a convolution's columns cannot be permuted");

  std::vector<int64_t> sizes{input.sizes()[0], layout.rows};
  for (int64_t axis = 5 - rank; axis < 3; ++axis) sizes.push_back(convolution.axes[axis].outputs);
  convolution.is_channels_last = stack[23] & 1;
  const std::vector<int64_t> strides =
      dense_strides(sizes.data(), rank, convolution.is_channels_last);
  Tensor output = Tensor::empty(sizes.data(), rank, dtype, strides.data());

  Epilogue& epilogue = convolution.epilogue;
  Scratch input_copy, addend_copy;
  normalization.fold_into(epilogue, layout);
  if (addend) {
    check(addend.rank() == rank && std::equal(sizes.begin(), sizes.end(), addend.sizes()),
          "the addend must have the shape of the convolution's output");
    epilogue.addend = {channels_last_data(addend, addend_copy), float_type(addend.dtype()),
                       layout.rows};
  }
  check(stack[30] <= static_cast<Slot>(Activation::kGeluTanh), "the activation is unknown");
  epilogue.activation = static_cast<Activation>(stack[30]);
  epilogue.low = double_in(stack[31]), epilogue.high = double_in(stack[32]);

  const uint8_t* weight = packed_data(packed, layout);
  convolve(torch::thread_pool(),
           {layout,
            weight,
            {channels_last_data(input, input_copy), type, channels},
            {output.strided_data(), type, layout.rows},
            bias ? bias.contiguous_data() : nullptr,
            sizes[0] * convolution.pixels(),
            map,
            energies.of(0, 1, layout, weight),
            &convolution},
           groups);
  stack[0] = output.release();
}

}  // namespace

void register_convolution_op() { torch::register_cpu_kernel<convolution_op>("cpu_convolution"); }

}  // namespace tsquant
