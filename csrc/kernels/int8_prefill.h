// int8 matrix products for many rows, on processors with a dot product of bytes.
//
// Integer sums are exact, so they may be taken in any order, and by any instructions.
#pragma once

#include "kernels/int8.h"
#include "kernels/linear.h"

namespace headstart::HEADSTART_ISA {

// So much of a strip's depth stays in the first-level cache while all the rows pass it.
constexpr int kSliceDepth = 512;
// With fewer rows, a tile would have to prefetch more than a line of each panel in each turn.
constexpr int kMinSlicedRows = kGroupSteps * kTileRows;

// A full tile of rows times one slice of some columns.
struct SliceTile {
  const byte* rows;
  size_t row_stride;
  const byte* weights;  // of its first column
  int depth, first, end;
  const float* scales;
  float* out;        // between slices, the integer sums. After the last, the scaled results
  const byte* next;  // its share of the next slice, which it prefetches
  size_t next_step;  // for each group
};

// A choice at run time between these forms would have GCC move the sums about within the loop.
template <bool IsFirst, bool IsLast>
NEVER_INLINE void add_slice(const SliceTile& t) {
  float* const out = t.out;
  Ints sums[kTileRows][kTileVecs];
  if constexpr (IsFirst) Int8Products::start(t.rows, t.row_stride, sums);
  UNROLLED_FOR (int r = 0; !IsFirst && r < kTileRows; ++r) {
    UNROLLED_FOR (int v = 0; v < kTileVecs; ++v)
      sums[r][v] = load<Ints>(out + r * kStrip + v * kLanes);
  }
  const size_t panel_bytes = size_t(kPanel) * t.depth;
  const byte* next = t.next;
  Int8Products::add_groups(t.rows, t.row_stride, t.weights, t.depth, t.first, t.end, sums, [&] {
    UNROLLED_FOR (int i = 0; i < kStripPanels; ++i)
      __builtin_prefetch(next + i * panel_bytes, 0, 2);
    next = opaque(next + t.next_step);
  });
  if constexpr (IsLast) Int8Format::store_scaled(sums, t.rows, t.row_stride, t.scales, out, kStrip);
  UNROLLED_FOR (int r = 0; !IsLast && r < kTileRows; ++r) {
    UNROLLED_FOR (int v = 0; v < kTileVecs; ++v) store(out + r * kStrip + v * kLanes, sums[r][v]);
  }
}

constexpr void (*kAddSlice[2][2])(const SliceTile&) = {
    {add_slice<false, false>, add_slice<false, true>},
    {add_slice<true, false>, add_slice<true, true>}};

// Takes `count` rows from `first` on, which are whole tiles.
inline void multiply_in_slices(const Product& p, int first, int count) {
  const byte* const panels = p.panels + column_offset(p.column, p.depth, 4);
  const int slices = greatest(1, (p.depth + kSliceDepth / 2) / kSliceDepth);
  const int slice_depth = (p.depth / kGroup + slices - 1) / slices * kGroup;
  const int calls = count / kTileRows * (kStrip / kTileColumns);
  const size_t next_step = (kGroupSteps * kStepBytes + calls - 1) / calls;
  for (int c = 0; c < kStrip; c += kPanel) __builtin_prefetch(p.scales + p.column + c);

  alignas(64) float strip[kMaxPassRows * kStrip];
  for (int k = 0; k < p.depth; k += slice_depth) {
    const int end = least(k + slice_depth, p.depth);
    const bool is_last = end == p.depth;
    const auto add = kAddSlice[k == 0][is_last];
    const byte* next = panels + (is_last ? size_t(kStrip) * p.depth : size_t(kPanel) * end);
    for (int row = 0; row < count; row += kTileRows) {
      float* const out = slices > 1 ? strip + row * kStrip : strip;
      for (int r = 0; is_last && r < kTileRows; ++r) prefetch_output(p, first + row + r);
      for (int c = 0; c < kStrip; c += kTileColumns, next += (end - k) / kGroup * next_step) {
        add({p.rows + (first + row) * p.row_stride, p.row_stride,
             panels + column_offset(c, p.depth, 4), p.depth, k, end, p.scales + p.column + c,
             out + c, next, next_step});
      }
      if (is_last) finish_rows<true>(p, first + row, kTileRows, out);
    }
  }
}

inline void multiply_int8(const Product& p) {
  if (p.one_panel) return multiply_panel<Int8Format>(p);
  int done = 0;
  for (int count; p.row_count - done >= kMinSlicedRows; done += count) {
    count = rows_of_pass((p.row_count - done) / kTileRows * kTileRows);
    multiply_in_slices(p, done, count);
  }
  multiply_from<Int8Format>(p, done);
}

}  // namespace headstart::HEADSTART_ISA
