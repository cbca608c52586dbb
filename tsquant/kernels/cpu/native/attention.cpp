// Cuts attention, and the quantization of its keys and values, into tasks for the threads. See
// kernels.h for terms.
#include "kernels.h"

namespace tsquant {

namespace {

// Waking a thread pays only for at least this many multiply-adds.
constexpr int64_t kAttentionGrain = 1 << 15;
constexpr int64_t kTasksPerWorker = 4;
// A long cache is split into segments of at least so many keys, to give at most so many tasks.
constexpr int64_t kSegmentKeys = 256, kSplitTasks = 128;
constexpr int64_t kQuantizedRowsPerTask = 64;

bool is_tiled(const FloatBackend& backend, const Attention& job) {
  const bool is_ragged = job.key_width % backend.lanes || job.value_width % backend.lanes;
  return job.tokens * job.group >
             most(backend.attention_rows / 4, least(backend.attention_rows, 8)) ||
         (is_ragged && !job.key_bits);
}

// The count does not depend on the threads, so neither does the result.
int64_t segments_of(const Attention& job) {
  if (job.tokens * job.group > kMaxAttentionRows) return 1;
  return most(1,
              least(job.length / kSegmentKeys, kSplitTasks / most(1, job.batch * job.key_heads)));
}

}  // namespace

void attention(Worker& worker, int backend_index, const Attention& job) {
  const FloatBackend& backend = *usable_backend(backend_index).floats;
  const int64_t heads = job.batch * job.key_heads, rows = job.tokens * job.group;
  const int64_t segments = segments_of(job);
  const bool tiled = is_tiled(backend, job);
  latest.attention_backend = usable_backend(backend_index).name;
  latest.attention_plan = {tiled, job.key_bits != 0, segments > 1};
  if (heads == 0 || rows == 0) return;

  // The rows of a KV head share a task as far as they can, unless that leaves too few tasks.
  const int64_t workers = worker.team_size(), unit = tiled ? backend.attention_rows : 1;
  const int64_t splits = workers == 1 ? 1 : ceil_div(workers * kTasksPerWorker, heads * segments);
  const int64_t task_rows = least(kMaxAttentionRows, ceil_div(rows, splits * unit) * unit);
  const int64_t parts = ceil_div(rows, task_rows), blocks = ceil_div(job.length, kKeyBlock);
  const auto task_of = [&](int64_t head, int64_t first_row, int64_t count, int64_t segment) {
    return AttentionTask{head / job.key_heads,
                         head % job.key_heads,
                         first_row,
                         least(count, rows - first_row),
                         segment,
                         segments,
                         blocks * segment / segments * kKeyBlock,
                         blocks * (segment + 1) / segments * kKeyBlock,
                         tiled,
                         reinterpret_cast<float*>(worker.scratch(4 * scratch_floats(job))),
                         segments > 1 ? reinterpret_cast<float*>(worker.shared_memory()) : nullptr};
  };
  if (segments > 1)
    worker.reserve_shared(4 * heads * rows * segments * partial_floats(job.value_width));
  worker.share(heads * segments * parts, [&](int64_t task, int64_t) {
    // Later tokens see more keys, so they go first.
    const int64_t piece = task / parts, first_row = (parts - 1 - task % parts) * task_rows;
    backend.attend(job, task_of(piece / segments, first_row, task_rows, piece % segments));
  });
  if (segments == 1) return;
  worker.wait();
  worker.share(
      heads, [&](int64_t head, int64_t) { backend.join_segments(job, task_of(head, 0, rows, 0)); });
}

AttentionPlan attention(const ThreadPool& pool, int backend, const Attention& job) {
  const int64_t heads = job.batch * job.key_heads, rows = job.tokens * job.group;
  const int64_t work = heads * least(rows, 64) * job.length * (job.key_width + job.value_width);
  const int64_t segments = segments_of(job);
  in_parallel(pool, workers_for(pool, heads * rows * segments, work, kAttentionGrain),
              [&](Worker& worker) { attention(worker, backend, job); });
  return {is_tiled(*usable_backend(backend).floats, job), job.key_bits != 0, segments > 1};
}

void quantize_heads(Worker& worker, int backend_index, const Quantization& job) {
  const FloatBackend& backend = *usable_backend(backend_index).floats;
  const int64_t rows = job.batch * job.heads * job.tokens;
  const int64_t row_bytes = quantized_row_bytes(job.width, job.bits);
  worker.share(ceil_div(rows, kQuantizedRowsPerTask), [&](int64_t task, int64_t) {
    float* scratch = reinterpret_cast<float*>(worker.scratch(2 * 4 * padded_codes(job.width)));
    const int64_t first = task * kQuantizedRowsPerTask;
    for (int64_t row = first; row < least(rows, first + kQuantizedRowsPerTask); ++row) {
      const int64_t head = row / job.tokens;
      backend.quantize_row(job.input.at(head / job.heads, head % job.heads, row % job.tokens),
                           job.type, job.width, job.bits, job.output + row * row_bytes, scratch);
    }
  });
}

void quantize_heads(const ThreadPool& pool, int backend, const Quantization& job) {
  const int64_t rows = job.batch * job.heads * job.tokens;
  in_parallel(pool, workers_for(pool, rows, rows, 2 * kQuantizedRowsPerTask),
              [&](Worker& worker) { quantize_heads(worker, backend, job); });
}

}  // namespace tsquant
