// Products over tokens or dimensions that were picked from all over memory, for any format.
#pragma once

#include "kernels/lookahead.h"

namespace headstart::HEADSTART_ISA {

template <class Format>
void score_page(const PageScores& s) {
  for_row_tiles(0, s.rows, [&]<int Rows>(int row) {
    for (int key = 0; key < kPageTokens; key += kTileColumns) {
      Format::template multiply<Rows, kTileVecs>(
          {s.queries + row * s.query_stride, s.query_stride, s.panels, s.scales, key, s.depth,
           s.out + row * s.out_stride + key, s.out_stride, nullptr});
    }
  });
}

// Transposes a square of words, by exchanging the off-diagonal blocks of each size.
template <int Distance = kLanes / 2>
ALWAYS_INLINE void transpose(Ints (&rows)[kLanes]) {
  if constexpr (Distance > 0) {
    constexpr Ints kUpper = (kLaneNumbers & Distance) / Distance;
    constexpr Ints kLow = kLaneNumbers + kUpper * (kLanes - Distance);
    UNROLLED_FOR (int i = 0; i < kLanes; ++i) {
      if (i & Distance) continue;
      const Ints a = rows[i], b = rows[i + Distance];
      rows[i] = __builtin_shuffle(a, b, kLow);
      rows[i + Distance] = __builtin_shuffle(a, b, kLow + Distance);
    }
    transpose<Distance / 2>(rows);
  }
}

// A word is one step of a panel in int8 and in fp32, and two steps in 16 bits.
template <int ElementBytes>
void gather_keys(const byte* base, const ptrdiff_t* offsets, int depth, byte* panels,
                 Errands& errands) {
  Fetcher fetcher(errands);
  const int words = depth * ElementBytes / 4;
  for (int token = 0; token < kPageTokens; token += kLanes) {
    byte* panel = panels + size_t(token & -kPanel) * words * 4;
    const int column = token % kPanel;
    for (int word = 0; word < words; word += kLanes) {
      Ints square[kLanes];
      UNROLLED_FOR (int i = 0; i < kLanes; ++i) {
        square[i] = load<Ints>(base + offsets[token + i] + 4 * word);
      }
      transpose(square);
      UNROLLED_FOR (int i = 0; i < kLanes; ++i) {
        byte* step = panel + (word + i) * kPanel * 4;
        if constexpr (ElementBytes == 2) {
          store(step + 2 * column, __builtin_convertvector(square[i], LaneHalves));
          store(step + 2 * (kPanel + column), __builtin_convertvector(square[i] >> 16, LaneHalves));
        } else {
          store(step + 4 * column, square[i]);
        }
      }
      ROLLED_FOR (int line = 0; line < kLanes * kLanes / 16; ++line) fetcher.fetch_line();
    }
  }
}

template <class Format>
void store_sketch(const float* x, int dimensions, byte* plane, float* scales, int slot) {
  using Type = typename Format::Stored;
  float factor = 1;
  if constexpr (Format::kQuantized) {
    Vec top = splat(1e-25f);
    for (int k = 0; k < dimensions; k += kLanes) {
      top = max(top, abs(keep_first(dimensions - k, load(x + k))));
    }
    factor = 127 / max_lanes(top)[0];
    scales[slot] = 1 / factor;
  }
  auto* out = reinterpret_cast<typename Type::Element*>(plane) + slot;
  for (int k = 0; k < dimensions; ++k) out[k * kPageTokens] = Type::narrow(x[k] * factor);
}

// Few groups of query heads are larger, and every size costs time to compile.
constexpr int kCombinedRows = 4;

template <class Type, int Rows>
NEVER_INLINE void combine_tile(const Combination& combination, int row, int column,
                               Errands& errands) {
  using Element = typename Type::Element;
  const Combination c = combination;  // a copy, which stores cannot alias
  const float* weights = c.weights + row * c.weight_stride;
  Fetcher fetcher(errands);
  Vec sums[Rows][kTileVecs] = {};
  for (int i = 0; i < c.count; ++i) {
    const Element* from = reinterpret_cast<const Element*>(c.base + c.offsets[i]) + column;
    Vec x[kTileVecs];
    UNROLLED_FOR (int r = 0; r < Rows; ++r) {
      const Vec weight = splat(weights[r * c.weight_stride + i]);
      UNROLLED_FOR (int v = 0; v < kTileVecs; ++v) {
        if (r == 0) x[v] = Type::widen(from + v * kLanes);
        sums[r][v] = fma(weight, x[v], sums[r][v]);
      }
    }
    if (i % (kBlock / kTileColumns) == 0) fetcher.fetch_line();
  }
  UNROLLED_FOR (int v = 0; v < kTileVecs; ++v) {
    const Vec scale = c.scales ? load(c.scales + column + v * kLanes) : splat(1);
    UNROLLED_FOR (int r = 0; r < Rows; ++r) {
      store(c.out + (row + r) * c.out_stride + column + v * kLanes, sums[r][v] * scale);
    }
  }
}

template <class Type>
void combine(const Combination& c, Errands& errands) {
  for_row_tiles<kCombinedRows>(0, c.rows, [&]<int Rows>(int row) {
    for (int column = 0; column < c.columns; column += kTileColumns) {
      combine_tile<Type, Rows>(c, row, column, errands);
    }
  });
}

}  // namespace headstart::HEADSTART_ISA
