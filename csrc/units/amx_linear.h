// int8 matrix products on AMX. Sixteen steps of a panel fill a tile register as they lie.
#pragma once

#include "units/amx_tiles.h"
#include "units/sums.h"

namespace headstart::amx {

constexpr int kRows = 16, kTileBytes = kRows * kStepBytes, kSumStride = kStrip * sizeof(float);

// Two tiles of rows. The last rows of a product fill no whole tile, so theirs repeats earlier ones.
struct RowPair {
  int first, second, end;  // with `second` equal to `first`, there is only one tile

  ALWAYS_INLINE RowPair(int row, int count) : end(least(row + 2 * kRows, count)) {
    first = least(row, end - kRows), second = end - kRows;
  }
};

// sums = a pair of row tiles x two panels. It calls `meanwhile` for each block of the depth.
// Registers 0 to 3 hold the sums, 4 and 5 the rows, and 6 and 7 the weights.
template <bool TwoTiles>
ALWAYS_INLINE void multiply_pair(const byte* rows, size_t stride, int second_row,
                                 const byte* weights, int depth, float* sums, auto meanwhile) {
  const size_t second = second_row * stride, next_panel = size_t(kPanel) * depth;
  zero_tile<0>(), zero_tile<1>(), zero_tile<2>(), zero_tile<3>();
  for (const byte* end = rows + depth; rows < end; rows += kBlock, weights += kTileBytes) {
    stream_tile<4>(rows, stride);
    load_tile<6>(weights, kStepBytes);
    multiply_tiles<true, 0, 4, 6>();
    load_tile<7>(weights + next_panel, kStepBytes);
    multiply_tiles<true, 1, 4, 7>();
    if constexpr (TwoTiles) {
      stream_tile<5>(rows + second, stride);
      multiply_tiles<true, 2, 5, 6>();
      multiply_tiles<true, 3, 5, 7>();
    }
    meanwhile();
  }
  store_tile<0>(sums, kSumStride);
  store_tile<1>(sums + kPanel, kSumStride);
  if constexpr (TwoTiles) {
    store_tile<2>(sums + second_row * kStrip, kSumStride);
    store_tile<3>(sums + second_row * kStrip + kPanel, kSumStride);
  }
}

// AMX and the vector units work at the same time. So while a pair of row tiles is multiplied, the
// pair before it is finished, a few rows at a time.
inline void multiply_int8(const Product& p) {
  configure_tiles();
  const byte* const panels = p.panels + column_offset(p.column, p.depth, 4);
  const int turns = 2 * p.depth / kBlock;  // for each pair
  const int pairs = (p.row_count + 2 * kRows - 1) / (2 * kRows);
  StripLookahead ahead(panels, size_t(kPanel) * p.depth, kRows / 2, pairs, false);
  const int turn_rows = (2 * kRows + turns - 1) / turns;
  alignas(64) float sums[2][2 * kRows * kStrip];
  float* waiting = nullptr;
  int finished = 0, prefetched = 0;
  for (int row = 0, turn = 0; row < p.row_count; row += 2 * kRows, turn ^= 1) {
    const RowPair pair(row, p.row_count);
    auto meanwhile = [&] {
      ahead.keep_pace();
      for (int i = 0; i < turn_rows && prefetched < pair.end; ++i) prefetch_output(p, prefetched++);
      if (const int count = least(turn_rows, row - finished)) {
        finish_sums(p, finished, count, waiting);
        finished += count, waiting += count * kStrip;
      }
    };
    const byte* rows = p.rows + pair.first * p.row_stride + Int8Products::kHeaderBytes;
    ROLLED_FOR (int c = 0; c < kStrip; c += 2 * kPanel) {
      const byte* weights = panels + column_offset(c, p.depth, 4);
      if (pair.second > pair.first) {
        multiply_pair<true>(rows, p.row_stride, pair.second - pair.first, weights, p.depth,
                            sums[turn] + c, meanwhile);
      } else {
        multiply_pair<false>(rows, p.row_stride, 0, weights, p.depth, sums[turn] + c, meanwhile);
      }
    }
    waiting = sums[turn] + (row - pair.first) * kStrip;
  }
  finish_sums(p, finished, p.row_count - finished, waiting);
}

}  // namespace headstart::amx
