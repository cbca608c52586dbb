// The ops that kernels/cpu/sampling.py declares.
#include <cstring>

#include "ops.h"
#include "sampling.h"

namespace tsquant {

namespace {

// Returns the data of an optional int64 tensor. Its first size must be `rows`, unless that is -1.
const int64_t* integers_in(Tensor& tensor, int rank, int64_t rows, const char* message) {
  if (!tensor) return nullptr;
  check(tensor.dtype() == DType::kInt64 && tensor.rank() == rank &&
            (rows < 0 || tensor.sizes()[0] == rows),
        message);
  return reinterpret_cast<const int64_t*>(tensor.contiguous_data());
}

// The arguments that both ops start with.
struct SamplingArguments {
  static constexpr int kCount = 11;
  Tensor logits, history, history_starts, banned;
  Sampling job;

  explicit SamplingArguments(const Slot* slots)
      : logits(slots[0]),
        history(Tensor::from_optional(slots[1])),
        history_starts(Tensor::from_optional(slots[2])),
        banned(Tensor::from_optional(slots[4])) {
    const int64_t rank = logits.rank();
    check(rank == 2 || (rank == 3 && logits.sizes()[1] > 0),
          "logits must have the shape (batch, vocabulary) or (batch, tokens, vocabulary)");
    const int64_t rows = logits.sizes()[0], vocabulary = logits.sizes()[rank - 1];
    check(vocabulary > 0 && vocabulary <= 1 << 30, "the vocabulary must have 1 to 2^30 tokens");
    const FloatType type = float_type(logits.dtype());
    uint8_t* data = const_cast<uint8_t*>(logits.row_data());
    if (rank == 3 && rows > 0)
      data += (logits.sizes()[1] - 1) * logits.strides()[1] * size_of(type);
    job = {{data, type, logits.strides()[0]},
           rows,
           vocabulary,
           integers_in(history, 2, rows, "the history needs a row of int64 for each row of logits"),
           integers_in(history_starts, 1, rows, "each row of history needs one int64 start"),
           history ? history.sizes()[1] : 0,
           static_cast<float>(double_in(slots[3])),
           integers_in(banned, 1, -1, "banned tokens must be a vector of int64"),
           banned ? banned.numel() : 0,
           static_cast<float>(double_in(slots[5])),
           static_cast<int64_t>(slots[6]),
           double_in(slots[7]),
           static_cast<int64_t>(slots[8]),
           double_in(slots[9]),
           static_cast<int64_t>(slots[10])};
    check(double_in(slots[3]) > 0 && double_in(slots[5]) > 0,
          "the penalty and the temperature must be positive");
    check(job.top_k >= 0, "top_k must not be negative");
    check(job.top_p >= 0 && job.top_p <= 1 && job.min_p >= 0 && job.min_p <= 1,
          "top_p and min_p must lie between 0 and 1");
  }
};

void process_logits_op(Slot* stack, uint64_t, uint64_t) {
  const SamplingArguments arguments(stack);
  const Sampling& job = arguments.job;
  Tensor scores = empty_matrix(job.rows, job.vocabulary, DType::kFloat32);
  process_logits(torch::thread_pool(), job, reinterpret_cast<float*>(scores.data()));
  stack[0] = scores.release();
}

void sample_op(Slot* stack, uint64_t, uint64_t) {
  Tensor given = Tensor::from_optional(stack[SamplingArguments::kCount]);
  const SamplingArguments arguments(stack);
  const Sampling& job = arguments.job;
  const int64_t* uniforms = integers_in(given, 1, job.rows, "each row needs one int64 uniform");
  for (int64_t row = 0; uniforms && row < job.rows; ++row)
    check(uniforms[row] >= 0 && uniforms[row] * kUniformStep < 1, "a uniform must be below 2^53");
  Tensor tokens = empty_matrix(job.rows, 1, DType::kInt64);
  sample(torch::thread_pool(), job, uniforms, reinterpret_cast<int64_t*>(tokens.data()));
  stack[0] = tokens.release();
}

}  // namespace

void register_sampling_ops() {
  torch::register_cpu_kernel<process_logits_op>("cpu_process_logits");
  torch::register_cpu_kernel<sample_op>("cpu_sample");
}

}  // namespace tsquant
