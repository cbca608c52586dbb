// Implements sampling.h without a sort.
//
// Tokens rank by score, and then by index, as in a stable sort. Each filter keeps the tokens from
// some rank up, so all of them together come down to one cutoff. One pass finds the peak (the
// highest score) of each block of tokens, and later passes skip the blocks that peak too low.
#include "sampling.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "unroll.h"

namespace tsquant {

namespace {

#include "simd/portable.h"

constexpr int kBlock = 64;  // One bit of a uint64_t marks each token of a block.
constexpr float kInfinity = __builtin_inff();
// The histogram covers the scores just below the peak, and its last bucket takes all lower ones.
constexpr int kBuckets = 1024;
constexpr float kBucketsPerUnit = 40;

struct Token {
  float score;
  int32_t index;
  float mass;  // Its weight for top-p, and one where tokens are counted.
};

TSQ_INLINE bool outranks(const Token& a, const Token& b) {
  return a.score > b.score || (a.score == b.score && a.index > b.index);
}

// Returns the token at which the masses, summed from the top rank down, reach `target`.
Token quickselect(Token* begin, Token* end, double target) {
  while (end - begin > 1) {
    Token* middle = begin + (end - begin) / 2;
    std::nth_element(begin, middle, end, [](auto& a, auto& b) { return outranks(a, b); });
    double above = 0;
    for (Token* token = begin; token < middle; ++token) above += token->mass;
    if (above >= target) {
      end = middle;
    } else {
      begin = middle;
      target -= above;
    }
  }
  return *begin;
}

// Writes e^(score - peak) for a block, to about 2e-7. Below e^-80 it writes 0, so that no
// sum is subnormal. One long chain of dependent steps would stall the core, hence two short loops.
TSQ_INLINE void write_weights(const float* scores, float peak, float* weights) {
  float rests[kBlock], scales[kBlock];
  for (int i = 0; i < kBlock; i += kLanes) {
    const Floats difference = load<Floats>(scores + i) - peak;
    const Ints is_in_range = difference > -80;
    const Floats x = (Floats)((Ints)difference & is_in_range);
    const Floats shifted = x * 1.44269504f + (0x1.8p23f + 127), power = shifted - (0x1.8p23f + 127);
    store(rests + i, x - power * 0.693359375f + power * 2.12194440e-4f);
    store(scales + i, (Ints)((Words)shifted << 23) & is_in_range);
  }
  for (int i = 0; i < kBlock; i += kLanes) {
    const Floats rest = load<Floats>(rests + i), square = rest * rest;
    const Floats series = (1 + rest) + square * ((0.49999231f + rest * 0.16667114f) +
                                                 square * (0.04189012f + rest * 0.00831253f));
    store(weights + i, series * load<Floats>(scales + i));
  }
}

template <class Value>
TSQ_INLINE Value larger(Value a, Value b) {
  return a > b ? a : b;
}

TSQ_INLINE bool any_lane(Ints mask) {
  uint64_t halves[2];
  store(halves, mask);
  return halves[0] | halves[1];
}

template <class Body>
TSQ_INLINE void for_each_vector(Body body) {
  unroll<kBlock / kLanes>([&](auto vector) TSQ_LAMBDA { body(vector * kLanes); });
}

// One worker's view of one row at a time. Most of its memory is touched only for flat rows.
class Row {
 public:
  static int64_t bytes_for(int64_t vocabulary) {
    return ceil_div(vocabulary, kBlock) * (sizeof(Block) + kBlock * (sizeof(Token) + 4));
  }

  // Finds the peaks and applies the filters.
  Row(const Sampling& job, int64_t row, uint8_t* memory)
      : job_(job),
        logits_(job.logits.from_row(row)),
        count_(ceil_div(job.vocabulary, kBlock)),
        weights_(reinterpret_cast<float*>(memory)),
        blocks_(reinterpret_cast<Block*>(weights_ + count_ * kBlock)),
        candidates_(reinterpret_cast<Token*>(blocks_ + count_)) {
    std::fill_n(blocks_, count_, Block{});
    if (job.history) {
      const int64_t start = job.history_starts ? most(job.history_starts[row], 0) : 0;
      for (int64_t i = start; i < job.history_length; ++i)
        mark(&Block::penalized, job.history[row * job.history_length + i]);
    }
    for (int64_t i = 0; i < job.banned_count; ++i) mark(&Block::banned, job.banned[i]);
    find_peaks();
    if (has_distribution()) filter();
  }

  bool has_distribution() const { return first_nan_ < 0 && std::isfinite(peak_); }

  void write(float* output) {
    for (int64_t block = 0; block < count_; ++block) {
      const int64_t first = block * kBlock, size = least(kBlock, job_.vocabulary - first);
      if (first_nan_ < 0 && !reaches(block, cutoff_.score)) {
        std::fill_n(output + first, size, -kInfinity);
        continue;
      }
      const float* scores = scores_of(block);
      cut(scores, block, -kInfinity, scores, buffer_);
      std::copy_n(buffer_, size, output + first);
    }
  }

  int64_t argmax() {
    if (first_nan_ >= 0) return first_nan_;
    const int64_t start = cutoff_.score == peak_ ? cutoff_.index : 0;
    for (int64_t block = start / kBlock;; ++block) {
      if (blocks_[block].peak != peak_) continue;
      const float* scores = scores_of(block);
      for (int64_t i = most(0, start - block * kBlock); i < kBlock; ++i)
        if (scores[i] == peak_) return block * kBlock + i;
    }
  }

  int64_t draw(double uniform) {
    double rest = uniform * weigh();
    // If rounding carries `rest` past the end, the last token with any weight is drawn.
    int64_t block = 0, token = 0;
    for (int64_t next = 0; next < count_; ++next) {
      if (blocks_[next].weight == 0) continue;
      block = next;
      if (rest < blocks_[block].weight || next == last_weighed_) break;
      rest -= blocks_[block].weight;
    }
    for (int64_t next = block * kBlock; next < (block + 1) * kBlock && rest >= 0; ++next) {
      if (weights_[next] > 0) token = next;
      rest -= weights_[next];
    }
    return token;
  }

 private:
  struct Block {
    uint64_t penalized, banned;
    float peak, weight;
  };

  void mark(uint64_t Block::* marks, int64_t token) {
    if (token >= 0 && token < job_.vocabulary)
      blocks_[token / kBlock].*marks |= uint64_t{1} << token % kBlock;
  }

  // Returns a block's logits after the penalty and the bans, padded with minus infinity.
  TSQ_INLINE const float* edited_logits(int64_t block) {
    const uint8_t* from = logits_.at(0, block * kBlock);
    const int64_t size = job_.vocabulary - block * kBlock;
    uint64_t penalized = blocks_[block].penalized, banned = blocks_[block].banned;
    uint8_t tail[kBlock * sizeof(float)];
    if (size < kBlock) {
      std::fill(std::copy_n(from, size * size_of(logits_.type), tail), std::end(tail), 0);
      from = tail;
      banned |= ~uint64_t{0} << size;
    }
    if (logits_.type == FloatType::kBFloat16)
      for (int i = 0; i < kBlock; ++i)
        store(buffer_ + i, uint32_t{load<uint16_t>(from + 2 * i)} << 16);
    else if (logits_.type == FloatType::kFloat16)
      for (int i = 0; i < kBlock; i += kLanes) store(buffer_ + i, load_float16(from + 2 * i));
    else if (penalized | banned)
      __builtin_memcpy(buffer_, from, sizeof buffer_);
    else
      return reinterpret_cast<const float*>(logits_.at(0, block * kBlock));
    for (; penalized; penalized &= penalized - 1) {
      float& logit = buffer_[__builtin_ctzll(penalized)];
      logit = logit < 0 ? logit * job_.penalty : logit / job_.penalty;
    }
    for (; banned; banned &= banned - 1) buffer_[__builtin_ctzll(banned)] = -kInfinity;
    return buffer_;
  }

  // Returns a block's scores before the filters. The next call may overwrite them.
  const float* scores_of(int64_t block) {
    const float* logits = edited_logits(block);
    const float temperature = job_.temperature;
    if (temperature == 1) return logits;
    for_each_vector([&](int i)
                        TSQ_LAMBDA { store(buffer_ + i, load<Floats>(logits + i) / temperature); });
    return buffer_;
  }

  void find_peaks() {
    // Division keeps the order, so only the peaks need it. An infinite divisor can make NaN.
    const bool divides_first = std::isinf(job_.temperature) || job_.temperature == 0;
    for (int64_t block = 0; block < count_; ++block) {
      const float* logits = divides_first ? scores_of(block) : edited_logits(block);
      Floats peaks[2] = {splat(-kInfinity), splat(-kInfinity)};
      Ints has_nan{};
      for_each_vector([&](int i) TSQ_LAMBDA {
        const Floats each = load<Floats>(logits + i);
        peaks[i / kLanes % 2] = larger(peaks[i / kLanes % 2], each);
        has_nan |= each != each;
      });
      if (any_lane(has_nan)) {
        first_nan_ = block * kBlock;
        while (!std::isnan(*logits++)) ++first_nan_;
        return;
      }
      const Floats both = larger(peaks[0], peaks[1]);
      const float peak = larger(larger(both[0], both[1]), larger(both[2], both[3]));
      blocks_[block].peak = divides_first ? peak : peak / job_.temperature;
      peak_ = larger(peak_, blocks_[block].peak);
    }
  }

  bool reaches(int64_t block, float score) const {
    return blocks_[block].peak >= score && blocks_[block].peak > -kInfinity;
  }

  // Copies a block of values, with `filler` in place of those whose tokens are cut.
  TSQ_INLINE void cut(const float* scores, int64_t block, float filler, const float* from,
                      float* to) const {
    const float edge = cutoff_.score;
    const int64_t before = most(0, least(kBlock, cutoff_.index - block * kBlock));
    // Tokens that tie with the cutoff are cut if they come before it.
    int64_t i = 0;
    for (; i + kLanes <= before; i += kLanes)
      store(to + i, load<Floats>(scores + i) <= edge ? splat(filler) : load<Floats>(from + i));
    for (; i < before || i % kLanes; ++i)
      to[i] = scores[i] < edge || (scores[i] == edge && i < before) ? filler : from[i];
    for (; i < kBlock; i += kLanes)
      store(to + i, load<Floats>(scores + i) < edge ? splat(filler) : load<Floats>(from + i));
  }

  // Gives each token the weight e^(score - peak), or 0 if it is cut. Returns the total.
  double weigh() {
    double total = 0;
    for (int64_t block = 0; block < count_; ++block) {
      blocks_[block].weight = 0;
      if (!reaches(block, cutoff_.score)) continue;
      const float* scores = scores_of(block);
      float* weights = weights_ + block * kBlock;
      if (!has_weights_) write_weights(scores, peak_, weights);
      if (cutoff_.score > -kInfinity) cut(scores, block, 0, weights, weights);
      Floats sums[2] = {};
      for_each_vector([&](int i) TSQ_LAMBDA { sums[i / kLanes % 2] += load<Floats>(weights + i); });
      total += blocks_[block].weight = sum_lanes(sums[0] + sums[1]);
      if (blocks_[block].weight > 0) last_weighed_ = block;
    }
    has_weights_ = true;
    return total;
  }

  // Returns the token at which the masses, summed from the top rank down, reach `target`. If they
  // never do, the result cuts no more than is cut already.
  template <bool kIsWeighted>
  Token select(double target) {
    // If the peaks alone reach the target, then the token that they give bounds the answer.
    Token* end = candidates_;
    double total = 0;
    for (int32_t block = 0; block < count_; ++block) {
      if (!reaches(block, cutoff_.score)) continue;
      const float peak = blocks_[block].peak;
      *end = {peak, block, kIsWeighted ? std::exp(peak - peak_) : 1};
      total += end++->mass;
    }
    if (total >= target) {
      const float floor = quickselect(candidates_, end, target).score;
      end = collect<kIsWeighted>(floor, [floor](Floats scores) { return scores >= floor; });
      return quickselect(candidates_, end, target);
    }

    // Otherwise a histogram says which bucket holds it. Each lane adds to a column of its own.
    const auto buckets_of = [peak = peak_](Floats scores) TSQ_LAMBDA {
      const Floats depths = (peak - scores) * kBucketsPerUnit, last = splat(kBuckets - 1);
      return __builtin_convertvector(depths < last ? depths : last, Ints);
    };
    double histogram[kBuckets][kLanes] = {};
    for (int64_t block = 0; block < count_; ++block) {
      if (!reaches(block, cutoff_.score)) continue;
      const float *scores = scores_of(block), *weights = weights_ + block * kBlock;
      int32_t buckets[kBlock];
      for_each_vector([&](int i)
                          TSQ_LAMBDA { store(buckets + i, buckets_of(load<Floats>(scores + i))); });
      for (int i = 0; i < kBlock; i += kLanes)
        unroll<kLanes>([&](auto lane) TSQ_LAMBDA {
          histogram[buckets[i + lane]][lane] += kIsWeighted ? weights[i + lane] : 1;
        });
    }
    for (int bucket = 0; bucket < kBuckets; ++bucket) {
      if (const double mass = sum_lanes(histogram[bucket]); mass < target) {
        target -= mass;
        continue;
      }
      end = collect<kIsWeighted>(
          cutoff_.score, [&](Floats scores) TSQ_LAMBDA { return buckets_of(scores) == bucket; });
      return quickselect(candidates_, end, target);
    }
    return cutoff_;
  }

  // Lists the tokens that `accepts` picks in the blocks that reach `floor`. Returns the list's end.
  template <bool kIsWeighted, class Accepts>
  Token* collect(float floor, Accepts accepts) {
    Token* end = candidates_;
    for (int32_t block = 0; block < count_; ++block) {
      if (!reaches(block, floor)) continue;
      const float* scores = scores_of(block);
      for (int32_t half = 0; half < kBlock; half += 32) {
        Words bits{};
        unroll<32 / kLanes>([&](auto vector) TSQ_LAMBDA {
          const Words picked = (Words)accepts(load<Floats>(scores + half + vector * kLanes));
          bits |= picked & Words{1, 2, 4, 8} << vector * kLanes;
        });
        for (uint32_t rest = sum_lanes(bits); rest; rest &= rest - 1) {
          const int32_t i = half + __builtin_ctz(rest), index = block * kBlock + i;
          *end++ = {scores[i], index, kIsWeighted ? weights_[index] : 1};
        }
      }
    }
    return end;
  }

  // Raises the cutoff to `token`, unless that would leave fewer than `keeps` tokens.
  void cut_below(Token token, int64_t keeps) {
    if (keeps > 1)
      if (const Token last = select<false>(keeps); outranks(token, last)) token = last;
    if (outranks(token, cutoff_)) cutoff_ = token;
  }

  void filter() {
    // Top-k and min-p keep all of the tokens that tie at their threshold, hence index 0.
    if (job_.top_k > 0 && job_.top_k < job_.vocabulary)
      cut_below({select<false>(job_.top_k).score, 0, 0}, 1);
    if (job_.top_p < 1) cut_below(select<true>(job_.top_p * weigh()), job_.top_p_keeps);
    if (job_.min_p > 0)
      cut_below({peak_ + static_cast<float>(std::log(job_.min_p)), 0, 0}, job_.min_p_keeps);
  }

  const Sampling& job_;
  const Matrix logits_;
  const int64_t count_;
  float* const weights_;
  Block* const blocks_;
  Token* const candidates_;
  float buffer_[kBlock];
  float peak_ = -kInfinity;
  Token cutoff_{-kInfinity, 0, 0};  // The lowest rank that the filters keep.
  int64_t first_nan_ = -1, last_weighed_ = 0;
  bool has_weights_ = false;
};

template <class Work>
void for_each_row(const ThreadPool& pool, const Sampling& job, Work work) {
  const int64_t workers = workers_for(pool, job.rows, job.rows * job.vocabulary, 1 << 15);
  for_each_task(pool, job.rows, workers, [&](int64_t index, Worker& worker) {
    Row row(job, index, worker.scratch(Row::bytes_for(job.vocabulary)));
    work(row, index);
  });
}

}  // namespace

void process_logits(const ThreadPool& pool, const Sampling& job, float* scores) {
  for_each_row(pool, job,
               [&](Row& row, int64_t index) { row.write(scores + index * job.vocabulary); });
}

void sample(const ThreadPool& pool, const Sampling& job, const int64_t* uniforms, int64_t* tokens) {
  for_each_row(pool, job, [&](Row& row, int64_t index) {
    if (!uniforms)
      tokens[index] = row.argmax();
    else
      tokens[index] = row.has_distribution() ? row.draw(uniforms[index] * kUniformStep) : -1;
  });
  if (std::count(tokens, tokens + job.rows, -1))
    throw std::runtime_error(
        "tsquant: cannot sample, because a row of scores contains `inf` or `nan`, or is all "
        "`-inf`");
}

}  // namespace tsquant
