// From scores to weights, and from weights to the tokens that are worth attending to.
#pragma once

#include "kernels/lookahead.h"

namespace headstart::HEADSTART_ISA {

inline float largest(const float* x, int count, PrefetchQueue& prefetches) {
  Fetcher fetcher(prefetches);
  Vec top = splat(-__FLT_MAX__);
  for (int k = 0; k < count; k += kBlock) {
    Vec block = load(x + k);  // a chain of its own, so that blocks overlap
    UNROLLED_FOR (int i = 1; i < kBlockVecs; ++i) block = max(block, load(x + k + i * kLanes));
    top = max(top, block);
    if (k % (8 * kBlock) == 0) fetcher.fetch();
  }
  return max_lanes(top)[0];
}

// A float's bits approximate its logarithm, linearly between neighbouring powers of two.
ALWAYS_INLINE Vec crude_exp2(Vec x, float top) {
  const Vec bits = fma(x, splat(0x1p23f), splat((127 - top) * 0x1p23f));
  return (Vec) __builtin_convertvector(max(bits, Vec{}), Ints);
}

template <bool Rough>
ALWAYS_INLINE float exponentiate(float* x, int count, float top, PrefetchQueue& prefetches) {
  Fetcher fetcher(prefetches);
  Vec total = {};
  for (int first = 0; first < count; first += kBlock, x += kBlock) {
    Vec sum = {};
    UNROLLED_FOR (int k = 0; k < kBlock; k += kLanes) {
      const Vec weights = Rough ? crude_exp2(load(x + k), top) : exp2(load(x + k) - top);
      sum += weights;
      store(x + k, weights);
      if ((first + k) % (Rough ? 128 : 32) == 0) fetcher.fetch();
    }
    total += sum;
  }
  return sum_lanes(total)[0];
}

inline float exponentiate(float* x, int count, float top, bool rough, PrefetchQueue& prefetches) {
  return rough ? exponentiate<true>(x, count, top, prefetches)
               : exponentiate<false>(x, count, top, prefetches);
}

inline void add_rows(float* x, size_t stride, const float* factors, int rows, int count,
                     PrefetchQueue& prefetches) {
  Fetcher fetcher(prefetches);
  for (const float* end = x + count; x < end; x += kBlock) {
    Vec sums[kBlockVecs] = {};
    for (int r = 0; r < rows; ++r) {
      UNROLLED_FOR (int i = 0; i < kBlockVecs; ++i)
        sums[i] = fma(load(x + r * stride + i * kLanes), splat(factors[r]), sums[i]);
    }
    UNROLLED_FOR (int i = 0; i < kBlockVecs; ++i) store(x + i * kLanes, sums[i]);
    fetcher.fetch();
  }
}

inline int count_above(const int32_t* keys, int count, int32_t bound, Fetcher& fetcher) {
  Ints totals[4] = {};  // an integer addition can take two cycles
  for (int k = 0; k < count; k += kBlock) {
    UNROLLED_FOR (int i = 0; i < kBlockVecs; ++i) {
      Ints& total = totals[i % 4];
      const Ints is_above = load<Ints>(keys + k + i * kLanes) > bound;  // -1 or 0
      // Only AVX-512 adds under a mask. Elsewhere the choice would be a slow blend.
      total = kLanes == 16 ? (is_above ? total + 1 : total) : total - is_above;
    }
    if (k % (4 * kBlock) == 0) fetcher.fetch();
  }
  return sum_lanes((totals[0] + totals[1]) + (totals[2] + totals[3]))[0];
}

// Counting is so much cheaper than moving that a search for the threshold beats a quickselect.
inline int32_t threshold(int32_t* keys, int count, int wanted, PrefetchQueue& prefetches) {
  Fetcher fetcher(prefetches);
  Ints lowest = Ints{} + INT32_MAX, highest = Ints{} + INT32_MIN;
  for (int k = 0; k < count; k += kBlock) {
    auto below = [](Ints x) { return (Ints)((Bits)x - 1); };  // INT32_MIN wraps
    Ints high = load<Ints>(keys + k), low = below(high);      // chains of their own
    UNROLLED_FOR (int i = 1; i < kBlockVecs; ++i) {
      const Ints next = load<Ints>(keys + k + i * kLanes);
      low = least(low, below(next)), high = greatest(high, next);
    }
    lowest = least(lowest, low), highest = greatest(highest, high);
    if (k % (2 * kBlock) == 0) fetcher.fetch();
  }

  // At least `wanted` keys are above `low`, and fewer above `high`.
  int64_t low = INT32_MAX, high = INT32_MIN;
  for (int i = 0; i < kLanes; ++i) {
    low = least(low, int64_t{lowest[i]}), high = greatest(high, int64_t{highest[i]});
  }
  auto log_odds = [=](int above) {
    const float odds = (above + 0.5f) / (count - above + 0.5f);
    return float(load<int32_t>(&odds) - 0x3f800000);
  };
  // Keys are roughly normal, so the log-odds of exceeding a threshold are roughly linear in it.
  // This is the Illinois method on those, with bisection to bound the number of rounds.
  int above_low = count_above(keys, count, low, fetcher);
  const float goal = log_odds(wanted);
  float excess = log_odds(above_low) - goal, lack = goal - log_odds(0);
  bool raised_low = false;
  for (int round = 0; above_low > wanted && high - low > 1; ++round) {
    const bool halves = (round > 10 && round % 2) || excess + lack <= 0;
    const float share = halves ? 0.5f : excess / (excess + lack);
    const int64_t middle = least(low + 1 + int64_t(share * (high - low - 1)), high - 1);
    const int above = count_above(keys, count, middle, fetcher);
    const bool raises_low = above >= wanted;
    const float decay = round > 0 && raises_low == raised_low ? 0.5f : 1;
    if (raises_low) {
      low = middle, above_low = above, excess = log_odds(above) - goal, lack *= decay;
    } else {
      high = middle, lack = goal - log_odds(above), excess *= decay;
    }
    raised_low = raises_low;
  }
  for (int k = count - 1; above_low > wanted; --k) {
    if (keys[k] == high) keys[k] = INT32_MIN, --above_low;
  }
  return low;
}

}  // namespace headstart::HEADSTART_ISA
