// Measures the machine's roofline: peak arithmetic and memory bandwidth.
#pragma once

#include "runtime.h"

namespace headstart {

// Per second, on all the runtime's threads together.
struct Ceilings {
  double int8_operations, fp32_operations, bytes_read;
};

// Takes about a second. Each figure is the median of several short trials.
Ceilings measure_ceilings(Runtime& runtime);

}  // namespace headstart
