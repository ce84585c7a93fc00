#include <atomic>

#include "support.h"

namespace headstart::test {

// Every task runs once, never two at a time on one worker, and before `run` returns. That holds in
// the background too, whether that job is stopped before it starts or in its middle. The memory
// that the pool expects to read is already unmapped, as when a model has just been closed.
void test_pool() {
  for (int threads : {1, 2, 5, 33}) {
    ThreadPool pool(threads);
    std::vector<std::atomic<int>> busy(threads);
    std::atomic<bool> overlapped = false, has_started;
    bool ran_once = true;
    constexpr size_t kUnmappedBytes = 4 * kHugePage;
    const std::span unmapped(Mapping(kUnmappedBytes).data(), kUnmappedBytes);
    auto run = [&](int tasks) {
      std::vector<int> runs(tasks);
      pool.expect(unmapped.first(tasks * 100'000));
      pool.run(tasks, [&](int task, int worker) {
        if (busy.at(worker)++) overlapped = true;
        ++runs[task];
        --busy[worker];
      });
      ran_once &= std::ranges::count(runs, 1) == tasks;
    };
    for (int job = 0; job < 10'000 / (threads + 4); ++job) {
      run(job % 41);
      if (job % 250 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(5));  // let sleep
      if (job % 5) continue;
      has_started = false;
      pool.start_background([&] {
        has_started = true;
        while (!pool.is_background_stopping()) run(job % 37);
        run(41);
      });
      while (threads > 1 && job % 2 == 0 && !has_started) std::this_thread::yield();
      pool.stop_background();
    }
    expect(ran_once, "a task ran twice or not at all");
    expect(!overlapped, "two threads had one worker number");
  }
}

}  // namespace headstart::test
