// Measures the energy of each weight column: its sum of squares, relative to the largest.
//
// An error in one input reaches the output in proportion to that column's energy, so the energies
// tell digits.h how finely to round inputs. Each takes one byte: a float of 6 exponent bits and 2
// mantissa bits. A rotated weight is measured with its rotation undone. See kernels.h for terms.
#pragma once

constexpr int kEnergyShift = 21;
constexpr int32_t kLeastEnergyBits = 64 << 23;
// This many vectors of rows are summed in registers, which spreads the cost of adding their lanes.
constexpr int64_t kSummedVectors = 32;

TSQ_INLINE Floats load_energies(const uint8_t* from) {
  return (Floats)((load_bytes(from) << kEnergyShift) + kLeastEnergyBits);
}

TSQ_INLINE void store_energies(uint8_t* to, Floats energies) {
  // An all-zero weight gives NaN here, and its columns then count equally.
  const Ints bits = smaller(magnitude_bits(energies), (Ints)splat(1));
  const Ints rounded = (bits - kLeastEnergyBits + (1 << (kEnergyShift - 1))) >> kEnergyShift;
  store_bytes(to, (Ints)((Words)larger(rounded, Ints{}) << 24) >> 24);
}

// Adds the squares of a chunk's weights, of which the first `rotated` are stored rotated.
__attribute__((noinline)) void add_squares(Floats* weights, int64_t rotated, Floats* squares) {
  for (int stride = 1; stride < kRotationColumns; stride *= 2)
    for (int i = 0; i < rotated; ++i) {
      if (i & stride) continue;
      const Floats first = weights[i] * 0.70710678f, second = weights[i + stride] * 0.70710678f;
      weights[i] = first + second, weights[i + stride] = first - second;
    }
  for (int i = 0; i < kChunkColumns; ++i) squares[i] = fma(weights[i], weights[i], squares[i]);
}

// Returns the root of the sum of a row's squares, each weighted by its column's energy.
float weighted_norm(const float* values, const uint8_t* energies, int64_t count) {
  const float peak = larger(largest_magnitude(values, count), __FLT_MIN__), inverse = 1 / peak;
  Floats total{};
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats value = load<Floats>(values + i) * inverse;
    total = fma(value * load_energies(energies + i), value, total);
  }
  return peak * square_root(splat(sum_lanes(total)))[0];
}

void measure_energies(const Layout& given, const uint8_t* packed, uint8_t* energies, float* sums) {
  const Layout layout = given;  // A copy that the stores below cannot alias.
  const int64_t vectors = layout.panels * kPanelVectors, count = layout.padded_columns();
  __builtin_memset(sums, 0, count * sizeof(float));

  with_decoder(layout, [&](auto tag) TSQ_LAMBDA {
    const typename decltype(tag)::type decoder(layout);
    for (int64_t first = 0; first < vectors; first += kSummedVectors) {
      const int64_t size = least(kSummedVectors, vectors - first);
      ColumnVector columns[kSummedVectors];
      for (int64_t v = 0; v < size; ++v)
        columns[v] = {layout, packed + (first + v) / kPanelVectors * layout.panel_bytes,
                      static_cast<int>((first + v) % kPanelVectors * kLanes)};
      for (int64_t chunk = 0; chunk < layout.chunks; ++chunk) {
        const int64_t width = least(kChunkColumns, layout.columns - chunk * kChunkColumns);
        const int64_t rotated = layout.is_rotated ? width - width % kRotationColumns : 0;
        Floats squares[kChunkColumns] = {}, decoded[kChunkColumns];
        for (int64_t v = 0; v < size; ++v) {
          for_each_quad(layout, decoder, columns[v], chunk,
                        [&](int quad, const Floats(&weights)[4]) TSQ_LAMBDA {
                          unroll<4>([&](auto i) TSQ_LAMBDA { decoded[4 * quad + i] = weights[i]; });
                        });
          add_squares(decoded, rotated, squares);
        }
        for (int i = 0; i < kChunkColumns; ++i)
          sums[chunk * kChunkColumns + i] += sum_lanes(squares[i]);
      }
    }
  });
  for (int64_t i = layout.columns; i < count; ++i) sums[i] = 0;
  const float largest = largest_magnitude(sums, count);
  for (int64_t i = 0; i < count; i += kLanes)
    store_energies(energies + i, load<Floats>(sums + i) / largest);
}
