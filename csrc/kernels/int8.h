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

  // A head is so shallow that a call for each tile would cost attention 4% of its time.
  template <int Rows, class Fetch = Idle>
  static NEVER_INLINE void multiply_run(const byte* queries, size_t stride, const PageRun& run,
                                        float* out, size_t out_stride, Fetch&& fetcher = {}) {
    const PageRun keys = run;  // a copy, which stores cannot alias
    ROLLED_FOR (size_t token = 0; token < size_t(keys.tokens); token += kTileColumns) {
      const PagePart& page = keys.pages[token / kPageTokens];
      const int column = token % kPageTokens;
      Ints sums[Rows][kTileVecs];
      Int8Products::multiply(
          {.rows = opaque(queries), .row_stride = stride, .depth = keys.depth, .ahead = keys.ahead},
          opaque(page.data + column_offset(column, keys.depth, 4)), keys.depth, sums, fetcher);
      store_scaled(sums, opaque(queries), stride, page.scales + column, opaque(out + token),
                   out_stride);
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

  using Weights = QuantizedWeights;

  // Weights are quantized in two passes. A reduction and a division for each page of each row
  // would be one long chain, so the second pass does those of many pages side by side.
  static ALWAYS_INLINE void keep_weights(Vec (&weights)[kPageVecs], const float* value_scales,
                                         float* scratch, Vec& bounds, Weights&, int) {
    UNROLLED_FOR (int i = 0; i < kPageVecs; ++i) {
      weights[i] *= load(value_scales + i * kLanes);
      store(scratch + i * kLanes, weights[i]);
    }
    bounds = Int8Products::weight_bounds(weights);
  }

  // `bounds` has one for each page of each row, and room up to a multiple of kLanes.
  static NEVER_INLINE void finish_weights(const float* scratch, size_t stride, Vec* bounds,
                                          int rows, int pages, Weights* out) {
    const int count = rows * pages;
    ROLLED_FOR (int i = count; i % kLanes; ++i) bounds[i] = Vec{};
    float scales[kMaxAttentionRows * kSegmentPages + kLanes],
        factors[kMaxAttentionRows * kSegmentPages + kLanes];
    for (int i = 0; i < count; i += kLanes) {
      const Vec bound = max(splat(1e-30f), max_of_each(bounds + i));
      const Vec scale = bound * (1 / Int8Products::kTopWeight);
      store(scales + i, scale), store(factors + i, 1 / scale);
    }
    for (int r = 0; r < rows; ++r, scratch += stride) {
      ROLLED_FOR (int page = 0; page < pages; ++page) {
        out[r].scales[page] = scales[r * pages + page];
        const Vec factor = splat(factors[r * pages + page]);
        UNROLLED_FOR (int i = 0; i < kPageTokens; i += kMaxPacked) {
          const int token = page * kPageTokens + i;
          quantize<kMaxPacked>(scratch + token, factor, 0, out[r].values + token);
        }
      }
    }
  }

  template <int Rows, class Fetch = Idle>
  static NEVER_INLINE void mix(const Weights* weights, const PageRun& run, float* out,
                               size_t out_stride, Fetch&& fetcher = {}) {
    const PageRun values = run;
    const size_t pages = values.page_count();
    ROLLED_FOR (size_t page = 0; page < pages; ++page) {
      ROLLED_FOR (int c = 0; c < values.depth; c += kTileColumns) {
        weights = opaque(weights);
        Ints sums[Rows][kTileVecs];
        Int8Products::mix(weights->values + page * kPageTokens, values.pages[page].data + 4 * c,
                          values.tokens_in(page), values.depth, values.ahead, sums, fetcher);
        float* to = opaque(out + c);
        UNROLLED_FOR (int r = 0; r < Rows; ++r, to = opaque(to + out_stride)) {
          const Vec scale = splat(weights[r].scales[page]);
          UNROLLED_FOR (int v = 0; v < kTileVecs; ++v)
            store(to + v * kLanes, fma(to_float(sums[r][v]), scale, load(to + v * kLanes)));
        }
      }
    }
  }
};

}  // namespace headstart::HEADSTART_ISA
