// Passes over a single row of floats.
#pragma once

#include "kernels/floats.h"
#include "kernels/vector_math.h"

namespace headstart::HEADSTART_ISA {

ALWAYS_INLINE void zero_padding(float* x, int width) {
  for (; width % kBlock; ++width) x[width] = 0;
}

template <class Type>
void widen_row(const byte* source, int width, float* out) {
  using Element = typename Type::Element;
  // The source is a mapped file: it need not be aligned, and may end with this row.
  auto widen_part = [&](int k, int count) {
    Element part[kLanes] = {};
    __builtin_memcpy(part, source + k * sizeof(Element), count * sizeof(Element));
    store(out + k, Type::widen(part));
  };
  int k = 0;
  for (; k + kLanes <= width; k += kLanes) widen_part(k, kLanes);
  if (k < width) widen_part(k, width - k);
  zero_padding(out, width);
}

inline void widen(const byte* source, Dtype dtype, int width, float* out) {
  if (dtype == Dtype::kBf16) return widen_row<Bf16>(source, width, out);
  if (dtype == Dtype::kFp16) return widen_row<Fp16>(source, width, out);
  widen_row<Fp32>(source, width, out);
}

// The mean of term(x), in every lane. `x` is readable to the end of its block.
template <class Term>
ALWAYS_INLINE Vec mean(const float* x, int width, Term term) {
  Vec sum = {};
  int k = 0;
  for (; k + kBlock <= width; k += kBlock) {
    Vec block = term(load(x + k));  // a chain of its own, so that blocks overlap
    UNROLLED_FOR (int i = 1; i < kBlockVecs; ++i) block += term(load(x + k + i * kLanes));
    sum += block;
  }
  for (; k < width; k += kLanes) sum += keep_first(width - k, term(load(x + k)));
  return sum_lanes(sum) / float(width);
}

inline void normalize(const float* x, int width, const Norm& norm, float* out) {
  if (norm.gain) {
    const Vec center = norm.centered ? mean(x, width, [](Vec v) { return v; }) : Vec{};
    const Vec variance = mean(x, width, [&](Vec v) { return (v - center) * (v - center); });
    const float scale = 1 / __builtin_sqrtf(variance[0] + norm.epsilon);
    for (int k = 0; k < width; k += kLanes) {
      const Vec bias = norm.bias ? load(norm.bias + k) : Vec{};
      store(out + k, fma((load(x + k) - center) * scale, load(norm.gain + k), bias));
    }
  } else {
    __builtin_memcpy(out, x, width * sizeof(float));
  }
  zero_padding(out, width);
}

inline void load_head(const float* __restrict x, int width, const float* __restrict cos_sin,
                      int pairs, float scale, float* __restrict out) {
  const float *cos = cos_sin, *sin = cos_sin + pairs;
  for (int i = 0; i < pairs; ++i) out[i] = (x[i] * cos[i] - x[i + pairs] * sin[i]) * scale;
  for (int i = 0; i < pairs; ++i) out[i + pairs] = (x[i + pairs] * cos[i] + x[i] * sin[i]) * scale;
  for (int i = 2 * pairs; i < width; ++i) out[i] = x[i] * scale;
  zero_padding(out, width);
}

inline void add_scaled(const float* x, float factor, int width, float* out) {
  for (int k = 0; k < width; k += kLanes) {
    store(out + k, fma(load(x + k), splat(factor), load(out + k)));
  }
}

}  // namespace headstart::HEADSTART_ISA
