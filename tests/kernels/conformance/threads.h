// Checks that tasks go to whichever threads are free, since cores may differ in speed.
#pragma once

#include "numbers.h"

namespace {

// The worker that gets the first task stalls until the last is done. The others must take the rest.
bool hands_out_work_dynamically() {
  constexpr int64_t kTasks = 600;
  std::atomic<bool> is_last_done{false};
  std::vector<const Worker*> owners(kTasks);
  for_each_task(kPool, kTasks, kPool.size, [&](int64_t task, const Worker& worker) {
    owners[task] = &worker;
    if (task == kTasks - 1) is_last_done = true;
    for (int waits = 0; task == 0 && !is_last_done && waits < 10000; ++waits)
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
  });
  return std::count(owners.begin(), owners.end(), owners[0]) <= kTasks / (2 * kPool.size);
}

}  // namespace
