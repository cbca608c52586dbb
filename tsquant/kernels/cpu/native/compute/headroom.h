// Keeps sums of byte products within 16 bits, on x86 without VNNI. See kernels.h for terms.
//
// There, one instruction multiplies unsigned weights by signed inputs, and adds each pair of
// products into 16 bits. A pair fits if the weights have up to 7 bits. It is quicker still to add
// up a whole chunk in 16 bits, as two sums of 16 products. Those may wrap around on the way, and
// fit in the end if the weights have up to 5 bits, once their bias is cancelled.
//
// Both limits assume that all inputs are as large as the chunk's peak. Real ones are far smaller,
// so weights may have one more bit if each chunk that could overflow gets a larger step. For whole
// sums that is rare. For pairs it makes the steps of Gaussian inputs about a quarter larger.
#pragma once

// Returns the most bits that weights may have if any inputs are to be summed in 16 bits. A group
// that ends within a chunk halves the number of products in a sum.
TSQ_INLINE int safely_summed_bits(const Layout& layout) { return 5 + layout.splits_chunks(); }

// Tells whether a weight's int8 products are summed in 16 bits. Only "auto" may change a step.
TSQ_INLINE bool sums_shorts(const Layout& layout) {
  const int spare_bits = layout.activations == Activations::kAuto;
  return kHas16BitSums && layout.fits_int8() &&
         layout.operand_bits <= safely_summed_bits(layout) + spare_bits;
}

// Tells whether a weight's int8 products could overflow without step_with_headroom().
TSQ_INLINE bool needs_headroom(const Layout& layout) {
  return (kHas16BitSums && layout.operand_bits == 8) ||
         (sums_shorts(layout) && layout.operand_bits > safely_summed_bits(layout));
}

// Returns the least step under which no pair of a chunk's products with 8-bit weights saturates.
// Weights up to 255 allow two inputs to add up to 128, and rounding them may add 1.
TSQ_INLINE float least_step_for_pairs(const float* values) {
  typedef uint64_t Pairs __attribute__((vector_size(kVectorBytes)));
  Ints peak{};
  unroll<kChunkVectors>([&](auto i) TSQ_LAMBDA {
    const Floats halves = load<Floats>(values + i * kLanes) * 0.5f;  // Their sums stay finite.
    peak = larger(peak, magnitude_bits(halves + (Floats)((Pairs)halves << 32)));
  });
  const int32_t bits = max_lane(peak);
  return load<float>(&bits) * (2 / 127.0f);
}

// Returns the least step under which a chunk's 16-bit sums fit. Rounding 16 inputs may add 8.
TSQ_INLINE float least_step_for_sums(const Layout& layout, const float* values) {
  Ints lanes;
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  float largest = 0;
  for (int pair = 0; pair < 2; ++pair) {
    Floats sixteenths[kChunkVectors];
    unroll<kChunkVectors>([&](auto i) TSQ_LAMBDA {
      const Ints sizes = magnitude_bits(load<Floats>(values + i * kLanes) / 16);
      sixteenths[i] = (Floats)(sizes & ((lanes & 2) == 2 * pair));
    });
    sum_halves(sixteenths, layout.splits_chunks(),
               [&](int, float sum) TSQ_LAMBDA { largest = larger(sum, largest); });
  }
  return largest * (16.0f / ((INT16_MAX >> (layout.operand_bits - 1)) - 8));
}

// Returns `step`, or a larger one if the chunk's int8 products could overflow under it.
float step_with_headroom(const Layout& layout, const float* values, float step) {
  return larger(
      layout.operand_bits == 8 ? least_step_for_pairs(values) : least_step_for_sums(layout, values),
      step);
}
