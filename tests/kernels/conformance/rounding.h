// Checks the scale search and GPTQ's loop, on matrices whose answers are known.
#pragma once

#include "numbers.h"

namespace {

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
