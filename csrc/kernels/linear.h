// Matrix products with bias, activation, gate and residual fused in, for any format.
#pragma once

#include "kernels/lookahead.h"

namespace headstart::HEADSTART_ISA {

// x P(X < x) for a normal X. The tail's logarithm is a minimax polynomial, which errs by 5e-7.
ALWAYS_INLINE Vec gelu(Vec x) {
  const Vec t = abs(x);
  Vec p = fma(fma(splat(-0.000484591555f), t, splat(0.00717206677f)), t, splat(-0.0520737164f));
  p = fma(fma(fma(p, t, splat(-0.459683672f)), t, splat(-1.15095560f)), t, splat(-1.00000733f));
  return fma(-t, exp2(p), max(Vec{}, x));
}

ALWAYS_INLINE Vec activate(Activation activation, Vec x) {
  switch (activation) {
    case Activation::kSilu:
      return x * sigmoid(x);
    case Activation::kGeluTanh:  // (1 + tanh u) / 2 is sigmoid(2u)
      return x * sigmoid(x * fma(x * x, splat(1.59576912f * 0.044715f), splat(1.59576912f)));
    case Activation::kGelu:
      return gelu(x);
    case Activation::kRelu:
      return max(x, Vec{});
    default:
      return x;
  }
}

// Where a strip's outputs go, for one row.
struct Destination {
  size_t offset;
  int width;

  ALWAYS_INLINE Destination(const Product& p, int row)
      : offset(row * p.out_stride + (p.column >> p.gated)), width(kStrip >> p.gated) {}
};

// The output is too large for the second-level cache, and its rows lie too far apart for hardware
// prefetch. Requested before a tile is multiplied, its lines have arrived by the time it is done.
ALWAYS_INLINE void prefetch_output(const Product& p, int row) {
  const Destination to(p, row);
  for (int c = 0; c < to.width; c += kPanel) {
    __builtin_prefetch(p.out + to.offset + c, 1);
    if (p.residual) __builtin_prefetch(p.residual + to.offset + c);
  }
}

// Takes one row of a strip from the first-level cache to its place in the output.
inline void finish_row(const Product& p, int row, float* strip) {
  const Destination to(p, row);
  const float* bias = p.bias;
  if (bias) {
    UNROLLED_FOR (int c = 0; c < kStrip; c += kLanes) {
      store(strip + c, load(strip + c) + load(bias + p.column + c));
    }
  }
  const Activation activation = p.activation;
  if (p.gated) {
    UNROLLED_FOR (int c = 0; c < kStrip / 2; c += kLanes) {
      const float* gate = strip + c + (c & -kPanel);
      store(strip + c, activate(activation, load(gate)) * load(gate + kPanel));
    }
  } else if (activation != Activation::kNone) {
    for (int c = 0; c < kStrip; c += kLanes)
      store(strip + c, activate(activation, load(strip + c)));
  }
  float* out = p.out + to.offset;
  const float* residual = p.residual ? p.residual + to.offset : nullptr;
  for (int c = 0; c < to.width; c += kLanes) {
    store(out + c, residual ? load(strip + c) + load(residual + c) : load(strip + c));
  }
}

// The strip's weights stay in cache while all the rows pass them.
template <class Format>
void multiply(const Product& p) {
  const size_t panel_bytes = size_t(kPanel) * p.depth * Format::kElementBytes;
  const byte* next = p.panels + (p.column + kStrip) / kPanel * panel_bytes;
  Lookahead ahead{{next, next + panel_bytes, next + 2 * panel_bytes, next + 3 * panel_bytes}};
  for (int c = 0; c < kStrip; c += kPanel) __builtin_prefetch(p.scales + p.column + c);

  alignas(64) float strip[kTileRows * kStrip];
  for_row_tiles(0, p.row_count, [&]<int Rows>(int row) {
    // A single row only waits on memory. It has the registers to read all four panels at once,
    // and then does best on hardware prefetch alone.
    constexpr int kVecs = Rows == 1 ? kStrip / kLanes : kTileVecs;
    for (int r = 0; r < Rows; ++r) prefetch_output(p, row + r);
    for (int c = 0; c < kStrip; c += kVecs * kLanes) {
      Format::template multiply<Rows, kVecs>({p.rows + row * p.row_stride, p.row_stride, p.panels,
                                              p.scales, p.column + c, p.depth, strip + c, kStrip,
                                              row == 0 && Rows > 1 ? &ahead : nullptr});
    }
    for (int r = 0; r < Rows; ++r) finish_row(p, row + r, strip + r * kStrip);
  });
}

}  // namespace headstart::HEADSTART_ISA
