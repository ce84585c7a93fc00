// Matrix products with bias, activation, gate and residual fused in, for any format.
#pragma once

#include "kernels/vector_math.h"

namespace headstart::HEADSTART_ISA {

// A strip spans at least one gate panel and its up panel.
constexpr int kStripColumns = kTileColumns < 2 * kPanel ? 2 * kPanel : kTileColumns;

ALWAYS_INLINE Vec activate(Activation activation, Vec x) {
  switch (activation) {
    case Activation::kSilu:
      return x * sigmoid(x);
    case Activation::kGeluTanh:  // (1 + tanh u) / 2 is sigmoid(2u)
      return x * sigmoid(x * fma(x * x, splat(1.59576912f * 0.044715f), splat(1.59576912f)));
    default:
      return x;
  }
}

// The output is too large for the second-level cache, and its rows lie too far apart for hardware
// prefetch. Asked for before a tile is multiplied, its lines have arrived by the time it is done.
ALWAYS_INLINE void prefetch_output(const Product& p, int first_row, int rows, int column) {
  const int width = p.gated ? kStripColumns / 2 : kStripColumns;
  size_t at = first_row * p.out_stride + (p.gated ? column / 2 : column);
  for (int r = 0; r < rows; ++r, at += p.out_stride) {
    for (int c = 0; c < width; c += kPanel) {
      __builtin_prefetch(p.out + at + c, 1);
      if (p.residual) __builtin_prefetch(p.residual + at + c);
    }
  }
}

// Takes a few rows of a strip from the first-level cache to their place in the output.
inline void finish_strip(const Product& product, const float* strip, int first_row, int rows,
                         int column) {
  const Product p = product;  // a copy, which the stores below cannot alias
  const int width = p.gated ? kStripColumns / 2 : kStripColumns;
  size_t at = first_row * p.out_stride + (p.gated ? column / 2 : column);
  for (int r = 0; r < rows; ++r, strip += kStripColumns, at += p.out_stride) {
    auto biased = [&](int c) {
      return p.bias ? load(strip + c) + load(p.bias + column + c) : load(strip + c);
    };
    for (int c = 0; c < width; c += kLanes) {
      const int source = p.gated ? c + (c & -kPanel) : c;
      Vec y = activate(p.activation, biased(source));
      if (p.gated) y *= biased(source + kPanel);
      if (p.residual) y += load(p.residual + at + c);
      store(p.out + at + c, y);
    }
  }
}

// A strip of weights stays in cache while all the rows pass it.
template <class Format>
void multiply(const Product& p) {
  alignas(64) float strip[kTileRows * kStripColumns];
  for (int column = p.first_column; column < p.end_column; column += kStripColumns) {
    for_row_tiles(0, p.row_count, [&]<int Rows>(int row) {
      prefetch_output(p, row, Rows, column);
      for (int c = 0; c < kStripColumns; c += kTileColumns) {
        Format::template multiply<Rows>(p.rows + row * p.row_stride, p.row_stride, p.panels,
                                        p.scales, column + c, p.depth, strip + c, kStripColumns);
      }
      finish_strip(p, strip, row, Rows, column);
    });
  }
}

}  // namespace headstart::HEADSTART_ISA
