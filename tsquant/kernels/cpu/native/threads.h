// Parallel loops and scratch memory. The caller lends the thread pool, so no thread starts here.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <new>

#include "layout.h"

namespace tsquant {

struct ThreadPool {
  int64_t size;
  // Covers [0, count) with calls of body(begin, end, context), in parallel.
  void (*run)(int64_t count, void (*body)(int64_t, int64_t, void*), void* context);
};

// Calls work(worker) once for each worker. `work` must not throw.
template <class Work>
void on_workers(const ThreadPool& pool, int64_t workers, Work work) {
  if (workers <= 1) return work(0);
  pool.run(
      workers,
      [](int64_t begin, int64_t end, void* context) {
        for (int64_t worker = begin; worker < end; ++worker) (*static_cast<Work*>(context))(worker);
      },
      &work);
}

// Hands out runs of consecutive tasks (guided scheduling). Early runs are long, so that memory is
// read in long streams. Late runs are short, so that a stalled core delays the others little.
class TaskQueue {
 public:
  struct Run {
    int64_t begin, end;
    bool empty() const { return begin >= end; }
  };

  TaskQueue(int64_t tasks, int64_t workers) : tasks_(tasks), share_(2 * workers) {}

  Run claim() {
    const int64_t length = most(1, (tasks_ - next_.load(std::memory_order_relaxed)) / share_);
    const int64_t begin = next_.fetch_add(length, std::memory_order_relaxed);
    return {begin, least(begin + length, tasks_)};
  }

 private:
  const int64_t tasks_, share_;
  alignas(64) std::atomic<int64_t> next_{0};
};

// Calls work(task, worker) once for each task.
template <class Work>
void for_each_task(const ThreadPool& pool, int64_t tasks, int64_t workers, Work work) {
  TaskQueue queue(tasks, workers);
  on_workers(pool, workers, [&](int64_t worker) {
    for (auto run = queue.claim(); !run.empty(); run = queue.claim())
      for (int64_t task = run.begin; task < run.end; ++task) work(task, worker);
  });
}

// Returns the number of workers for a job, so that each gets at least `grain` units of work.
inline int64_t workers_for(const ThreadPool& pool, int64_t tasks, int64_t work, int64_t grain) {
  return most(1, least(least(pool.size, tasks), work / grain));
}

// Uninitialised memory that one call owns, cut into equal slots that start on cache lines.
class Scratch {
 public:
  Scratch(int64_t slots, int64_t slot_bytes)
      : stride_(ceil_div(slot_bytes, kLineBytes) * kLineBytes),
        memory_(new uint8_t[slots * stride_ + kLineBytes]) {}

  uint8_t* operator[](int64_t slot) const {
    const uintptr_t misalignment = -reinterpret_cast<uintptr_t>(memory_.get()) % kLineBytes;
    return memory_.get() + misalignment + slot * stride_;
  }
  int64_t stride() const { return stride_; }

 private:
  int64_t stride_;
  std::unique_ptr<uint8_t[]> memory_;
};

}  // namespace tsquant
