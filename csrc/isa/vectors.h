// Vector types of HEADSTART_LANES floats. The compiler supplies their operators; an instruction set
// adds only what no operator can express.
#pragma once

#include <cstdint>

#define ALWAYS_INLINE __attribute__((always_inline)) inline
// For register tiles. Inlined into a caller's loop, their addresses and broadcasts get hoisted out
// of it by the hundred, spilled, and reloaded at a greater cost than before.
#define NEVER_INLINE __attribute__((noinline))
#define UNROLLED_FOR _Pragma("GCC unroll 32") for
#define ROLLED_FOR _Pragma("GCC unroll 1") for

namespace headstart::HEADSTART_ISA {

constexpr int kLanes = HEADSTART_LANES;

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(4 * kLanes)));  // two to a lane
using Longs = uint64_t __attribute__((vector_size(4 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));
using LaneHalves = uint16_t __attribute__((vector_size(2 * kLanes)));
using LaneBytes = int8_t __attribute__((vector_size(kLanes)));

// Holds a running sum where it is. Left alone, GCC regroups unrolled integer sums into trees that
// need more registers than there are.
template <class T>
ALWAYS_INLINE void pin([[maybe_unused]] T& sum) {
#ifdef __AVX2__
  asm volatile("" : "+v"(sum));
#endif
}

#if HEADSTART_LANES == 4
// Too few lanes to be worth an instruction of their own. x86_256.h says what this does.
ALWAYS_INLINE Ints pack(Ints x, uint32_t lanes) {
  int32_t out[kLanes] = {};
  for (int i = 0, found = 0; i < kLanes; ++i) out[found] = x[i], found += lanes >> i & 1;
  return Ints{out[0], out[1], out[2], out[3]};
}
#endif

}  // namespace headstart::HEADSTART_ISA
