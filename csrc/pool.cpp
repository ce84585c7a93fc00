#include "pool.h"

#include <algorithm>
#include <utility>

#include "isa/core.h"

#ifdef __linux__
#include <sched.h>
#endif

namespace headstart {
namespace {

using namespace std::chrono_literals;

// Spinning covers the gaps within a step. Yielding covers the Python between steps, and lends the
// core to the HTTP thread meanwhile. Only then is a sleep worth the 50 us that waking can take.
constexpr std::chrono::microseconds kSpinTime = 50us, kYieldTime = 2ms;

template <class Done>
bool poll_briefly(Done done, IdlePrefetch prefetch = {0, 0}) {
  if (done()) return true;
  const auto start = std::chrono::steady_clock::now();
  for (;;) {
    for (int i = 0; i < 16; ++i) {
      if (done()) return true;
      prefetch.advance(), relax();
    }
    const auto waited = std::chrono::steady_clock::now() - start;
    if (waited > kYieldTime) return false;
    if (waited > kSpinTime) std::this_thread::yield();
  }
}

// A refusal costs speed alone.
void confine_this_thread([[maybe_unused]] const ThreadPool::Cpus& cpus) {
#ifdef __linux__
  cpu_set_t set;
  CPU_ZERO(&set);
  for (int cpu : cpus) CPU_SET(cpu, &set);
  if (!cpus.empty()) sched_setaffinity(0, sizeof set, &set);
#endif
}

}  // namespace

ThreadPool::ThreadPool(int threads, const std::vector<Cpus>& cpus)
    : shares_(threads), asleep_(threads) {
  try {
    for (int worker = 1; worker < threads; ++worker) {
      threads_.emplace_back([this, worker, own = cpus.empty() ? Cpus{} : cpus.at(worker)] {
        confine_this_thread(own);
        work(worker);
      });
    }
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  for (Share& share : shares_) ++share.job, share.job.notify_one();
  for (std::thread& thread : threads_) thread.join();
}

void ThreadPool::run(int count, const void* context, Call call) {
  const KernelFloatMode mode;
  if (recorded_) return record(count, context, call);
  const int workers = std::min(count, size());
  if (workers <= 1) {
    for (int index = 0; index < count; ++index) call(context, index, 0);
    return;
  }
  publish(count, workers, context, call);
  // The caller alone looks at every share, so no task waits for a worker that is away.
  int finished = 0;
  for (int share = 0; share < workers; ++share) finished += drain(share, 0);
  auto is_done = [&] { return unfinished_.load(std::memory_order_acquire) == finished; };
  while (!poll_briefly(is_done, idle_prefetch(0))) {
  }
}

// The address and the size may come from different jobs, which only wastes prefetches.
IdlePrefetch ThreadPool::idle_prefetch(int worker) const {
  const Share& own = shares_[worker];
  return {own.expected.load(std::memory_order_relaxed),
          own.expected_bytes.load(std::memory_order_relaxed)};
}

// Workers without a share are not disturbed, and soon sleep.
void ThreadPool::publish(int count, int workers, const void* context, Call call) {
  unfinished_.store(count, std::memory_order_relaxed);
  const uintptr_t expected = reinterpret_cast<uintptr_t>(expected_.data());
  const size_t expected_bytes = expected_.size() / size();
  const uint32_t job = shares_[0].job.load(std::memory_order_relaxed) + 1;
  for (int worker = 0, begin = 0; worker < workers; begin = shares_[worker++].end) {
    Share& share = shares_[worker];
    share.end = static_cast<int>((int64_t(worker + 1) * count + workers - 1) / workers);
    share.context = context, share.call = call;
    share.workers.store(workers, std::memory_order_relaxed);
    share.expected.store(expected + worker * expected_bytes, std::memory_order_relaxed);
    share.expected_bytes.store(expected_bytes, std::memory_order_relaxed);
    share.left.store(share.end - begin, std::memory_order_release);
    share.job.store(job, std::memory_order_release);
  }
  // One barrier for all those stores. A worker that counts itself in after this sees its job, and
  // one that did so before is seen here.
  if (sleepers_.fetch_add(0) == 0) return;
  for (int worker = 1; worker < workers; ++worker) {
    if (asleep_[worker]) shares_[worker].job.notify_one();
  }
}

// Returns how many tasks it ran.
int ThreadPool::drain(int share, int worker) {
  Share& from = shares_[share];
  int finished = 0;
  while (from.left.load(std::memory_order_relaxed) > 0) {
    const int left = from.left.fetch_sub(1, std::memory_order_acquire);
    if (left <= 0) break;
    from.call(from.context, from.end - left, worker);
    ++finished;
  }
  return finished;
}

// A worker takes from the shares 1, 2, 4 and so on after its own. If each of 96 looked at them all,
// that would be 9,000 reads of lines that have just been written.
void ThreadPool::help(int worker) {
  const int workers = shares_[worker].workers.load(std::memory_order_relaxed);
  int finished = drain(worker, worker);
  for (int distance = 1; distance < workers; distance *= 2) {
    finished += drain((worker + distance) % workers, worker);
  }
  if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
}

void ThreadPool::start_background(std::function<void()> job) {
  if (size() == 1) return;
  background_job_ = std::move(job);
  background_ = Background::kPosted;
  shares_[1].job = ++shares_[0].job;
  if (asleep_[1]) shares_[1].job.notify_one();
}

void ThreadPool::run_background() {
  Background posted = Background::kPosted;
  if (!background_.compare_exchange_strong(posted, Background::kRunning)) return;
  background_job_();
  background_ = Background::kNone;
}

void ThreadPool::stop_background() {
  Background state = Background::kPosted;
  if (background_.compare_exchange_strong(state, Background::kNone)) return;
  if (state == Background::kNone) return;
  if (!background_.compare_exchange_strong(state, Background::kStopping)) return;
  const KernelFloatMode mode;
  while (!poll_briefly([&] { return help(1), background_ == Background::kNone; })) {
  }
}

void ThreadPool::work(int worker) {
  const KernelFloatMode mode;
  const std::atomic<uint32_t>& job = shares_[worker].job;
  IdlePrefetch prefetch{0, 0};
  for (uint32_t seen = 0; !stopping_;) {
    if (!poll_briefly([&] { return job != seen; }, prefetch)) {
      asleep_[worker] = true, ++sleepers_;
      job.wait(seen);
      asleep_[worker] = false, --sleepers_;
    }
    seen = job;
    if (worker == 1 && background_ == Background::kPosted) run_background();
    prefetch = idle_prefetch(worker);
    help(worker);
  }
}

void ThreadPool::record(int count, const void* context, Call call) {
  std::vector<double>& seconds = recorded_->emplace_back(count);
  for (int index = 0; index < count; ++index) {
    seconds[index] = seconds_of([&] { call(context, index, 0); });
  }
}

ThreadPool::TaskSeconds ThreadPool::stop_recording() {
  return std::exchange(recorded_, std::nullopt).value_or(TaskSeconds{});
}

}  // namespace headstart
