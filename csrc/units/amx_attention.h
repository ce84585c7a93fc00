// The two products of int8 attention on AMX, for 16 rows at a time.
#pragma once

#include "kernels/attention.h"
#include "units/amx_registers.h"
#include "units/sums.h"

namespace headstart::amx {

using TileSums = int32_t[kRows][kPanel];

// For each index, `multiply<Sums>` adds to one of the registers 0 to 3, and `finish` later gets
// those sums. The stores run three tiles behind, since a store that waits for its sums holds up the
// loads after it.
ALWAYS_INLINE void for_each_tile(int count, auto multiply, auto finish) {
  alignas(64) TileSums sums[2];
  auto advance = [&]<int Sums>(int i) __attribute__((always_inline)) {
    constexpr int kOldest = (Sums + 1) % 4;
    if (i < count) multiply.template operator()<Sums>(i);
    if (i >= 3 && i - 3 < count)
      store_tile<kOldest>(sums[~Sums & 1], sizeof sums[0][0]), zero_tiles<kOldest>();
    if (i >= 4 && i - 4 < count) finish(i - 4, sums[Sums & 1]);
  };
  ROLLED_FOR (int i = 0; i < count + 4; i += 4) {
    advance.template operator()<0>(i), advance.template operator()<1>(i + 1);
    advance.template operator()<2>(i + 2), advance.template operator()<3>(i + 3);
  }
}

// The counterpart of RowTiles. It takes 16 rows however few there are, and ignores the rest.
struct AttentionTiles {
  static constexpr int kPassRows = kRows;
  static constexpr bool kFindsTops = true;

  // After a softmax without work, AMX would take about 200 ns to start again. To keep it
  // multiplying zeros saves a tenth of attention's time.
  static ALWAYS_INLINE void stay_awake() { multiply_tiles<true, 7, 5, 6>(); }

  static NEVER_INLINE void score(const byte* queries, size_t stride, int, const PageRun keys,
                                 RowScores* scores, float* tops) {
    Vec row_tops[kRows];
    UNROLLED_FOR (Vec& top : row_tops) top = splat(-__FLT_MAX__);
    Int8Products::Header headers[kRows];
    UNROLLED_FOR (int r = 0; r < kRows; ++r)
      headers[r] = load<Int8Products::Header>(queries + r * stride);
    const byte* const values = queries + Int8Products::kHeaderBytes;
    load_tile<4>(values, stride);
    auto multiply = [&]<int Sums>(size_t panel) __attribute__((always_inline)) {
      const byte* columns =
          keys.pages[panel / kPageVecs].data + panel % kPageVecs * kPanel * keys.depth;
      ROLLED_FOR (int k = 0; k < keys.depth; k += kBlock, columns += kTileBytes) {
        if (k) load_tile<5>(values + k, stride);
        stream_tile<6>(columns, kStepBytes);
        k ? multiply_tiles<true, Sums, 5, 6>() : multiply_tiles<true, Sums, 4, 6>();
        zero_tiles<5, 6>();
        if (keys.ahead) keys.ahead->fetch(kTileBytes);
      }
    };
    auto scale = [&](size_t panel, const TileSums& sums) __attribute__((always_inline)) {
      const Vec scales = load(keys.pages[panel / kPageVecs].scales + panel % kPageVecs * kPanel);
      UNROLLED_FOR (int r = 0; r < kRows; ++r) {
        const Vec scaled = scaled_sums(sums[r], headers[r], scales);
        store(scores[r] + panel * kPanel, scaled);
        row_tops[r] = max(row_tops[r], scaled);
      }
    };
    for_each_tile(keys.page_count() * kPageVecs, multiply, scale);
    store(tops, max_of_each(row_tops));
    zero_tiles<4>();
  }

  // A panel of columns goes through all the pages, with its totals in registers.
  static NEVER_INLINE void mix(const QuantizedWeights* weights, int rows, const PageRun values,
                               float* out, size_t stride) {
    const int pages = values.page_count();
    zero_tiles<7>();  // which stay_awake has used
    int next_page = 0, next_column = 0, page = 0;
    auto multiply = [&]<int Sums>(int) __attribute__((always_inline)) {
      load_tile<4>(weights->values + next_page * kPageTokens, sizeof *weights);
      stream_tile<5>(values.pages[next_page].data + 4 * next_column, 4 * values.depth);
      multiply_tiles<false, Sums, 4, 5>();
      zero_tiles<4, 5>();
      if (values.ahead) values.ahead->fetch(kTileBytes);
      if (++next_page == pages) next_page = 0, next_column += kPanel;
    };
    Vec totals[kRows] = {};
    auto add = [&](int, const TileSums& sums) __attribute__((always_inline)) {
      UNROLLED_FOR (int r = 0; r < kRows; ++r)
        totals[r] = fma(to_float(load<Ints>(sums[r])), splat(weights[r].scales[page]), totals[r]);
      if (++page < pages) return;
      float* to = out;
      UNROLLED_FOR (int r = 0; r < kRows; ++r, to = opaque(to + stride)) {
        if (r < rows) store(to, totals[r]);
        totals[r] = Vec{};
      }
      page = 0, out += kPanel;
    };
    for_each_tile(values.depth / kPanel * pages, multiply, add);
  }
};

inline void attend_int8(const Segment& segment) {
  prepare_tiles();
  attend<Int8Format, AttentionTiles>(segment);
}

}  // namespace headstart::amx
