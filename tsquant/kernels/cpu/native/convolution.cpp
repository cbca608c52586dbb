// Runs a convolution as one product for each group of channels. See kernels.h for terms.
#include <vector>

#include "kernels.h"

namespace tsquant {

namespace {

constexpr int64_t kTransposedBlock = 16, kTransposingGrain = 1 << 14;

template <class Element>
void transpose(const ThreadPool& pool, const Element* from, Element* to, int64_t images,
               int64_t channels, int64_t pixels) {
  const int64_t blocks = ceil_div(pixels, kTransposedBlock), tasks = images * blocks;
  const int64_t workers = workers_for(pool, tasks, images * channels * pixels, kTransposingGrain);
  for_each_task(pool, tasks, workers, [&](int64_t task, Worker&) {
    const int64_t start = task / blocks * channels * pixels;
    const int64_t first = task % blocks * kTransposedBlock;
    const int64_t count = least(kTransposedBlock, pixels - first);
    // Planes often lie a power of two apart and evict each other, so each line is read only once.
    Element block[kTransposedBlock][kTransposedBlock];
    for (int64_t channel = 0; channel < channels; channel += kTransposedBlock) {
      const int64_t width = least(kTransposedBlock, channels - channel);
      for (int64_t c = 0; c < width; ++c) {
        const Element* line = from + start + (channel + c) * pixels + first;
        if (first + kTransposedBlock < pixels) __builtin_prefetch(line + kTransposedBlock, 0, 2);
        for (int64_t p = 0; p < count; ++p) block[p][c] = line[p];
      }
      for (int64_t p = 0; p < count; ++p) {
        Element* pixel = to + start + (first + p) * channels + channel;
        if (width == kTransposedBlock)
          __builtin_memcpy(pixel, block[p], sizeof block[p]);
        else
          __builtin_memcpy(pixel, block[p], width * sizeof(Element));
      }
    }
  });
}

}  // namespace

void to_channels_last(const ThreadPool& pool, const uint8_t* from, uint8_t* to, FloatType type,
                      int64_t images, int64_t channels, int64_t pixels) {
  if (type == FloatType::kFloat32)
    transpose(pool, reinterpret_cast<const uint32_t*>(from), reinterpret_cast<uint32_t*>(to),
              images, channels, pixels);
  else
    transpose(pool, reinterpret_cast<const uint16_t*>(from), reinterpret_cast<uint16_t*>(to),
              images, channels, pixels);
}

Plan convolve(const ThreadPool& pool, const Product& whole, int64_t groups) {
  const int64_t group_rows = whole.layout.rows / groups;
  std::vector<Product> products(groups, whole);
  for (int64_t group = 0; group < groups; ++group) {
    Product& product = products[group];
    const int64_t first_panel = group * group_rows / kPanelRows, first = first_panel * kPanelRows;
    product.group = {first, group * group_rows - first};
    product.layout.rows = product.group.skipped_rows + group_rows;
    product.layout.panels = ceil_div(product.layout.rows, kPanelRows);
    product.packed += first_panel * whole.layout.panel_bytes;
    product.input.data = whole.input.at(0, group * whole.convolution->group_channels);
    if (whole.bias) product.bias += first * size_of(whole.output.type);
  }
  return linear(pool, products.data(), groups);
}

}  // namespace tsquant
