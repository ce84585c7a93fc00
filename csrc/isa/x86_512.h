// What the AVX-512 instruction sets share.
#pragma once

#include <immintrin.h>

#define HEADSTART_LANES 16
#include "isa/vectors.h"

namespace headstart::HEADSTART_ISA {

// 24 sums and 4 weight vectors in 32 registers: ten loads feed 24 multiplications.
constexpr int kTileRows = 6, kTileVecs = 4;

ALWAYS_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
ALWAYS_INLINE Vec max(Vec a, Vec b) { return _mm512_max_ps(a, b); }
ALWAYS_INLINE Vec sqrt(Vec a) { return _mm512_sqrt_ps(a); }
ALWAYS_INLINE Vec widen_fp16(LaneHalves h) { return _mm512_cvtph_ps((__m256i)h); }
ALWAYS_INLINE Bits zero_extend(LaneHalves h) { return (Bits)_mm512_cvtepu16_epi32((__m256i)h); }
ALWAYS_INLINE Ints sign_extend(LaneBytes b) { return (Ints)_mm512_cvtepi8_epi32((__m128i)b); }
ALWAYS_INLINE uint32_t sign_bits(Ints x) { return _mm512_movepi32_mask((__m512i)x); }
ALWAYS_INLINE Ints pack(Ints x, uint32_t lanes) {
  return (Ints)_mm512_maskz_compress_epi32(lanes, (__m512i)x);
}

ALWAYS_INLINE Shorts multiply_fractions(Shorts a, Shorts b) {
  return (Shorts)_mm512_mulhrs_epi16((__m512i)a, (__m512i)b);
}

ALWAYS_INLINE Bits look_up_bytes(Bits table, Bits indices) {
  return (Bits)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices);
}

// As in x86_256.h, for 32 lanes or for 64, which take no more instructions.
template <class Byte, int Vecs>
ALWAYS_INLINE void store_bytes(Byte* out, const Ints (&v)[Vecs]) {
  if constexpr (Vecs == 2) {
    _mm_storeu_si128((__m128i*)out, _mm512_cvtepi32_epi8((__m512i)v[0]));
    _mm_storeu_si128((__m128i*)out + 1, _mm512_cvtepi32_epi8((__m512i)v[1]));
  } else {
    static_assert(Vecs == 4);
    const __m512i a = (__m512i)v[0], b = (__m512i)v[1], c = (__m512i)v[2], d = (__m512i)v[3];
    const __m512i bytes =
        Byte(-1) < 0 ? _mm512_packs_epi16(_mm512_packs_epi32(a, b), _mm512_packs_epi32(c, d))
                     : _mm512_packus_epi16(_mm512_packus_epi16(a, b), _mm512_packus_epi16(c, d));
    const Ints order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    const __m512i ordered = _mm512_permutexvar_epi32((__m512i)order, bytes);
    __builtin_memcpy(out, &ordered, sizeof ordered);
  }
}

}  // namespace headstart::HEADSTART_ISA
