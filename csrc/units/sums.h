// Turns a matrix unit's integer sums into outputs, with the arithmetic of the plain kernels.
#pragma once

#include "kernels/int8.h"
#include "kernels/linear.h"

namespace headstart::HEADSTART_ISA {

// In place, for 64 sums of one encoded row. They lack the row's start until now.
ALWAYS_INLINE void scale_sums(const byte* row, const Vec (&column_scales)[kStripVecs],
                              float* sums) {
  const auto [scale, start] = load<Int8Products::Header>(row);
  UNROLLED_FOR (int v = 0; v < kStripVecs; ++v, sums += kLanes)
    store(sums, to_float((Ints)(load<Bits>(sums) + start)) * column_scales[v] * scale);
}

// `sums` has a strip for each of these rows.
ALWAYS_INLINE void finish_sums(const Product& p, int first, int rows, float* sums) {
  Vec scales[kStripVecs];
  UNROLLED_FOR (int v = 0; v < kStripVecs; ++v) scales[v] = load(p.scales + p.column + v * kLanes);
  const byte* row = p.rows + first * p.row_stride;
  ROLLED_FOR (int r = 0; r < rows; ++r, row += p.row_stride)
    scale_sums(row, scales, sums + r * kStrip);
  finish_rows<true>(p, first, rows, sums);
}

}  // namespace headstart::HEADSTART_ISA
