// Flash attention: an online softmax over blocks of keys, which skips the blocks that are masked.
//
// A block's softmax weights are taken relative to its highest score, its `top`. The block then
// joins a row's partial result (softmax.h), and so do the results of a split cache's segments.
// See kernels.h for the other terms.
#pragma once

constexpr int kTileVectors = kFloatTile.vectors, kTileQueries = kTileVectors * kLanes;
constexpr int kTileDepth = 4;
static_assert(kMaxAttentionRows % kTileQueries == 0);

// clang-format off
#include "quantized_rows.h"
#include "softmax.h"
#include "key_blocks.h"
#include "attend_streamed.h"
#include "attend_tiled.h"
// clang-format on

void attend(const Attention& job, const AttentionTask& task) {
  QueryRow rows[kMaxAttentionRows];
  for (int64_t r = 0; r < task.rows; ++r) rows[r] = QueryRow(job, task, r);
  if (job.key_bits)
    return (task.is_tiled ? attend_tiled<CodeBlock> : attend_streamed<CodeBlock>)(job, task, rows);
  if (task.is_tiled) return attend_tiled<FloatBlock>(job, task, rows);
  if (job.type == FloatType::kFloat32) return attend_streamed<FloatBlock>(job, task, rows);
  if (job.type == FloatType::kFloat16)
    return attend_streamed<FloatBlock, FloatType::kFloat16>(job, task, rows);
  attend_streamed<FloatBlock, FloatType::kBFloat16>(job, task, rows);
}

void join_segments(const Attention& job, const AttentionTask& task) {
  for (int64_t r = 0; r < task.rows; ++r)
    finish_row(job, QueryRow(job, task, r), task.partials_of(job, r), task.segments, task.scratch);
}
