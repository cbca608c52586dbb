// Cuts attention into tasks and spreads them over the threads. See kernels.h for terms.
#include "kernels.h"

namespace tsquant {

namespace {

// Waking a thread pays only for at least this many multiply-adds.
constexpr int64_t kAttentionGrain = 1 << 15;
constexpr int64_t kTasksPerWorker = 4;

bool is_tiled(const FloatBackend& backend, const Attention& job) {
  return job.tokens * job.group >
             most(backend.attention_rows / 4, least(backend.attention_rows, 8)) ||
         job.key_width % backend.lanes || job.value_width % backend.lanes;
}

}  // namespace

void attention(Worker& worker, int backend_index, const Attention& job) {
  const FloatBackend& backend = *usable_backend(backend_index).floats;
  const int64_t heads = job.batch * job.key_heads, rows = job.tokens * job.group;
  const bool tiled = latest.attention_was_tiled = is_tiled(backend, job);
  latest.attention_backend = usable_backend(backend_index).name;
  if (heads == 0 || rows == 0) return;

  // The streamed rows of a KV head share a task, unless there are too few heads for all threads.
  const int64_t workers = worker.team_size();
  const int64_t splits = workers == 1 ? 1 : ceil_div(workers * kTasksPerWorker, heads);
  const int64_t task_rows = tiled ? backend.attention_rows : ceil_div(rows, splits);
  const int64_t parts = ceil_div(rows, task_rows);
  const int64_t bytes = attention_scratch_floats(job.key_width, job.value_width) * sizeof(float);
  worker.share(heads * parts, [&](int64_t task, int64_t) {
    // Later tokens see more keys, so they go first.
    const int64_t head = task / parts, first_row = (parts - 1 - task % parts) * task_rows;
    backend.attend(job, {head / job.key_heads, head % job.key_heads, first_row,
                         least(task_rows, rows - first_row), tiled,
                         reinterpret_cast<float*>(worker.scratch(bytes))});
  });
}

bool attention(const ThreadPool& pool, int backend, const Attention& job) {
  const int64_t heads = job.batch * job.key_heads, rows = job.tokens * job.group;
  const int64_t work = heads * least(rows, 64) * job.length * (job.key_width + job.value_width);
  in_parallel(pool, workers_for(pool, heads * rows, work, kAttentionGrain),
              [&](Worker& worker) { attention(worker, backend, job); });
  return is_tiled(*usable_backend(backend).floats, job);
}

}  // namespace tsquant
