// int8 matrix products on AMX.
#pragma once

#include "units/amx_registers.h"
#include "units/sums.h"

namespace headstart::amx {

constexpr int kPairRows = 2 * kRows, kSumStride = kStrip * sizeof(int32_t);
using PairSums = int32_t[kPairRows * kStrip];

// sums = a pair of row tiles x two panels. The second tile starts `second_row` rows after the
// first, and is left out if that is 0. It calls `meanwhile` twice for each block of the depth.
// Registers 0 to 3 hold the sums, 4 and 5 the rows, and 6 and 7 the weights.
ALWAYS_INLINE void multiply_pair(const byte* rows, size_t stride, int second_row,
                                 const byte* weights, size_t next_panel, int depth, int32_t* sums,
                                 auto meanwhile) {
  const size_t second = second_row * stride;
  for (const byte* end = rows + depth; rows < end; rows += kBlock, weights += kTileBytes) {
    stream_tile<4>(rows, stride);
    stream_tile<6>(weights, kStepBytes);
    multiply_tiles<true, 0, 4, 6>();
    stream_tile<7>(weights + next_panel, kStepBytes);
    multiply_tiles<true, 1, 4, 7>();
    zero_tiles<4>();
    meanwhile();
    if (second_row) {
      stream_tile<5>(rows + second, stride);
      multiply_tiles<true, 2, 5, 6>();
      zero_tiles<6>();
      multiply_tiles<true, 3, 5, 7>();
    }
    zero_tiles<5, 7>();
    meanwhile();
  }
  store_tile<0>(sums, kSumStride), zero_tiles<0>();
  store_tile<1>(sums + kPanel, kSumStride), zero_tiles<1>();
  if (!second_row) return;
  store_tile<2>(sums + second_row * kStrip, kSumStride), zero_tiles<2>();
  store_tile<3>(sums + second_row * kStrip + kPanel, kSumStride), zero_tiles<3>();
}

// The same for the rows from `row` to `end` and a whole strip. Each row's part starts at `offset`,
// with its header. Returns where in `sums` those of `row` are.
ALWAYS_INLINE int32_t* multiply_rows(const Product& p, int row, int end, size_t offset,
                                     const byte* panels, size_t panel_bytes, int depth,
                                     PairSums& sums, auto meanwhile) {
  // The last rows of a product may fill no whole tile, so theirs repeats earlier ones.
  const int second = end - kRows, first = least(row, second);
  const byte* const values = p.rows + first * p.row_stride + offset + Int8Products::kHeaderBytes;
  ROLLED_FOR (int panel = 0; panel < kStripPanels; panel += 2) {
    multiply_pair(values, p.row_stride, second - first, panels + panel * panel_bytes, panel_bytes,
                  depth, sums + panel * kPanel, meanwhile);
  }
  return sums + (row - first) * kStrip;
}

// Takes one row's sums to its outputs, and prefetches those of the next pair.
NEVER_INLINE inline void finish_one_row(const Product& product, int row, const int32_t* sums) {
  if (row + kPairRows < product.row_count) prefetch_output(product, row + kPairRows);
  const auto header = load<Int8Products::Header>(product.rows + row * product.row_stride);
  Vec products[kStripVecs];
  UNROLLED_FOR (int c = 0; c < kStrip; c += kLanes)
    products[c / kLanes] = scaled_sums(sums + c, header, load(product.scales + product.column + c));
  with_activation<true>(
      product, [&]<bool Gated>(auto activate, auto shape_up) __attribute__((always_inline)) {
        const Product p = product;  // a copy, which stores cannot alias
        finish_row<Gated>(p, row, [&](int c) { return products[c / kLanes]; }, activate, shape_up);
      });
}

// AMX and the vector units work at the same time. So while a pair of row tiles is multiplied, the
// pair before it is finished, a row at a time.
inline void multiply_int8(const Product& p) {
  prepare_tiles();
  const byte* const panels = p.panels + column_offset(p.column, p.depth, 4);
  const int pairs = (p.row_count + kPairRows - 1) / kPairRows;
  const size_t panel_bytes = size_t(kPanel) * p.depth;
  StripLookahead ahead(panels, panel_bytes, kRows / 4, pairs, false);
  for (int row = 0; row < least(kPairRows, p.row_count); ++row) prefetch_output(p, row);

  alignas(64) PairSums sums[2];
  int32_t* waiting = nullptr;  // the sums of the row `finished`
  int finished = 0;
  auto finish_next = [&] { finish_one_row(p, finished++, waiting), waiting += kStrip; };
  for (int row = 0, turn = 0; row < p.row_count; row += kPairRows, turn ^= 1) {
    const int end = least(row + kPairRows, p.row_count);
    int32_t* const latest =
        multiply_rows(p, row, end, 0, panels, panel_bytes, p.depth, sums[turn], [&] {
          ahead.keep_pace();
          if (finished < row) finish_next();
        });
    while (finished < row) finish_next();
    waiting = latest;
    // An adapter's updates take several rows at a time.
    if (p.updated.updates) finish_sums(p, row, end - row, waiting), finished = end;
  }
  while (finished < p.row_count) finish_next();
}

}  // namespace headstart::amx
