// Chooses the next token from a row of logits, as Transformers' logits processors and softmax do.
#pragma once

#include "backend.h"
#include "threads.h"

namespace tsquant {

// The logits and their processors, which apply in the order of these fields.
struct Sampling {
  Matrix logits;
  int64_t rows, vocabulary;

  // A row's tokens from history_starts[row] on get the repetition penalty. Either may be null.
  const int64_t *history, *history_starts;
  int64_t history_length;
  float penalty;
  // These tokens score minus infinity. Here and in the history, unknown tokens are ignored.
  const int64_t* banned;
  int64_t banned_count;
  float temperature;
  int64_t top_k;  // Zero keeps every token.
  double top_p;
  int64_t top_p_keeps;  // The least number of tokens that top-p leaves.
  double min_p;
  int64_t min_p_keeps;
};

// A uniform is an integer that stands for this multiple of itself, which lies in [0, 1).
constexpr double kUniformStep = 0x1p-53;

// Writes the processed scores. The filters leave alone a row that holds NaN or plus infinity.
void process_logits(const ThreadPool&, const Sampling&, float* scores);

// Writes for each row the token at which the cumulative probability passes the row's uniform.
// Throws if a row has no distribution. With null uniforms, it writes what torch.argmax gives.
void sample(const ThreadPool&, const Sampling&, const int64_t* uniforms, int64_t* tokens);

}  // namespace tsquant
