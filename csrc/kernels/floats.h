// Weights, keys and values stored as fp32, bf16 or fp16. The arithmetic is fp32 in all three.
#pragma once

#include "kernels/lookahead.h"

namespace headstart::HEADSTART_ISA {

struct Fp32 {
  using Element = float;
  static ALWAYS_INLINE Vec widen(const Element* from) { return load(from); }
  static ALWAYS_INLINE Element narrow(float x) { return x; }
};

struct Bf16 {
  using Element = uint16_t;
  static ALWAYS_INLINE Vec widen(const Element* from) {
    return (Vec)(zero_extend(load<LaneHalves>(from)) << 16);
  }
  static ALWAYS_INLINE Element narrow(float x) {  // to nearest, ties to even
    const uint32_t bits = load<uint32_t>(&x);
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

struct Fp16 {
  using Element = uint16_t;
  static ALWAYS_INLINE Vec widen(const Element* from) { return widen_fp16(load<LaneHalves>(from)); }
  static ALWAYS_INLINE Element narrow(float x) {  // to nearest, ties to even; saturates
    const uint32_t sign = load<uint32_t>(&x) >> 16 & 0x8000;
    const float magnitude = least(__builtin_fabsf(x), 65504.0f);
    if (magnitude < 0x1p-14f) {
      const float aligned = magnitude + 0.5f;  // whose last bit is 2^-24, as a subnormal's is
      return sign | (load<uint32_t>(&aligned) & 0x7ff);
    }
    const uint32_t bits = load<uint32_t>(&magnitude) - ((127 - 15) << 23);
    return sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13;
  }
};

// Each sum takes its terms in order, so its bits do not depend on the rows beside it.
template <int Rows, int Vecs, class Load>
ALWAYS_INLINE void accumulate(const float* x, size_t stride, int count, Load load_weights, bool add,
                              float* out, size_t out_stride) {
  Vec sums[Rows][Vecs] = {};
  for (int k = 0; k < count; ++k) {
    Vec weights[Vecs];
    UNROLLED_FOR (int r = 0; r < Rows; ++r) {
      const Vec factor = splat(x[r * stride + k]);
      UNROLLED_FOR (int v = 0; v < Vecs; ++v) {
        if (r == 0) weights[v] = load_weights(k, v);
        sums[r][v] = fma(factor, weights[v], sums[r][v]);
      }
    }
  }
  UNROLLED_FOR (int r = 0; r < Rows; ++r) {
    UNROLLED_FOR (int v = 0; v < Vecs; ++v) {
      float* to = out + r * out_stride + v * kLanes;
      store(to, add ? load(to) + sums[r][v] : sums[r][v]);
    }
  }
}

template <class Type>
struct FloatFormat {
  using Stored = Type;
  using Element = typename Type::Element;
  static constexpr bool kQuantized = false;
  static constexpr int kElementBytes = sizeof(Element);

  static size_t encoded_bytes(int depth) { return depth * sizeof(float); }
  static void encode(float* x, int depth, byte* row) {
    __builtin_memcpy(row, x, encoded_bytes(depth));
  }

  static void store_column(float* weights, int depth, byte* panels, float*, int column) {
    Element* out = reinterpret_cast<Element*>(panels) + column_offset(column, depth, 1);
    for (int k = 0; k < depth; ++k) out[k * kPanel] = Type::narrow(weights[k]);
  }

  // Values are plain rows, one for each token.
  static void store_value(float* value, int depth, byte* values, float*, int slot) {
    Element* out = reinterpret_cast<Element*>(values) + slot * depth;
    for (int k = 0; k < depth; ++k) out[k] = Type::narrow(value[k]);
  }

  template <int Rows, int Vecs, class Fetch = Idle>
  static NEVER_INLINE void multiply(const Tile& tile, Fetch fetcher = {}) {
    const Tile t = tile;  // a copy, which stores cannot alias
    const Element* weights =
        reinterpret_cast<const Element*>(t.panels) + column_offset(t.column, t.depth, 1);
    const float* x = reinterpret_cast<const float*>(t.rows);
    for (int first = 0; first < t.depth; first += kRun, weights += kRun * kPanel) {
      auto load_weights = [&](int k, int v) {
        if constexpr (kIsNearby<Fetch>) {
          if (v == 0 && k * kElementBytes % 4 == 0)
            fetcher.template keep_pace<Vecs, 2048>(weights + k * kPanel);
        } else if (v == 0) {
          keep_pace<Vecs * kLanes * kElementBytes>(t.ahead, k);
        }
        return Type::widen(weights + k * kPanel + column_offset(v * kLanes, t.depth, 1));
      };
      accumulate<Rows, Vecs>(x + first, t.row_stride / sizeof(float), least(kRun, t.depth - first),
                             load_weights, first > 0, t.out, t.out_stride);
    }
  }

  // out[Rows][token] = encoded queries x keys, to the end of the last tile.
  template <int Rows>
  static ALWAYS_INLINE void multiply_run(const byte* queries, size_t stride, const PageRun& keys,
                                         float* out, size_t out_stride, Idle = {}) {
    for (int token = 0; token < keys.tokens; token += kTileColumns) {
      multiply<Rows, kTileVecs>({queries, stride, keys.pages[token / kPageTokens].data, nullptr,
                                 token % kPageTokens, keys.depth, out + token, out_stride,
                                 keys.ahead});
    }
  }

  // One query's attention weights.
  struct Weights {
    float values[kSegmentTokens];
  };

  static ALWAYS_INLINE void keep_weights(Vec (&weights)[kPageVecs], const float*, float*, Vec&,
                                         Weights& out, int page) {
    UNROLLED_FOR (int i = 0; i < kPageVecs; ++i)
      store(out.values + page * kPageTokens + i * kLanes, weights[i]);
  }

  static ALWAYS_INLINE void finish_weights(const float*, size_t, Vec*, int, int, Weights*) {}

  // out[Rows][depth] += weights[Rows] x values.
  template <int Rows>
  static ALWAYS_INLINE void mix(const Weights* weights, const PageRun& values, float* out,
                                size_t out_stride, Idle = {}) {
    for (int page = 0; page < values.page_count(); ++page) {
      mix_page<Rows>(weights->values + page * kPageTokens, values.pages[page].data,
                     values.tokens_in(page), values.depth, out, out_stride, values.ahead);
    }
  }

 private:
  template <int Rows>
  static NEVER_INLINE void mix_page(const float* weights, const byte* values, int count, int depth,
                                    float* out, size_t out_stride, Lookahead* ahead) {
    ROLLED_FOR (int c = 0; c < depth; c += kTileColumns) {
      const Element* first = reinterpret_cast<const Element*>(values) + c;
      auto load_values = [&](int k, int v) {
        if (v == 0) keep_pace<kTileColumns * kElementBytes>(ahead, k);
        return Type::widen(first + k * depth + v * kLanes);
      };
      accumulate<Rows, kTileVecs>(weights, kSegmentTokens, count, load_values, true, out + c,
                                  out_stride);
    }
  }

  // Long sums are taken in runs. After one huge term, every further term of the same run would be
  // rounded at that term's magnitude, and GPT-2's logits would be off by 1e-3.
  static constexpr int kRun = 128;
};

}  // namespace headstart::HEADSTART_ISA
