// How weights, keys and values are stored in int8: rotated, with one scale for each row.
#pragma once

#include "kernels/lookahead.h"

namespace headstart::HEADSTART_ISA {

// Rows are quantized in groups of 32 values. Value i of a group belongs to its half i / 2 % 2:
// these are the 16 products that meet in one int16 when a processor multiplies bytes in pairs.
// No half of a stored weight or key is longer than kWeightLength.
constexpr int kGroup = 32, kGroupVecs = kGroup / kLanes, kGroupSteps = kGroup / 4;
// The most values that store_bytes takes at once.
constexpr int kMaxPacked = greatest(kGroup, 4 * kLanes);

// Leaves in x what was lost when x * factor became `rounded`.
ALWAYS_INLINE void subtract_rounded(float* x, Ints rounded, Vec factor) {
  store(x, load(x) - to_float(rounded) / factor);
}
constexpr int kSameHalf = (kLanes - 1) & ~2;  // as a mask for sum_lanes
constexpr int kStepBytes = 4 * kPanel;
// Some formats give activations a scale for each span of this many, rather than one for the row.
constexpr int kSpan = 256;

// Rounding 16 values lengthens them by at most sqrt(16) / 2; the rest covers float error.
constexpr float kRoundingSlack = 2.01f;

// Every lane gets the squared Euclidean length of its half.
ALWAYS_INLINE Vec squared_half_lengths(const Vec (&group)[kGroupVecs]) {
  Vec sum = group[0] * group[0];
  UNROLLED_FOR (int i = 1; i < kGroupVecs; ++i) sum = fma(group[i], group[i], sum);
  return sum_lanes<kSameHalf>(sum);
}

// Rounds x * factor + offset to bytes. `offset` is even, so that ties round as they do without it.
// The rounder is negative here, so that store_bytes ignores it and it need not be subtracted.
template <int Count>
ALWAYS_INLINE void quantize(const float* x, Vec factor, int offset, uint8_t* out) {
  Ints rounded[Count / kLanes];
  UNROLLED_FOR (int i = 0; i < Count / kLanes; ++i)
    rounded[i] = (Ints)fma(load(x + i * kLanes), -factor, splat(-kRounder - offset));
  store_bytes(out, rounded);
}

// One query's attention weights, each times its value's scale. They are quantized page by page.
struct alignas(64) QuantizedWeights {
  uint8_t values[kSegmentTokens];
  float scales[kSegmentPages];
};

// Four weights of each column of a tile's vector `v`.
ALWAYS_INLINE Bits load_weights(const byte* step, int v, int depth) {
  return load<Bits>(step + column_offset(v * kLanes, depth, 4));
}

struct Int8 {
  using Element = int8_t;
  static ALWAYS_INLINE Vec widen(const Element* from) {
    return to_float(sign_extend(load<LaneBytes>(from)));
  }
  static ALWAYS_INLINE Element narrow(float x) { return round_product(splat(x), splat(1))[0]; }
};

struct Int8Storage {
  using Stored = Int8;
  static constexpr bool kQuantized = true;
  static constexpr int kElementBytes = 1;

  // Weights and keys are stored plus 128, since x86 multiplies unsigned by signed bytes.
  static void store_column(float* weights, int depth, byte* panels, float* scales, int column) {
    const Vec full_range = 127 / hadamard(weights, depth);
    Vec longest = splat(1);
    for (int k = 0; k < depth; k += kGroup) {
      Vec group[kGroupVecs];
      UNROLLED_FOR (int i = 0; i < kGroupVecs; ++i) {
        group[i] = load(weights + k + i * kLanes) * full_range;
      }
      longest = max(longest, squared_half_lengths(group));
    }
    const float fit = (kWeightLength - kRoundingSlack) / __builtin_sqrtf(max_lanes(longest)[0]);
    const Vec factor = full_range * least(1.0f, fit);
    scales[column] = kHadamardScale / factor[0];

    byte* out = panels + column_offset(column, depth, 4);
    for (int k = 0; k < depth; k += kGroup) {
      uint8_t group[kGroup];
      quantize<kGroup>(weights + k, factor, 128, group);
      UNROLLED_FOR (int step = 0; step < kGroupSteps; ++step, out += kStepBytes) {
        store(out, load<uint32_t>(group + 4 * step));
      }
    }
  }

  // Values are signed and laid out [tokens / 4][depth][4], since their sums run over tokens.
  static void store_value(float* value, int depth, byte* values, float* scales, int slot) {
    const Vec factor = 127 / hadamard(value, depth);
    scales[slot] = kHadamardScale / factor[0];
    uint8_t* out = reinterpret_cast<uint8_t*>(values) + (slot & -4) * depth + slot % 4;
    for (int k = 0; k < depth; k += kLanes) {
      int32_t rounded[kLanes];
      store(rounded, round_product(load(value + k), factor));
      UNROLLED_FOR (int i = 0; i < kLanes; ++i) out[4 * (k + i)] = opaque(rounded)[i];
    }
  }
};

}  // namespace headstart::HEADSTART_ISA
