// The parts that streamed and tiled attention (attend.h) share: query rows and masking.
#pragma once

constexpr float kHidden = -__builtin_inff();
// The running maximum before any key. It is finite, so that a masked score minus it is not NaN.
constexpr float kNoPeak = -__FLT_MAX__;

TSQ_INLINE float largest_lane(Floats value) {
  // Flipping the magnitude of negative floats makes their bits order like integers.
  int32_t bits = max_lane((Ints)value ^ ((Ints)value >> 31 & 0x7fffffff));
  bits ^= bits >> 31 & 0x7fffffff;
  return load<float>(&bits);
}

struct QueryRow {
  const uint8_t *query, *mask, *bias;
  uint8_t* output;
  int64_t end;  // The row sees no key from this index on.

  QueryRow() = default;
  TSQ_INLINE QueryRow(const Attention& job, const AttentionTask& task, int64_t index) {
    const int64_t row = task.first_row + index, token = row / job.group;
    const int64_t head = task.key_head * job.group + row % job.group;
    const int64_t place = (task.batch * job.tokens + token) * job.key_heads * job.group + head;
    query = job.queries.at(task.batch, head, token);
    mask = job.mask.data ? job.mask.at(task.batch, head, token) : nullptr;
    bias = job.bias.data ? job.bias.at(task.batch, head, token) : nullptr;
    output = job.output + place * job.value_width * size_of(job.type);
    end = job.is_causal ? least(token + 1, job.length) : job.length;
  }

  TSQ_INLINE bool sees(int64_t key) const { return key < end && (!mask || mask[key]); }

  // Returns all ones in lane i if the row sees key `first + i`.
  TSQ_INLINE Ints visible(int64_t first) const {
    if (first + kLanes <= end) return mask ? (Ints)load_bytes(mask + first) != 0 : ~Ints{};
    int32_t lanes[kLanes] = {};
    for (int i = 0; first + i < end; ++i) lanes[i] = -sees(first + i);
    return load<Ints>(lanes);
  }

  // Returns how many keys the row sees in the block that starts at `first`.
  TSQ_INLINE int64_t count_visible(int64_t first) const {
    if (!mask) return most(0, least(kKeyBlock, end - first));
    Ints count{};
    for (int i = 0; i < kKeyBlock; i += kLanes) count -= visible(first + i);
    return sum_lanes(count);
  }
};

// Returns 1 / total, or 0 for a fully masked row, which then gives zeros as it does in torch.
TSQ_INLINE Floats inverse_of_total(Floats total) { return total == 0 ? Floats{} : 1 / total; }
