// Keeps memory busy while a thread waits for its next job.
#pragma once

#include <algorithm>
#include <cstdint>

namespace headstart {

// Walks the start of some memory, a little at each turn of a spin loop. The addresses need not be
// valid any longer, since a prefetch never faults.
class IdlePrefetch {
 public:
  IdlePrefetch(uintptr_t first, size_t bytes)
      : next_(first), end_(first + std::min(bytes, kMaxBytes)) {}

  void advance() {
    if (next_ >= end_) return;
    for (size_t line = 0; line < kTurnBytes; line += 64) {
      for (size_t stream = 0; stream < kStreams; ++stream) {
        __builtin_prefetch(reinterpret_cast<void*>(next_ + stream * kStreamBytes + line), 0, 2);
      }
    }
    next_ += kTurnBytes, done_ += kTurnBytes;
    if (done_ % kStreamBytes == 0) next_ += (kStreams - 1) * kStreamBytes;
  }

 private:
  static constexpr size_t kMaxBytes = 128 << 10;  // half of the smallest second-level cache
  static constexpr size_t kStreams = 4, kStreamBytes = 8 << 10;
  // Of each stream. All at once, the lines would overflow the core's queue of misses.
  static constexpr size_t kTurnBytes = 256;

  uintptr_t next_, end_;
  size_t done_ = 0;
};

}  // namespace headstart
