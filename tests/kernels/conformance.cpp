// Checks every backend that this processor has, without Python: for emulators and sanitizers.
//
// Weights are random bytes in the stored layout. They are decoded here, from
// docs/reference/checkpoint.md.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <random>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "kernels.h"

namespace {

using namespace tsquant;
using Bytes = std::vector<uint8_t>;

std::mt19937 generator(1);

int pick(int count) { return generator() % count; }

void run_on_threads(int64_t count, void (*body)(int64_t, int64_t, void*), void* context) {
  std::vector<std::thread> threads;
  for (int64_t i = 0; i < count; ++i) threads.emplace_back(body, i, i + 1, context);
  for (std::thread& thread : threads) thread.join();
}

const ThreadPool kPool{3, run_on_threads};

struct MiniFloat {
  int exponent_bits, mantissa_bits;

  double value(uint32_t code) const {
    const int bias = (1 << (exponent_bits - 1)) - 1, one = 1 << mantissa_bits;
    const int exponent = code >> mantissa_bits & ((1 << exponent_bits) - 1);
    const double magnitude =
        std::ldexp(code % one + (exponent ? one : 0), std::max(exponent, 1) - bias - mantissa_bits);
    return code >> (exponent_bits + mantissa_bits) & 1 ? -magnitude : magnitude;
  }
  // Of either sign, between 1/8 and 2.
  uint32_t random_code() const {
    const uint32_t exponent = (1 << (exponent_bits - 1)) - 1 - pick(4);
    return (pick(2) << exponent_bits | exponent) << mantissa_bits | pick(1 << mantissa_bits);
  }
};

// In the order of FloatType, and of the first four of ScaleType.
const MiniFloat kFloats[] = {{8, 23}, {8, 7}, {5, 10}};
const MiniFloat kScales[] = {{5, 10}, {8, 7}, {8, 23}, {4, 3}};

// Exactly as large as it must be, so that a sanitizer sees any overrun.
struct Numbers {
  Bytes bytes;
  int size;

  Numbers(int64_t count, int size) : bytes(count * size), size(size) {}
  uint32_t operator[](int64_t index) const {
    uint32_t code = 0;
    std::memcpy(&code, &bytes[index * size], size);
    return code;
  }
  template <class Next>
  void fill(Next next) {
    for (size_t at = 0; at < bytes.size(); at += size) {
      const uint32_t code = next();
      std::memcpy(&bytes[at], &code, size);
    }
  }
};

struct FloatMatrix : Numbers {
  FloatType type;
  int64_t columns;

  FloatMatrix(int64_t rows, int64_t columns, FloatType type)
      : Numbers(rows * columns, size_of(type)), type(type), columns(columns) {
    fill([&] { return kFloats[static_cast<int>(type)].random_code(); });
  }
  double at(int64_t row, int64_t column) const {
    return kFloats[static_cast<int>(type)].value((*this)[row * columns + column]);
  }
  Matrix view() { return {bytes.data(), type, columns}; }
};

struct Weight {
  Layout layout;
  Numbers codes, scales, zeros, outer;
  std::vector<float> column_scales;
  std::vector<int32_t> permutation;

  explicit Weight(const Layout& layout)
      : layout(layout),
        codes(layout.rows * ceil_div(layout.columns * layout.bits, 8), 1),
        scales(layout.rows * layout.groups, layout.scale_size),
        zeros(layout.rows * layout.groups, layout.zero_size),
        outer(layout.rows * layout.outer_count, layout.outer_size) {
    const auto random_scale = [&]() -> uint32_t {
      if (layout.scale_type == ScaleType::kE8M0) return 124 + pick(4);
      if (layout.scale_type >= ScaleType::kInt8) return pick(256);
      return kScales[static_cast<int>(layout.scale_type)].random_code();
    };
    codes.fill([&] {
      const int code = pick(256);
      return code - (layout.element == Element::kE4M3 && code % 128 == 127);  // Not NaN.
    });
    scales.fill(random_scale);
    zeros.fill([&] {
      return layout.zero_point == ZeroPoint::kFloat ? random_scale() : pick(1 << layout.bits);
    });
    // Small enough that no output overflows float16.
    outer.fill([&] {
      if (layout.scale_type == ScaleType::kPaired) return kFloats[1].random_code() - (6 << 7);
      return layout.is_nested() ? kScales[0].random_code() - (6 << 10)
                                : kFloats[0].random_code() - (6 << 23);
    });
    if (pick(2))
      for (int64_t i = 0; i < layout.columns; ++i) column_scales.push_back((pick(5) + 4) / 8.0f);
    if (pick(2)) {
      for (int64_t i = 0; i < layout.columns; ++i) permutation.push_back(i);
      std::shuffle(permutation.begin(), permutation.end(), generator);
    }
  }

  Components components() {
    return {codes.bytes.data(), scales.bytes.data(), zeros.bytes.data(), outer.bytes.data()};
  }
  ColumnMap column_map() const {
    return {column_scales.empty() ? nullptr : column_scales.data(),
            permutation.empty() ? nullptr : permutation.data()};
  }
  double scale_value(uint32_t code, int64_t row) const {
    const double factor = layout.has_outer_scale ? kFloats[0].value(outer[row]) : 1;
    if (layout.scale_type == ScaleType::kE8M0) return std::ldexp(factor, code - 127);
    if (layout.scale_type == ScaleType::kInt8) return factor * static_cast<int8_t>(code);
    return factor * kScales[static_cast<int>(layout.scale_type)].value(code);
  }
  double group_value(int64_t row, int64_t group, bool is_zero) const {
    if (layout.scale_type == ScaleType::kPaired) {
      const uint32_t pair = scales[row * layout.groups + group];
      const double scale = (pair % 16 + 4) * kFloats[1].value(outer[row]), codes = 1 << layout.bits;
      return is_zero ? scale * ((pair / 16 - 7.5) * codes * 5 / 256 - (codes - 1) / 2) : scale;
    }
    const bool is_pair = layout.scale_type == ScaleType::kNestedPair;
    const uint32_t code = (is_zero && !is_pair ? zeros : scales)[row * layout.groups + group];
    if (!layout.is_nested()) return scale_value(code, row);
    const int64_t index = is_zero * layout.super_groups + (group >> layout.super_shift);
    const int integer = !is_pair ? static_cast<int8_t>(code) : is_zero ? code >> 4 : code & 15;
    return integer * kScales[0].value(outer[row * layout.outer_count + index]);
  }
  double at(int64_t row, int64_t column) const {
    const int64_t first = column - column % 16;
    if (!layout.is_rotated || first + 16 > layout.columns) return stored_at(row, column);
    double sum = 0;
    for (int i = 0; i < 16; ++i)
      sum += stored_at(row, first + i) * (__builtin_parity(i & column) ? -0.25 : 0.25);
    return sum;
  }
  double stored_at(int64_t row, int64_t column) const {
    const int64_t first_bit = row * ceil_div(layout.columns * layout.bits, 8) * 8;
    int code = 0;
    for (int bit = 0; bit < layout.bits; ++bit) {
      const int64_t position = first_bit + column * layout.bits + bit;
      code |= (codes[position / 8] >> position % 8 & 1) << bit;
    }
    const int64_t group = column / layout.group_size;
    const double scale = group_value(row, group, false);
    if (layout.element == Element::kLevels) return layout.levels[code] * scale;
    if (layout.element == Element::kE4M3) return kScales[3].value(code) * scale;
    if (layout.zero_point == ZeroPoint::kFloat) return code * scale + group_value(row, group, true);
    const int zero = layout.zero_size ? zeros[row * layout.groups + group] : 1 << (layout.bits - 1);
    return (code - zero) * scale;
  }
};

template <int kCount>
int64_t descriptor_of(const int (&fields)[kCount]) {
  int64_t descriptor = 0;
  for (int i = kCount - 1; i >= 0; --i) descriptor = descriptor << 5 | fields[i];
  return descriptor;
}

Layout random_layout(int backend, float (&levels)[16]) {
  const int element = std::max(pick(5) - 2, 0), scale_type = pick(8);
  const bool is_nested = scale_type > 5;
  const int fields[] = {element,
                        element == 1 ? 3 + pick(2)
                        : element    ? 8
                                     : 2 + pick(7),
                        pick(2) ? pick(4) : pick(17),
                        scale_type + is_nested,  // This skips paired scales.
                        element     ? 0
                        : is_nested ? 2 * pick(2)
                                    : pick(3),
                        !is_nested && (scale_type == 5 || pick(2)),
                        element == 1 ? pick(3) : 0,
                        pick(4),
                        backend,
                        pick(5)};
  for (float& level : levels) level = (pick(256) - 128.0f) / (fields[6] ?: 7);
  return parse_layout(descriptor_of(fields), 1 + pick(90), 1 + pick(pick(4) ? 200 : 1500),
                      element == 1 ? levels : nullptr);
}

// Paired scales, mostly with a rotation.
Layout random_paired_layout(int backend) {
  const int fields[] = {0, 2 + pick(7), pick(5), 6, 2, 1, 0, pick(4), backend, 0, pick(4) > 0};
  return parse_layout(descriptor_of(fields), 64 + pick(30), 1 + pick(300), nullptr);
}

// The relative distance between two sets of numbers.
struct Distance {
  double error = 0, size = 0;

  void add(double actual, double expected, double magnitude) {
    error += (actual - expected) * (actual - expected);
    size += magnitude * magnitude;
  }
  bool is_within(double tolerance) const { return error <= tolerance * tolerance * size; }
};

double rounding_of(FloatType type) {
  const double tolerances[] = {2e-6, 4e-3, 5e-4};
  return tolerances[static_cast<int>(type)];
}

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
  const Plan plan = linear(kPool, products, count);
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
  const double activation_error[] = {0.01, 0, 0.015, 0.05};
  return distance.is_within(2 * rounding_of(type) +
                            activation_error[static_cast<int>(layout.activations)]);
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
  const auto view = [](std::vector<float>& values, int64_t width) {
    return Matrix{reinterpret_cast<uint8_t*>(values.data()), FloatType::kFloat32, width};
  };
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

Heads heads_of(Numbers& numbers, int64_t heads, int64_t tokens, int64_t width) {
  const int64_t row = width * numbers.size;
  return {numbers.bytes.data(), heads * tokens * row, tokens * row, row};
}

// Returns the quantized rows of keys or values, in memory of exactly their size.
Numbers quantized(int backend, FloatMatrix& floats, int64_t heads, int64_t length, int64_t width,
                  FloatType type, int bits) {
  Numbers rows(heads * length * quantized_row_bytes(width, bits), 1);
  quantize_heads(kPool, backend,
                 {heads_of(floats, heads, length, width), rows.bytes.data(), type, 1, heads, length,
                  width, bits});
  return rows;
}

bool attends(int backend, FloatType type, std::set<int>& paths) {
  const auto random_width = [] { return pick(3) ? 16 * (1 + pick(5)) : 1 + pick(70); };
  const int64_t batch = 1 + pick(2), key_heads = 1 + pick(3), group = 1 + pick(4);
  const int64_t heads = key_heads * group, tokens = pick(2) ? 1 : 1 + pick(40);
  const int64_t length = 1 + pick(pick(4) ? 150 : 900), key_width = random_width(),
                width = random_width();
  FloatMatrix queries(batch * heads * tokens, key_width, type),
      keys(batch * key_heads * length, key_width, type),
      values(batch * key_heads * length, width, type), output(batch * tokens * heads, width, type);
  Numbers mask(batch * heads * tokens * length, 1);
  mask.fill([] { return pick(4) > 0; });
  const bool is_masked = pick(2), is_causal = !is_masked && pick(2);
  Attention job{heads_of(queries, heads, tokens, key_width),
                heads_of(keys, key_heads, length, key_width),
                heads_of(values, key_heads, length, width),
                is_masked ? heads_of(mask, heads, tokens, length) : Heads{},
                output.bytes.data(),
                type,
                batch,
                key_heads,
                group,
                tokens,
                length,
                key_width,
                width,
                0.25f,
                is_causal};
  const int cache = pick(3), key_bits = cache == 1 ? 8 : 5, value_bits = cache == 1 ? 8 : 4;
  Numbers key_rows = quantized(backend, keys, batch * key_heads, length, key_width, type, key_bits),
          value_rows =
              quantized(backend, values, batch * key_heads, length, width, type, value_bits);
  if (cache) {
    job.keys = heads_of(key_rows, key_heads, length, quantized_row_bytes(key_width, key_bits));
    job.values = heads_of(value_rows, key_heads, length, quantized_row_bytes(width, value_bits));
    job.key_bits = key_bits, job.value_bits = value_bits;
  }
  const AttentionPlan plan = attention(kPool, backend, job);
  paths.insert({plan.is_tiled + 2 * plan.is_quantized, 4 + plan.is_split});

  Distance distance;
  for (int64_t row = 0; row < batch * heads * tokens; ++row) {
    const int64_t token = row % tokens, head = row / tokens, first_key = head / group * length;
    std::vector<double> sums(width);
    double total = 0;
    for (int64_t key = 0; key < length; ++key) {
      if ((is_masked && !mask[row * length + key]) || (is_causal && key > token)) continue;
      double score = 0;
      for (int64_t i = 0; i < key_width; ++i)
        score += queries.at(row, i) * keys.at(first_key + key, i);
      const double share = std::exp(score / 4);
      total += share;
      for (int64_t i = 0; i < width; ++i) sums[i] += share * values.at(first_key + key, i);
    }
    const int64_t place = (head / heads * tokens + token) * heads + head % heads;
    for (int64_t i = 0; i < width; ++i)
      distance.add(output.at(place, i), total ? sums[i] / total : 0, 0.5);
  }
  return distance.is_within(2 * rounding_of(type) + (cache == 1 ? 0.02 : cache ? 0.3 : 0));
}

// A matrix that lies on the grid gets back the grid's own scale.
bool finds_scales(int backend) {
  const Layout layout = parse_layout(4 << 5 | 2 << 10 | int64_t{backend} << 40, 21, 70, nullptr);
  std::vector<float> weight(21 * 70), importance(70, 1), scales(21 * 3);
  for (size_t i = 0; i < weight.size(); ++i)
    weight[i] = (i / 70 + 1) * (i % 70 % 32 ? pick(15) - 7.0f : -8.0f);
  const float targets[] = {-7, -8, -9};
  const Matrix matrix{reinterpret_cast<uint8_t*>(weight.data()), FloatType::kFloat32, 70};
  search_scales(kPool, {layout, matrix, importance.data(), targets, 3, scales.data()});
  for (size_t i = 0; i < scales.size(); ++i)
    if (!(std::abs(scales[i] - (i / 3 + 1)) < 1e-4)) return false;
  return true;
}

// Only the middle candidate has each row's grid. Column 0 is off the grid, and passes eight times
// its error to column 69.
bool rounds_with_feedback(int backend) {
  constexpr int kRows = 32, kColumns = 70, kGroups = 3, kCandidates = 5;
  const Layout layout =
      parse_layout(4 << 5 | 2 << 10 | int64_t{backend} << 40, kRows, kColumns, nullptr);
  std::vector<float> expected(kColumns * kRows), feedback(kColumns * kColumns), costs(kColumns, 1);
  std::vector<float> scales(kCandidates * kGroups * kRows), zeros(scales.size());
  for (size_t i = 0; i < scales.size(); ++i)
    scales[i] = (i % kRows + 1) * (0.75f + i / (kGroups * kRows) / 8.0f);
  for (size_t i = 0; i < expected.size(); ++i)
    expected[i] = (i % kRows + 1) * (i / kRows % 15 - 7.0f);
  std::vector<float> targets = expected, rounded(expected.size());
  feedback[69 * kColumns] = 8;
  for (int row = 0; row < kRows; ++row) {
    targets[row] += (row + 1) / 8.0f;
    expected[69 * kRows + row] += row + 1;
  }
  std::vector<int64_t> choices(kGroups * kRows);
  round_with_feedback(
      kPool, {layout, targets.data(), feedback.data(), kColumns, costs.data(), scales.data(),
              zeros.data(), kCandidates, rounded.data(), choices.data()});
  return rounded == expected && choices == std::vector<int64_t>(choices.size(), 2);
}

const char* first_failure(int backend, int& trial) {
  std::set<std::pair<Math, bool>> paths;
  std::set<int> attention_paths;
  generator.seed(1);  // Every backend gets the same trials.
  for (trial = 0; trial < 1800; ++trial) {
    float levels[16];
    Weight weight(trial < 1500 ? random_layout(backend, levels) : random_paired_layout(backend));
    Bytes packed(weight.layout.panels * weight.layout.panel_bytes);
    pack(kPool, weight.layout, weight.components(), packed.data());
    const auto type = static_cast<FloatType>(pick(3));
    if (!unpacks_exactly(weight, packed)) return "unpacking";
    if (!decodes(weight, packed, type)) return "decoding";
    if (!multiplies(weight, packed, type, paths)) return "the product";
    if (trial % 10 == 0 && !attends(backend, type, attention_paths)) return "attention";
    if (trial % 30 == 0 && !withstands_large_channels(backend)) return "large channels";
  }
  if (paths.size() < 4 || attention_paths.size() < 6) return "reaching every path";
  if (!rounds_with_feedback(backend)) return "GPTQ's loop";
  return finds_scales(backend) ? nullptr : "the scale search";
}

}  // namespace

// The argument names a backend that has to be among those that ran.
int main(int count, char** arguments) {
  bool ran_required = false;
  for (int index = 0; const BackendChoice* choice = backend_choice(index); ++index) {
    if (!choice->is_supported) continue;
    int trial;
    if (const char* failure = first_failure(index, trial)) {
      std::printf("%s: %s failed in trial %d\n", choice->name, failure, trial);
      return 1;
    }
    std::printf("%s: %d trials passed\n", choice->name, trial);
    ran_required |= count == 2 && std::string(arguments[1]) == choice->name;
  }
  if (!ran_required) std::puts("the required backend did not run");
  return !ran_required;
}
