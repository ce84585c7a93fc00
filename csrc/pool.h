// A fork-join thread pool for jobs that last a few microseconds.
#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

namespace headstart {

// The calling thread is worker 0. A job ends when its tasks are done, not when every worker has
// arrived, so a preempted worker delays only the task that it has begun.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int size() const { return static_cast<int>(shares_.size()); }

  // Calls task(index, worker) for each index below `count`. One caller at a time; no exceptions.
  template <class Task>
  void run(int count, const Task& task) {
    run(count, &task, [](const void* context, int index, int worker) {
      (*static_cast<const Task*>(context))(index, worker);
    });
  }

 private:
  using Call = void (*)(const void* context, int index, int worker);

  // Each worker starts on a contiguous run of tasks, which keeps its reads sequential, and then
  // takes from the others' runs. Two cache lines each, since processors fetch them in pairs.
  struct alignas(128) Share {
    std::atomic<int> left = 0;
    int end = 0;
  };

  void run(int count, const void* context, Call call);
  void drain(int worker);
  void work(int worker);
  void stop();

  std::vector<Share> shares_;
  std::vector<std::thread> threads_;
  std::atomic<bool> stopping_ = false;
  // Read only by a worker that holds an unfinished task, so never while they are being replaced.
  alignas(128) const void* context_ = nullptr;
  Call call_ = nullptr;
  std::atomic<uint32_t> generation_ = 0;
  alignas(128) std::atomic<int> unfinished_ = 0;
};

}  // namespace headstart
