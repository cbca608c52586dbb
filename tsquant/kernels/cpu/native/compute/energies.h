// Measures the energy of each weight column: its sum of squares, relative to the largest.
//
// An error in one input reaches the output in proportion to that column's energy, so the energies
// tell digits.h how finely to round inputs. Each takes one byte: a float of 6 exponent bits and 2
// mantissa bits. See kernels.h for terms.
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
        Floats squares[kChunkColumns] = {};
        for (int64_t v = 0; v < size; ++v)
          for_each_quad(layout, decoder, columns[v], chunk,
                        [&](int quad, const Floats(&weights)[4]) TSQ_LAMBDA {
                          unroll<4>([&](auto i) TSQ_LAMBDA {
                            squares[4 * quad + i] =
                                fma(weights[i], weights[i], squares[4 * quad + i]);
                          });
                        });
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
