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

using RowScores = float[kSegmentTokens];

NEVER_INLINE inline void cap_scores(float* scores, int count, float cap) {
  for (int k = 0; k < count; k += kLanes) store(scores + k, soft_cap(load(scores + k), cap));
}

// Masks one row's scores before `first` and from `visible` on.
inline void mask(float* scores, int first, int visible, int pages) {
  for (int key = 0; key < least(first, visible); ++key) scores[key] = -kInfinity;
  for (int key = visible & -kLanes; key < pages * kPageTokens; key += kLanes)
    store(scores + key, keep_first(visible - key, load(scores + key), -kInfinity));
}

// A row's largest score. It is finite even if all are masked, so that every weight is then zero.
ALWAYS_INLINE float top_of(const float* scores, int pages) {
  Vec top = splat(-__FLT_MAX__);
  ROLLED_FOR (int page = 0; page < pages; ++page, scores += kPageTokens) {
    Vec page_top = load(scores);  // a chain of its own, so that pages overlap
    UNROLLED_FOR (int i = 1; i < kPageVecs; ++i)
      page_top = max(page_top, load(scores + i * kLanes));
    top = max(top, page_top);
  }
  return max_lanes(top)[0];
}

// Turns scores into weights of 2^(score - top). Each row's top and sum go to its `figures`.
template <class Format, class Tiles>
NEVER_INLINE void softmax(RowScores* scores, const float* tops, int rows, const PageRun& values,
                          typename Format::Weights* out, float* figures, size_t stride) {
  const int pages = values.page_count();
  Vec bounds[kMaxAttentionRows * kSegmentPages + kLanes], *bound = bounds;
  for (int r = 0; r < rows; ++r, figures += stride) {
    const Vec top = splat(figures[kPartialMax] = tops[r]);
    Vec sum = {};
    ROLLED_FOR (int page = 0; page < pages; ++page) {
      if (r == 0 && values.ahead) values.ahead->fetch(2 * kScaleBytes<Format>);
      Tiles::stay_awake();
      float* const at = scores[r] + page * kPageTokens;
      Vec weights[kPageVecs];
      UNROLLED_FOR (int i = 0; i < kPageVecs; ++i) {
        weights[i] = exp2<Format::kQuantized>(load(at + i * kLanes) - top);
        sum += weights[i];
      }
      Format::keep_weights(weights, values.pages[page].scales, at, *bound++, out[r], page);
    }
    figures[kPartialSum] = sum_lanes(sum)[0];
  }
  Format::finish_weights(scores[0], kSegmentTokens, bounds, rows, pages, out);
}

// A pass's two products, in the vector registers. Only its first tile prefetches.
// A matrix unit has a counterpart, whose `score` may also find each row's top.
template <class Format>
struct RowTiles {
  static constexpr int kPassRows = 2 * kTileRows;
  static constexpr bool kFindsTops = false;

  static ALWAYS_INLINE void stay_awake() {}

  static ALWAYS_INLINE void score(const byte* queries, size_t stride, int rows, PageRun keys,
                                  RowScores* scores, float*) {
    for_row_tiles(0, rows, [&]<int Rows>(int r) {
      Format::template multiply_run<Rows>(queries + r * stride, stride, keys, scores[r],
                                          kSegmentTokens);
      keys.ahead = nullptr;
    });
  }

  static ALWAYS_INLINE void mix(const typename Format::Weights* weights, int rows, PageRun values,
                                float* out, size_t stride) {
    for (int r = 0; r < rows; ++r) {
      for (int k = 0; k < values.depth; k += kBlock) {
        float* block = opaque(out + r * stride + k);  // or GCC would call memset
        UNROLLED_FOR (int i = 0; i < kBlockVecs; ++i) store(block + i * kLanes, Vec{});
      }
    }
    for_row_tiles(0, rows, [&]<int Rows>(int r) {
      Format::template mix<Rows>(weights + r, values, out + r * stride, stride);
      values.ahead = nullptr;
    });
  }
};

// A pass runs as far as its last row sees. For the others that adds weights of exactly zero,
// which change no sum, so a row's result does not depend on the rows that share its pass.
template <class Format, class Tiles>
void attend_pass(const Segment& s, int first, int rows, Lookahead* ahead) {
  const PageLayout at = page_layout<Format>(s.depth);
  PagePart key_pages[kSegmentPages], value_pages[kSegmentPages];
  for (int i = 0; i < kSegmentPages; ++i) {
    const byte* page = s.pages[i];
    key_pages[i] = {page + at.keys, reinterpret_cast<const float*>(page)};
    value_pages[i] = {page + at.values, reinterpret_cast<const float*>(page + at.value_scales)};
  }
  auto seen_by = [&](int r) { return s.visible[first + r] - s.first_key; };
  const int tokens = least(seen_by(rows - 1), kSegmentTokens);
  const PageRun keys{key_pages, tokens, s.depth, ahead},
      values{value_pages, tokens, s.depth, ahead};
  const int pages = keys.page_count();

  alignas(64) RowScores scores[Tiles::kPassRows];
  float tops[Tiles::kPassRows];
  Tiles::score(s.queries + first * s.query_stride, s.query_stride, rows, keys, scores, tops);
  for (int r = 0; s.cap && r < rows; ++r) cap_scores(scores[r], pages * kPageTokens, s.cap);
  const bool masks = seen_by(0) < pages * kPageTokens || seen_by(rows - 1) > s.window;
  for (int r = 0; masks && r < rows; ++r)
    mask(scores[r], seen_by(r) - s.window, least(seen_by(r), tokens), pages);
  if (!Tiles::kFindsTops || s.cap || masks) {
    for (int r = 0; r < rows; ++r) tops[r] = top_of(scores[r], pages);
  }

  alignas(64) float written_scales[kPageTokens];
  if (Format::kQuantized && tokens % kPageTokens) {  // a stale slot's scale may be NaN
    const float*& scales = value_pages[pages - 1].scales;
    for (int k = 0; k < kPageTokens; k += kLanes)
      store(written_scales + k, keep_first(tokens % kPageTokens - k, load(scales + k)));
    scales = written_scales;
  }
  const size_t stride = s.depth + kPartialExtra;
  float* const partials = s.partials + first * stride;
  alignas(64) typename Format::Weights weights[Tiles::kPassRows];
  softmax<Format, Tiles>(scores, tops, rows, values, weights, partials + s.depth, stride);
  Tiles::mix(weights, rows, values, partials, stride);
}

template <class Format, class Tiles = RowTiles<Format>>
void attend(const Segment& segment) {
  constexpr int kPassRows = Tiles::kPassRows;
  static_assert(kPassRows <= kMaxAttentionRows);
  // Prefetched for writing, since the core that last folded these partials may still hold them.
  const int floats = least(segment.query_count, kTileRows) * (segment.depth + kPartialExtra);
  for (int i = 0; i < floats; i += kPanel) __builtin_prefetch(segment.partials + i, 1);
  const byte* const* next = segment.next_pages;
  Lookahead ahead{{next[0], next[1], next[2], next[3]}};
  for (int row = 0; row < segment.query_count; row += kPassRows) {
    attend_pass<Format, Tiles>(segment, row, least(kPassRows, segment.query_count - row),
                               row == 0 ? &ahead : nullptr);
  }
}

// The factors of a vector of rows are found at once.
inline void fold(float* totals, const float* partials, int rows, int depth) {
  const size_t stride = depth + kPartialExtra;
  for (int first = 0; first < rows; first += kLanes) {
    const int count = least(kLanes, rows - first);
    float old_tops[kLanes] = {}, new_tops[kLanes] = {};
    for (int r = 0; r < count; ++r) {
      old_tops[r] = totals[r * stride + depth + kPartialMax];
      new_tops[r] = partials[r * stride + depth + kPartialMax];
    }
    const Vec top = max(load(old_tops), load(new_tops));
    const Vec keep = exp2(load(old_tops) - top), add = exp2(load(new_tops) - top);
    for (int r = 0; r < count; ++r, totals += stride, partials += stride) {
      for (int k = 0; k < depth; k += kBlock) {
        UNROLLED_FOR (int i = 0; i < kBlockVecs; ++i) {
          const int at = k + i * kLanes;
          store(totals + at, fma(load(totals + at), splat(keep[r]), load(partials + at) * add[r]));
        }
      }
      float* figures = totals + depth;
      figures[kPartialMax] = top[r];
      figures[kPartialSum] =
          figures[kPartialSum] * keep[r] + partials[depth + kPartialSum] * add[r];
    }
  }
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
