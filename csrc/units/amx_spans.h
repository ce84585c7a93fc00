// Matrix products on AMX whose activations have a scale for each span: those of Int8SpansFormat,
// and of int4 weights that expand to int8.
#pragma once

#include "kernels/int4.h"
#include "units/amx_linear.h"

namespace headstart::amx {

static_assert(offsetof(EncodedSpan, start) == offsetof(Int8Products::Header, start) &&
              offsetof(EncodedSpan, values) == Int8Products::kHeaderBytes);

// One span of a strip's weights, in int8.
struct SpanWeights {
  const byte* panels;
  size_t panel_bytes;
};

// Adds some rows' sums over the span at `k` to their totals. After the last span, it finishes them.
NEVER_INLINE inline void add_span_sums(const Product& p, int first, int rows, int k,
                                       const int32_t* sums, float* totals) {
  const bool is_last = k + kSpan >= p.depth;
  const byte* header = p.rows + first * p.row_stride + k / kSpan * kSpanBytes;
  for (int at = 0; at < rows * kStrip; at += kStrip, header += p.row_stride) {
    const auto [scale, start] = load<Int8Products::Header>(header);
    UNROLLED_FOR (int c = 0; c < kStrip; c += kLanes) {
      const Vec sum = to_float((Ints)(load<Bits>(sums + at + c) + start));
      const Vec total = fma(sum, splat(scale), k ? load(totals + at + c) : Vec{});
      store(totals + at + c, is_last ? total * load(p.scales + p.column + c) : total);
    }
  }
  if (is_last) finish_rows<true>(p, first, rows, totals);
}

// All the rows of a pass go through one span before `weights_at(k, depth)` gives the next. Each of
// the strip's `panels` has `block_lines` cache lines for a block of the depth.
ALWAYS_INLINE void multiply_spans(const Product& p, const byte* panels, int block_lines,
                                  auto weights_at) {
  constexpr int kPassRows = 9 * kPairRows;
  prepare_tiles();
  const int pairs = (p.row_count + kPairRows - 1) / kPairRows;
  StripLookahead ahead(panels, size_t(p.depth) / kBlock * block_lines * kStepBytes, block_lines,
                       4 * pairs, false);
  alignas(64) float totals[kPassRows * kStrip];
  alignas(64) PairSums room;
  for (int first = 0; first < p.row_count; first += kPassRows) {
    for (int k = 0; k < p.depth; k += kSpan) {
      const int depth = least(kSpan, p.depth - k);
      const SpanWeights weights = weights_at(k, depth);
      for (int row = first; row < least(first + kPassRows, p.row_count); row += kPairRows) {
        const int end = least(row + kPairRows, p.row_count);
        for (int r = row; k + depth == p.depth && r < end; ++r) prefetch_output(p, r);
        const int32_t* sums =
            multiply_rows(p, row, end, k / kSpan * kSpanBytes, weights.panels, weights.panel_bytes,
                          depth, room, [&] { ahead.keep_pace(); });
        add_span_sums(p, row, end - row, k, sums, totals + (row - first) * kStrip);
      }
    }
  }
}

inline void multiply_int8_spans(const Product& p) {
  const byte* const panels = p.panels + column_offset(p.column, p.depth, 4);
  multiply_spans(p, panels, kBlock / 4, [&](int k, int) {
    return SpanWeights{panels + k * kPanel, size_t(kPanel) * p.depth};
  });
}

template <const Int4Kind& Kind>
void multiply_expanded(const Product& p) {
  const byte* const panels = p.panels + int4_column_offset(p.column, p.depth);
  const Decoding decoding(Kind);
  Bits expanded[kStripPanels][kSpan / 4];
  multiply_spans(p, panels, kInt4BlockBytes / kStepBytes, [&](int k, int depth) {
    const Span span{panels + k / kBlock * kInt4BlockBytes, int4_column_offset(kPanel, p.depth),
                    &decoding, nullptr};
    ROLLED_FOR (int index = 0; index < depth / kGroup; ++index) {
      const PackedGroup<Kind.expansion, kStripPanels> group(span, index);
      UNROLLED_FOR (int panel = 0; panel < kStripPanels; ++panel) {
        UNROLLED_FOR (int step = 0; step < kGroupSteps; ++step)
          expanded[panel][index * kGroupSteps + step] = group.weights(step, panel);
      }
    }
    return SpanWeights{reinterpret_cast<const byte*>(expanded), sizeof expanded[0]};
  });
}

}  // namespace headstart::amx
