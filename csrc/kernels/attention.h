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

NEVER_INLINE inline void cap_scores(float* scores, int count, float cap) {
  for (int k = 0; k < count; k += kLanes) store(scores + k, soft_cap(load(scores + k), cap));
}

// Masks one row's scores before `first` and from `visible` on, in pages that lie `stride` apart.
inline void mask(float* scores, size_t stride, int first, int visible, int pages) {
  auto at = [&](int key) { return scores + key / kPageTokens * stride + key % kPageTokens; };
  for (int key = 0; key < least(first, visible); ++key) *at(key) = -kInfinity;
  for (int key = visible & -kLanes; key < pages * kPageTokens; key += kLanes) {
    store(at(key), keep_first(visible - key, load(at(key)), -kInfinity));
  }
}

// Each row's largest score. It is finite even if all are masked, so that every weight is then zero.
// `tops` has room for `rows` + kLanes.
inline void find_tops(const float* scores, int rows, int pages, float* tops) {
  constexpr int kTogether = least(kLanes, 8);
  for (int first = 0; first < rows; first += kTogether) {
    Vec top[kTogether];
    UNROLLED_FOR (Vec& each : top) each = splat(-__FLT_MAX__);
    for (int page = 0; page < pages; ++page) {
      UNROLLED_FOR (int r = 0; r < kTogether; ++r) {
        if (first + r >= rows) break;
        const float* row = scores + (page * rows + first + r) * kPageTokens;
        Vec page_top = load(row);  // a chain of its own, so that pages overlap
        UNROLLED_FOR (int i = 1; i < kPageVecs; ++i)
          page_top = max(page_top, load(row + i * kLanes));
        top[r] = max(top[r], page_top);
      }
    }
    store(tops + first, max_lanes<kLanes - kTogether>(max_of_each<kTogether>(top)));
  }
}

// Turns one page of each row's scores into weights of 2^(score - top), and adds them to `sums`.
template <class Format>
NEVER_INLINE void weigh_page(float* scores, const float* tops, int rows,
                             const float* __restrict value_scales, Vec* bounds,
                             typename Format::PageWeights* out, Vec* sums) {
  for (int r = 0; r < rows; ++r, scores += kPageTokens) {
    Vec weights[kPageVecs], sum = sums[r];
    const Vec top = splat(tops[r]);
    UNROLLED_FOR (int i = 0; i < kPageVecs; ++i) {
      weights[i] = exp2<Format::kQuantized>(load(scores + i * kLanes) - top);
      sum += weights[i];
    }
    sums[r] = sum;
    Format::keep_weights(weights, value_scales, scores, bounds[r], out[r]);
  }
}

// The tile runs as far as its last row sees. For the others that adds weights of exactly zero,
// which change no sum, so a row's result does not depend on the rows that share its tile.
template <class Format, int Rows>
void attend_tile(const Segment& s, int row, Lookahead* ahead) {
  constexpr int kPageScores = Rows * kPageTokens;
  const PageLayout at = page_layout<Format>(s.depth);
  const size_t stride = s.depth + kPartialExtra;
  float* partials = s.partials + row * stride;
  auto seen_by = [&](int r) { return least(s.visible[row + r] - s.first_key, kSegmentTokens); };
  const int keys = seen_by(Rows - 1), pages = (keys + kPageTokens - 1) / kPageTokens;
  auto keys_in = [&](int page) { return least(keys - page * kPageTokens, kPageTokens); };

  alignas(64) float scores[kSegmentPages * kPageScores];  // [page][row][token]
  for (int page = 0; page < pages; ++page) {
    Format::template multiply_tiles<Rows>(
        {s.queries + row * s.query_stride, s.query_stride, s.pages[page] + at.keys,
         reinterpret_cast<const float*>(s.pages[page]), 0, s.depth, scores + page * kPageScores,
         kPageTokens, ahead},
        keys_in(page));
  }
  if (s.cap) cap_scores(scores, pages * kPageScores, s.cap);
  if (seen_by(0) < pages * kPageTokens || s.visible[row + Rows - 1] - s.first_key > s.window) {
    for (int r = 0; r < Rows; ++r) {
      const int first = s.visible[row + r] - s.first_key - s.window;
      mask(scores + r * kPageTokens, kPageScores, first, seen_by(r), pages);
    }
  }
  alignas(64) float tops[Rows + kLanes];
  find_tops(scores, Rows, pages, tops);
  Vec sums[Rows];
  UNROLLED_FOR (Vec& sum : sums) sum = Vec{}, pin(sum);
  for (int k = 0; k < s.depth; k += kBlock) {
    UNROLLED_FOR (int r = 0; r < Rows; ++r) {
      UNROLLED_FOR (int i = 0; i < kBlockVecs; ++i)
        store(partials + r * stride + k + i * kLanes, Vec{});
    }
  }

  alignas(64) typename Format::PageWeights weights[kSegmentPages * Rows];
  Vec bounds[kSegmentPages * Rows + kLanes];
  for (int page = 0; page < pages; ++page) {
    const int count = keys_in(page);
    const float* scales = reinterpret_cast<const float*>(s.pages[page] + at.value_scales);
    alignas(64) float written_scales[kPageTokens];
    if (Format::kQuantized && count < kPageTokens) {  // a stale slot's scale may be NaN
      for (int k = 0; k < kPageTokens; k += kLanes) {
        store(written_scales + k, keep_first(count - k, load(scales + k)));
      }
      scales = written_scales;
    }
    if (ahead) ahead->fetch(2 * kScaleBytes<Format>);
    weigh_page<Format>(scores + page * kPageScores, tops, Rows, scales, bounds + page * Rows,
                       weights + page * Rows, sums);
  }
  Format::finish_weights(scores, kPageTokens, bounds, pages * Rows, weights);
  for (int page = 0; page < pages; ++page) {
    Format::template mix<Rows>(weights + page * Rows, s.pages[page] + at.values, keys_in(page),
                               s.depth, partials, stride, ahead);
  }
  for (int r = 0; r < Rows; ++r) {
    partials[r * stride + s.depth + kPartialMax] = tops[r];
    partials[r * stride + s.depth + kPartialSum] = sum_lanes(sums[r])[0];
  }
}

template <class Format>
void attend(const Segment& segment) {
  // Prefetched for writing, since the core that last folded these partials may still hold them.
  const int floats = least(segment.query_count, kTileRows) * (segment.depth + kPartialExtra);
  for (int i = 0; i < floats; i += kPanel) __builtin_prefetch(segment.partials + i, 1);
  const byte* const* next = segment.next_pages;
  Lookahead ahead{{next[0], next[1], next[2], next[3]}};
  for_row_tiles(0, segment.query_count, [&]<int Rows>(int row) {
    attend_tile<Format, Rows>(segment, row, row == 0 ? &ahead : nullptr);
  });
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
