// A fork-join thread pool for jobs that last a few microseconds.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <thread>
#include <vector>

#include "idle_prefetch.h"

namespace headstart {

template <class Work>
double seconds_of(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

// The calling thread is worker 0. A job ends when its tasks are done, not when every worker has
// arrived, so a preempted worker delays only the task that it has begun.
class ThreadPool {
 public:
  using Cpus = std::vector<int>;
  using TaskSeconds = std::vector<std::vector<double>>;  // for each job

  // `cpus` is empty, or has for each worker those that it may run on. The caller is left as it is.
  explicit ThreadPool(int threads, const std::vector<Cpus>& cpus = {});
  ~ThreadPool();

  int size() const { return static_cast<int>(shares_.size()); }

  // Calls task(index, worker) for each index below `count`. One caller at a time; no exceptions.
  template <class Task>
  void run(int count, const Task& task) {
    run(count, &task, [](const void* context, int index, int worker) {
      (*static_cast<const Task*>(context))(index, worker);
    });
  }

  // Sets the memory that waiting threads prefetch, each the start of its own part. It applies from
  // the next job until the next call. `memory` may be empty, and is never dereferenced.
  void expect(std::span<const std::byte> memory) { expected_ = memory; }

  // Returns at once, and worker 1 calls `job` as if it were the caller. The job may `run` tasks,
  // and ends soon after `is_background_stopping`. It never starts if it is stopped first.
  void start_background(std::function<void()> job);
  bool has_background() const { return background_ != Background::kNone; }
  bool is_background_stopping() const { return background_ == Background::kStopping; }
  // Needed before any other call, and before the pool is destroyed. While the job goes on, the
  // caller stands in for worker 1.
  void stop_background();

  // Between these two, the caller runs every task itself, and times it. That shows on a small
  // machine how the work would be cut on a large one.
  void start_recording() { recorded_.emplace(); }
  TaskSeconds stop_recording();

 private:
  using Call = void (*)(const void* context, int index, int worker);

  enum class Background { kNone, kPosted, kRunning, kStopping };

  // Each worker starts on a contiguous run of tasks, which keeps its reads sequential, and then
  // takes from others' runs. Two cache lines each, since processors fetch them in pairs.
  // All that a worker needs to start is in its own share, since each line from another core costs
  // it up to 0.1 us.
  struct alignas(128) Share {
    std::atomic<uint32_t> job = 0;  // changes when a job has tasks for this worker
    std::atomic<int> left = 0;
    std::atomic<int> workers = 0;  // that have a share of this job
    std::atomic<uintptr_t> expected = 0, expected_bytes = 0;
    // Read only by a worker that holds one of its tasks, so never while they are being replaced.
    int end = 0;
    const void* context = nullptr;
    Call call = nullptr;
  };

  void run(int count, const void* context, Call call);
  IdlePrefetch idle_prefetch(int worker) const;
  void record(int count, const void* context, Call call);
  void publish(int count, int workers, const void* context, Call call);
  int drain(int share, int worker);
  void help(int worker);
  void run_background();
  void work(int worker);
  void stop();

  std::vector<Share> shares_;
  std::vector<std::atomic<bool>> asleep_;
  std::vector<std::thread> threads_;
  std::optional<TaskSeconds> recorded_;
  std::atomic<bool> stopping_ = false;
  std::function<void()> background_job_;
  std::atomic<Background> background_ = Background::kNone;
  alignas(128) std::atomic<int> unfinished_ = 0;
  alignas(128) std::atomic<int> sleepers_ = 0;
  std::span<const std::byte> expected_;
};

}  // namespace headstart
