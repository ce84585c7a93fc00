// Loops of pure arithmetic, or of pure reading, which measure the machine's peak rates.
#pragma once

#include "kernels/int8.h"

namespace headstart::HEADSTART_ISA {

constexpr int kPeakSums = kTileRows * kTileVecs, kPeakRounds = 100'000;

// Makes the compiler forget a value, so that it neither drops nor merges the work around it.
template <class T>
ALWAYS_INLINE void forget(T& value) {
#if defined(__AVX2__) || (defined(__SSE2__) && HEADSTART_LANES == 4)
  asm volatile("" : "+v"(value));
#elif defined(__aarch64__)
  asm volatile("" : "+w"(value));
#else
  asm volatile("" : "+m"(value));
#endif
}

// Each of these two returns how many multiplications and additions it did.
inline double peak_fp32() {
  Vec sums[kPeakSums] = {}, x = splat(0.5f);
  for (int round = 0; round < kPeakRounds; ++round) {
    UNROLLED_FOR (Vec& sum : sums) forget(x), sum = fma(x, x, sum), forget(sum);
  }
  return 2.0 * kPeakRounds * kPeakSums * kLanes;
}

// The instructions of the int8 tile, without its loads.
inline double peak_int8() {
  Bits x = Bits{} + 0x01020304, sums[kPeakSums] = {};
  for (int round = 0; round < kPeakRounds; round += kGroupSteps) {
#ifdef HEADSTART_SHORT_SUMS
    UNROLLED_FOR (int step = 0; step < kGroupSteps; ++step) {
      UNROLLED_FOR (Bits& sum : sums) {
        forget(x), sum = (Bits)((Shorts)sum + multiply_pairs(x, x)), forget(sum);
      }
    }
    UNROLLED_FOR (Bits& sum : sums)
      sum = x + (Bits)widen_pairs((Shorts)sum, (Shorts)x), forget(sum);
#else
    for (int step = 0; step < kGroupSteps; ++step) {
      UNROLLED_FOR (Bits& sum : sums) forget(x), sum = (Bits)dot4((Ints)sum, x, x), forget(sum);
    }
#endif
  }
  return 8.0 * kPeakRounds * kPeakSums * kLanes;
}

// Reads `bytes`, a multiple of 4 KiB, as the four streams that decoding reads.
inline void peak_read(const byte* data, size_t bytes) {
  const size_t stream = bytes / Lookahead::kStreams;
  Bits sum = {};
  for (size_t at = 0; at < stream; at += sizeof sum) {
    UNROLLED_FOR (int i = 0; i < Lookahead::kStreams; ++i)
      sum ^= load<Bits>(data + i * stream + at);
    forget(sum);
  }
}

}  // namespace headstart::HEADSTART_ISA
