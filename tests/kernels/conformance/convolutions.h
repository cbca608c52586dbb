// Checks convolutions, with groups and epilogues, against sums in double precision.
#pragma once

#include "weights.h"

namespace {

Window random_window() {
  Window along{1 + pick(3), 1 + pick(2), pick(3), 1 + pick(2), 0, 0};
  const int64_t span = (along.taps - 1) * along.dilation + 1;
  along.inputs = span + pick(5);
  along.outputs = (along.inputs + 2 * along.padding - span) / along.stride + 1;
  return along;
}

// Returns the input's pixel under a tap of an output's pixel, or -1 if that is in the padding.
int64_t pixel_under(const Window (&axes)[3], int64_t output, int64_t tap) {
  int64_t pixel = 0, stride = 1;
  for (int axis = 2; axis >= 0; --axis) {
    const Window& along = axes[axis];
    const int64_t at =
        output % along.outputs * along.stride + tap % along.taps * along.dilation - along.padding;
    if (at < 0 || at >= along.inputs) return -1;
    pixel += at * stride, stride *= along.inputs;
    output /= along.outputs, tap /= along.taps;
  }
  return pixel + output * stride;
}

bool convolves(int backend, FloatType type) {
  Convolution convolution{
      {pick(3) ? Window{1, 1, 0, 1, 1, 1} : random_window(), random_window(), random_window()},
      1 + pick(40),
      pick(2) == 1,
      {}};
  const int64_t images = 1 + pick(2), groups = 1 + pick(3), group_rows = 17 + pick(50);
  const int64_t channels = convolution.group_channels, rows = images * convolution.pixels();
  int64_t taps = 1, pixels = images;
  for (const Window& along : convolution.axes) taps *= along.taps, pixels *= along.inputs;
  const int fields[] = {0, pick(2) ? 8 : 4, 2, 0, 0, 0, 0, pick(2), backend};
  Weight weight(parse_layout(descriptor_of(fields), groups * group_rows, taps * channels, nullptr));
  const Layout& layout = weight.layout;
  Bytes packed(layout.panels * layout.panel_bytes), energies(layout.padded_columns());
  pack(kPool, layout, weight.components(), packed.data());
  measure_energies(layout, packed.data(), energies.data());

  FloatMatrix input(pixels, groups * channels, type), output(rows, layout.rows, type),
      addend(rows, layout.rows, type), bias(1, layout.rows, type);
  std::vector<float> factors(layout.rows + kMaxTileWidth), offsets(factors.size());
  for (int64_t i = 0; i < layout.rows; ++i) factors[i] = (1 + i % 3) / 64.0f, offsets[i] = i % 5;
  convolution.epilogue = {factors.data(),         offsets.data(), addend.view(),
                          Activation::kLeakyRelu, 0.5f,           0};
  convolve(kPool,
           {layout,
            packed.data(),
            input.view(),
            output.view(),
            bias.bytes.data(),
            rows,
            {},
            layout.needs_energies() ? energies.data() : nullptr,
            &convolution},
           groups);

  Distance distance;
  for (int trial = 0; trial < 300; ++trial) {
    const int64_t row = pick(rows), filter = pick(layout.rows);
    double sum = bias.at(0, filter);
    for (int64_t tap = 0; tap < taps; ++tap) {
      const int64_t pixel = pixel_under(convolution.axes, row, tap);
      for (int64_t i = 0; pixel >= 0 && i < channels; ++i)
        sum += input.at(pixel, filter / group_rows * channels + i) *
               weight.at(filter, tap * channels + i);
    }
    sum = sum * factors[filter] + offsets[filter] + addend.at(row, filter);
    const int64_t plane = convolution.pixels();
    const double actual =
        convolution.is_channels_last
            ? output.at(row, filter)
            : output.at(0, (row / plane * layout.rows + filter) * plane + row % plane);
    distance.add(actual, sum < 0 ? sum / 2 : sum, sum);
  }
  return distance.is_within(2 * rounding_of(type) + (layout.needs_energies() ? 0.01 : 0));
}

}  // namespace
