// How the AMX kernels use the tile registers.
#pragma once

#include "kernels/int8_storage.h"
#include "units/amx_tiles.h"

namespace headstart::amx {

// A register holds 16 rows of a block, or 16 steps of a panel as they lie in memory.
constexpr int kRows = 16, kTileBytes = kRows * kStepBytes;

// Every kernel starts from empty registers, and zeroes each after its last use. That seems to free
// a physical register, and those run short when the core's other hyperthread is busy. Without the
// zeroing, a matrix's loop then takes 1.7 times as long.
template <int... Tiles>
ALWAYS_INLINE void zero_tiles() {
  (zero_tile<Tiles>(), ...);
}

inline void prepare_tiles() {
  configure_tiles();
  zero_tiles<0, 1, 2, 3, 4, 5, 6, 7>();
}

}  // namespace headstart::amx
