// Spreads the steps that choose a weight's scales and codes over the threads.
#include "kernels.h"

namespace tsquant {

namespace {

template <class Job>
void for_each_panel(const ThreadPool& pool, const Job& job,
                    void (*Backend::*step)(const Job&, int64_t, float*)) {
  const Layout& layout = job.layout;
  const auto run = usable_backend(layout.backend).backend->*step;
  const int64_t workers = workers_for(pool, layout.panels, layout.rows * layout.columns, 1 << 12);
  const int64_t bytes = kPanelRows * layout.padded_columns() * sizeof(float);
  for_each_task(pool, layout.panels, workers, [&](int64_t panel, Worker& worker) {
    run(job, panel, reinterpret_cast<float*>(worker.scratch(bytes)));
  });
}

}  // namespace

void measure(const ThreadPool& pool, const Measurement& job) {
  for_each_panel(pool, job, &Backend::measure_panel);
}

void search_scales(const ThreadPool& pool, const ScaleSearch& job) {
  for_each_panel(pool, job, &Backend::search_panel);
}

void encode(const ThreadPool& pool, const Encoding& job) {
  for_each_panel(pool, job, &Backend::encode_panel);
}

void round_with_feedback(const ThreadPool& pool, const FeedbackRounding& job) {
  for_each_panel(pool, job, &Backend::round_panel);
}

}  // namespace tsquant
