// Checks the steps that choose scales and codes, on matrices whose answers are known.
#pragma once

#include "numbers.h"

namespace {

// Every row has the magnitude of its number, in alternating signs, so it is normalized to +-1.
bool measures(int backend) {
  constexpr int kRows = 21, kColumns = 70;
  const Layout layout =
      parse_layout(4 << 5 | 2 << 10 | int64_t{backend} << 40, kRows, kColumns, nullptr);
  std::vector<float> weight(kRows * kColumns), peaks(2 * 2), sums(2 * 2 * kColumns);
  for (size_t i = 0; i < weight.size(); ++i) weight[i] = i / kColumns * (i % 2 ? -1.0f : 1.0f);
  const Matrix matrix{reinterpret_cast<uint8_t*>(weight.data()), FloatType::kFloat32, kColumns};
  measure(kPool, {layout, matrix, peaks.data(), sums.data()});
  for (size_t i = 0; i < sums.size(); ++i) {
    const bool is_negative = i / kColumns % 2 == 0 && i % 2;
    const int rows = i < 2 * kColumns ? 15 : 5;
    if (!(std::abs(sums[i] - (is_negative ? -rows : rows)) < 1e-4)) return false;
  }
  return peaks == std::vector<float>{15, 1, 20, 16};
}

// A matrix that lies near the grid gets the codes of the grid, at every width.
bool encodes(int backend) {
  constexpr int kRows = 21, kColumns = 69, kGroups = 3;
  for (int bits = 2; bits <= 8; ++bits) {
    const Layout layout =
        parse_layout(bits << 5 | 2 << 10 | int64_t{backend} << 40, kRows, kColumns, nullptr);
    const int row_bytes = (kColumns * bits + 7) / 8;
    std::vector<float> weight(kRows * kColumns), scales(kRows * kGroups);
    Bytes expected(kRows * row_bytes), codes(expected.size());
    for (float& scale : scales) scale = pick(9) - 4.5f;
    for (size_t i = 0; i < weight.size(); ++i) {
      const int row = i / kColumns, column = i % kColumns, code = pick(1 << bits);
      weight[i] = (code - (1 << (bits - 1)) + 0.4f) * scales[row * kGroups + column / 32];
      for (int bit = 0, at = column * bits; bit < bits; ++bit, ++at)
        expected[row * row_bytes + at / 8] |= (code >> bit & 1) << at % 8;
    }
    const Matrix matrix{reinterpret_cast<uint8_t*>(weight.data()), FloatType::kFloat32, kColumns};
    encode(kPool, {layout, matrix, scales.data(), nullptr, codes.data()});
    if (codes != expected) return false;
  }
  return true;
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

}  // namespace
