// Passes over a row of logits, for sampling.
#pragma once

#include "kernels/vector_math.h"

namespace headstart::HEADSTART_ISA {

// Calls visit(block, first). The last block is padded with logits that are never drawn.
ALWAYS_INLINE void for_each_block(const float* logits, int count, auto visit) {
  float last[kBlock];
  for (int first = 0; first < count; first += kBlock) {
    const bool is_whole = count - first >= kBlock;
    for (int i = 0; !is_whole && i < kBlock; ++i)
      last[i] = first + i < count ? logits[first + i] : -kInfinity;
    visit(is_whole ? logits + first : last, first);
  }
}

inline int likeliest(const float* logits, int count) {
  float top = -kInfinity;
  int best = 0;
  Ints is_nan = {};
  for_each_block(logits, count, [&](const float* block, int first) {
    Vec tops = load(block);
    UNROLLED_FOR (int i = 0; i < kBlockVecs; ++i) {
      const Vec x = load(block + i * kLanes);
      tops = max(tops, x), is_nan |= x != x;
    }
    if (sign_bits(tops > top)) top = max_lanes(tops)[0], best = first;
  });
  if (sign_bits(is_nan)) return -1;
  while (logits[best] != top) ++best;
  return best;
}

inline void sum_weights(const float* logits, int count, float top, float factor, float* sums) {
  for_each_block(logits, count, [&](const float* block, int) {
    Vec sum = {};
    UNROLLED_FOR (int i = 0; i < kBlockVecs; ++i)
      sum += exp2((load(block + i * kLanes) - top) * factor);
    *sums++ = sum_lanes(sum)[0];
  });
}

inline int list_likely(const LikelyTokens& wanted) {
  const LikelyTokens l = wanted;  // a copy, which stores cannot alias
  int found = 0;
  for_each_block(l.logits, l.count, [&](const float* block, int first) {
    if (l.block_sums[first / kBlock] < l.least_block_sum) return;
    UNROLLED_FOR (int i = 0; i < kBlock; i += kLanes) {
      const Vec exponents = (load(block + i) - l.top) * l.factor;
      const uint32_t lanes = sign_bits(exponents >= l.least_exponent);
      store(l.tokens + found, pack(kLaneNumbers + (first + i), lanes));
      store(l.weights + found, pack((Ints)exponents, lanes));
      found += __builtin_popcount(lanes);
    }
  });
  for (int i = 0; i < found; i += kLanes)
    store(l.weights + i, exp2(keep_first(found - i, load(l.weights + i))));
  return found;
}

}  // namespace headstart::HEADSTART_ISA
