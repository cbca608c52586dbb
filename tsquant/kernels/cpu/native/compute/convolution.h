// The two ends of a product that is a convolution: gathering a patch of the input, and finishing a
// task's outputs. See kernels.h for terms.
#pragma once

// Reads the patch of output pixel `row` as floats, and fills up with zeros to `padded`.
void read_patch(const Product& product, int64_t row, float* to, int64_t padded) {
  const Window* axes = product.convolution->axes;
  int64_t starts[3];
  for (int axis = 2; axis >= 0; --axis) {
    const int64_t outer = floor_div(row, axes[axis].outputs);
    starts[axis] = (row - outer * axes[axis].outputs) * axes[axis].stride - axes[axis].padding;
    row = outer;
  }
  const int64_t channels = product.convolution->group_channels;
  const int64_t whole_vectors = ceil_div(channels, kLanes) * kLanes;
  // Calls body(index) for each tap along an axis. An index is negative within the padding.
  const auto for_each_tap = [&](int axis, int64_t outer, auto body) TSQ_LAMBDA {
    const Window& along = axes[axis];
    for (int64_t tap = 0, at = starts[axis]; tap < along.taps; ++tap, at += along.dilation)
      body(outer < 0 || at < 0 || at >= along.inputs ? -1 : outer * along.inputs + at);
  };
  const float* end = to + padded;
  for_each_tap(0, row, [&](int64_t plane) TSQ_LAMBDA {
    for_each_tap(1, plane, [&](int64_t line) TSQ_LAMBDA {
      for_each_tap(2, line, [&](int64_t pixel) TSQ_LAMBDA {
        if (pixel >= 0)
          read_row(product.input.at(pixel, 0), product.input.type, channels, to, whole_vectors);
        else
          for (int64_t i = 0; i < channels; i += kLanes) store(to + i, Floats{});
        to += channels;
      });
    });
  });
  while (to < end) *to++ = 0;
}

void read_floats(const uint8_t* from, FloatType type, int64_t count, float* to) {
  read_row(from, type, count, to, ceil_div(count, kLanes) * kLanes);
}

// Replaces each vector x of `count` floats by function(x).
template <class Function>
TSQ_INLINE void map_floats(float* values, int64_t count, Function function) {
  for (int64_t i = 0; i < count; i += kLanes) store(values + i, function(load<Floats>(values + i)));
}

void activate(const Epilogue& epilogue, float* values, int64_t count) {
  const Floats low = splat(epilogue.low), high = splat(epilogue.high);
  switch (epilogue.activation) {
    case Activation::kNone:
      return;
    case Activation::kClamp:  // In this order of operands, NaN stays NaN.
      return map_floats(values, count, [&](Floats x) { return smaller(high, larger(low, x)); });
    case Activation::kLeakyRelu:
      return map_floats(values, count, [&](Floats x) { return x < 0 ? x * low : x; });
    case Activation::kHardswish:
      return map_floats(values, count, [](Floats x) {
        return x * smaller(splat(6), larger(Floats{}, x + 3)) * (1 / 6.0f);
      });
    case Activation::kSilu:
      return map_floats(values, count, [](Floats x) { return x * sigmoid(x); });
    case Activation::kGelu:
      return map_floats(values, count, [](Floats x) { return gelu(x); });
    case Activation::kGeluTanh:
      return map_floats(values, count, [](Floats x) { return tanh_gelu(x); });
  }
}

// Writes a task's results to an output that stores each channel of an image as one plane.
void write_planes(const Product& product, const Task& task, const float* results, int64_t width,
                  int64_t channel, int64_t count) {
  const Convolution& convolution = *product.convolution;
  const int64_t pixels = convolution.pixels();
  for (int64_t row = 0, run; row < task.rows; row += run) {
    const int64_t image = (task.first_row + row) / pixels;
    const int64_t pixel = task.first_row + row - image * pixels;
    run = least(task.rows - row, pixels - pixel);
    for (int64_t i = 0; i < count; ++i) {
      float plane[kMaxTaskStrips * kMaxStripRows];
      for (int64_t p = 0; p < run; ++p) plane[p] = results[(row + p) * width + i];
      const int64_t at = (image * product.output.row_stride + channel + i) * pixels + pixel;
      write_row(plane, run, product.output.at(0, at), product.output.type);
    }
  }
}

// Prefetches what finish_convolution() will touch for one pixel, since its channels lie far from
// those of the next.
TSQ_INLINE void fetch_pixel(const Product& product, int64_t row, int64_t first, int64_t count) {
  const Convolution& convolution = *product.convolution;
  const Matrix& addend = convolution.epilogue.addend;
  for (int64_t i = 0; i < count; i += kPanelRows) {
    const int64_t channel = product.group.first_row + first + i;
    if (addend.data) __builtin_prefetch(addend.at(row, channel), 0, kSecondLevel);
    if (convolution.is_channels_last)
      __builtin_prefetch(product.output.at(row, channel), 1, kSecondLevel);
  }
}

// Applies the epilogue to a task's results, which are `width` floats for each row, and writes them.
void finish_convolution(const Product& product, const Task& task, float* results, int64_t width) {
  const Convolution& convolution = *product.convolution;
  const Epilogue& epilogue = convolution.epilogue;
  // A group's first panel may start with rows of the group before it.
  const int64_t first = task.first_panel * kPanelRows;
  const int64_t skipped = most(0, product.group.skipped_rows - first);
  const int64_t start = product.group.first_row + first, channel = start + skipped;
  const int64_t count = least(width, product.layout.rows - first) - skipped;

  for (int64_t row = 0; epilogue.factors && row < task.rows; ++row)
    for (int64_t i = 0; i < width; i += kLanes) {
      float* values = results + row * width + i;
      store(values, fma(load<Floats>(values), load<Floats>(epilogue.factors + start + i),
                        load<Floats>(epilogue.offsets + start + i)));
    }
  results += skipped;
  const Matrix& addend = epilogue.addend;
  for (int64_t row = 0; addend.data && row < task.rows; ++row) {
    const uint8_t* from = addend.at(task.first_row + row, channel);
    float added[kMaxTileWidth];
    read_row(from, addend.type, count, added, ceil_div(count, kLanes) * kLanes);
    // A vector that runs past the row adds zeros to the next.
    for (int64_t i = 0; i < count; i += kLanes) {
      float* values = results + row * width + i;
      store(values, load<Floats>(values) + load<Floats>(added + i));
    }
  }
  activate(epilogue, results - skipped, task.rows * width);

  if (!convolution.is_channels_last)
    return write_planes(product, task, results, width, channel, count);
  const Matrix output = product.output.from_row(task.first_row);
  for (int64_t row = 0; row < task.rows; ++row)
    write_row(results + row * width, count, output.at(row, channel), output.type);
}
