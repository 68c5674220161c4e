// AVX-512 (F, BW, DQ, VL), with VNNI and BF16 where the tier has them.
#pragma once
#ifdef EMULATE_AVX512  // lets a CPU without these instructions check their results
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#define __mmask16 simde__mmask16
#else
#include <immintrin.h>
#endif

// 24 of the 32 registers hold sums.
enum { VECTOR_REGISTERS = 32, TILE_ROWS = 12 };
INLINE int tile_panels(int rows) { return rows <= 6 ? 4 : 2; }

typedef __m512 vf;
typedef __m512i vi;

INLINE vf vf_set(float x) { return _mm512_set1_ps(x); }
INLINE vf vf_load(const float *from) { return _mm512_loadu_ps(from); }
INLINE void vf_store(float *to, vf x) { _mm512_storeu_ps(to, x); }
INLINE vf vf_from_halves(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }
INLINE vf vf_from_bf16(const void *pairs, int which) {
  vi x = _mm512_loadu_si512(pairs);
  return _mm512_castsi512_ps(which ? _mm512_and_si512(x, _mm512_set1_epi32(-65536))
                                   : _mm512_slli_epi32(x, 16));
}
INLINE vf vf_add(vf a, vf b) { return _mm512_add_ps(a, b); }
INLINE vf vf_sub(vf a, vf b) { return _mm512_sub_ps(a, b); }
INLINE vf vf_mul(vf a, vf b) { return _mm512_mul_ps(a, b); }
INLINE vf vf_div(vf a, vf b) { return _mm512_div_ps(a, b); }
INLINE vf vf_abs(vf a) { return _mm512_abs_ps(a); }
INLINE vf vf_max(vf a, vf b) { return _mm512_max_ps(a, b); }
INLINE vf vf_min(vf a, vf b) { return _mm512_min_ps(a, b); }
INLINE vf vf_fma(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }

INLINE unsigned lanes_below(int end) {
  return end <= 0 ? 0 : end >= LANES ? 0xffff : (1u << end) - 1;
}
INLINE vf vf_keep(vf x, int begin, int end, float fill) {
  return _mm512_mask_mov_ps(vf_set(fill), (__mmask16)(lanes_below(end) & ~lanes_below(begin)), x);
}

INLINE unsigned vf_at_least(vf a, vf b) { return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ); }

#define REDUCE(op, x)                                                                          \
  __m256 eight = _mm256_##op##_ps(_mm512_castps512_ps256(x), _mm512_extractf32x8_ps(x, 1));    \
  __m128 four = _mm_##op##_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps(eight, 1)); \
  __m128 two = _mm_##op##_ps(four, _mm_movehl_ps(four, four));                                 \
  return _mm_cvtss_f32(_mm_##op##_ss(two, _mm_movehdup_ps(two)))

INLINE float vf_sum(vf x) { REDUCE(add, x); }
INLINE float vf_largest(vf x) { REDUCE(max, x); }

INLINE vi vi_zero(void) { return _mm512_setzero_si512(); }
INLINE vi vi_load(const void *from) { return _mm512_loadu_si512(from); }
INLINE vf vf_from_vi(vi x) {
#ifndef EMULATE_AVX512
  __asm__("" : "+v"(x));  // without it, GCC keeps each sum in two registers throughout its loop
#endif
  return _mm512_cvtepi32_ps(x);
}
INLINE vi vi_round(vf x) { return _mm512_cvtps_epi32(x); }

INLINE vf vf_scale(vf x, vi n) {
  return _mm512_castsi512_ps(_mm512_add_epi32(_mm512_castps_si512(x), _mm512_slli_epi32(n, 23)));
}

INLINE void vi_store_int16(int16_t *to, vi x) {
  _mm256_storeu_si256((__m256i *)to, _mm512_cvtsepi32_epi16(x));
}

INLINE vi broadcast_word(const void *from) {
  int32_t word;
  memcpy(&word, from, sizeof word);
  return _mm512_set1_epi32(word);
}

// Assembly, because with the intrinsics GCC copies every sum to another register and back.
#ifdef EMULATE_AVX512
#define VNNI_DOT(name, sums, a, b) sums = _mm512_##name##_epi32(sums, a, b)
#else
#define VNNI_DOT(name, sums, a, b) __asm__("vp" #name " %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b))
#endif

INLINE vi vi_dot_pairs(vi sums, vi a, vi b) {
#ifdef TIER_VNNI
  VNNI_DOT(dpwssd, sums, a, b);
  return sums;
#else
  return _mm512_add_epi32(sums, _mm512_madd_epi16(a, b));
#endif
}

INLINE vi vi_dot2(vi sums, const int16_t *a, vi pairs) {
  return vi_dot_pairs(sums, broadcast_word(a), pairs);
}

#ifdef TIER_BF16
// As vi_dot2, on BF16 pairs. The instruction has a rounding of its own, so no other tier has it.
INLINE vf vf_dot2_bf16(vf sums, const int16_t *a, vi pairs) {
  return _mm512_dpbf16_ps(sums, (__m512bh)broadcast_word(a), (__m512bh)pairs);
}
#endif

INLINE vf vf_from_int8(const void *from) {
  __m128i bytes = _mm_loadu_si128(from);
  vi low = _mm512_castsi256_si512(_mm256_cvtepi8_epi32(bytes));
  return vf_from_vi(_mm512_inserti64x4(low, _mm256_cvtepi8_epi32(_mm_srli_si128(bytes, 8)), 1));
}

INLINE vi vi_or(vi a, vi b) { return _mm512_or_si512(a, b); }
INLINE vi vi_field(vi x, int shift, uint32_t mask) {
  x = shift < 0 ? _mm512_slli_epi32(x, (unsigned)-shift) : _mm512_srli_epi32(x, (unsigned)shift);
  return _mm512_and_si512(x, _mm512_set1_epi32((int)mask));
}

INLINE vi vi_lookup(const uint8_t table[16], vi x) {
  return _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)table)), x);
}

typedef struct {
  vi narrow, wide;
} dot4;  // int16, unused with VNNI, and int32

INLINE dot4 dot4_start(const int32_t *correction, int bits) {
  return (dot4){vi_zero(), correction ? broadcast_word(correction) : vi_zero()};
}

INLINE dot4 dot4_add(dot4 sums, const int8_t *a, vi quad, int index, int bits) {
#ifdef TIER_VNNI
  VNNI_DOT(dpbusd, sums.wide, quad, broadcast_word(a));
#else
  const int chain = NARROW_CHAIN(bits);
  vi products = _mm512_maddubs_epi16(quad, broadcast_word(a));
  sums.narrow = index % chain ? _mm512_add_epi16(sums.narrow, products) : products;
  if ((index + 1) % chain == 0)
    sums.wide = _mm512_add_epi32(sums.wide, _mm512_madd_epi16(sums.narrow, _mm512_set1_epi16(1)));
#endif
  return sums;
}

INLINE vi dot4_total(dot4 sums, int bits) { return sums.wide; }
