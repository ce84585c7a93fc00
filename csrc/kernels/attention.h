// Flash attention over paged keys and values, for any format. Prefill and decode share it.
#pragma once

#include "kernels/vector_math.h"

namespace headstart::HEADSTART_ISA {

// Offsets within a page. Scales belong to tokens, so a stored token never changes as a page fills.
template <class Format>
struct PageLayout {
  static constexpr size_t kScaleBytes = Format::kQuantized ? kPageTokens * sizeof(float) : 0;
  size_t keys, value_scales, values, end;  // the keys' scales come first

  ALWAYS_INLINE explicit PageLayout(int depth) {
    const size_t plane = size_t(kPageTokens) * depth * Format::kElementBytes;
    keys = kScaleBytes;
    value_scales = keys + plane;
    values = value_scales + kScaleBytes;
    end = values + plane;
  }
};

template <class Format>
size_t page_bytes(int depth) {
  return PageLayout<Format>(depth).end;
}

template <class Format>
void store_token(float* key, float* value, int depth, byte* page, int slot) {
  const PageLayout<Format> at(depth);
  Format::store_column(key, depth, page + at.keys, reinterpret_cast<float*>(page), slot);
  Format::store_value(value, depth, page + at.values,
                      reinterpret_cast<float*>(page + at.value_scales), slot);
}

// Turns the first `visible` scores into 2^(score - max), and the rest, up to `width`, into zeros.
// Zeros change no sum, so the result is the same whichever rows share the tile and set its width.
template <bool Rough>
void softmax_row(float* scores, int visible, int width, float* figures) {
  for (int k = visible & -kLanes; k < width; k += kLanes) {
    store(scores + k, keep_first(visible - k, load(scores + k), -kInfinity));
  }
  Vec top = splat(-kInfinity), sum = {};
  for (int k = 0; k < width; k += kBlock) {
    Vec block = load(scores + k);
  UNROLL for (int i = 1; i < kBlockVecs; ++i) block = max(block, load(scores + k + i * kLanes));
    top = max(top, block);
  }
  top = max_lanes(top);
  for (int k = 0; k < width; k += kLanes) {
    const Vec weight = exp2<Rough>(load(scores + k) - top);
    store(scores + k, weight);
    sum += weight;
  }
  figures[kPartialMax] = top[0];
  figures[kPartialSum] = sum_lanes(sum)[0];
}

template <class Format, int Rows>
void attend_tile(const Segment& s, int row) {
  const PageLayout<Format> at(s.depth);
  const size_t stride = s.depth + kPartialExtra;
  float* partials = s.partials + row * stride;
  auto seen_by = [&](int r) { return least(s.visible[row + r] - s.first_key, kSegmentTokens); };
  const int keys = seen_by(Rows - 1), width = (keys + kPageTokens - 1) & -kPageTokens;

  alignas(64) float scores[Rows * kSegmentTokens];
  for (int key = 0; key < keys; key += kTileColumns) {
    const byte* page = s.pages[key / kPageTokens];
    Format::template multiply<Rows>(s.queries + row * s.query_stride, s.query_stride,
                                    page + at.keys, reinterpret_cast<const float*>(page),
                                    key % kPageTokens, s.depth, scores + key, kSegmentTokens);
  }
  for (int r = 0; r < Rows; ++r) {
    float* partial = partials + r * stride;
    softmax_row<Format::kQuantized>(scores + r * kSegmentTokens, seen_by(r), width,
                                    partial + s.depth);
    for (int k = 0; k < s.depth; k += kBlock) {
      UNROLL for (int i = 0; i < kBlockVecs; ++i) store(partial + k + i * kLanes, Vec{});
    }
  }
  for (int key = 0; key < keys; key += kPageTokens) {
    const byte* page = s.pages[key / kPageTokens];
    Format::template mix<Rows>(scores + key, page + at.values,
                               reinterpret_cast<const float*>(page + at.value_scales),
                               least(keys - key, kPageTokens), s.depth, partials, stride);
  }
}

template <class Format>
void attend(const Segment& segment) {
  for_row_tiles(0, segment.query_count,
                [&]<int Rows>(int row) { attend_tile<Format, Rows>(segment, row); });
}

inline void fold(float* total, const float* partial, int depth) {
  float* figures = total + depth;
  const Vec old_top = splat(figures[kPartialMax]), new_top = splat(partial[depth + kPartialMax]);
  const Vec top = max(old_top, new_top), keep = exp2(old_top - top), add = exp2(new_top - top);
  for (int k = 0; k < depth; k += kLanes) {
    store(total + k, fma(load(total + k), keep, load(partial + k) * add));
  }
  figures[kPartialMax] = top[0];
  figures[kPartialSum] = figures[kPartialSum] * keep[0] + partial[depth + kPartialSum] * add[0];
}

template <class Format>
void finish_attention(float* partial, int depth) {
  float scale = 1 / partial[depth + kPartialSum];
  if constexpr (Format::kQuantized) {
    hadamard(partial, depth);  // the values were stored rotated
    scale *= kHadamardScale;
  }
  for (int k = 0; k < depth; k += kLanes) store(partial + k, load(partial + k) * scale);
}

}  // namespace headstart::HEADSTART_ISA
