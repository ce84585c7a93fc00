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
      : next_(first),
        end_(first + std::min(bytes, kMaxBytes)),
        stream_bytes_(std::min(bytes / kStreams, kMaxStreamBytes)) {}

  // Takes the memory in pieces, and reads each piece as four streams.
  void advance() {
    if (next_ >= end_) return;
    for (size_t at = done_; at < done_ + kTurnBytes; at += 64) {
      for (size_t stream = 0; stream < kStreams; ++stream) {
        __builtin_prefetch(reinterpret_cast<void*>(next_ + stream * stream_bytes_ + at), 0, 2);
      }
    }
    done_ += kTurnBytes;
    if (done_ >= stream_bytes_) next_ += kStreams * done_, done_ = 0;
  }

 private:
  static constexpr size_t kMaxBytes = 128 << 10;  // half of the smallest second-level cache
  static constexpr size_t kStreams = 4, kMaxStreamBytes = 8 << 10;
  // Bytes of each stream in one turn. More would overflow the core's queue of misses.
  static constexpr size_t kTurnBytes = 256;

  uintptr_t next_, end_;
  size_t stream_bytes_, done_ = 0;
};

}  // namespace headstart
