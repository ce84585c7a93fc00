// The trial of a matrix unit that has never run on real hardware. It must show that it gives the
// plain kernels' bits, and gives them sooner.
#pragma once

#include "runtime.h"

namespace headstart {

struct UnitTrial {
  bool same_bits;
  double speedup;

  bool passed() const { return same_bits && speedup > 1.05; }
};

// Takes a few milliseconds, on the calling thread. The runtime keeps the unit if it passes.
UnitTrial try_matrix_unit(Runtime& runtime, const MatrixUnit& unit);

}  // namespace headstart
