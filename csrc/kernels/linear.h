// Matrix products with bias, activation, gate and residual fused in, for any format.
#pragma once

#include "kernels/lookahead.h"
#include "kernels/lora.h"

namespace headstart::HEADSTART_ISA {

// x P(X < x) for a normal X. The tail's logarithm is a minimax polynomial, which errs by 5e-7.
// The rough one errs by 1e-4, far below an int8 step.
template <bool Rough>
ALWAYS_INLINE Vec gelu(Vec x) {
  const Vec t = abs(x);
  Vec p;
  if constexpr (Rough) {
    p = fma(fma(fma(splat(-0.026004078f), t, splat(-0.49440381f)), t, splat(-1.13430232f)), t,
            splat(-1.00191703f));
  } else {
    p = fma(fma(splat(-0.000484591555f), t, splat(0.00717206677f)), t, splat(-0.0520737164f));
    p = fma(fma(fma(p, t, splat(-0.459683672f)), t, splat(-1.15095560f)), t, splat(-1.00000733f));
  }
  return fma(-t, exp2<Rough>(p), max(Vec{}, x));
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

// Writes one row's outputs. `product_at(c)` gives a vector of its strip, before the bias.
template <bool Gated>
ALWAYS_INLINE void finish_row(const Product& p, int row, auto product_at, auto activate,
                              auto shape_up) {
  const Vec multiplier = splat(p.epilogue.multiplier);
  const size_t bias = row * p.bias_stride + p.column;
  auto biased = [&](int c) {
    return p.bias ? product_at(c) + load(p.bias + bias + c) : product_at(c);
  };
  const size_t offset = Destination(p, row).offset;
  UNROLLED_FOR (int c = 0; c < kStrip >> Gated; c += kLanes) {
    if (!Gated && c == kPanel && p.one_panel) break;
    const int gate = c + (c & -kPanel);
    const Vec x =
        Gated ? activate(biased(gate)) * shape_up(biased(gate + kPanel)) : activate(biased(c));
    store(p.out + offset + c,
          p.residual ? fma(x, multiplier, load(p.residual + offset + c)) : x * multiplier);
  }
}

// Calls `visit.operator()<Gated>(activate, shape_up)` with the functions of a product's epilogue.
template <bool Quantized>
ALWAYS_INLINE void with_activation(const Product& p, auto visit) {
  constexpr auto same = [](Vec x) { return x; };
  auto with = [&](auto activate) {
    if (p.gated) return visit.template operator()<true>(activate, same);
    visit.template operator()<false>(activate, same);
  };
  const float limit = p.epilogue.limit, slope = p.epilogue.slope;
  auto at_most_limit = [=](Vec x) { return x > limit ? splat(limit) : x; };
  switch (p.epilogue.activation) {
    case Activation::kNone:
      return with(same);
    case Activation::kSilu:
      return with([](Vec x) { return x * sigmoid(x); });
    case Activation::kGeluTanh:  // (1 + tanh u) / 2 is sigmoid(2u)
      return with([](Vec x) {
        return x * sigmoid(x * fma(x * x, splat(1.59576912f * 0.044715f), splat(1.59576912f)));
      });
    case Activation::kRelu:
      return with([](Vec x) { return max(x, Vec{}); });
    case Activation::kGelu:
      return with([](Vec x) { return gelu<Quantized>(x); });
    case Activation::kSigmoid:
      return with([](Vec x) { return sigmoid(x); });
    case Activation::kSoftCap:
      return with([=](Vec x) { return soft_cap(x, limit); });
    case Activation::kClampedSwiglu:
      return visit.template operator()<true>(
          [=](Vec gate) { return at_most_limit(gate) * sigmoid(slope * at_most_limit(gate)); },
          [=](Vec up) { return max(splat(-limit), at_most_limit(up)) + 1; });
  }
}

// Takes a tile's rows from the first-level cache to their place in the output, in one pass.
template <bool Quantized>
NEVER_INLINE void finish_rows(const Product& product, int first, int rows, float* strip) {
  if (product.updated.updates) add_updates(product, first, rows, strip);
  with_activation<Quantized>(
      product, [&]<bool Gated>(auto activate, auto shape_up) __attribute__((always_inline)) {
        const Product p = product;  // a copy, which stores cannot alias
        const float* values = strip;
        for (int row = first, end = first + rows; row < end; ++row, values += kStrip)
          finish_row<Gated>(p, row, [&](int c) { return load(values + c); }, activate, shape_up);
      });
}

// LeaveError is Encode, but it leaves in x what its rounding lost, in the rotated form.
template <bool Rotated, auto LeaveError, auto Encode>
void encode_error(float* x, int depth, byte* row) {
  LeaveError(x, depth, row);
  if constexpr (Rotated) {
    hadamard(x, depth);
    for (int k = 0; k < depth; k += kLanes) store(x + k, load(x + k) * (1.0f / kBlock));
  }
  Encode(x, depth, row);
}

// A kernel that takes the depth in pieces holds the sums of this many rows meanwhile.
constexpr int kMaxPassRows = 44 * kTileRows;

// Whole tiles, as even as the passes over `count` rows can be.
ALWAYS_INLINE int rows_of_pass(int count) {
  const int passes = (count + kMaxPassRows - 1) / kMaxPassRows;
  return ((count + kTileRows - 1) / kTileRows + passes - 1) / passes * kTileRows;
}

// A tile that reads its weights from memory, and shares them with no other.
template <class Format, int Rows, int Vecs>
ALWAYS_INLINE void multiply_alone(const Tile& tile) {
  constexpr bool kIsOneInt8Row = Rows == 1 && Format::kQuantized;
  if constexpr (kMayPrefetchIntoL1 || (kMayPrefetchOneRowIntoL1 && kIsOneInt8Row)) {
    const size_t column_bytes = size_t(tile.depth) * Format::kElementBytes;
    const Nearby nearby{tile.panels + tile.column * column_bytes, kPanel * column_bytes};
    if (is_amd()) return Format::template multiply<Rows, Vecs>(tile, Nearby(nearby));
  }
  Format::template multiply<Rows, Vecs>(tile);
}

// The strip's weights stay in cache while the rows from `first` on pass them.
template <class Format>
void multiply_from(const Product& p, int first) {
  const size_t panel_bytes = size_t(kPanel) * p.depth * Format::kElementBytes;
  const byte* next = p.panels + (p.column + kStrip) / kPanel * panel_bytes;
  // The full tiles share the prefetching. One alone would outrun the memory, and wait for it.
  const int fetching_tiles = greatest(1, p.row_count / kTileRows);
  Lookahead ahead{{next, next + panel_bytes, next + 2 * panel_bytes, next + 3 * panel_bytes},
                  fetching_tiles};
  for (int c = 0; c < kStrip; c += kPanel) __builtin_prefetch(p.scales + p.column + c);

  alignas(64) float strip[kTileRows * kStrip];
  for_row_tiles(first, p.row_count, [&]<int Rows>(int row) {
    // A single row only waits on memory. It has the registers to read all four panels at once,
    // and then gains nothing from prefetching the next strip.
    constexpr int kVecs = Rows == 1 ? kStrip / kLanes : kTileVecs;
    for (int r = 0; r < Rows; ++r) prefetch_output(p, row + r);
    for (int c = 0; c < kStrip; c += kVecs * kLanes) {
      const Tile tile{p.rows + row * p.row_stride,
                      p.row_stride,
                      p.panels,
                      p.scales,
                      p.column + c,
                      p.depth,
                      strip + c,
                      kStrip,
                      row < fetching_tiles * kTileRows && Rows > 1 ? &ahead : nullptr};
      if (Rows == p.row_count) {
        multiply_alone<Format, Rows, kVecs>(tile);
      } else {
        Format::template multiply<Rows, kVecs>(tile);
      }
    }
    finish_rows<Format::kQuantized>(p, row, Rows, strip);
  });
}

// The few rows of a decode step, where the strips do not divide among the threads.
template <class Format>
void multiply_panel(const Product& p) {
  alignas(64) float strip[kStrip];
  for (int row = 0; row < p.row_count; ++row) {
    multiply_alone<Format, 1, kPanel / kLanes>({p.rows + row * p.row_stride, p.row_stride, p.panels,
                                                p.scales, p.column, p.depth, strip, kStrip,
                                                nullptr});
    finish_rows<Format::kQuantized>(p, row, 1, strip);
  }
}

template <class Format>
void multiply(const Product& p) {
  p.one_panel ? multiply_panel<Format>(p) : multiply_from<Format>(p, 0);
}

}  // namespace headstart::HEADSTART_ISA
