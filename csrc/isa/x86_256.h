// What the 256-bit x86 instruction sets share.
#pragma once

#include <immintrin.h>

#define HEADSTART_LANES 8
#include "isa/vectors.h"

namespace headstart::HEADSTART_ISA {

// 12 sums, 2 weight vectors, a broadcast and a product fill the 16 registers.
constexpr int kTileRows = 6, kTileVecs = 2;

ALWAYS_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
ALWAYS_INLINE Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
ALWAYS_INLINE Vec sqrt(Vec a) { return _mm256_sqrt_ps(a); }
ALWAYS_INLINE Vec widen_fp16(LaneHalves h) { return _mm256_cvtph_ps((__m128i)h); }
ALWAYS_INLINE Bits zero_extend(LaneHalves h) { return (Bits)_mm256_cvtepu16_epi32((__m128i)h); }
ALWAYS_INLINE Ints sign_extend(LaneBytes b) {
  return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128((int64_t)b));
}
// Bit i is set if lane i is negative.
ALWAYS_INLINE uint32_t sign_bits(Ints x) { return _mm256_movemask_ps((__m256)x); }

// Moves the lanes whose bits are set to the front, in order.
ALWAYS_INLINE Ints pack(Ints x, uint32_t lanes) {
  static constexpr struct Orders {
    uint64_t of[256] = {};
    constexpr Orders() {
      for (unsigned set = 1; set < 256; ++set)
        of[set] = of[set & (set - 1)] << 8 | __builtin_ctz(set);
    }
  } kOrders;
  const Ints order = sign_extend((LaneBytes)kOrders.of[lanes]);
  return (Ints)_mm256_permutevar8x32_epi32((__m256i)x, (__m256i)order);
}

// a * b / 2^15, rounded to the nearest, for numbers below 2^15.
ALWAYS_INLINE Shorts multiply_fractions(Shorts a, Shorts b) {
  return (Shorts)_mm256_mulhrs_epi16((__m256i)a, (__m256i)b);
}

// Each byte of `indices` is below 16, and `table` repeats those 16 bytes.
ALWAYS_INLINE Bits look_up_bytes(Bits table, Bits indices) {
  return (Bits)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices);
}

// Stores 32 lanes as bytes. Every lane must fit in a `Byte`. If that is unsigned, a lane's upper
// half may also be negative, and is ignored.
template <class Byte>
ALWAYS_INLINE void store_bytes(Byte* out, const Ints* v) {
  const __m256i a = (__m256i)v[0], b = (__m256i)v[1], c = (__m256i)v[2], d = (__m256i)v[3];
  const __m256i bytes =
      Byte(-1) < 0 ? _mm256_packs_epi16(_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d))
                   : _mm256_packus_epi16(_mm256_packus_epi16(a, b), _mm256_packus_epi16(c, d));
  // Packing works within each 128-bit half.
  const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
  _mm256_storeu_si256((__m256i*)out, _mm256_permutevar8x32_epi32(bytes, order));
}

}  // namespace headstart::HEADSTART_ISA
