// Writes and reads the rows of a quantized KV cache. A row is one token of one head.
//
// A row is padded with zeros to a multiple of 32 values, rotated, and rounded to signed codes under
// one scale. Its n codes are stored as n / 2 units, and unit u holds the codes u and u + n / 2:
//
//   8 bits  a unit is two bytes.
//   4 bits  a unit is one byte, with the first code in its low half.
//   5 bits  as for 4 bits, with the top four bits of each code. The lowest bits follow the units,
//           in one 32-bit word for 16 units: first codes in its low half, second codes in its high.
//
// The float32 scale comes last. Products take the codes as pairs: two int16 values in one lane.
#pragma once

typedef int16_t Shorts __attribute__((vector_size(kVectorBytes)));

// Multiplies a row by an orthogonal Hadamard matrix, which spreads an outlier over the whole row.
// The matrix is its own inverse. It works in blocks of the largest power of two that divides
// `width`.
inline void rotate(float* row, int64_t width, float* spare) {
  const int64_t block = width & -width;
  float *from = row, *to = spare;
  for (int64_t mixed = 1; mixed < block; mixed *= 2) {
    for (int64_t start = 0; start < width; start += block)
      for (int64_t i = 0; i < block / 2; i += kLanes) {
        const float* source = from + start + 2 * i;
        const Ints low = load<Ints>(source), high = load<Ints>(source + kLanes);
        const Floats even = (Floats)alternate_lanes<0>(low, high);
        const Floats odd = (Floats)alternate_lanes<1>(low, high);
        store(to + start + i, even + odd);
        store(to + start + block / 2 + i, even - odd);
      }
    float* const written = to;
    to = from;
    from = written;
  }
  const Floats norm = 1 / square_root(splat(block));
  for (int64_t i = 0; i < width; i += kLanes) store(row + i, load<Floats>(from + i) * norm);
}

TSQ_INLINE Words pair_of(Ints first, Ints second) {
  return ((Words)first & 0xffff) | (Words)second << 16;
}

// Rounds a rotated row to `codes`, and returns its scale.
inline float round_row(const float* row, int64_t width, int bits, int32_t* codes) {
  const float peak = largest_magnitude(row, width), limit = 1 << (bits - 1), step = peak / limit;
  // There is one more negative code than positive ones, so the scale's sign gives it to the peak.
  Ints peaks{};
  for (int64_t i = 0; i < width; i += kLanes) peaks -= load<Floats>(row + i) == peak;
  const float sign = max_lane(peaks) ? -1 : 1;
  Floats squares{}, products{};
  for (int64_t i = 0; i < width; i += kLanes) {
    const Floats exact = in_steps(load<Floats>(row + i) * sign, step, limit);
    const Ints rounded = round_to_int(smaller(exact, splat(limit - 1)));
    store(codes + i, rounded);
    squares = fma(exact, exact, squares);
    products = fma(exact, to_floats(rounded), products);
  }
  // An infinite scale could give a score of minus infinity, which would only hide the key.
  if (!(peak <= __FLT_MAX__)) return __builtin_nanf("");
  // With this scale, the rounding error is orthogonal to the row, so products with it are unbiased.
  return step > 0 ? sign * step * (sum_lanes(squares) / sum_lanes(products)) : step;
}

// `scratch` holds two padded rows.
void quantize_row(const uint8_t* from, FloatType type, int64_t count, int bits, uint8_t* to,
                  float* scratch) {
  const int64_t width = padded_codes(count), units = width / 2;
  read_row(from, type, count, scratch, width);
  rotate(scratch, width, scratch + width);
  int32_t* codes = reinterpret_cast<int32_t*>(scratch + width);
  store(to + width * bits / 8, round_row(scratch, width, bits, codes));
  for (int64_t u = 0; u < units; u += kLanes) {
    const Ints first = load<Ints>(codes + u), second = load<Ints>(codes + units + u);
    if (bits == 8)
      store(to + 2 * u, __builtin_convertvector((first & 255) | second * 256, NarrowWords));
    else
      store_bytes(to + u, (first >> (bits - 4) & 15) | (second >> (bits - 4)) * 16);
  }
  for (int64_t start = 0; bits == 5 && start < units; start += 16) {
    uint32_t lowest = 0;
    for (int u = 0; u < 16; ++u)
      lowest |= ((codes[start + u] & 1u) | (codes[units + start + u] & 1u) << 16) << u;
    store(to + units + start / 4, lowest);
  }
}

template <int kBits>
struct QuantizedRow {
  static constexpr int kHeld = kBits == 8 ? 8 : 4;  // The bits of a code that its unit holds.
  const uint8_t* data;
  int64_t units;

  TSQ_INLINE float scale() const { return load<float>(data + units * kBits / 4); }
  TSQ_INLINE Words units_from(int64_t u) const {
    return kBits == 8 ? load_shorts(data + 2 * u) : load_bytes(data + u);
  }
  // Sign-extends the codes in the top bits of each int16.
  TSQ_INLINE static Words from_top(Words tops) { return (Words)((Shorts)tops >> (16 - kHeld)); }

  // Stores the two codes of each unit as a pair, for a product that sums along the row.
  TSQ_INLINE void store_pairs(float* to) const {
    Words lanes;
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
    for (int64_t start = 0; start < units; start += 16)
      unroll<16 / kLanes>([&](auto part) TSQ_LAMBDA {
        const Words both = units_from(start + part * kLanes);
        Words pairs = from_top(both << (16 - kHeld) | both << (32 - 2 * kHeld));
        if constexpr (kBits == 5) {
          const Words lowest = Words{} + load<uint32_t>(data + units + start / 4);
          pairs = (Words)((Shorts)pairs + (Shorts)pairs) |
                  (lowest >> (lanes + part * kLanes) & 0x10001);
        }
        store(to + start + part * kLanes, pairs);
      });
  }

  // Stores each code paired with that of the next row, for a product that sums over rows.
  TSQ_INLINE void store_pairs_with(QuantizedRow next, float* to) const {
    static_assert(kBits == kHeld);
    for (int64_t start = 0; start < units; start += 16)
      unroll<16 / kLanes>([&](auto part) TSQ_LAMBDA {
        const int64_t u = start + part * kLanes;
        const Words all = units_from(u) | next.units_from(u) << 16;
        store(to + u, from_top(all << (16 - kHeld)));
        store(to + units + u, from_top(all << (16 - 2 * kHeld)));
      });
  }
};
