// GPTQ's loop, which algorithms/error_feedback.py defines. Each lane works on its own weight row.
#pragma once

// A column waits for the error of the one before it, so several candidates are tried together.
constexpr int kJointCandidates = 4;
// The earlier groups' errors are summed for this many columns at once, in registers.
constexpr int kJointColumns = 8 / kPanelVectors;

struct NearestE4M3 {
  TSQ_INLINE Floats operator()(Floats value) const {
    return round_to_e4m3(smaller(larger(value, splat(-448)), splat(448)));
  }
};

// The columns of one group, for kLanes rows.
struct GroupColumns {
  int64_t index, first, count;
  Floats targets[kMaxRoundedGroup];
  Floats updated[kMaxRoundedGroup];  // The targets, with the errors of earlier groups fed back.
};

// Loads a panel's group. `errors` is [columns][kPanelVectors].
void load_group(const FeedbackRounding& job, int64_t row, int64_t index, const Floats* errors,
                GroupColumns (&groups)[kPanelVectors]) {
  const int64_t first = index * job.layout.group_size, begin = first - first % job.span;
  const int64_t count = least(job.layout.group_size, job.layout.columns - first);
  for (GroupColumns& group : groups) group.index = index, group.first = first, group.count = count;
  for (int64_t j = 0; j < count; j += kJointColumns) {
    const float* shares[kJointColumns];
    for (int c = 0; c < kJointColumns; ++c)
      shares[c] = job.feedback + (first + least(j + c, count - 1)) * job.span;
    Floats sums[kJointColumns][kPanelVectors] = {};
    for (int64_t i = begin; i < first; ++i)
      unroll<kJointColumns * kPanelVectors>([&](auto cell) TSQ_LAMBDA {
        constexpr int c = cell / kPanelVectors, v = cell % kPanelVectors;
        sums[c][v] = fma(splat(shares[c][i - begin]), errors[i * kPanelVectors + v], sums[c][v]);
      });
    unroll<kJointColumns * kPanelVectors>([&](auto cell) TSQ_LAMBDA {
      constexpr int c = cell / kPanelVectors, v = cell % kPanelVectors;
      if (j + c >= count) return;
      const float* from = job.targets + (first + j + c) * job.layout.rows + row + v * kLanes;
      groups[v].targets[j + c] = load<Floats>(from);
      groups[v].updated[j + c] = load<Floats>(from) + sums[c][v];
    });
  }
}

// Rounds a group under each candidate, and keeps the one of least cost. Ties go to the first.
template <class Nearest>
void round_group(const FeedbackRounding& job, int64_t row, const GroupColumns& group,
                 const Nearest& nearest, Floats* errors) {
  const int64_t rows = job.layout.rows;
  Floats least_cost{}, best[kMaxRoundedGroup];
  Ints choice{};
  for (int64_t k = 0; k < job.candidates; k += kJointCandidates) {
    Floats scales[kJointCandidates], inverses[kJointCandidates], zeros[kJointCandidates];
    Floats costs[kJointCandidates] = {};
    Floats rounded[kMaxRoundedGroup][kJointCandidates], lost[kMaxRoundedGroup][kJointCandidates];
    unroll<kJointCandidates>([&](auto n) TSQ_LAMBDA {
      const int64_t at =
          (least(k + n, job.candidates - 1) * job.layout.groups + group.index) * rows;
      scales[n] = load<Floats>(job.scales + at + row);
      zeros[n] = load<Floats>(job.zeros + at + row);
      inverses[n] = scales[n] == 0 ? Floats{} : 1 / scales[n];
    });
    for (int64_t j = 0; j < group.count; ++j) {
      const float* shares = job.feedback + (group.first + j) * job.span + group.first % job.span;
      Floats values[kJointCandidates];
      unroll<kJointCandidates>([&](auto n) TSQ_LAMBDA { values[n] = group.updated[j]; });
      for (int64_t i = 0; i < j; ++i)
        unroll<kJointCandidates>(
            [&](auto n) TSQ_LAMBDA { values[n] = fma(splat(shares[i]), lost[i][n], values[n]); });
      unroll<kJointCandidates>([&](auto n) TSQ_LAMBDA {
        rounded[j][n] = fma(nearest((values[n] - zeros[n]) * inverses[n]), scales[n], zeros[n]);
        lost[j][n] = group.targets[j] - rounded[j][n];
        const Floats miss = values[n] - rounded[j][n];
        costs[n] = fma(miss * job.costs[group.first + j], miss, costs[n]);
      });
    }
    unroll<kJointCandidates>([&](auto n) TSQ_LAMBDA {
      const Ints is_better = k + n == 0 ? Ints{} - 1 : costs[n] < least_cost;
      least_cost = is_better ? costs[n] : least_cost;
      choice = is_better ? Ints{} + static_cast<int32_t>(k + n) : choice;
      for (int64_t j = 0; j < group.count; ++j) best[j] = is_better ? rounded[j][n] : best[j];
    });
  }
  for (int lane = 0; lane < kLanes; ++lane)
    job.choices[group.index * rows + row + lane] = choice[lane];
  for (int64_t j = 0; j < group.count; ++j) {
    store(job.rounded + (group.first + j) * rows + row, best[j]);
    errors[(group.first + j) * kPanelVectors] = group.targets[j] - best[j];
  }
}

void round_panel(const FeedbackRounding& job, int64_t panel, float* scratch) {
  Floats* errors = reinterpret_cast<Floats*>(scratch);
  GroupColumns groups[kPanelVectors];
  const auto round_all = [&](const auto& nearest) TSQ_LAMBDA {
    for (int64_t index = 0; index < job.layout.groups; ++index) {
      load_group(job, panel * kPanelRows, index, errors, groups);
      for (int v = 0; v < kPanelVectors; ++v)
        round_group(job, panel * kPanelRows + v * kLanes, groups[v], nearest, errors + v);
    }
  };
  if (job.layout.element == Element::kE4M3) return round_all(NearestE4M3{});
  with_nearest(job.layout, round_all);
}
