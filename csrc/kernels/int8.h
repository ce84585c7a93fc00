// The int8 format: exact integer products, scaled back to floats. Its members mirror FloatFormat's.
#pragma once

#include "kernels/int8_storage.h"
#ifdef HEADSTART_SHORT_SUMS
#include "kernels/int8_short_sums.h"
#else
#include "kernels/int8_dot.h"
#endif

namespace headstart::HEADSTART_ISA {

struct Int8Format : Int8Storage {
  static constexpr auto encoded_bytes = Int8Products::encoded_bytes;
  static constexpr auto encode = Int8Products::encode<false>;

  template <int Rows, int Vecs, class Fetch = Idle>
  static NEVER_INLINE void multiply(const Tile& tile, Fetch&& fetcher = {}) {
    Ints sums[Rows][Vecs];
    Int8Products::multiply(tile, tile.panels + column_offset(tile.column, tile.depth, 4),
                           tile.depth, sums, fetcher);
    store_scaled(sums, tile.rows, tile.row_stride, tile.scales + tile.column, tile.out,
                 tile.out_stride);
  }

  // The same for that tile and the ones after it, until column `end` is covered. That is at most a
  // page. A head is so shallow that a call for each tile would cost attention 4% of its time.
  template <int Rows, class Fetch = Idle>
  static NEVER_INLINE void multiply_tiles(const Tile& first, int end, Fetch&& fetcher = {}) {
    if constexpr (kPageTiles == 1)
      return multiply<Rows, kTileVecs>(first, static_cast<Fetch&&>(fetcher));
    ROLLED_FOR (Tile t = first; t.column < end; t.column += kTileColumns, t.out += kTileColumns) {
      t.rows = opaque(t.rows);
      Ints sums[Rows][kTileVecs];
      Int8Products::multiply(t, opaque(t.panels + column_offset(t.column, t.depth, 4)), t.depth,
                             sums, fetcher);
      store_scaled(sums, t.rows, t.row_stride, t.scales + t.column, opaque(t.out), t.out_stride);
    }
  }

  template <int Rows, int Vecs>
  static ALWAYS_INLINE void store_scaled(const Ints (&sums)[Rows][Vecs], const byte* rows,
                                         size_t row_stride, const float* scales, float* out,
                                         size_t out_stride) {
    Vec column_scales[Vecs];
    UNROLLED_FOR (int v = 0; v < Vecs; ++v) column_scales[v] = load(scales + v * kLanes);
    UNROLLED_FOR (int r = 0; r < Rows; ++r, out = opaque(out + out_stride)) {
      const float row_scale = load<Int8Products::Header>(rows + r * row_stride).scale;
      UNROLLED_FOR (int v = 0; v < Vecs; ++v) {
        store(out + v * kLanes, to_float(sums[r][v]) * column_scales[v] * row_scale);
      }
    }
  }

  using PageWeights = QuantizedWeights;

  // Weights are quantized in two passes. A reduction and a division for each page of each row
  // would be one long chain, so the second pass does those of many pages side by side.
  static ALWAYS_INLINE void keep_weights(Vec (&weights)[kPageVecs], const float* value_scales,
                                         float* scratch, Vec& bounds, PageWeights&) {
    UNROLLED_FOR (int i = 0; i < kPageVecs; ++i) {
      weights[i] *= load(value_scales + i * kLanes);
      store(scratch + i * kLanes, weights[i]);
    }
    bounds = Int8Products::weight_bounds(weights);
  }

  // `bounds` has room up to a multiple of kLanes.
  static NEVER_INLINE void finish_weights(const float* scratch, size_t stride, Vec* bounds,
                                          int count, PageWeights* out) {
    ROLLED_FOR (int i = count; i % kLanes; ++i) bounds[i] = Vec{};
    for (int first = 0; first < count; first += kLanes) {
      const Vec bound = max(splat(1e-30f), max_of_each(bounds + first));
      bounds[first] = bound * (1 / Int8Products::kTopWeight);
      bounds[first + 1] = 1 / bounds[first];
    }
    for (int i = 0; i < count; ++i, scratch += stride) {
      const int first = i & -kLanes, lane = i - first;
      out[i].scale = bounds[first][lane];
      const Vec factor = splat(bounds[first + 1][lane]);
      UNROLLED_FOR (int k = 0; k < kPageTokens; k += kGroup) {
        quantize_group(scratch + k, factor, 0, out[i].values + k);
      }
    }
  }

  template <int Rows, class Fetch = Idle>
  static NEVER_INLINE void mix(const PageWeights* weights, const byte* values, int count, int depth,
                               float* out, size_t out_stride, Lookahead* ahead,
                               Fetch&& fetcher = {}) {
    ROLLED_FOR (int c = 0; c < depth; c += kTileColumns) {
      weights = opaque(weights);
      Ints sums[Rows][kTileVecs];
      Int8Products::mix(weights, values + 4 * c, count, depth, ahead, sums, fetcher);
      float* to = opaque(out + c);
      UNROLLED_FOR (int r = 0; r < Rows; ++r, to = opaque(to + out_stride)) {
        const Vec scale = splat(weights[r].scale);
        UNROLLED_FOR (int v = 0; v < kTileVecs; ++v)
          store(to + v * kLanes, fma(to_float(sums[r][v]), scale, load(to + v * kLanes)));
      }
    }
  }
};

}  // namespace headstart::HEADSTART_ISA
