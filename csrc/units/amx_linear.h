// int8 matrix products on AMX. Sixteen steps of a panel fill a tile register as they lie.
#pragma once

#include "units/amx_tiles.h"
#include "units/sums.h"

namespace headstart::amx {

constexpr int kRows = 16, kTileBytes = kRows * kStepBytes, kSumStride = kStrip * sizeof(int32_t);

// Every kernel starts from empty registers, and zeroes each after its last use. A zeroed register
// frees its physical one. Those run short when the core's other hyperthread is busy, and a matrix's
// loop would then take 1.7 times as long.
template <int... Tiles>
ALWAYS_INLINE void zero_tiles() {
  (zero_tile<Tiles>(), ...);
}

inline void prepare_tiles() {
  configure_tiles();
  zero_tiles<0, 1, 2, 3, 4, 5, 6, 7>();
}

// Two tiles of rows. The last rows of a product fill no whole tile, so theirs repeats earlier ones.
struct RowPair {
  int first, second, end;  // with `second` equal to `first`, there is only one tile

  ALWAYS_INLINE RowPair(int row, int count) : end(least(row + 2 * kRows, count)) {
    first = least(row, end - kRows), second = end - kRows;
  }
};

// sums = a pair of row tiles x two panels. It calls `meanwhile` twice for each block of the depth.
// Registers 0 to 3 hold the sums, 4 and 5 the rows, and 6 and 7 the weights.
ALWAYS_INLINE void multiply_pair(const byte* rows, size_t stride, int second_row,
                                 const byte* weights, int depth, int32_t* sums, auto meanwhile) {
  const size_t second = second_row * stride, next_panel = size_t(kPanel) * depth;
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

// Takes one row's sums to its outputs, and prefetches those of the next pair.
NEVER_INLINE inline void finish_one_row(const Product& product, int row, const int32_t* sums) {
  if (row + 2 * kRows < product.row_count) prefetch_output(product, row + 2 * kRows);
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
  const int pairs = (p.row_count + 2 * kRows - 1) / (2 * kRows);
  StripLookahead ahead(panels, size_t(kPanel) * p.depth, kRows / 4, pairs, false);
  for (int row = 0; row < least(2 * kRows, p.row_count); ++row) prefetch_output(p, row);

  alignas(64) int32_t sums[2][2 * kRows * kStrip];
  int32_t* waiting = nullptr;  // the sums of the row `finished`
  int finished = 0;
  auto finish_next = [&] { finish_one_row(p, finished++, waiting), waiting += kStrip; };
  for (int row = 0, turn = 0; row < p.row_count; row += 2 * kRows, turn ^= 1) {
    const RowPair pair(row, p.row_count);
    const byte* rows = p.rows + pair.first * p.row_stride + Int8Products::kHeaderBytes;
    ROLLED_FOR (int c = 0; c < kStrip; c += 2 * kPanel) {
      multiply_pair(rows, p.row_stride, pair.second - pair.first,
                    panels + column_offset(c, p.depth, 4), p.depth, sums[turn] + c, [&] {
                      ahead.keep_pace();
                      if (finished < row) finish_next();
                    });
    }
    while (finished < row) finish_next();
    waiting = sums[turn] + (row - pair.first) * kStrip;
    if (p.updated.updates) {  // which take several rows at a time
      finish_sums(p, row, pair.end - row, waiting), finished = pair.end;
    }
  }
  while (finished < p.row_count) finish_next();
}

}  // namespace headstart::amx
