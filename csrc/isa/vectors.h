// Vector types of HEADSTART_LANES floats. The compiler supplies their operators; an instruction set
// adds only what no operator can say.
#pragma once

#include <cstdint>

#define ALWAYS_INLINE __attribute__((always_inline)) inline
#define UNROLL _Pragma("GCC unroll 16")

namespace headstart::HEADSTART_ISA {

constexpr int kLanes = HEADSTART_LANES;

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(4 * kLanes)));  // two to a lane
using LaneHalves = uint16_t __attribute__((vector_size(2 * kLanes)));
using LaneBytes = uint8_t __attribute__((vector_size(kLanes)));

}  // namespace headstart::HEADSTART_ISA
