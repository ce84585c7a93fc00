// int8 products for processors that add four of them to an int32 in one instruction.
#pragma once

#include "kernels/int8_storage.h"

namespace headstart::HEADSTART_ISA {

struct Int8Products {
  struct Header {
    float scale;
    uint32_t start;  // cancels the 128 that was added to each weight
  };
  static constexpr int kHeaderBytes = 64;  // so that the row's values start on a cache line

  static size_t encoded_bytes(int depth) { return kHeaderBytes + depth; }

  // With LeavesError, x ends up as what the rounding lost, still rotated.
  template <bool LeavesError>
  static void encode(float* x, int depth, byte* row) {
    const Vec factor = 127 / hadamard(x, depth);
    int8_t* out = reinterpret_cast<int8_t*>(row + kHeaderBytes);
    Ints sum = {};
    for (int k = 0; k < depth; k += kMaxPacked) {
      Ints rounded[kMaxPacked / kLanes];
      UNROLLED_FOR (int i = 0; i < kMaxPacked / kLanes; ++i) {
        rounded[i] = round_product(load(x + k + i * kLanes), factor);
        sum = (Ints)((Bits)sum + (Bits)rounded[i]);
        if constexpr (LeavesError) subtract_rounded(x + k + i * kLanes, rounded[i], factor);
      }
      store_bytes(out + k, rounded);
    }
    const uint32_t start = kFirstOperandSigned ? 0 : sum_lanes((Bits)sum)[0] * -128u;
    store(row, Header{kHadamardScale / factor[0], start});
  }

  template <int Rows, int Vecs>
  static ALWAYS_INLINE void start(const byte* rows, size_t stride, Ints (&sums)[Rows][Vecs]) {
    UNROLLED_FOR (int r = 0; r < Rows; ++r) {
      const Ints start = (Ints)splat_word(rows + r * stride + offsetof(Header, start));
      UNROLLED_FOR (int v = 0; v < Vecs; ++v) sums[r][v] = start;
    }
  }

  // sums += four values of each row x the same four of each column.
  template <int Rows, int Vecs>
  static ALWAYS_INLINE void add_step(auto values_of, auto weights_of, Ints (&sums)[Rows][Vecs]) {
    constexpr uint32_t kMinus128 = kFirstOperandSigned ? 0x80808080 : 0;
    Bits w[Vecs];
    UNROLLED_FOR (int v = 0; v < Vecs; ++v) w[v] = weights_of(v) ^ kMinus128;
    UNROLLED_FOR (int r = 0; r < Rows; ++r) {
      const Bits x = splat_word(values_of(r));
      UNROLLED_FOR (int v = 0; v < Vecs; ++v) {
        sums[r][v] = dot4(sums[r][v], w[v], x);
      }
    }
  }

  // The same for the values from `first` to `end`, a group in each turn of the loop. A core that
  // two threads share is short of issue slots, and loop instructions would cost it a fifth.
  // Without `opaque`, GCC computes all of a turn's 80 offsets beforehand, and spills them.
  template <int Rows, int Vecs>
  static ALWAYS_INLINE void add_groups(const byte* rows, size_t stride, const byte* weights,
                                       int depth, int first, int end, Ints (&sums)[Rows][Vecs],
                                       auto before_each) {
    const byte *values[Rows], *columns[Vecs];
    UNROLLED_FOR (int r = 0; r < Rows; ++r)
      values[r] = opaque(rows + r * stride + kHeaderBytes + first);
    UNROLLED_FOR (int v = 0; v < Vecs; ++v)
      columns[v] = opaque(weights + column_offset(v * kLanes, depth, 4) + first * kPanel);
    const byte* const last = values[0] + (end - first);
    do {
      before_each();
      UNROLLED_FOR (int step = 0; step < kGroupSteps; ++step) {
        add_step([&](int r) { return values[r] + 4 * step; },
                 [&](int v) { return load<Bits>(columns[v] + step * kStepBytes); }, sums);
      }
      UNROLLED_FOR (const byte*& each : values) each = opaque(each + kGroup);
      UNROLLED_FOR (const byte*& each : columns) each = opaque(each + kGroupSteps * kStepBytes);
    } while (values[0] < last);
  }

  // sums = `count` values of the tile's rows x its columns, which start at `weights`.
  template <int Rows, int Vecs, class Fetch>
  static ALWAYS_INLINE void multiply(const Tile& tile, const byte* weights, int count,
                                     Ints (&sums)[Rows][Vecs], Fetch& fetcher) {
    const size_t stride = tile.row_stride;
    const int depth = tile.depth;
    Lookahead* const ahead = tile.ahead;
    start(tile.rows, stride, sums);
    if constexpr (Rows == kTileRows && kIsIdle<Fetch>) {
      if (!ahead) return add_groups(tile.rows, stride, weights, depth, 0, count, sums, [] {});
    }
    const byte* values = tile.rows + kHeaderBytes;
    ROLLED_FOR (int step = 0; step < count / 4; ++step, values += 4, weights += kStepBytes) {
      if constexpr (kIsNearby<Fetch>) {
        fetcher.template keep_pace<Vecs, 1024>(weights);
      } else {
        keep_pace<Vecs * sizeof(Bits)>(ahead, step);
        if (step % (2 * kPageTiles) == 0) fetcher.fetch();
      }
      add_step([&](int r) { return values + r * stride; },
               [&](int v) { return load_weights(weights, v, depth); }, sums);
    }
  }

  // A page's attention weights are scaled so that the largest of `weight_bounds` is kTopWeight.
  static constexpr float kTopWeight = kFirstOperandSigned ? 127 : 255;

  static ALWAYS_INLINE Vec weight_bounds(const Vec (&weights)[kPageVecs]) {
    Vec top = weights[0];
    UNROLLED_FOR (int i = 1; i < kPageVecs; ++i) top = max(top, weights[i]);
    return top;
  }

  // sums += the weights of four tokens x their values.
  template <int Rows>
  static ALWAYS_INLINE void mix_step(const uint8_t* weights, const byte* values,
                                     Ints (&sums)[Rows][kTileVecs]) {
    Bits value[kTileVecs];
    UNROLLED_FOR (int v = 0; v < kTileVecs; ++v) value[v] = load<Bits>(values + v * sizeof(Bits));
    UNROLLED_FOR (int r = 0; r < Rows; ++r) {
      const Bits weight = splat_word(weights + r * sizeof(QuantizedWeights));
      UNROLLED_FOR (int v = 0; v < kTileVecs; ++v) {
        sums[r][v] = dot4(sums[r][v], weight, value[v]);
      }
    }
  }

  // sums = weights x the tile of value columns that starts at `values`.
  template <int Rows, class Fetch>
  static ALWAYS_INLINE void mix(const uint8_t* weights, const byte* values, int count, int depth,
                                Lookahead* ahead, Ints (&sums)[Rows][kTileVecs], Fetch& fetcher) {
    UNROLLED_FOR (int r = 0; r < Rows; ++r) {
      UNROLLED_FOR (int v = 0; v < kTileVecs; ++v) sums[r][v] = Ints{};
    }
    if constexpr (Rows == kTileRows && kIsIdle<Fetch>) {
      if (!ahead) {  // the weights past `count` are zeros
        const uint8_t* const last = weights + count;
        do {
          UNROLLED_FOR (int step = 0; step < 4; ++step, values = opaque(values + 4 * depth))
            mix_step(weights + 4 * step, values, sums);
        } while ((weights = opaque(weights + 16)) < last);
        return;
      }
    }
    for (int token = 0; token < count; token += 4, values += 4 * depth) {
      keep_pace<4 * kTileColumns>(ahead, token / 4);
      if (token / 4 % (2 * kPageTiles) == 0) fetcher.fetch();
      mix_step(weights + token, values, sums);
    }
  }
};

}  // namespace headstart::HEADSTART_ISA
