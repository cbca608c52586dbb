// Cuts attention into tasks and spreads them over the threads. See kernels.h for terms.
#include "kernels.h"

namespace tsquant {

namespace {

// Waking a thread pays only for at least this many multiply-adds.
constexpr int64_t kAttentionGrain = 1 << 15;
constexpr int64_t kTasksPerWorker = 4;

}  // namespace

bool attention(const ThreadPool& pool, int backend_index, const Attention& job) {
  const Backend& backend = *usable_backend(backend_index).backend;
  const int64_t heads = job.batch * job.key_heads, rows = job.tokens * job.group;
  const bool is_tiled = rows > most(backend.attention_rows / 4, least(backend.attention_rows, 8)) ||
                        job.key_width % backend.lanes || job.value_width % backend.lanes;
  if (heads == 0 || rows == 0) return is_tiled;

  // The streamed rows of a KV head share a task, unless there are too few heads for all threads.
  const int64_t splits = pool.size == 1 ? 1 : ceil_div(pool.size * kTasksPerWorker, heads);
  const int64_t task_rows = is_tiled ? backend.attention_rows : ceil_div(rows, splits);
  const int64_t parts = ceil_div(rows, task_rows), tasks = heads * parts;
  const int64_t work = heads * least(rows, 64) * job.length * (job.key_width + job.value_width);
  const int64_t workers = workers_for(pool, tasks, work, kAttentionGrain);
  const Scratch scratch(workers,
                        attention_scratch_floats(job.key_width, job.value_width) * sizeof(float));
  for_each_task(pool, tasks, workers, [&](int64_t task, int64_t worker) {
    // Later tokens see more keys, so they go first.
    const int64_t head = task / parts, first_row = (parts - 1 - task % parts) * task_rows;
    backend.attend(job, {head / job.key_heads, head % job.key_heads, first_row,
                         least(task_rows, rows - first_row), is_tiled,
                         reinterpret_cast<float*>(scratch[worker])});
  });
  return is_tiled;
}

}  // namespace tsquant
