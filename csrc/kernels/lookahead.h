// Fetches the next piece of work from memory while this one is computed.
#pragma once

#include "kernels/vector_math.h"

namespace headstart::HEADSTART_ISA {

// AMD's cores read memory faster when they prefetch into the first-level cache: Zen 5 always, and
// Zen 3 for a single int8 row. That has not been timed on others, which prefetch into the second.
#ifdef __AVX512VNNI__
constexpr bool kMayPrefetchIntoL1 = true;
#else
constexpr bool kMayPrefetchIntoL1 = false;
#endif
#ifdef HEADSTART_SHORT_SUMS
constexpr bool kMayPrefetchOneRowIntoL1 = true;
#else
constexpr bool kMayPrefetchOneRowIntoL1 = false;
#endif

#ifdef __AVX2__
ALWAYS_INLINE bool is_amd() { return __builtin_cpu_is("amd"); }
#else
ALWAYS_INLINE bool is_amd() { return false; }
#endif
ALWAYS_INLINE bool prefetches_into_l1() { return kMayPrefetchIntoL1 && is_amd(); }

// Hardware prefetch runs only a little ahead of the loads, so a kernel that both reads and computes
// much would alternate between the two. For each byte that it reads, a kernel prefetches one of the
// next strip's four panels or the next segment's four pages: four streams beat one by a fifth.
struct Lookahead {
  static constexpr int kStreams = 4, kLine = 64, kBurst = kStreams * kLine;
  const byte* streams[kStreams];
  int period = 1;  // where so many kernels read the same bytes, each fetches its share
  int countdown = 1;
  size_t offset = 0;
  bool into_l1 = prefetches_into_l1();

  ALWAYS_INLINE void fetch(int bytes) {
    for (; bytes > 0; bytes -= kStreams * kLine, offset += kLine) {
      if (kMayPrefetchIntoL1 && into_l1) {
        UNROLLED_FOR (const byte* stream : streams) __builtin_prefetch(stream + offset);
      } else {
        UNROLLED_FOR (const byte* stream : streams) __builtin_prefetch(stream + offset, 0, 2);
      }
    }
  }
};

// For a loop that reads StepBytes at each step. `ahead` may be null. A longer burst would fill the
// core's queue of misses, and the arithmetic would wait for it to drain.
template <int StepBytes>
ALWAYS_INLINE void keep_pace(Lookahead* ahead, int step) {
  constexpr int kSteps = greatest(1, Lookahead::kBurst / StepBytes);
  if (ahead && step % kSteps == 0 && --ahead->countdown == 0) {
    ahead->countdown = ahead->period;
    ahead->fetch(kSteps * StepBytes);
  }
}

static_assert(kStrip / kPanel == Lookahead::kStreams && kSegmentPages == Lookahead::kStreams);

// Weights that only one tile reads can go to the first-level cache just before it needs them.
// `Lead` is how many bytes before.
struct Nearby {
  const byte* first_panel;
  size_t panel_bytes;

  // The tile reads so many panels side by side, and `at` is in the first. As many follow them.
  template <int Panels, int Lead>
  ALWAYS_INLINE void keep_pace(const void* at) const {
    const byte* wanted = static_cast<const byte*>(at) + Lead;
    if (wanted >= first_panel + panel_bytes) wanted += (Panels - 1) * panel_bytes;
    UNROLLED_FOR (int i = 0; i < Panels; ++i) __builtin_prefetch(wanted + i * panel_bytes);
  }
};

template <class Fetch>
constexpr bool kIsNearby = __is_same(Fetch, Nearby);

// For kernels that pass a strip piece by piece. Every `calls` calls prefetch `lines` more of each
// of four panels: those of the next strip, or for a strip's only tile perhaps nearby.
class StripLookahead {
 public:
  ALWAYS_INLINE StripLookahead(const byte* panels, size_t panel_bytes, int lines, int calls,
                               bool is_only_tile)
      : panels_(panels),
        panel_bytes_(panel_bytes),
        lines_(lines),
        calls_(calls),
        is_nearby_(is_only_tile && prefetches_into_l1()) {}

  ALWAYS_INLINE void keep_pace(int calls = 1) {
    for (owed_ += calls * lines_; owed_ > 0; owed_ -= calls_, offset_ += Lookahead::kLine) {
      if (is_nearby_) {
        Nearby{panels_, panel_bytes_}.keep_pace<kStripPanels, kLead>(panels_ + offset_);
        continue;
      }
      UNROLLED_FOR (int i = 0; i < kStripPanels; ++i)
        __builtin_prefetch(panels_ + offset_ + (kStripPanels + i) * panel_bytes_, 0, 2);
    }
  }

 private:
  static constexpr int kLead = 2048;  // about a span of int4, which may be prefetched at once

  const byte* panels_;
  size_t panel_bytes_, offset_ = 0;
  int lines_, calls_, owed_ = 0;
  bool is_nearby_;
};

// The same for scattered memory, whose misses no hardware foresees. It works on a copy of the
// queue, which can then stay in registers. A core has about ten misses in flight and stalls at
// the next, so only calls that are spread evenly through the arithmetic overlap with it: each
// kernel makes about one for every 30 cycles of its own.
class Fetcher {
 public:
  ALWAYS_INLINE explicit Fetcher(PrefetchQueue& prefetches)
      : owner_(prefetches), left_(prefetches) {}
  ALWAYS_INLINE ~Fetcher() { owner_.next = left_.next; }

  ALWAYS_INLINE void fetch() {
    if (left_.next == left_.end) return;
    const byte* run = left_.base + *left_.next++;
    int done = 0;
    do {
      __builtin_prefetch(run + done, 0, 2);
      __builtin_prefetch(run + done + Lookahead::kLine, 0, 2);
    } while (__builtin_expect((done += kLinePair) < left_.run_bytes, false));
  }

 private:
  PrefetchQueue &owner_, left_;
};

// Stands in for a Fetcher in a loop that prefetches nothing.
struct Idle {
  ALWAYS_INLINE Idle() = default;
  ALWAYS_INLINE Idle(Fetcher&) {}
  ALWAYS_INLINE void fetch() {}
};

template <class Fetch>
constexpr bool kIsIdle = false;
template <>
constexpr inline bool kIsIdle<Idle> = true;

// The keys or the values of one page.
struct PagePart {
  const byte* data;
  const float* scales;
};

// The first `tokens` keys or values of some pages.
struct PageRun {
  const PagePart* pages;
  int tokens, depth;
  Lookahead* ahead;  // may be null

  ALWAYS_INLINE int page_count() const { return (tokens + kPageTokens - 1) / kPageTokens; }
  ALWAYS_INLINE int tokens_in(int page) const {
    return least(tokens - page * kPageTokens, kPageTokens);
  }
};

// Rows from Format::encode times some columns of panels: out[Rows][Vecs * kLanes].
struct Tile {
  const byte* rows;
  size_t row_stride;
  const byte* panels = nullptr;
  const float* scales = nullptr;
  int column = 0, depth;
  float* out = nullptr;
  size_t out_stride = 0;
  Lookahead* ahead;  // may be null
};

}  // namespace headstart::HEADSTART_ISA
