// Stands in for the compiler's header in the emulated build: SIMDe's x86 intrinsics in plain C++,
// and the few that older versions of it lack, made from narrower ones.
#pragma once

#define SIMDE_NO_NATIVE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx2.h>
#include <simde/x86/avx512/add.h>
#include <simde/x86/avx512/compress.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/madd.h>
#include <simde/x86/avx512/maddubs.h>
#include <simde/x86/avx512/max.h>
#include <simde/x86/avx512/mov_mask.h>
#include <simde/x86/avx512/packs.h>
#include <simde/x86/avx512/packus.h>
#include <simde/x86/avx512/permutexvar.h>
#include <simde/x86/avx512/shuffle.h>
#include <simde/x86/avx512/sqrt.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>

template <class Wide, class Narrow>
static Wide by_halves(simde__m256i x, Narrow (*widen)(simde__m128i)) {
  const Narrow halves[] = {widen(simde_mm256_extracti128_si256(x, 0)),
                           widen(simde_mm256_extracti128_si256(x, 1))};
  return __builtin_bit_cast(Wide, halves);
}

static inline simde__m128i low_bytes(simde__m512i x) {
  typedef int32_t Words __attribute__((vector_size(64)));
  typedef int8_t Bytes __attribute__((vector_size(16)));
  return (simde__m128i) __builtin_convertvector((Words)x, Bytes);
}

static inline simde__m512i widen_bytes(simde__m128i x) {
  typedef int32_t Words __attribute__((vector_size(64)));
  typedef int8_t Bytes __attribute__((vector_size(16)));
  return (simde__m512i) __builtin_convertvector((Bytes)x, Words);
}

static inline simde__m512i rounded_products(simde__m512i a, simde__m512i b) {
  typedef int16_t Shorts __attribute__((vector_size(64)));
  Shorts high;
  for (int i = 0; i < 32; ++i) high[i] = (((Shorts)a)[i] * ((Shorts)b)[i] + 0x4000) >> 15;
  return (simde__m512i)high;
}

#undef _mm512_mulhrs_epi16
#undef _mm512_cvtepi8_epi32
#undef _mm512_madd_epi16  // SIMDe 0.7 declares this alias with the wrong arguments
#undef _mm512_cvtph_ps
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi32_epi8
#undef _mm256_dpbusd_avx_epi32
#undef _mm512_dpwssd_epi32
#undef _mm256_dpwssd_avx_epi32
#define _mm512_dpwssd_epi32(sum, a, b) simde_mm512_add_epi32(sum, simde_mm512_madd_epi16(a, b))
#define _mm256_dpwssd_avx_epi32(sum, a, b) simde_mm256_add_epi32(sum, simde_mm256_madd_epi16(a, b))
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define _mm512_cvtph_ps(x) by_halves<simde__m512>(x, simde_mm256_cvtph_ps)
#define _mm512_cvtepu16_epi32(x) by_halves<simde__m512i>(x, simde_mm256_cvtepu16_epi32)
#define _mm512_mulhrs_epi16 rounded_products
#define _mm512_cvtepi8_epi32 widen_bytes
#define _mm512_cvtepi32_epi8 low_bytes
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
