// Flash attention over paged keys and values, for any format. Prefill and decode share it.
#pragma once

#include "kernels/lookahead.h"

namespace headstart::HEADSTART_ISA {

template <class Format>
constexpr size_t kScaleBytes = Format::kQuantized ? kPageTokens * sizeof(float) : 0;

template <class Format>
PageLayout page_layout(int depth) {
  const size_t scales = kScaleBytes<Format>;
  const size_t half = scales + size_t(kPageTokens) * depth * Format::kElementBytes;
  return {scales, half, half + scales, 2 * half};
}

template <class Format>
void store_token(float* key, float* value, int depth, byte* page, int slot) {
  const PageLayout at = page_layout<Format>(depth);
  Format::store_column(key, depth, page + at.keys, reinterpret_cast<float*>(page), slot);
  Format::store_value(value, depth, page + at.values,
                      reinterpret_cast<float*>(page + at.value_scales), slot);
}

// Masks the scores before `first` and from `visible` to the end of the last page, and finds the
// largest of the rest. That is finite even if none is left, so that every weight is then zero.
inline float mask_and_max(float* scores, int first, int visible, int pages) {
  for (int k = 0; k < least(first, visible); ++k) scores[k] = -kInfinity;
  for (int k = visible & -kLanes; k < pages * kPageTokens; k += kLanes) {
    store(scores + k, keep_first(visible - k, load(scores + k), -kInfinity));
  }
  Vec top = splat(-__FLT_MAX__);
  for (int page = 0; page < pages; ++page, scores += kPageTokens) {
    Vec page_top = load(scores);  // a chain of its own, so that pages overlap
    UNROLLED_FOR (int i = 1; i < kPageVecs; ++i)
      page_top = max(page_top, load(scores + i * kLanes));
    top = max(top, page_top);
  }
  return max_lanes(top)[0];
}

// Turns one page of each row's scores into weights of 2^(score - top), and adds them to `sums`.
template <class Format>
NEVER_INLINE void weigh_page(float* scores, const float* tops, int rows, const float* value_scales,
                             typename Format::PageWeights* out, Vec* sums) {
  for (int r = 0; r < rows; ++r) {
    float* row = scores + r * kSegmentTokens;
    Vec weights[kPageVecs], sum = sums[r];
    UNROLLED_FOR (int i = 0; i < kPageVecs; ++i) {
      weights[i] = exp2<Format::kQuantized>(load(row + i * kLanes) - tops[r]);
      sum += weights[i];
    }
    sums[r] = sum;
    Format::keep_weights(weights, value_scales, row, out[r]);
  }
  for (int r = 0; r < rows; ++r) Format::finish_weights(scores + r * kSegmentTokens, out[r]);
}

// The tile runs as far as its last row sees. For the others that adds weights of exactly zero,
// which change no sum, so a row's result does not depend on the rows that share its tile.
template <class Format, int Rows>
void attend_tile(const Segment& s, int row, Lookahead* ahead) {
  const PageLayout at = page_layout<Format>(s.depth);
  const size_t stride = s.depth + kPartialExtra;
  float* partials = s.partials + row * stride;
  auto seen_by = [&](int r) { return least(s.visible[row + r] - s.first_key, kSegmentTokens); };
  const int keys = seen_by(Rows - 1), pages = (keys + kPageTokens - 1) / kPageTokens;

  alignas(64) float scores[Rows * kSegmentTokens];
  for (int key = 0; key < keys; key += kTileColumns) {
    const byte* page = s.pages[key / kPageTokens];
    Format::template multiply<Rows, kTileVecs>(
        {s.queries + row * s.query_stride, s.query_stride, page + at.keys,
         reinterpret_cast<const float*>(page), key % kPageTokens, s.depth, scores + key,
         kSegmentTokens, ahead});
  }

  float tops[Rows];
  Vec sums[Rows] = {};
  for (int r = 0; r < Rows; ++r) {
    const int first = s.visible[row + r] - s.first_key - s.window;
    tops[r] = mask_and_max(scores + r * kSegmentTokens, first, seen_by(r), pages);
    for (int k = 0; k < s.depth; k += kBlock) {
      UNROLLED_FOR (int i = 0; i < kBlockVecs; ++i)
        store(partials + r * stride + k + i * kLanes, Vec{});
    }
  }

  alignas(64) typename Format::PageWeights weights[kSegmentPages][Rows];
  for (int page = 0; page < pages; ++page) {
    const int count = keys - page * kPageTokens;
    const float* scales = reinterpret_cast<const float*>(s.pages[page] + at.value_scales);
    alignas(64) float written_scales[kPageTokens];
    if (Format::kQuantized && count < kPageTokens) {  // a stale slot's scale may be NaN
      for (int k = 0; k < kPageTokens; k += kLanes) {
        store(written_scales + k, keep_first(count - k, load(scales + k)));
      }
      scales = written_scales;
    }
    if (ahead) ahead->fetch(2 * kScaleBytes<Format>);
    weigh_page<Format>(scores + page * kPageTokens, tops, Rows, scales, weights[page], sums);
  }
  for (int page = 0; page < pages; ++page) {
    const int count = least(keys - page * kPageTokens, kPageTokens);
    for (int column = 0; column < s.depth; column += kTileColumns) {
      if (ahead) ahead->fetch(kPageTokens * kTileColumns * Format::kElementBytes);
      Format::template mix<Rows>(weights[page], s.pages[page] + at.values, count, column, s.depth,
                                 partials + column, stride);
    }
  }
  for (int r = 0; r < Rows; ++r) {
    partials[r * stride + s.depth + kPartialMax] = tops[r];
    partials[r * stride + s.depth + kPartialSum] = sum_lanes(sums[r])[0];
  }
}

template <class Format>
void attend(const Segment& segment) {
  const byte* const* next = segment.next_pages;
  Lookahead ahead{{next[0], next[1], next[2], next[3]}};
  for_row_tiles(0, segment.query_count, [&]<int Rows>(int row) {
    attend_tile<Format, Rows>(segment, row, row == 0 ? &ahead : nullptr);
  });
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
