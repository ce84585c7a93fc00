#include "pool.h"

#include <chrono>

#include "isa/core.h"

namespace headstart {
namespace {

using namespace std::chrono_literals;

// Spinning covers the gaps within a step. Yielding covers the Python between steps, and lends the
// core to the HTTP thread meanwhile. Only then is a sleep worth the 50 us that waking can take.
constexpr std::chrono::microseconds kSpinTime = 50us, kYieldTime = 2ms;

template <class Done>
bool poll_briefly(Done done) {
  if (done()) return true;
  const auto start = std::chrono::steady_clock::now();
  for (;;) {
    for (int i = 0; i < 16; ++i) {
      if (done()) return true;
      relax();
    }
    const auto waited = std::chrono::steady_clock::now() - start;
    if (waited > kYieldTime) return false;
    if (waited > kSpinTime) std::this_thread::yield();
  }
}

}  // namespace

ThreadPool::ThreadPool(int threads) : shares_(threads) {
  try {
    for (int worker = 1; worker < threads; ++worker) {
      threads_.emplace_back([this, worker] { work(worker); });
    }
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  ++generation_;
  generation_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void ThreadPool::run(int count, const void* context, Call call) {
  const KernelFloatMode mode;
  if (count == 1 || size() == 1) {
    for (int index = 0; index < count; ++index) call(context, index, 0);
    return;
  }
  context_ = context, call_ = call;
  unfinished_.store(count, std::memory_order_relaxed);
  int begin = 0;
  for (int worker = 0; worker < size(); ++worker) {
    const int end = static_cast<int>((int64_t(worker + 1) * count + size() - 1) / size());
    shares_[worker].end = end;
    shares_[worker].left.store(end - begin, std::memory_order_release);
    begin = end;
  }
  ++generation_;
  generation_.notify_all();
  drain(0);
  while (!poll_briefly([&] { return unfinished_.load(std::memory_order_acquire) == 0; })) {
  }
}

void ThreadPool::drain(int worker) {
  int finished = 0;
  for (int i = 0; i < size(); ++i) {
    Share& share = shares_[(worker + i) % size()];
    while (share.left.load(std::memory_order_relaxed) > 0) {
      const int left = share.left.fetch_sub(1, std::memory_order_acquire);
      if (left <= 0) break;
      call_(context_, share.end - left, worker);
      ++finished;
    }
  }
  if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
}

void ThreadPool::work(int worker) {
  const KernelFloatMode mode;
  for (uint32_t seen = 0; !stopping_;) {
    if (!poll_briefly([&] { return generation_ != seen; })) generation_.wait(seen);
    seen = generation_;
    drain(worker);
  }
}

}  // namespace headstart
