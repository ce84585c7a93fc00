// Turns a matrix unit's integer sums into outputs, with the arithmetic of the plain kernels.
#pragma once

#include "kernels/int8.h"
#include "kernels/linear.h"

namespace headstart::HEADSTART_ISA {

// Some sums of one encoded row, which lack its start until now.
ALWAYS_INLINE Vec scaled_sums(const int32_t* sums, Int8Products::Header row, Vec column_scales) {
  return to_float((Ints)(load<Bits>(sums) + row.start)) * column_scales * row.scale;
}

// `sums` has a strip for each of these rows, and is overwritten.
NEVER_INLINE inline void finish_sums(const Product& p, int first, int rows, int32_t* sums) {
  for (int r = 0; r < rows; ++r) {
    const auto header = load<Int8Products::Header>(p.rows + (first + r) * p.row_stride);
    UNROLLED_FOR (int c = 0; c < kStrip; c += kLanes) {
      int32_t* const at = sums + r * kStrip + c;
      store(at, scaled_sums(at, header, load(p.scales + p.column + c)));
    }
  }
  finish_rows<true>(p, first, rows, reinterpret_cast<float*>(sums));
}

}  // namespace headstart::HEADSTART_ISA
