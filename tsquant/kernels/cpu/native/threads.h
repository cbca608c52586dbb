// Parallel regions and scratch memory. The caller lends the thread pool, so no thread starts here.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <new>
#include <thread>

#include "layout.h"

namespace tsquant {

struct ThreadPool {
  int64_t size;
  // Covers [0, count) with calls of body(begin, end, context), in parallel.
  void (*run)(int64_t count, void (*body)(int64_t, int64_t, void*), void* context);
};

// Returns the number of workers for a job, so that each gets at least `grain` units of work.
inline int64_t workers_for(const ThreadPool& pool, int64_t tasks, int64_t work, int64_t grain) {
  return most(1, least(least(pool.size, tasks), work / grain));
}

constexpr int64_t whole_lines(int64_t bytes) { return ceil_div(bytes, kLineBytes) * kLineBytes; }

// Uninitialised memory that starts on a cache line. It loses its contents when it grows.
class Scratch {
 public:
  uint8_t* reserve(int64_t bytes) {
    if (bytes > capacity_) {
      memory_.reset(new uint8_t[bytes + kLineBytes]);
      capacity_ = bytes;
    }
    return data();
  }
  uint8_t* data() const {
    return memory_.get() + -reinterpret_cast<uintptr_t>(memory_.get()) % kLineBytes;
  }

 private:
  int64_t capacity_ = 0;
  std::unique_ptr<uint8_t[]> memory_;
};

// What the workers of one parallel region share. Tasks are numbered through the whole region.
struct Team {
  explicit Team(int64_t size) : size(size) {}

  const int64_t size;
  Scratch memory;
  alignas(kLineBytes) std::atomic<int64_t> claimed{0};
  alignas(kLineBytes) std::atomic<int64_t> finished{0};
  std::atomic<bool> ran_out_of_memory{false};
};

// One thread of a parallel region. All workers make the same calls of share(), wait() and
// reserve_shared(). They wait for tasks and never for each other, so the region also completes if
// the pool runs its workers late or one after another.
class Worker {
 public:
  explicit Worker(Team& team) : team_(team) {}

  int64_t team_size() const { return team_.size; }
  uint8_t* scratch(int64_t bytes) { return scratch_.reserve(bytes); }

  // Takes part in `count` tasks: calls work(task, next) for each that this worker claims. `next` is
  // the task that it will run after that one, or `count` if there is none.
  template <class Work>
  void share(int64_t count, Work work) {
    const int64_t first = issued_;
    issued_ += count;
    int64_t done = 0;
    for (Run run = claim(); run.begin < run.end; ++done) {
      const int64_t task = run.begin++;
      if (run.begin == run.end) run = claim();
      work(task - first, run.begin - first);
    }
    if (done) team_.finished.fetch_add(done, std::memory_order_release);
  }

  int64_t shared_tasks() const { return issued_; }

  // Tells whether the first `tasks` are finished. Later ones must not finish before they are.
  bool has_finished(int64_t tasks) const {
    return team_.finished.load(std::memory_order_acquire) >= tasks;
  }

  // Returns once the first `tasks`, by default all so far, are finished by whichever worker.
  void wait() const { wait(issued_); }
  void wait(int64_t tasks) const {
    for (int spins = 0; !has_finished(tasks); ++spins) {
      if (team_.ran_out_of_memory.load(std::memory_order_relaxed)) throw std::bad_alloc();
      spins < kSpinsBeforeYielding ? relax() : std::this_thread::yield();
    }
  }

  // Waits for all tasks so far, and gives later ones at least this much of shared_memory().
  void reserve_shared(int64_t bytes) {
    wait();
    if (bytes <= shared_bytes_) return;
    shared_bytes_ = bytes;
    share(1, [&](int64_t, int64_t) { team_.memory.reserve(bytes); });
    wait();
  }
  // Only a task may call this, since a worker that is late would race with the next reservation.
  uint8_t* shared_memory() const { return team_.memory.data(); }

 private:
  static constexpr int kSpinsBeforeYielding = 4096;
  struct Run {
    int64_t begin, end;
  };

  // Claims consecutive tasks (guided scheduling). Early runs are long, so that memory is read in
  // long streams. Late runs are short, so that a stalled core delays the others little.
  Run claim() {
    int64_t begin = team_.claimed.load(std::memory_order_relaxed);
    while (begin < issued_) {
      const int64_t length = most(1, floor_div(issued_ - begin, 2 * team_.size));
      const int64_t end = least(begin + length, issued_);
      if (team_.claimed.compare_exchange_weak(begin, end, std::memory_order_relaxed))
        return {begin, end};
    }
    return {issued_, issued_};
  }

  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  Team& team_;
  int64_t issued_ = 0, shared_bytes_ = 0;
  Scratch scratch_;
};

// Calls body(worker) for each of `workers` workers. It may throw nothing but std::bad_alloc.
template <class Body>
void in_parallel(const ThreadPool& pool, int64_t workers, Body body) {
  Team team(workers);
  auto join = [&] {
    try {
      Worker worker(team);
      body(worker);
    } catch (const std::bad_alloc&) {
      team.ran_out_of_memory = true;
    }
  };
  const auto call = [](int64_t, int64_t, void* work) { (*static_cast<decltype(join)*>(work))(); };
  workers > 1 ? pool.run(workers, call, &join) : join();
  if (team.ran_out_of_memory) throw std::bad_alloc();
}

// Calls work(task, worker) once for each task.
template <class Work>
void for_each_task(const ThreadPool& pool, int64_t tasks, int64_t workers, Work work) {
  in_parallel(pool, workers, [&](Worker& worker) {
    worker.share(tasks, [&](int64_t task, int64_t) { work(task, worker); });
  });
}

}  // namespace tsquant
