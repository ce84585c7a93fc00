// The two products of int8 attention on AMX, for 16 rows at a time.
//
// AMX and the vector units work at the same time, so each page's products are started before the
// last page's sums are scaled.
#pragma once

#include "kernels/attention.h"
#include "units/amx_linear.h"

namespace headstart::amx {

// Registers 0 to 3 += 16 rows x four tiles of columns, which lie `apart`.
template <bool SignedRows>
ALWAYS_INLINE void add_four_tiles(const void* rows, size_t row_stride, const byte* columns,
                                  size_t stride, size_t apart) {
  load_tile<4>(rows, row_stride);
  stream_tile<5>(columns, stride), multiply_tiles<SignedRows, 0, 4, 5>();
  stream_tile<6>(columns + apart, stride), multiply_tiles<SignedRows, 1, 4, 6>();
  stream_tile<7>(columns + 2 * apart, stride), multiply_tiles<SignedRows, 2, 4, 7>();
  stream_tile<5>(columns + 3 * apart, stride), multiply_tiles<SignedRows, 3, 4, 5>();
}

ALWAYS_INLINE void zero_four_tiles() {
  zero_tile<0>(), zero_tile<1>(), zero_tile<2>(), zero_tile<3>();
}

ALWAYS_INLINE void store_four_tiles(float* to, size_t stride) {
  store_tile<0>(to, stride), store_tile<1>(to + kPanel, stride);
  store_tile<2>(to + 2 * kPanel, stride), store_tile<3>(to + 3 * kPanel, stride);
}

// The counterpart of RowTiles. It multiplies 16 rows however few there are, and ignores the rest.
struct AttentionTiles {
  static constexpr int kPassRows = kRows;

  static void score(const byte* queries, size_t stride, int rows, const PageRun keys,
                    RowScores* scores) {
    auto start = [&](int page) {
      zero_four_tiles();
      ROLLED_FOR (int k = 0; k < keys.depth; k += kBlock) {
        add_four_tiles<true>(queries + Int8Products::kHeaderBytes + k, stride,
                             keys.pages[page].data + k * kPanel, kStepBytes, kPanel * keys.depth);
      }
    };
    start(0);
    const int pages = keys.page_count();
    ROLLED_FOR (int page = 0; page < pages; ++page) {
      store_four_tiles(scores[0] + page * kPageTokens, sizeof(RowScores));
      if (page + 1 < pages) start(page + 1);
      Vec scales[kPageVecs];
      UNROLLED_FOR (int v = 0; v < kPageVecs; ++v)
        scales[v] = load(keys.pages[page].scales + v * kLanes);
      ROLLED_FOR (int r = 0; r < rows; ++r) {
        if (keys.ahead) keys.ahead->fetch(kPageTokens / kRows * keys.depth);
        scale_sums(queries + r * stride, scales, scores[r] + page * kPageTokens);
      }
    }
  }

  static void mix(const QuantizedWeights* weights, int rows, const PageRun values, float* out,
                  size_t stride) {
    auto start = [&](int page, int column) {
      zero_four_tiles();
      add_four_tiles<false>(weights->values + page * kPageTokens, sizeof *weights,
                            values.pages[page].data + 4 * column, 4 * values.depth, kStepBytes);
    };
    start(0, 0);
    const int pages = values.page_count();
    alignas(64) float sums[kRows][kBlock];
    ROLLED_FOR (int column = 0; column < values.depth; column += kBlock) {
      ROLLED_FOR (int page = 0; page < pages; ++page) {
        store_four_tiles(sums[0], sizeof sums[0]);
        if (page + 1 < pages) {
          start(page + 1, column);
        } else if (column + kBlock < values.depth) {
          start(0, column + kBlock);
        }
        float* to = out + column;
        ROLLED_FOR (int r = 0; r < rows; ++r, to += stride) {
          if (values.ahead) values.ahead->fetch(kPageTokens / kRows * kBlock);
          const Vec scale = splat(weights[r].scales[page]);
          UNROLLED_FOR (int k = 0; k < kBlock; k += kLanes)
            store(to + k,
                  fma(to_float(load<Ints>(sums[r] + k)), scale, page ? load(to + k) : Vec{}));
        }
      }
    }
  }
};

inline void attend_int8(const Segment& segment) {
  configure_tiles();
  attend<Int8Format, AttentionTiles>(segment);
}

}  // namespace headstart::amx
