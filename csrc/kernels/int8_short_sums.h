// int8 products for x86 without VNNI, whose byte multiplication gives pairs summed in int16.
//
// The usual remedy widens each result at once, with a second multiplication, and the multipliers
// are the bottleneck. Here eight results are added in int16 before one widening. Those additions
// wrap, which is harmless as long as the true total fits, and by Cauchy-Schwarz it does whenever
// the lengths of the two halves (int8_storage.h) multiply to less than 2^15.
//
// So activations are scaled half by half. That too is free: the widening takes an integer factor.
#pragma once

#include "kernels/int8_storage.h"

namespace headstart::HEADSTART_ISA {

struct Int8Products {
  struct alignas(8) Header {  // followed by the row's groups
    float scale;
  };

  struct Group {
    int8_t values[kGroup];
    uint16_t starts[2];   // cancel the 128 that was added to each weight
    uint16_t factors[2];  // each half's scale, in units of the row's
  };

  static constexpr float kActivationLength = 32767 / kWeightLength - kRoundingSlack;

  static size_t encoded_bytes(int depth) { return sizeof(Header) + depth / kGroup * sizeof(Group); }

  template <bool LeavesError>
  static void encode(float* x, int depth, byte* row) {
    // A group adds less than 2^16 times its factor to an int32.
    const float top_factor = least(32767, 32768 / (depth / kGroup));
    // No half is longer than 4 times the row's largest value.
    const Vec to_units = (top_factor - 1) * (kActivationLength / 4) / hadamard(x, depth);
    store(row, Header{kHadamardScale / to_units[0]});

    Group* out = reinterpret_cast<Group*>(row + sizeof(Header));
    // Finding the factors is one long chain, so it runs a block ahead of the rounding.
    Ints next_factors = factors_of(x, to_units);
    for (const float* end = x + depth; x < end; x += kBlock, out += 2) {
      const Ints factors = next_factors;
      const Vec shrinks = 1 / to_float(factors);
      if (x + kBlock < end) next_factors = factors_of(x + kBlock, to_units);
      const Bits first = round_group<LeavesError>(x, to_units, of_group<0>(shrinks), out[0]);
      const Bits second =
          round_group<LeavesError>(x + kGroup, to_units, of_group<1>(shrinks), out[1]);
      const Bits starts = -(sum_halves(first, second) << 7);
      // Lane i has both figures of half i, and a group has its starts before its factors.
      const Shorts both = (Shorts)((starts & 0xffff) | (Bits)factors << 16);
      const Longs tails =
          (Longs)shuffle(both, both, [](int i) { return (i & -4) + i % 2 * 2 + i / 2 % 2; });
      store(out[0].starts, tails[0]), store(out[1].starts, tails[1]);
    }
  }

  // sums = `count` values of the tile's rows x its columns, which start at `weights`. `count` is at
  // least a block. The int16 sums fill the registers, so `opaque` keeps the int32 ones in memory
  // until the last group.
  template <int Rows, int Vecs>
  static ALWAYS_INLINE void multiply(const Tile& tile, const byte* weights, int count,
                                     Ints (&sums)[Rows][Vecs], auto& fetcher) {
    const Group* groups[Rows];
    const byte* row = tile.rows + sizeof(Header);
    UNROLLED_FOR (int r = 0; r < Rows; ++r) {
      groups[r] = reinterpret_cast<const Group*>(row), row = opaque(row + tile.row_stride);
    }
    const int depth = tile.depth;
    Lookahead* const ahead = tile.ahead;
    Ints so_far[Rows][Vecs];
    Shorts halves[Rows][Vecs];
    const byte *const first = opaque(weights), *const last = weights + (count - kGroup) * kPanel;
    // The first group shares the loop's code, as in `mix`, so that attention fits in the core's
    // cache of decoded instructions. A single row reads memory 3% faster on Zen 3 if it does not.
    if constexpr (Rows == 1) {
      multiply_group(groups, weights, depth, ahead, halves, fetcher);
      widen<false>(groups, halves, so_far, *opaque(&so_far));
      weights += kGroup * kPanel;
    }
    for (;; weights += kGroup * kPanel) {
      multiply_group(groups, weights, depth, ahead, halves, fetcher);
      if (weights == last) break;
      if (Rows > 1 && opaque(weights) == first) {
        widen<false>(groups, halves, so_far, *opaque(&so_far));
      } else {
        widen<true>(groups, halves, *opaque(&so_far), *opaque(&so_far));
      }
    }
    widen<true>(groups, halves, *opaque(&so_far), sums);
  }

  // Values belong to different tokens and cannot be bounded together, so the weights of a half
  // may sum to only 32767 / 127 = 258, of which rounding can take 8.
  static constexpr float kTopWeight = 249.9f;

  static ALWAYS_INLINE Vec weight_bounds(const Vec (&weights)[kPageVecs]) {
    static_assert(kPageTokens == 2 * kGroup);
    Vec first = weights[0], second = weights[kGroupVecs];
    UNROLLED_FOR (int i = 1; i < kGroupVecs; ++i) {
      first += weights[i], second += weights[kGroupVecs + i];
    }
    return sum_halves(first, second);
  }

  // sums = weights x the tile of value columns that starts at `values`. It takes whole groups,
  // since the weights past `count` are zeros.
  template <int Rows>
  static ALWAYS_INLINE void mix(const uint8_t* weights, const byte* values, int count, int depth,
                                Lookahead* ahead, Ints (&sums)[Rows][kTileVecs], auto& fetcher) {
    Ints first[Rows][kTileVecs];
    for (const uint8_t* const last = opaque(weights + kGroup);; weights += kGroup) {
      mix_group(weights, values, depth, ahead, sums, fetcher);
      if (weights == last) break;
      if (count <= kGroup) return;
      auto& kept = *opaque(&first);
      UNROLLED_FOR (int r = 0; r < Rows; ++r) {
        UNROLLED_FOR (int v = 0; v < kTileVecs; ++v) kept[r][v] = sums[r][v];
      }
    }
    const auto& earlier = *opaque(&first);
    UNROLLED_FOR (int r = 0; r < Rows; ++r) {
      UNROLLED_FOR (int v = 0; v < kTileVecs; ++v) sums[r][v] += earlier[r][v];
    }
  }

 private:
  static constexpr int kSameBlockHalf = kLanes - 4;  // as a mask for sum_lanes
  // Over all the panels. Zen 3 drops the prefetches that it has no room for, so more is slower.
  static constexpr int kNearbyBytes = 2048;

  // A block is two groups, and so four halves. Given a vector from each group, this takes the first
  // or the second value of every pair. Lane i of the result belongs to half i % 4 of the block.
  template <int Which, class T>
  static ALWAYS_INLINE T of_pairs(T a, T b) {
    return shuffle(a, b, [](int i) { return (i & -4) + i % 2 * 2 + Which + i / 2 % 2 * kLanes; });
  }

  template <class T>
  static ALWAYS_INLINE T sum_halves(T a, T b) {
    return sum_lanes<kSameBlockHalf>(of_pairs<0>(a, b) + of_pairs<1>(a, b));
  }

  // The way back: each lane gets the figure for its own half of group `Which`.
  template <int Which>
  static ALWAYS_INLINE Vec of_group(Vec halves) {
    return shuffle(halves, halves, [](int i) { return (i & -4) + 2 * Which + i / 2 % 2; });
  }

  // For each half of a block, the least factor that keeps its products within int16.
  static ALWAYS_INLINE Ints factors_of(const float* block, Vec to_units) {
    Vec squares[2], peak;
    UNROLLED_FOR (int i = 0; i < kGroupVecs; ++i) {
      const Vec first = load(block + i * kLanes), second = load(block + kGroup + i * kLanes);
      const Vec a = of_pairs<0>(first, second) * to_units;
      const Vec b = of_pairs<1>(first, second) * to_units;
      squares[0] = i ? fma(a, a, squares[0]) : a * a;
      squares[1] = i ? fma(b, b, squares[1]) : b * b;
      // The pair itself saturates, unless 255 (a + b) fits in int16.
      const Vec largest = max(max(abs(a), abs(b)), abs(a + b));
      peak = i ? max(peak, largest) : largest;
    }
    const Vec needed =
        max(sqrt(sum_lanes<kSameBlockHalf>(squares[0] + squares[1])) * (1 / kActivationLength),
            max_lanes<kSameBlockHalf>(peak) * (1 / 127.0f));
    return round_product(needed + 0.501f, splat(1));  // up, and never to 0
  }

  // Returns the sum of the rounded values, lane by lane.
  template <bool LeavesError>
  static ALWAYS_INLINE Bits round_group(float* x, Vec to_units, Vec shrink, Group& out) {
    Ints rounded[kGroupVecs];
    Bits sum = {};
    UNROLLED_FOR (int i = 0; i < kGroupVecs; ++i) {
      rounded[i] = round_product(load(x + i * kLanes) * to_units, shrink);
      sum += (Bits)rounded[i];
      if constexpr (LeavesError) subtract_rounded(x + i * kLanes, rounded[i], to_units * shrink);
    }
    store_bytes(out.values, rounded);
    return sum;
  }

  // A tile has a Lookahead or a fetcher, but never both.
  template <int Vecs, class Fetch>
  static ALWAYS_INLINE void prefetch(Lookahead* ahead, Fetch& fetcher, int step) {
    if constexpr (kIsIdle<Fetch>) keep_pace<Vecs * sizeof(Bits)>(ahead, step);
    if (step % kPageTiles == 0) fetcher.fetch();
  }

  template <int Rows, int Vecs, class Fetch>
  static ALWAYS_INLINE void multiply_group(const Group* (&groups)[Rows], const byte* weights,
                                           int depth, Lookahead* ahead,
                                           Shorts (&halves)[Rows][Vecs], Fetch& fetcher) {
    UNROLLED_FOR (int step = 0; step < kGroupSteps; ++step) {
      if constexpr (kIsNearby<Fetch>) {
        constexpr int kPanels = Vecs * kLanes / kPanel;
        fetcher.template keep_pace<kPanels, kNearbyBytes / kPanels>(weights + step * kStepBytes);
      } else {
        prefetch<Vecs>(ahead, fetcher, step);
      }
      Bits w[Vecs];
      UNROLLED_FOR (int r = 0; r < Rows; ++r) {
        const Bits x = splat_word(groups[r]->values + 4 * step);
        Shorts products[Vecs];
        UNROLLED_FOR (int v = 0; v < Vecs; ++v) {
          if (r == 0) w[v] = load_weights(weights + step * kStepBytes, v, depth);
          products[v] = multiply_pairs(w[v], x);
          if (step == 0) halves[r][v] = (Shorts)splat_word(groups[r]->starts);
        }
        add_products<Rows>(halves[r], products);
      }
    }
  }

  // sums = halves x their factors, plus `earlier` if Adds. Moves each row on to its next group.
  template <bool Adds, int Rows, int Vecs>
  static ALWAYS_INLINE void widen(const Group* (&groups)[Rows], const Shorts (&halves)[Rows][Vecs],
                                  const Ints (&earlier)[Rows][Vecs], Ints (&sums)[Rows][Vecs]) {
    UNROLLED_FOR (int r = 0; r < Rows; ++r) {
      const Shorts factors = (Shorts)splat_word(groups[r]++->factors);
      UNROLLED_FOR (int v = 0; v < Vecs; ++v)
        sums[r][v] = dot2(Adds ? earlier[r][v] : Ints{}, halves[r][v], factors);
    }
  }

  template <int Rows>
  static ALWAYS_INLINE void mix_group(const uint8_t* weights, const byte*& values, int depth,
                                      Lookahead* ahead, Ints (&sums)[Rows][kTileVecs],
                                      auto& fetcher) {
    Shorts halves[Rows][kTileVecs] = {};
    UNROLLED_FOR (int step = 0; step < kGroupSteps; ++step, values = opaque(values + 4 * depth)) {
      prefetch<kTileVecs>(ahead, fetcher, step);
      Bits value[kTileVecs];
      UNROLLED_FOR (int v = 0; v < kTileVecs; ++v) value[v] = load<Bits>(values + v * sizeof(Bits));
      UNROLLED_FOR (int r = 0; r < Rows; ++r) {
        const Bits weight = splat_word(weights + r * sizeof(QuantizedWeights) + 4 * step);
        Shorts products[kTileVecs];
        UNROLLED_FOR (int v = 0; v < kTileVecs; ++v) products[v] = multiply_pairs(weight, value[v]);
        add_products<Rows>(halves[r], products);
      }
    }
    UNROLLED_FOR (int r = 0; r < Rows; ++r) {
      UNROLLED_FOR (int v = 0; v < kTileVecs; ++v)
        sums[r][v] = widen_pairs(halves[r][v], Shorts{} + 1);
    }
  }
};

}  // namespace headstart::HEADSTART_ISA
