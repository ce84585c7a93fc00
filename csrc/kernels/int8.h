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
  static constexpr auto encode = Int8Products::encode;

  template <int Rows>
  static void multiply(const byte* rows, size_t row_stride, const byte* panels, const float* scales,
                       int column, int depth, float* out, size_t out_stride) {
    Ints sums[Rows][kTileVecs];
    Int8Products::multiply(rows, row_stride, panels + column_offset(column, depth, 4), depth, sums);
    UNROLL for (int r = 0; r < Rows; ++r) {
      const float row_scale = load<Int8Products::Header>(rows + r * row_stride).scale;
      UNROLL for (int v = 0; v < kTileVecs; ++v) {
        store(out + r * out_stride + v * kLanes,
              to_float(sums[r][v]) * load(scales + column + v * kLanes) * row_scale);
      }
    }
  }

  // The weights take on the values' scales, and are then quantized for this page alone.
  template <int Rows>
  static void mix(const float* weights, const byte* values, const float* scales, int count,
                  int depth, float* out, size_t out_stride) {
    constexpr int kPageVecs = kPageTokens / kLanes;
    Vec value_scales[kPageVecs];
    UNROLL for (int i = 0; i < kPageVecs; ++i) {
      value_scales[i] = load(scales + i * kLanes);
      // A stale slot's weight is 0, but its scale may be NaN.
      if (count < kPageTokens) value_scales[i] = keep_first(count - i * kLanes, value_scales[i]);
    }

    alignas(64) uint8_t quantized[Rows][kPageTokens];
    float steps[Rows];
    for (int r = 0; r < Rows; ++r) {
      Vec scaled[kPageVecs];
      UNROLL for (int i = 0; i < kPageVecs; ++i) {
        scaled[i] = load(weights + r * kSegmentTokens + i * kLanes) * value_scales[i];
      }
      const Vec bound = max(splat(1e-30f), Int8Products::weight_bound(scaled));
      const Vec factor = Int8Products::kTopWeight / bound;
      steps[r] = bound[0] * (1 / Int8Products::kTopWeight);
      Ints rounded[kPageVecs];
      UNROLL for (int i = 0; i < kPageVecs; ++i) rounded[i] = round_product(scaled[i], factor);
      UNROLL for (int i = 0; i < kPageVecs; i += kGroupVecs) {
        store_bytes(quantized[r] + i * kLanes, rounded + i);
      }
    }

    for (int column = 0; column < depth; column += kTileColumns) {
      Ints sums[Rows][kTileVecs];
      Int8Products::mix(quantized, values + 4 * column, count, depth, sums);
      UNROLL for (int r = 0; r < Rows; ++r) {
        UNROLL for (int v = 0; v < kTileVecs; ++v) {
          float* to = out + r * out_stride + column + v * kLanes;
          store(to, fma(to_float(sums[r][v]), splat(steps[r]), load(to)));
        }
      }
    }
  }
};

}  // namespace headstart::HEADSTART_ISA
