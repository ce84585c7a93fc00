// Matrix products with int4 weights and int8 activations.
//
// The sum of a group's 32 products fits in an int16. With the sum of the group's activations in the
// other half of its lane, one multiplication of int16 pairs applies both the step and the offset.
// That takes a quarter longer than int8, so where they can be, the weights are expanded to int8.
#pragma once

#include "kernels/int4_storage.h"
#include "kernels/linear.h"

namespace headstart::HEADSTART_ISA {

// Activations have a scale for each span. Unrotated, one for a whole row would be set by outliers.
constexpr int kSpanGroups = kSpan / kGroup;

#ifdef HEADSTART_SHORT_SUMS  // expanded weights would overflow these, and they are widened anyway
constexpr Expansion used(Expansion) { return Expansion::kNone; }
constexpr int kExpandedZero = 0;
#else
constexpr Expansion used(Expansion possible) { return possible; }
constexpr int kExpandedZero = kFirstOperandSigned ? 0 : 128;
#endif

// Activations, for weights that are scaled group by group.
struct EncodedGroup {
  int8_t values[kGroup];
  // What its sums start from. The low half cancels what makes the levels unsigned, and the high
  // half is what the offset multiplies. A negative low half borrows 1 from that, which errs less
  // than rounding does.
  int32_t start;
  float scale;  // of its span
};

// For expanded weights. This is also how Int8SpansFormat encodes them.
struct EncodedSpan {
  float scale;
  int32_t start;  // cancels kExpandedZero
  alignas(64) int8_t values[kSpan];
};

constexpr int kSpanBytes = sizeof(EncodedSpan);
static_assert(kSpanBytes == kSpanGroups * sizeof(EncodedGroup));

inline size_t int4_encoded_bytes(int depth) { return (depth + kSpan - 1) / kSpan * kSpanBytes; }

// What 127 must stand for, if no group's products with levels this large are to overflow an int16.
ALWAYS_INLINE Vec top_for_sums(int largest_level, const float* x, int count) {
  Vec heaviest = {};
  for (int k = 0; k < count; k += kGroup) {
    Vec sum = {};
    UNROLLED_FOR (int i = 0; i < kGroup; i += kLanes) sum += abs(load(x + k + i));
    heaviest = max(heaviest, sum_lanes(sum));
  }
  return heaviest * (127 / (32767.0f / largest_level - kGroup / 2 - 1));  // less the rounding
}

template <bool Rotated, Expansion How, bool LeavesError>
void encode_for_int4(const Int4Kind& kind, float* x, int depth, byte* row) {
  for (int first = 0; first < depth; first += kSpan, x += kSpan, row += kSpanBytes) {
    EncodedSpan* const span = reinterpret_cast<EncodedSpan*>(row);
    const int count = least(kSpan, depth - first);
    Vec top = splat(1e-25f);
    if constexpr (Rotated) {
      top = hadamard(x, count);
    } else {
      for (int k = 0; k < count; k += kLanes) top = max(top, abs(load(x + k)));
      top = max_lanes(top);
    }
    if (!kind.offset_unit) top = max(top, top_for_sums(-kind.levels[0], x, count));
    const Vec factor = 127 / top;
    constexpr bool kSixteenths = How == Expansion::kSixteenths;
    const float scale = top[0] * ((Rotated ? kHadamardScale : kSixteenths ? 16 : 1) / 127);
    Bits span_sum = {};
    for (int group = 0; group < count / kGroup; ++group) {
      Ints rounded[kGroupVecs];
      Bits sum = {};
      UNROLLED_FOR (int i = 0; i < kGroupVecs; ++i) {
        float* const values = x + group * kGroup + i * kLanes;
        sum += (Bits)(rounded[i] = round_product(load(values), factor));
        if constexpr (LeavesError) subtract_rounded(values, rounded[i], factor);
        if constexpr (kSixteenths) rounded[i] = swap_lanes<1>(rounded[i]);  // as the weights are
      }
      if constexpr (How != Expansion::kNone) {
        store_bytes(span->values + group * kGroup, rounded);
        span_sum += sum;
      } else {
        EncodedGroup& out = reinterpret_cast<EncodedGroup*>(row)[group];
        store_bytes(out.values, rounded);
        out.scale = scale;
        out.start = sum_lanes(sum)[0] * ((kind.offset_unit << 16) + kind.levels[0]);
      }
    }
    if constexpr (How != Expansion::kNone) {
      span->scale = scale, span->start = sum_lanes(span_sum)[0] * -kExpandedZero;
    }
  }
}

// A span of a strip's weights, a byte each, and each group's factors. It fits in the first-level
// cache.
using Unpacked = Bits[kSpanGroups][kGroupSteps + 1][kStripVecs];

// What a kind's bytes stand for.
struct Decoding {
  Bits levels;     // the lowest is 0, and the 16 bytes repeat
  Shorts biases;   // of a step and of an offset
  Bits spread[2];  // indices that copy each lane's first or second byte to all four

  explicit Decoding(const Int4Kind& kind)
      : biases((Shorts)(Bits{} + (128 << 16 | kind.step_bias))) {
    UNROLLED_FOR (int lane = 0; lane < kLanes; ++lane) {
      levels[lane] = (load<uint32_t>(kind.levels + lane % 4 * 4) ^ 0x80808080) -
                     (kind.levels[0] + 128) * 0x01010101u;
    }
    spread[0] = (Bits)kLaneNumbers % 4 * 0x04040404, spread[1] = spread[0] + 0x01010101;
  }
};

// One span of some columns. Each of the three kinds of group below reads a part of it.
struct Span {
  const byte* blocks;
  size_t panel_bytes;
  const Decoding* decoding;
  Bits* unpacked;
};

// Unpacks in registers.
template <Expansion How, int Vecs>
class PackedGroup {
 public:
  static constexpr bool kIsCached = false;

  ALWAYS_INLINE PackedGroup(const Span& span, unsigned group)
      : panel_bytes_(span.panel_bytes), decoding_(*span.decoding) {
    const byte* const block = span.blocks + group / 2 * kInt4BlockBytes;
    nibbles_ = block + group % 2 * kNibbleLines * kStepBytes;
    UNROLLED_FOR (int v = 0; v < Vecs; ++v) {
      const Bits both = line(block + 2 * kNibbleLines * kStepBytes, v);
      if constexpr (How == Expansion::kNone) {
        words_[v] = both >> group % 2 * 8 & 0x00ff00ff;
      } else {
        const Bits own = decoding_.spread[group % 2], steps = look_up_bytes(both, own);
        words_[v] = steps & 0x00ff00ff;
        if constexpr (How == Expansion::kExact) {
          lowest_[v] = look_up_bytes(both >> 16, own) - (steps << 3);
        } else {  // (offset - step) / 2 + 128. It may wrap, if no weight is at that level
          const Bits halves = both >> 1 & 0x7f7f7f7f;
          lowest_[v] = look_up_bytes((Bits)((Bytes)(halves >> 16) - (Bytes)halves + 64), own);
        }
      }
    }
  }

  ALWAYS_INLINE Bits weights(int step, int v) const {
    constexpr uint32_t kFromUnsigned = (128 - kExpandedZero) * 0x01010101u;
    const Bits both = line(nibbles_ + step % kNibbleLines * kStepBytes, v);
    const Bits moved = step < kNibbleLines ? both : both >> 4, nibbles = moved & 0x0f0f0f0f;
    if constexpr (How == Expansion::kSixteenths) {
      // Each product's sixteenth lands in a whole byte, without a shift. But the two bytes of each
      // int16 change places.
      const Shorts eight_steps = (Shorts)words_[v] << 3;
      const Shorts high = (((Shorts)moved & 0x000f) * (eight_steps << 1) + 0x80) & 0xff00;
      const Shorts low = multiply_fractions((Shorts)moved & 0x0f00, eight_steps);
      return (Bits)((Bytes)(high | low) + (Bytes)lowest_[v]) ^ kFromUnsigned;
    }
    if constexpr (How == Expansion::kNone) return look_up_bytes(decoding_.levels, nibbles);
    // Every level + 128 fits in a byte, so nothing carries into the next.
    return ((Bits)((Shorts)nibbles * (Shorts)words_[v]) + lowest_[v]) ^ kFromUnsigned;
  }

  // Each column's step and offset, as int16.
  ALWAYS_INLINE Bits factors(int v) const { return (Bits)((Shorts)words_[v] - decoding_.biases); }

 private:
  ALWAYS_INLINE Bits line(const byte* first, int v) const {
    return load<Bits>(first + v * kLanes / kPanel * panel_bytes_ + v * kLanes % kPanel * 4);
  }

  const byte* nibbles_;
  size_t panel_bytes_;
  const Decoding& decoding_;
  Bits words_[Vecs], lowest_[Vecs];  // each byte of the second is the lowest level + 128
};

struct UnpackedGroup {
  static constexpr bool kIsCached = true;
  Bits* vectors;

  ALWAYS_INLINE UnpackedGroup(const Span& span, int group)
      : vectors(span.unpacked + group * (kGroupSteps + 1) * kStripVecs) {}
  ALWAYS_INLINE Bits& weights(int step, int v) const { return vectors[step * kStripVecs + v]; }
  ALWAYS_INLINE Bits& factors(int v) const { return weights(kGroupSteps, v); }
};

// For the first of many tiles. It keeps what it unpacks, and the others read that.
template <Expansion How, int Vecs>
struct UnpackingGroup {
  static constexpr bool kIsCached = false;
  PackedGroup<How, Vecs> from;
  UnpackedGroup to;

  ALWAYS_INLINE UnpackingGroup(const Span& span, int group) : from(span, group), to(span, group) {}
  ALWAYS_INLINE Bits weights(int step, int v) const {
    return to.weights(step, v) = from.weights(step, v);
  }
  ALWAYS_INLINE Bits factors(int v) const { return to.factors(v) = from.factors(v); }
};

// out = so_far + some encoded rows times one span of some columns. Both have a strip's stride.
struct SpanTile {
  const byte* rows;
  size_t row_stride;
  Span span;
  int groups;
  StripLookahead* ahead;
  const float* so_far;
  float* out;
};

// sums += one group of each row times the same group of each column.
template <int Rows, int Vecs>
ALWAYS_INLINE void add_group(const byte* const (&rows)[Rows], const auto& group,
                             auto (&sums)[Rows][Vecs]) {
  UNROLLED_FOR (int step = 0; step < kGroupSteps; ++step) {
    Bits w[Vecs];
    UNROLLED_FOR (int v = 0; v < Vecs; ++v) w[v] = group.weights(step, v), pin(w[v]);
    UNROLLED_FOR (int r = 0; r < Rows; ++r) {
      const Bits x = splat_word(rows[r] + 4 * step);
#ifdef HEADSTART_SHORT_SUMS  // these sums may wrap, but a whole group's fits
      Shorts products[Vecs];
      UNROLLED_FOR (int v = 0; v < Vecs; ++v) products[v] = multiply_pairs(w[v], x);
      add_products<Rows>(sums[r], products);
#else
      UNROLLED_FOR (int v = 0; v < Vecs; ++v) sums[r][v] = dot4(sums[r][v], w[v], x);
#endif
    }
  }
}

// The same for nibbles, which then take their steps and offsets.
template <int Rows, int Vecs>
ALWAYS_INLINE void add_scaled_group(const byte* const (&rows)[Rows], const auto& group,
                                    Ints (&totals)[Rows][Vecs]) {
  auto start = [&](int r) { return (Ints)splat_word(rows[r] + offsetof(EncodedGroup, start)); };
#ifdef HEADSTART_SHORT_SUMS
  Shorts sums[Rows][Vecs] = {};
  auto sum = [&](int r, int v) { return dot2(start(r), sums[r][v], Shorts{} + 1); };
#else
  Ints sums[Rows][Vecs];
  UNROLLED_FOR (int i = 0; i < Rows * Vecs; ++i) sums[i / Vecs][i % Vecs] = start(i / Vecs);
  auto sum = [&](int r, int v) { return sums[r][v]; };
#endif
  add_group(rows, group, sums);
  UNROLLED_FOR (int v = 0; v < Vecs; ++v) {
    const Shorts factors = (Shorts)group.factors(v);
    UNROLLED_FOR (int r = 0; r < Rows; ++r) {
      totals[r][v] = dot2(totals[r][v], (Shorts)sum(r, v), factors);
    }
  }
}

template <Expansion How, int Rows, int Vecs, class Group>
NEVER_INLINE void add_span(const SpanTile& tile) {
  constexpr bool kExpands = How != Expansion::kNone;
  const SpanTile t = tile;  // a copy, which stores cannot alias
  // With a loop to prefetch inside it, GCC would move the sums about within the one that follows.
  if constexpr (Group::kIsCached) t.ahead->keep_pace(t.groups);
  Ints totals[Rows][Vecs];
  constexpr size_t kFirstGroup = kExpands ? offsetof(EncodedSpan, values) : 0;
  constexpr size_t kGroupBytes = kExpands ? kGroup : sizeof(EncodedGroup);
  const byte* rows[Rows];  // each at its next group's values
  UNROLLED_FOR (int r = 0; r < Rows; ++r) {
    rows[r] = opaque(t.rows + r * t.row_stride + kFirstGroup);
    const Bits start = splat_word(rows[r] - kFirstGroup + offsetof(EncodedSpan, start));
    UNROLLED_FOR (int v = 0; v < Vecs; ++v) totals[r][v] = kExpands ? (Ints)start : Ints{};
  }
  int group = 0;
  do {
    if constexpr (Group::kIsCached) {  // a block of rows may not fit in the second-level cache
      // Either layout has an EncodedGroup's bytes to prefetch for each group.
      const ptrdiff_t ahead =
          Rows * t.row_stride - kFirstGroup + group * (sizeof(EncodedGroup) - kGroupBytes);
      UNROLLED_FOR (const byte* row : rows) __builtin_prefetch(row + ahead);
    } else {
      t.ahead->keep_pace();
    }
    if constexpr (kExpands) {
      add_group(rows, Group(t.span, group), totals);
    } else {
      // With 16 registers, a group's sums fill them, so `opaque` keeps the totals in memory.
      constexpr bool kSpills = Rows > 1 && kTileVecs == 2;
      add_scaled_group(rows, Group(t.span, group), kSpills ? *opaque(&totals) : totals);
    }
    UNROLLED_FOR (const byte*& row : rows) row = opaque(row + kGroupBytes);
  } while (++group < t.groups);
  UNROLLED_FOR (int r = 0; r < Rows; ++r) {
    const byte* const span = rows[r] - t.groups * kGroupBytes - kFirstGroup;
    const Vec scale = splat(load<float>(
        span + (kExpands ? offsetof(EncodedSpan, scale) : offsetof(EncodedGroup, scale))));
    UNROLLED_FOR (int i = r * kStrip, v = 0; v < Vecs; ++v, i += kLanes) {
      store(t.out + i, fma(to_float(totals[r][v]), scale, load(t.so_far + i)));
    }
  }
}

// Beside a tile's sums, this would have too few registers.
template <Expansion How, int Vecs>
NEVER_INLINE void expand_span(const SpanTile& tile) {
  const SpanTile t = tile;
  for (int index = 0; index < t.groups; ++index) {
    t.ahead->keep_pace();
    const UnpackingGroup<How, Vecs> group(t.span, index);
    UNROLLED_FOR (int i = 0; i < kGroupSteps * Vecs; ++i) group.weights(i / Vecs, i % Vecs);
  }
}

// The counterpart of multiply_panel.
template <Expansion How>
void multiply_int4_panel(const Int4Kind& kind, const Product& p) {
  constexpr int kVecs = kPanel / kLanes;
  const byte* const panel = p.panels + int4_column_offset(p.column, p.depth);
  const Decoding decoding(kind);
  StripLookahead none(panel, 0, 0, 1, false);
  for (int row = 0; row < p.row_count; ++row) {
    alignas(64) float out[kStrip] = {};
    for (int k = 0; k < p.depth; k += kSpan) {
      add_span<How, 1, kVecs, PackedGroup<How, kVecs>>(
          {p.rows + row * p.row_stride + k / kSpan * kSpanBytes,
           p.row_stride,
           {panel + k / kBlock * kInt4BlockBytes, 0, &decoding, nullptr},
           least(kSpan, p.depth - k) / kGroup,
           &none,
           out,
           out});
    }
    for (int i = 0; i < kPanel; i += kLanes) {
      store(out + i, load(out + i) * load(p.scales + p.column + i));
    }
    finish_rows<true>(p, row, 1, out);
  }
}

// How many vectors of columns a tile of so many rows takes. Unless the weights are expanded, its
// totals need registers too, so it has half the usual sums.
template <Expansion How>
constexpr int tile_vecs(int rows) {
  if (rows == 1) return kStripVecs;
  return How != Expansion::kNone || rows * kTileVecs <= 2 * kTileRows ? kTileVecs : 2;
}

// With more rows than this, the weights are expanded in a pass of their own.
constexpr int kFewRows = 2;

// The first tile to pass a span unpacks it, and keeps it if there are others.
template <Expansion How, int Rows, int FullRows>
ALWAYS_INLINE void add_piece(const SpanTile& tile, bool is_first) {
  constexpr int kVecs = tile_vecs<How>(Rows);
  if constexpr (How != Expansion::kNone) {
    if constexpr (Rows <= kFewRows) {
      if (is_first) return add_span<How, Rows, kVecs, PackedGroup<How, kVecs>>(tile);
    } else if (is_first) {
      expand_span<How, kVecs>(tile);
    }
    add_span<Expansion::kExact, Rows, kVecs, UnpackedGroup>(tile);
  } else if constexpr (Rows != FullRows) {
    add_span<How, Rows, kVecs, PackedGroup<How, kVecs>>(tile);
  } else if (is_first) {
    add_span<How, Rows, kVecs, UnpackingGroup<How, kVecs>>(tile);
  } else {
    add_span<How, Rows, kVecs, UnpackedGroup>(tile);
  }
}

// All the rows pass one span of the strip before the next is unpacked.
template <Expansion How>
void multiply_int4(const Int4Kind& kind, const Product& p) {
  if (p.one_panel) return multiply_int4_panel<How>(kind, p);
  // Halving a tile's rows takes fewer loads than halving its width. But a few rows are better
  // taken together, as their weights are then unpacked only in registers.
  constexpr int kRows = How != Expansion::kNone ? kTileRows : kTileRows * 2 / kTileVecs;
  const int tile_rows = p.row_count < kTileRows ? p.row_count : kRows;
  alignas(64) static constexpr float kZeros[kTileRows * kStrip] = {};
  const size_t panel_bytes = int4_column_offset(kPanel, p.depth);
  const byte* const panels = p.panels + int4_column_offset(p.column, p.depth);
  const bool expands_apart = How != Expansion::kNone && p.row_count > kFewRows;
  const int tiles = (p.row_count + tile_rows - 1) / tile_rows + expands_apart;
  StripLookahead ahead(panels, panel_bytes, kInt4BlockBytes / kStepBytes,
                       2 * tiles * kStripVecs / tile_vecs<How>(tile_rows),
                       p.row_count <= kTileRows);
  alignas(64) float strip[kMaxPassRows * kStrip];
  Unpacked unpacked;
  const Decoding decoding(kind);

  const int pass_rows = rows_of_pass(p.row_count);
  for (int first = 0; first < p.row_count; first += pass_rows) {
    for (int k = 0; k < p.depth; k += kSpan) {
      const bool is_last = k + kSpan >= p.depth;
      auto add_tile = [&]<int Rows>(int row) {
        constexpr int kVecs = tile_vecs<How>(Rows);
        const byte* rows = p.rows + (first + row) * p.row_stride + k / kSpan * kSpanBytes;
        float* const out = strip + row * kStrip;
        for (int r = 0; is_last && r < Rows; ++r) prefetch_output(p, first + row + r);
        for (int c = 0; c < kStrip; c += kVecs * kLanes) {
          const Span span{panels + int4_column_offset(c, p.depth) + k / kBlock * kInt4BlockBytes,
                          panel_bytes, &decoding, &unpacked[0][0][c / kLanes]};
          const SpanTile tile{
              rows,   p.row_stride,         span,   least(kSpan, p.depth - k) / kGroup,
              &ahead, k ? out + c : kZeros, out + c};
          add_piece<How, Rows, kRows>(tile, row == 0);
        }
        if (!is_last) return;
        UNROLLED_FOR (int i = 0; i < Rows * kStrip; i += kLanes) {
          store(out + i, load(out + i) * load(p.scales + p.column + i % kStrip));
        }
        finish_rows<true>(p, first + row, Rows, out);
      };
      const int count = least(pass_rows, p.row_count - first);
      int row = 0;
      for (; count >= kTileRows && row + kRows <= count; row += kRows) {
        add_tile.template operator()<kRows>(row);
      }
      for_row_tiles<kTileRows - 1>(row, count, add_tile);
    }
  }
}

}  // namespace headstart::HEADSTART_ISA
