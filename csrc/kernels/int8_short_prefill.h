// int8 matrix products for many rows, on x86 without VNNI.
#pragma once

#include "kernels/int8.h"
#include "kernels/linear.h"

namespace headstart::HEADSTART_ISA {

// Prefetches the next strip as one stream. A call may move on by less than a line. Lookahead would
// skip most calls instead, and the branch for the others is mispredicted.
struct SteadyFetcher {
  static constexpr int kLinesPerCall = 4;  // how much of its strip a tile reads between two calls

  const byte* next;
  size_t step;

  ALWAYS_INLINE void fetch() { __builtin_prefetch(next, 0, 2), next += step; }
};

inline void multiply_int8(const Product& p) {
  const int tiles = p.row_count / kTileRows;
  // With fewer tiles, a call would have to prefetch more than a line.
  if (p.one_panel || tiles < SteadyFetcher::kLinesPerCall) return multiply<Int8Format>(p);
  const byte* const panels = p.panels + column_offset(p.column, p.depth, 4);
  SteadyFetcher fetcher{
      panels + size_t(kStrip) * p.depth,
      size_t(SteadyFetcher::kLinesPerCall * Lookahead::kLine + tiles - 1) / tiles};
  for (int c = 0; c < kStrip; c += kPanel) __builtin_prefetch(p.scales + p.column + c);

  static_assert(kStrip == kPageTokens, "a strip is laid out as a page's keys are");
  const PagePart columns{panels, p.scales + p.column};
  alignas(64) float strip[kTileRows * kStrip];
  for (int row = 0; row < tiles * kTileRows; row += kTileRows) {
    for (int r = 0; r < kTileRows; ++r) prefetch_output(p, row + r);
    Int8Format::multiply_run<kTileRows>(p.rows + row * p.row_stride, p.row_stride,
                                        {&columns, kStrip, p.depth, nullptr}, strip, kStrip,
                                        fetcher);
    finish_rows<true>(p, row, kTileRows, strip);
  }
  multiply_from<Int8Format>(p, tiles * kTileRows);
}

}  // namespace headstart::HEADSTART_ISA
