// Sketches: a few of each key's dimensions, stored apart, which are enough to rank the keys.
#pragma once

#include "kernels/int8_storage.h"

namespace headstart::HEADSTART_ISA {

template <class Type>
void store_sketch(const float* x, int dimensions, float factor, byte* plane, int slot) {
  auto* out = reinterpret_cast<typename Type::Element*>(plane) + slot;
  for (int k = 0; k < dimensions; ++k) out[k * kPageTokens] = Type::narrow(x[k] * factor);
}

template <class Type, int Rows>
NEVER_INLINE void combine_tile(const Combination& combination, int row, int column,
                               PrefetchQueue& prefetches) {
  using Element = typename Type::Element;
  const Combination c = combination;  // a copy, which stores cannot alias
  const float* weights = c.weights + row * c.weight_stride;
  Fetcher fetcher(prefetches);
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
    if (i % (2 * kBlock / kTileColumns) == 0) fetcher.fetch();
  }
  UNROLLED_FOR (int v = 0; v < kTileVecs; ++v) {
    const Vec scale = c.scales ? load(c.scales + column + v * kLanes) : splat(1);
    UNROLLED_FOR (int r = 0; r < Rows; ++r) {
      store(c.out + (row + r) * c.out_stride + column + v * kLanes, sums[r][v] * scale);
    }
  }
}

template <class Type>
void combine(const Combination& c, PrefetchQueue& prefetches) {
  for_row_tiles<kGroupRows>(0, c.rows, [&]<int Rows>(int row) {
    for (int column = 0; column < c.columns; column += kTileColumns) {
      combine_tile<Type, Rows>(c, row, column, prefetches);
    }
  });
}

// A group of x * factor + offset as bytes, with zeros for the dimensions from `count` on.
inline void quantize_sketch(const float* x, int count, float factor, int offset, uint8_t* out) {
  for (int k = 0; k < kSketchGroup; k += kLanes) {
    const Bits rounded = (Bits)round_product(keep_first(count - k, load(x + k)), splat(factor));
    store(out + k, __builtin_convertvector(rounded + offset, LaneBytes));
  }
}

// Stored plus 128, as weights are.
inline void store_in_quads(const float* x, int dimensions, float factor, byte* plane, int slot) {
  for (int k = 0; k < dimensions; k += kSketchGroup) {
    uint8_t group[kSketchGroup];
    quantize_sketch(x + k, dimensions - k, factor, 128, group);
    UNROLLED_FOR (int i = 0; i < kSketchGroup; i += 4) {
      store(plane + (k + i) * kPageTokens + 4 * slot, load<uint32_t>(group + i));
    }
  }
}

// Scales a group so that no pair of products saturates, and their sum fits in int16.
inline float query_factor(const float* x, int count) {
  Vec top = splat(1e-25f), total = top;
  for (int k = 0; k < count; k += kLanes) {
    const Vec sizes = abs(keep_first(count - k, load(x + k)));
    top = max(top, sizes), total += sizes;
  }
  return least(63 / max_lanes(top)[0], (32767 / 127 - kSketchGroup / 2) / sum_lanes(total)[0]);
}

#ifdef HEADSTART_SHORT_SUMS
constexpr bool kFirstOperandSigned = false;
using GroupSums = Shorts;
ALWAYS_INLINE Shorts dot4(Shorts sum, Bits a, Bits b) { return sum + multiply_pairs(a, b); }
ALWAYS_INLINE Ints whole_sums(Shorts sums) { return widen_pairs(sums, Shorts{} + 1); }
#else
using GroupSums = Ints;
ALWAYS_INLINE Ints whole_sums(Ints sums) { return sums; }
#endif

// One group of dimensions, for one page after another. The queries stay in registers.
template <int Rows>
NEVER_INLINE void scan_group(const SketchScan& scan, int row, int first,
                             PrefetchQueue& prefetches) {
  constexpr int kSteps = kSketchGroup / 4;
  constexpr uint32_t kMinus128 = kFirstOperandSigned ? 0x80808080 : 0;
  const SketchScan s = scan;  // a copy, which stores cannot alias
  Bits queries[Rows][kSteps];
  GroupSums starts[Rows];
  float scales[Rows];
  UNROLLED_FOR (int r = 0; r < Rows; ++r) {
    const float* query = s.queries + (row + r) * s.query_stride + first;
    const float factor = query_factor(query, least(kSketchGroup, s.dimensions - first));
    uint8_t group[kSketchGroup];
    quantize_sketch(query, s.dimensions - first, factor, 0, group);
    scales[r] = 1 / factor, starts[r] = GroupSums{};
    UNROLLED_FOR (int step = 0; step < kSteps; ++step) {
      queries[r][step] = splat_word(group + 4 * step);
      starts[r] = dot4(starts[r], Bits{} + (0x80808080 ^ kMinus128), queries[r][step]);
    }
    starts[r] = -starts[r];
  }

  Fetcher fetcher(prefetches);
  float* out = s.out + row * s.out_stride;
  for (int page = 0; page < s.page_count; ++page) {
    const byte* keys = s.sketches + s.pages[page] + first * kPageTokens;
    ROLLED_FOR (int at = 0; at < 4 * kPageTokens; at += 4 * kLanes, out += kLanes) {
      Bits x[kSteps];
      UNROLLED_FOR (int step = 0; step < kSteps; ++step) {
        x[step] = load<Bits>(keys + step * 4 * kPageTokens + at) ^ kMinus128;
      }
      const Vec key_scales = load(s.scales + s.pages[page] + at);
      UNROLLED_FOR (int r = 0; r < Rows; ++r) {
        GroupSums sum = starts[r];
        UNROLLED_FOR (int step = 0; step < kSteps; ++step)
          sum = dot4(sum, x[step], queries[r][step]);
        const Vec score = to_float(whole_sums(sum)) * (key_scales * scales[r]);
        store(out + r * s.out_stride, first ? score + load(out + r * s.out_stride) : score);
      }
      if (at % 128 == 0) fetcher.fetch();
    }
  }
}

inline void scan_quads(const SketchScan& scan, PrefetchQueue& prefetches) {
  for_row_tiles<kGroupRows>(0, scan.rows, [&]<int Rows>(int row) {
    for (int first = 0; first < scan.dimensions; first += kSketchGroup) {
      scan_group<Rows>(scan, row, first, prefetches);
    }
  });
}

}  // namespace headstart::HEADSTART_ISA
