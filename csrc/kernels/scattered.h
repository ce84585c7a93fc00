// Attention over tokens that were picked from all over memory, for any format.
#pragma once

#include "kernels/lookahead.h"

namespace headstart::HEADSTART_ISA {

template <class Format, int MostRows, class Fetch>
ALWAYS_INLINE void score_tiles(const PageScores& s, Fetch&& fetcher) {
  const PagePart page{s.panels, s.scales};
  for_row_tiles<MostRows>(0, s.rows, [&]<int Rows>(int row) {
    Format::template multiply_run<Rows>(
        s.queries + row * s.query_stride, s.query_stride, {&page, kPageTokens, s.depth, nullptr},
        s.out + row * s.out_stride, s.out_stride, static_cast<Fetch&&>(fetcher));
  });
}

template <class Format>
void score_page(const PageScores& s) {
  score_tiles<Format, kTileRows>(s, Idle{});
}

template <class Format>
void score_picked(const PageScores& s, PrefetchQueue& prefetches) {
  Fetcher fetcher(prefetches);
  score_tiles<Format, kGroupRows>(s, fetcher);
}

// PrefetchQueue prefetch a row only into L2, where a load would queue behind their misses. So each
// load also prefetches the same slot of the next page into L1.
ALWAYS_INLINE Ints load_picked(const byte* base, const ptrdiff_t* offset) {
  __builtin_prefetch(base + offset[kPageTokens]);
  return load<Ints>(base + *offset);
}

// A word is one step of a panel in int8 and in fp32, and two steps in 16 bits.
template <int ElementBytes>
void gather_keys(const byte* base, const ptrdiff_t* offsets, int depth, byte* panels,
                 PrefetchQueue& prefetches) {
  Fetcher fetcher(prefetches);
  const int words = depth * ElementBytes / 4;
  for (int token = 0; token < kPageTokens; token += kLanes) {
    byte* panel = panels + size_t(token & -kPanel) * words * 4;
    const int column = token % kPanel;
    for (int word = 0; word < words; word += kLanes) {
      Ints square[kLanes];
      UNROLLED_FOR (int i = 0; i < kLanes; ++i) {
        square[i] = load_picked(base + 4 * word, offsets + token + i);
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
      UNROLLED_FOR (int i = 0; i < kLanes * kLanes / 64; ++i) fetcher.fetch();
    }
  }
}

// Alternates runs of `Run` bytes from `a` and `b`, out of one half of each of their 16-byte lanes.
template <int Run, int Half>
ALWAYS_INLINE Bytes interleave(Bytes a, Bytes b) {
  return shuffle(a, b, [](int i) {
    return (i & -16) + 8 * Half + i % 16 / (2 * Run) * Run + i % Run + i / Run % 2 * 4 * kLanes;
  });
}

template <int ElementBytes>
void gather_values(const byte* base, const ptrdiff_t* offsets, int depth, byte* to,
                   PrefetchQueue& prefetches) {
  Fetcher fetcher(prefetches);
  // Interleaving stays within 16-byte lanes, so each lane first gets a word of every quarter.
  auto spread = [](int i) { return i % 4 * (kLanes / 4) + i / 4; };
  const int row_bytes = depth * ElementBytes;
  for (int token = 0; token < kPageTokens; token += 4, to += 4 * row_bytes) {
    for (int k = 0; k < row_bytes; k += sizeof(Bytes)) {
      Ints rows[4];
      UNROLLED_FOR (int i = 0; i < 4; ++i) rows[i] = load_picked(base + k, offsets + token + i);
      if constexpr (ElementBytes > 1) {
        UNROLLED_FOR (int i = 0; i < 4; ++i) store(to + i * row_bytes + k, rows[i]);
      } else {
        Bytes x[4];
        UNROLLED_FOR (int i = 0; i < 4; ++i) x[i] = (Bytes)shuffle(rows[i], rows[i], spread);
        const Bytes low01 = interleave<1, 0>(x[0], x[1]), high01 = interleave<1, 1>(x[0], x[1]);
        const Bytes low23 = interleave<1, 0>(x[2], x[3]), high23 = interleave<1, 1>(x[2], x[3]);
        const Bytes out[] = {interleave<2, 0>(low01, low23), interleave<2, 1>(low01, low23),
                             interleave<2, 0>(high01, high23), interleave<2, 1>(high01, high23)};
        UNROLLED_FOR (int i = 0; i < 4; ++i) store(to + 4 * k + i * sizeof(Bytes), out[i]);
      }
    }
    fetcher.fetch();
  }
}

template <class Format>
void mix_page(const PageMix& m, PrefetchQueue& prefetches) {
  Fetcher fetcher(prefetches);
  for_row_tiles<kGroupRows>(0, m.rows, [&]<int Rows>(int row) {
    alignas(64) typename Format::Weights weights[Rows];
    Vec bounds[kLanes];
    float* first = m.weights + row * m.weight_stride;
    ROLLED_FOR (int r = 0; r < Rows; ++r) {
      Vec loaded[kPageVecs];
      UNROLLED_FOR (int i = 0; i < kPageVecs; ++i)
        loaded[i] = load(first + r * m.weight_stride + i * kLanes);
      Format::keep_weights(loaded, m.scales, first + r * m.weight_stride, bounds[r], weights[r], 0);
      fetcher.fetch(), fetcher.fetch();
    }
    Format::finish_weights(first, m.weight_stride, bounds, Rows, 1, weights);
    const PagePart page{m.values, m.scales};
    Format::template mix<Rows>(weights, {&page, m.count, m.depth, nullptr},
                               m.out + row * m.out_stride, m.out_stride, fetcher);
  });
}

inline void look_up(const Lookup& lookup, PrefetchQueue& prefetches) {
  using Offsets = ptrdiff_t __attribute__((vector_size(kLanes * sizeof(ptrdiff_t))));
  const Lookup l = lookup;  // a copy, which stores cannot alias
  const Ints row_offsets = kLaneNumbers * l.row_bytes;
  Fetcher fetcher(prefetches);
  size_t found = 0;
  for (int i = 0; i < l.page_count; ++i) {
    const ptrdiff_t page = l.pages[i];
    UNROLLED_FOR (int slot = 0; slot < kPageTokens; slot += kLanes) {
      const uint32_t picked = sign_bits(load<Ints>(l.keys + i * kPageTokens + slot) > l.threshold);
      store(l.offsets + found, __builtin_convertvector(pack(row_offsets, picked), Offsets) +
                                   (page + l.rows + slot * l.row_bytes));
      if (l.joint_scales) {
        const Bits joint = (Bits)pack(load<Ints>(l.joint_scales + page + 4 * slot), picked);
        store(l.key_scales + found, joint);
        store(l.value_scales + found, (joint << kValueScaleShift) & INT32_MAX);
      }
      found += __builtin_popcount(picked);
      if (slot % 32 == 0) fetcher.fetch();
    }
  }
}

}  // namespace headstart::HEADSTART_ISA
