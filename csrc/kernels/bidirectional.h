// An encoder's attention: every query sees every key of its text, and nothing is cached.
//
// It computes in fp32 whatever the weights' type. A key is used by one text's queries only, so
// rotating and quantizing it would cost most of what the integer products save.
#pragma once

#include "kernels/floats.h"
#include "kernels/vector_math.h"

namespace headstart::HEADSTART_ISA {

// Writes the scaled keys as [dimension][token], so that a lane of the scores is a key.
inline void transpose_keys(const TextHead& text) {
  const TextHead t = text;  // a copy, which stores cannot alias
  for (int token = 0; token < t.length; token += kLanes) {
    for (int k = 0; k < t.size; k += kLanes) {
      Vec square[kLanes];
      UNROLLED_FOR (int i = 0; i < kLanes; ++i) {
        square[i] = load(t.keys + least(token + i, t.length - 1) * t.stride + k) * t.scale;
      }
      transpose(square);
      UNROLLED_FOR (int i = 0; i < kLanes; ++i) {
        store(t.transposed_keys + (k + i) * t.token_stride + token, square[i]);
      }
    }
  }
}

// out[Rows][Vecs * kLanes] = x[Rows][count] times columns[count][Vecs * kLanes], or plus that.
template <int Rows, int Vecs>
NEVER_INLINE void multiply_floats(const float* x, size_t x_stride, const float* columns,
                                  size_t column_stride, int count, bool add, float* out,
                                  size_t out_stride) {
  auto load_columns = [=](int k, int v) { return load(columns + k * column_stride + v * kLanes); };
  accumulate<Rows, Vecs>(x, x_stride, count, load_columns, add, out, out_stride);
}

// The same for any number of rows and columns. The columns of a tile stay in the first-level cache
// while all the rows pass them.
inline void multiply_floats(const float* x, size_t x_stride, int rows, const float* columns,
                            size_t column_stride, int width, int count, bool add, float* out,
                            size_t out_stride) {
  for_row_tiles<kTileVecs>(0, (width + kLanes - 1) / kLanes, [&]<int Vecs>(int vec) {
    for_row_tiles(0, rows, [&]<int Rows>(int row) {
      multiply_floats<Rows, Vecs>(x + row * x_stride, x_stride, columns + vec * kLanes,
                                  column_stride, count, add, out + row * out_stride + vec * kLanes,
                                  out_stride);
    });
  });
}

// Adds the bias to one query's scores, and masks those past the text. Returns the largest, by lane.
ALWAYS_INLINE Vec finish_scores(float* scores, int length, const float* bias) {
  if (bias) {
    for (int k = 0; k < length; k += kLanes) store(scores + k, load(scores + k) + load(bias + k));
  }
  const int last = (length - 1) & -kLanes;
  Vec top = keep_first(length - last, load(scores + last), -kInfinity);
  store(scores + last, top);
  for (int k = 0; k < last; k += kLanes) top = max(top, load(scores + k));
  return top;
}

// Turns scores into weights of 2^(score - top), and gives the inverse of each row's sum. Each
// stage takes all the rows, so that the long chains of their reductions overlap.
template <bool Rough>
ALWAYS_INLINE void weigh_rows(const TextHead& t, int first, int rows, Vec (&each)[kTextQueries]) {
  for (int r = 0; r < rows; ++r) {
    const float* bias = t.bias ? t.bias - (first + r) : nullptr;
    each[r] = finish_scores(t.scores + r * t.token_stride, t.length, bias);
  }
  for (int r = 0; r < rows; ++r) each[r] = max_lanes(each[r]);
  for (int r = 0; r < rows; ++r) {
    float* scores = t.scores + r * t.token_stride;
    const Vec top = each[r];
    Vec sum = {};
    for (int k = 0; k < t.length; k += kLanes) {
      const Vec weights = exp2<Rough>(load(scores + k) - top);
      store(scores + k, weights);
      sum += weights;
    }
    each[r] = sum;
  }
  for (int r = 0; r < rows; ++r) each[r] = splat(1 / sum_lanes(each[r])[0]);
}

inline void attend_text(const TextHead& text) {
  constexpr int kRunKeys = 128;  // their values stay in the first-level cache
  const TextHead t = text;
  transpose_keys(t);
  for (int first = t.first_query; first < t.end_query; first += kTextQueries) {
    const int rows = least(kTextQueries, t.end_query - first);
    multiply_floats(t.queries + first * t.stride, t.stride, rows, t.transposed_keys, t.token_stride,
                    t.length, t.size, false, t.scores, t.token_stride);
    Vec inverses[kTextQueries];
    t.rough ? weigh_rows<true>(t, first, rows, inverses)
            : weigh_rows<false>(t, first, rows, inverses);
    for (int key = 0; key < t.length; key += kRunKeys) {
      multiply_floats(t.scores + key, t.token_stride, rows, t.values + key * t.stride, t.stride,
                      t.size, least(kRunKeys, t.length - key), key > 0, t.sums, t.sum_stride);
    }
    for (int r = 0; r < rows; ++r) {
      const float* sums = t.sums + r * t.sum_stride;
      float* out = t.out + (first + r) * t.out_stride;
      int k = 0;
      for (; k + kLanes <= t.size; k += kLanes) store(out + k, load(sums + k) * inverses[r]);
      for (; k < t.size; ++k) out[k] = sums[k] * inverses[r][0];  // the next head's columns follow
    }
  }
}

}  // namespace headstart::HEADSTART_ISA
