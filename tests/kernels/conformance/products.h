// Checks packing, decoding and products against sums in double precision.
#pragma once

#include <numeric>

#include "weights.h"

namespace {

bool unpacks_exactly(const Weight& weight, const Bytes& packed) {
  Weight other(weight.layout);
  unpack(kPool, weight.layout, packed.data(), other.components());
  return other.codes.bytes == weight.codes.bytes && other.scales.bytes == weight.scales.bytes &&
         other.zeros.bytes == weight.zeros.bytes && other.outer.bytes == weight.outer.bytes;
}

bool decodes(const Weight& weight, const Bytes& packed, FloatType type) {
  const Layout& layout = weight.layout;
  const int64_t index = pick(layout.rows);
  FloatMatrix all(layout.rows, layout.columns, type), one(1, layout.columns, type);
  dequantize(kPool, layout, packed.data(), all.view());
  lookup(kPool, layout, packed.data(), &index, 1, one.view());
  Distance distance;
  for (int64_t row = 0; row < layout.rows; ++row)
    for (int64_t i = 0; i < layout.columns; ++i)
      distance.add(all.at(row, i), weight.at(row, i), weight.at(row, i));
  return distance.is_within(rounding_of(type)) &&
         std::equal(one.bytes.begin(), one.bytes.end(), all.view().at(index, 0));
}

Bytes energies_of(const Layout& layout, const Bytes& packed) {
  Bytes energies(layout.padded_columns());
  measure_energies(layout, packed.data(), energies.data());
  return energies;
}

bool multiplies(const Weight& weight, const Bytes& packed, FloatType type,
                std::set<std::pair<Math, bool>>& paths) {
  const Layout& layout = weight.layout;
  const int64_t rows = 1 + pick(pick(2) ? 8 : pick(20) ? 30 : 500);
  FloatMatrix input(rows, layout.columns, type), output(rows, layout.rows, type),
      bias(1, layout.rows, type);
  const ColumnMap map = weight.column_map();
  const Bytes energies = energies_of(layout, packed);
  const Product product{layout,
                        packed.data(),
                        input.view(),
                        output.view(),
                        bias.bytes.data(),
                        rows,
                        map,
                        layout.needs_energies() ? energies.data() : nullptr};
  FloatMatrix twin_output(rows, layout.rows, type);
  Product products[] = {product, product};
  products[1].output = twin_output.view();
  const int count = 1 + pick(2);
  Tuning& tuning = backend_choice(layout.backend)->tuning;
  const Tuning usual = tuning;
  if (pick(4) == 0)
    tuning = {1 + pick(12),  1 + pick(12), pick(30),    8 + pick(40),
              1 + pick(200), 1 + pick(2),  1 + pick(64)};
  const Plan plan = linear(kPool, products, count);
  tuning = usual;
  if (count == 2 && twin_output.bytes != output.bytes) return false;
  paths.insert({plan.math, plan.decodes_once});

  Distance distance;
  std::vector<double> values(layout.columns), inputs(rows * layout.columns);
  for (size_t i = 0; i < inputs.size(); ++i) inputs[i] = input.at(0, i);
  for (int64_t column = 0; column < layout.rows; ++column) {
    for (int64_t i = 0; i < layout.columns; ++i)
      values[map.permutation ? map.permutation[i] : i] =
          weight.at(column, i) * (map.scales ? map.scales[i] : 1);
    for (int64_t row = 0; row < rows; ++row) {
      double sum = bias.at(0, column), energy = sum * sum;
      for (int64_t i = 0; i < layout.columns; ++i) {
        sum += inputs[row * layout.columns + i] * values[i];
        energy += values[i] * values[i];
      }
      if (type != FloatType::kFloat16 || std::abs(sum) < 60000)
        distance.add(output.at(row, column), sum, std::sqrt(energy));
    }
  }
  // One int8 scale for a whole token errs by a 440th of its peak, which column scales may raise.
  // The outputs of a single fp8 token share its errors, which then need not average out.
  const double activation_error[] = {0.01, 0, 0.015, rows == 1 ? 0.1 : 0.05};
  return distance.is_within(2 * rounding_of(type) +
                            activation_error[static_cast<int>(layout.activations)]);
}

Matrix view(std::vector<float>& values, int64_t width) {
  return {reinterpret_cast<uint8_t*>(values.data()), FloatType::kFloat32, width};
}

// Inputs of one sign meet the most extreme codes, which would overflow sums of 16 bits.
bool has_headroom(int backend) {
  const int fields[] = {0, 5 + pick(4), 1 + pick(2), 2, 0, 0, 0, 2 * pick(2), backend};
  const Layout layout = parse_layout(descriptor_of(fields), 16, 64, nullptr);
  Weight weight(layout);
  const int byte = 255 * pick(2), rows = 1 + pick(16);
  weight.codes.fill([&] { return byte; });
  weight.scales.fill([] { return 0x3f800000; });
  Bytes packed(layout.panel_bytes);
  pack(kPool, layout, weight.components(), packed.data());
  const Bytes energies = energies_of(layout, packed);
  std::vector<float> input(rows * 64), output(rows * 16);
  const int spread = 1 + pick(100);
  for (float& value : input) value = 100 - pick(spread);
  const Product product{layout,
                        packed.data(),
                        view(input, 64),
                        view(output, 16),
                        nullptr,
                        rows,
                        {},
                        layout.needs_energies() ? energies.data() : nullptr};
  linear(kPool, &product);
  Distance distance;
  for (int i = 0; i < rows * 16; ++i) {
    const double sum =
        weight.at(0, 0) * std::accumulate(&input[i / 16 * 64], &input[i / 16 * 64] + 64, 0.0);
    distance.add(output[i], sum, sum);
  }
  return distance.is_within(0.01);
}

// Under "auto", each row stays within 1% although large channels meet weights of zero.
bool withstands_large_channels(int backend) {
  const int64_t bits = pick(2) ? 4 : 8, columns = 16 * (1 + pick(20)), rows = 1 + pick(20);
  const Layout layout =
      parse_layout(bits << 5 | 2 << 10 | int64_t{backend} << 40, 128, columns, nullptr);
  const float factor = std::pow(10.0f, 1 + pick(4));
  const int share = 1 + pick(31);
  Weight weight(layout);
  std::vector<float> input(rows * columns), output(rows * layout.rows);
  for (float& value : input) value = std::normal_distribution<float>()(generator);
  for (int64_t i = 1; i < columns; ++i) {
    if (pick(32) >= share) continue;
    for (int64_t row = 0; row < rows; row += 2) input[row * columns + i] *= factor;
    for (int64_t row = 0; row < layout.rows; ++row) {
      const int64_t bit = (row * columns + i) * bits;
      uint8_t& byte = weight.codes.bytes[bit / 8];
      byte = (byte & ~(((1 << bits) - 1) << bit % 8)) | 1 << (bits - 1) << bit % 8;
    }
  }
  Bytes packed(layout.panels * layout.panel_bytes);
  pack(kPool, layout, weight.components(), packed.data());
  const Bytes energies = energies_of(layout, packed);
  const Product product{
      layout, packed.data(),  view(input, columns), view(output, layout.rows), nullptr, rows,
      {},     energies.data()};
  linear(kPool, &product);

  std::vector<double> expected(output.size());
  for (int64_t column = 0; column < layout.rows; ++column)
    for (int64_t i = 0; i < columns; ++i) {
      const double value = weight.at(column, i);
      for (int64_t row = 0; row < rows; ++row)
        expected[row * layout.rows + column] += input[row * columns + i] * value;
    }
  for (int64_t row = 0; row < rows; ++row) {
    Distance distance;
    for (int64_t i = row * layout.rows; i < (row + 1) * layout.rows; ++i)
      distance.add(output[i], expected[i], expected[i]);
    if (!distance.is_within(0.01)) return false;
  }
  return true;
}

}  // namespace
