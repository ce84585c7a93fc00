// Arithmetic on whole vectors, for any instruction set.
#pragma once

#include <utility>

#include HEADSTART_ISA_HEADER
#include "kernels.h"

namespace headstart::HEADSTART_ISA {

constexpr float kInfinity = __builtin_inff();
constexpr float kLog2e = 1.44269504f;
constexpr int kBlockVecs = kBlock / kLanes, kPageVecs = kPageTokens / kLanes;
constexpr int kStripVecs = kStrip / kLanes;
constexpr int kTileColumns = kTileVecs * kLanes, kPageTiles = kPageTokens / kTileColumns;
// Few groups of query heads are larger, and every size of tile costs time to compile.
constexpr int kGroupRows = 4;
// Up to this many rows go through each stage of attention together, and share the wait for its last
// results. With more, their scores would leave the first-level cache.
constexpr int kMaxAttentionRows = 16;

template <class T = Vec>
ALWAYS_INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
ALWAYS_INLINE void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

// Not std::min: a function from outside this namespace must never be compiled with these flags.
template <class T>
ALWAYS_INLINE constexpr T least(T a, T b) {
  return a < b ? a : b;
}

template <class T>
ALWAYS_INLINE constexpr T greatest(T a, T b) {
  return a > b ? a : b;
}

ALWAYS_INLINE Vec splat(float x) { return x - Vec{}; }
ALWAYS_INLINE Bits splat_word(const void* from) { return load<uint32_t>(from) + Bits{}; }
ALWAYS_INLINE Vec abs(Vec x) { return (Vec)((Bits)x & 0x7fffffff); }
ALWAYS_INLINE Vec to_float(Ints x) { return __builtin_convertvector(x, Vec); }

// The same pointer, about which the compiler may assume nothing.
template <class T>
ALWAYS_INLINE T* opaque(T* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

template <int... I>
constexpr Ints lane_numbers(std::integer_sequence<int, I...>) {
  return Ints{I...};
}
constexpr Ints kLaneNumbers = lane_numbers(std::make_integer_sequence<int, kLanes>{});

// Lanes from `count` on become `filler`, whatever they held.
ALWAYS_INLINE Vec keep_first(int count, Vec x, float filler = 0) {
  return kLaneNumbers < count ? x : splat(filler);
}

// Element i of the result is element Source()(i) of `a` and `b`, end to end.
template <class T, class Source, int... I>
ALWAYS_INLINE T shuffle(T a, T b, Source, std::integer_sequence<int, I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Source()(I)...);
#else
  constexpr decltype(a < b) kSources = {Source()(I)...};
  return __builtin_shuffle(a, b, kSources);
#endif
}

template <class T, class Source>
ALWAYS_INLINE T shuffle(T a, T b, Source source) {
  return shuffle(a, b, source, std::make_integer_sequence<int, sizeof a / sizeof a[0]>{});
}

// Lane i of the result is lane i ^ Distance of x.
template <int Distance, class T>
ALWAYS_INLINE T swap_lanes(T x) {
  return shuffle(x, x, [](int i) { return i ^ Distance; });
}

// Every lane gets the sum of the lanes whose numbers differ from its own only in the bits of Mask.
template <int Mask = kLanes - 1, class T>
ALWAYS_INLINE T sum_lanes(T x) {
  if constexpr (Mask == 0) {
    return x;
  } else {
    return sum_lanes<Mask&(Mask - 1)>(x + swap_lanes<Mask & -Mask>(x));
  }
}

template <int Mask = kLanes - 1>
ALWAYS_INLINE Vec max_lanes(Vec x) {
  if constexpr (Mask == 0) {
    return x;
  } else {
    return max_lanes<Mask&(Mask - 1)>(max(x, swap_lanes<Mask & -Mask>(x)));
  }
}

// Exchanges the off-diagonal blocks of `Distance` lanes: one step of a transposition.
template <int Distance, class T>
ALWAYS_INLINE void exchange(T& a, T& b) {
  const T first = shuffle(a, b, [](int k) { return k & Distance ? k + kLanes - Distance : k; });
  b = shuffle(a, b, [](int k) { return k & Distance ? k + kLanes : k + Distance; });
  a = first;
}

template <int Distance = kLanes / 2, class T>
ALWAYS_INLINE void transpose(T (&rows)[kLanes]) {
  if constexpr (Distance > 0) {
    UNROLLED_FOR (int i = 0; i < kLanes; ++i) {
      if (!(i & Distance)) exchange<Distance>(rows[i], rows[i + Distance]);
    }
    transpose<Distance / 2>(rows);
  }
}

// Lane i of the result is the largest lane of x[i], in a third of the work of max_lanes on each.
template <int Count = kLanes>
ALWAYS_INLINE Vec max_of_each(const Vec* x) {
  if constexpr (Count == 1) {
    return *x;
  } else {
    Vec a = max_of_each<Count / 2>(x), b = max_of_each<Count / 2>(x + Count / 2);
    exchange<Count / 2>(a, b);
    return max(a, b);
  }
}

// Adding this leaves the nearest integer in the low bits of a float below 2^22.
constexpr float kRounder = 0x1.8p23f;

ALWAYS_INLINE Ints round_product(Vec x, Vec factor) {
  return (Ints)((Bits)fma(x, factor, splat(kRounder)) - (Bits)splat(kRounder));
}

// 2^f on [-1/2, 1/2], by minimax polynomials: the rough one errs by 1e-4, far below an int8 step,
// and the other by 1e-7. Both give exactly 1 at 0.
template <bool Rough>
ALWAYS_INLINE Vec exp2_near_zero(Vec f) {
  Vec p;
  if constexpr (Rough) {
    p = fma(fma(splat(0.0550089318f), f, splat(0.242210979f)), f, splat(0.693282929f));
  } else {
    p = fma(fma(splat(0.00132647274f), f, splat(0.00967151297f)), f, splat(0.0555073375f));
    p = fma(fma(p, f, splat(0.240222421f)), f, splat(0.693146978f));
  }
  return fma(p, f, splat(1));
}

// 2^x for x <= 127, and exactly 0 from -127 down.
template <bool Rough = false>
ALWAYS_INLINE Vec exp2(Vec x) {
#if defined(__AVX512F__) && HEADSTART_LANES == 16
  // The same bits in 7 instructions instead of 9, where subnormals are flushed. VSCALEFPS gives 0
  // for a power of minus infinity, even though the fraction is then NaN.
  if constexpr (Rough) {
    const Vec whole = x + (kRounder + 127) - (kRounder + 127);
    return _mm512_scalef_ps(exp2_near_zero<true>(x - whole), whole);
  }
#endif
  x = max(splat(-127), x);
  const Vec biased = x + (kRounder + 127);
  return exp2_near_zero<Rough>(x - (biased - (kRounder + 127))) * (Vec)((Bits)biased << 23);
}

ALWAYS_INLINE Vec sigmoid(Vec x) { return 1 / (1 + exp2(-max(splat(-126), x * kLog2e))); }

// cap * tanh(x / cap), as tanh u is 2 sigmoid(2u) - 1.
ALWAYS_INLINE Vec soft_cap(Vec x, float cap) {
  return fma(sigmoid(x * (2 / cap)), splat(2 * cap), splat(-cap));
}

template <int Distance = 1>
ALWAYS_INLINE Vec hadamard_lanes(Vec x) {
  if constexpr (Distance == kLanes) {
    return x;
  } else {
    const Vec signs = (kLaneNumbers & Distance) != 0 ? splat(-1) : splat(1);
    return hadamard_lanes<2 * Distance>(fma(x, signs, swap_lanes<Distance>(x)));
  }
}

// What makes `hadamard` orthonormal, and so its own inverse. Callers fold it into a scale.
constexpr float kHadamardScale = 1.0f / 8;

// Applies the Walsh-Hadamard transform to each block, which spreads an outlier over 64 values.
// Returns the largest magnitude of the result, in every lane, kept above zero as a divisor.
inline Vec hadamard(float* x, int depth) {
  Vec top = splat(1e-25f);
  for (const float* end = x + depth; x < end; x += kBlock) {
    Vec v[kBlockVecs];
    UNROLLED_FOR (int i = 0; i < kBlockVecs; ++i) v[i] = hadamard_lanes(load(x + i * kLanes));
    UNROLLED_FOR (int distance = 1; distance < kBlockVecs; distance *= 2) {
      UNROLLED_FOR (int i = 0; i < kBlockVecs; ++i) {
        if (i & distance) continue;
        const Vec a = v[i], b = v[i + distance];
        v[i] = a + b, v[i + distance] = a - b;
      }
    }
    Vec block_top = {};
    UNROLLED_FOR (int i = 0; i < kBlockVecs; ++i) {
      store(x + i * kLanes, v[i]);
      block_top = max(block_top, abs(v[i]));
    }
    top = max(top, block_top);
  }
  return max_lanes(top);
}

// Adds one row's int16 products to its sums. Zen 3 runs 4% faster when the multiplications all
// come first. A tile of one row is too wide to hold them in registers.
template <int Rows, int Vecs>
ALWAYS_INLINE void add_products(Shorts (&sums)[Vecs], Shorts (&products)[Vecs]) {
  UNROLLED_FOR (int v = 0; Rows > 1 && v < Vecs; ++v) pin(products[v]);
  UNROLLED_FOR (int v = 0; v < Vecs; ++v) sums[v] += products[v], pin(sums[v]);
}

// Calls `tile.operator()<Rows>(first)` on runs of rows that cover 0 .. count.
template <int Rows = kTileRows, class Tile>
ALWAYS_INLINE void for_row_tiles(int first, int count, Tile&& tile) {
  for (; count - first >= Rows; first += Rows) tile.template operator()<Rows>(first);
  if constexpr (Rows > 1) {
    if (first < count) for_row_tiles<Rows - 1>(first, count, tile);
  }
}

// Where a column starts, in elements, within panels that hold `per_step` values of it at a step.
ALWAYS_INLINE size_t column_offset(int column, int depth, int per_step) {
  return size_t(column & -kPanel) * depth + (column & (kPanel - 1)) * per_step;
}

}  // namespace headstart::HEADSTART_ISA
