// The parts that streamed and tiled attention share: query rows, masking and partial results.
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

TSQ_INLINE Floats soft_capped(Floats scores, float cap) {
  return cap * hyperbolic_tangent(scores * (1 / cap));
}

enum class View { kNone, kPart, kAll };  // How much of a block of keys is visible.

struct QueryRow {
  const uint8_t *query, *mask, *bias, *sink;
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
    sink = job.sinks ? job.sinks + head * size_of(job.type) : nullptr;
    output = job.output + place * job.value_width * size_of(job.type);
    end = job.is_causal ? least(token + 1, job.length) : job.length;
  }

  TSQ_INLINE bool sees(int64_t key) const { return key < end && (!mask || mask[key]); }
  TSQ_INLINE bool sees_as(const QueryRow& other) const {
    return end == other.end && mask == other.mask;
  }

  // Returns all ones in lane i if the row sees key `first + i`.
  TSQ_INLINE Ints visible(int64_t first) const {
    if (first + kLanes <= end) return mask ? (Ints)load_bytes(mask + first) != 0 : ~Ints{};
    int32_t lanes[kLanes] = {};
    for (int i = 0; first + i < end; ++i) lanes[i] = -sees(first + i);
    return load<Ints>(lanes);
  }

  // It may call a whole block a part, if the mask has bytes other than 0 and 1.
  TSQ_INLINE View view_of(int64_t first, int64_t count) const {
    const int64_t stop = least(first + count, end);
    if (stop <= first) return View::kNone;
    constexpr uint64_t kOnes = 0x0101010101010101;
    uint64_t any = !mask, all = kOnes;
    int64_t key = first;
    if (mask) prefetch<kSecondLevel>(reinterpret_cast<uintptr_t>(mask) + first + 2 * kKeyBlock);
    for (; mask && key + 8 <= stop; key += 8) {
      any |= load<uint64_t>(mask + key);
      all &= load<uint64_t>(mask + key);
    }
    for (; mask && key < stop; ++key) any |= mask[key], all &= mask[key] * kOnes;
    return !any ? View::kNone : all == kOnes && stop == first + count ? View::kAll : View::kPart;
  }

  TSQ_INLINE void read_bias(FloatType type, int64_t first, int64_t count, float* to) const {
    read_row(bias + first * size_of(type), type, count, to, ceil_div(count, kLanes) * kLanes);
  }
};

// The factors that bring sums so far, and new ones, under one peak.
struct Rescaling {
  Floats keep, share;
  TSQ_INLINE Floats join(Floats old, Floats added) const { return fma(added, share, old * keep); }
};

TSQ_INLINE Rescaling raise_peak(Floats& peak, Floats top) {
  const Floats old = peak;
  peak = larger(top, old);
  return {exponential(old - peak), exponential(top - peak)};
}

// What a row has gathered from some keys: the highest score, the total of the weights
// e^(score - peak), and behind these two the weighted sum of the values.
struct Partial {
  float peak, total;

  TSQ_INLINE static Partial& at(float* memory) { return *reinterpret_cast<Partial*>(memory); }
  TSQ_INLINE float* sums() { return reinterpret_cast<float*>(this) + kPartialHeader; }
  TSQ_INLINE void clear(int64_t width) {
    *this = {kNoPeak, 0};
    __builtin_memset(sums(), 0, width * sizeof(float));
  }

  // Adds weights that are relative to `top`, and returns how to join their sums with these.
  TSQ_INLINE Rescaling add(float top, float added) {
    Floats peaks = splat(peak);
    const Rescaling rescaling = raise_peak(peaks, splat(top));
    *this = {peaks[0], rescaling.join(splat(total), splat(added))[0]};
    return rescaling;
  }
};

// Joins a row's `count` partial results, and writes its output.
inline void finish_row(const Attention& job, const QueryRow& row, float* partials, int64_t count,
                       float* spare) {
  const int64_t width = job.value_bits ? padded_codes(job.value_width) : job.value_width;
  Partial& whole = Partial::at(partials);
  float* const sums = whole.sums();
  for (int64_t segment = 1; segment < count; ++segment) {
    Partial& next = Partial::at(partials + segment * partial_floats(job.value_width));
    const Rescaling rescaling = whole.add(next.peak, next.total);
    for (int64_t i = 0; i < width; i += kLanes)
      store(sums + i, rescaling.join(load<Floats>(sums + i), load<Floats>(next.sums() + i)));
  }
  float keep = 1;
  if (row.sink) {
    read_row(row.sink, job.type, 1, spare, kLanes);
    keep = whole.add(spare[0], 1).keep[0];
  }
  // A fully masked row gives zeros, as it does in torch.
  const float factor = whole.total == 0 ? 0 : keep / whole.total;
  for (int64_t i = 0; i < width; i += kLanes) store(sums + i, load<Floats>(sums + i) * factor);
  if (job.value_bits) rotate(sums, width, spare);
  write_row(sums, job.value_width, row.output, job.type);
}

// Finishes row `index` of a task, or keeps its partial result if the cache is split.
TSQ_INLINE void hand_over(const Attention& job, const AttentionTask& task, const QueryRow& row,
                          int64_t index, float* partial, float* spare) {
  if (task.segments == 1) return finish_row(job, row, partial, 1, spare);
  const int64_t floats = partial_floats(job.value_width);
  __builtin_memcpy(task.partials_of(job, index) + task.segment * floats, partial,
                   floats * sizeof(float));
}
