// AVX2 with FMA: a vector is two registers.
#pragma once
#include <immintrin.h>

// 12 of the 16 registers hold sums.
enum { TILE_ROWS = 6 };
INLINE int tile_panels(int rows) { return rows == 1 ? 4 : rows <= 3 ? 2 : 1; }

typedef struct { __m256 low, high; } vf;
typedef struct { __m256i low, high; } vi;

#define BOTH(type, op, a, b) (type){op((a).low, (b).low), op((a).high, (b).high)}

INLINE vf vf_set(float x) { return (vf){_mm256_set1_ps(x), _mm256_set1_ps(x)}; }
INLINE vf vf_load(const float *from) { return (vf){_mm256_loadu_ps(from), _mm256_loadu_ps(from + 8)}; }
INLINE void vf_store(float *to, vf x) { _mm256_storeu_ps(to, x.low), _mm256_storeu_ps(to + 8, x.high); }
INLINE vf vf_add(vf a, vf b) { return BOTH(vf, _mm256_add_ps, a, b); }
INLINE vf vf_sub(vf a, vf b) { return BOTH(vf, _mm256_sub_ps, a, b); }
INLINE vf vf_mul(vf a, vf b) { return BOTH(vf, _mm256_mul_ps, a, b); }
INLINE vf vf_div(vf a, vf b) { return BOTH(vf, _mm256_div_ps, a, b); }
INLINE vf vf_abs(vf a) { return BOTH(vf, _mm256_andnot_ps, vf_set(-0.0f), a); }
INLINE vf vf_max(vf a, vf b) { return BOTH(vf, _mm256_max_ps, a, b); }
INLINE vf vf_min(vf a, vf b) { return BOTH(vf, _mm256_min_ps, a, b); }
INLINE vf vf_fma(vf a, vf b, vf c) {
  return (vf){_mm256_fmadd_ps(a.low, b.low, c.low), _mm256_fmadd_ps(a.high, b.high, c.high)};
}

INLINE __m256 keep_half(__m256 x, int begin, int end, float fill) {
  __m256i lane = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
  __m256i kept = _mm256_andnot_si256(_mm256_cmpgt_epi32(_mm256_set1_epi32(begin), lane),
                                     _mm256_cmpgt_epi32(_mm256_set1_epi32(end), lane));
  return _mm256_blendv_ps(_mm256_set1_ps(fill), x, _mm256_castsi256_ps(kept));
}

INLINE vf vf_keep(vf x, int begin, int end, float fill) {
  return (vf){keep_half(x.low, begin, end, fill), keep_half(x.high, begin - 8, end - 8, fill)};
}

INLINE unsigned vf_at_least(vf a, vf b) {
  return (unsigned)_mm256_movemask_ps(_mm256_cmp_ps(a.low, b.low, _CMP_GE_OQ)) |
         (unsigned)_mm256_movemask_ps(_mm256_cmp_ps(a.high, b.high, _CMP_GE_OQ)) << 8;
}

#define REDUCE(op, x)                                                                      \
  __m256 eight = _mm256_##op##_ps(x.low, x.high);                                          \
  __m128 four = _mm_##op##_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps(eight, 1)); \
  __m128 two = _mm_##op##_ps(four, _mm_movehl_ps(four, four));                             \
  return _mm_cvtss_f32(_mm_##op##_ss(two, _mm_movehdup_ps(two)))

INLINE float vf_sum(vf x) { REDUCE(add, x); }
INLINE float vf_largest(vf x) { REDUCE(max, x); }

INLINE vi vi_zero(void) { return (vi){_mm256_setzero_si256(), _mm256_setzero_si256()}; }
INLINE vi vi_load(const void *from) {
  return (vi){_mm256_loadu_si256(from), _mm256_loadu_si256((const __m256i *)from + 1)};
}
INLINE vf vf_from_vi(vi x) { return (vf){_mm256_cvtepi32_ps(x.low), _mm256_cvtepi32_ps(x.high)}; }
INLINE vi vi_round(vf x) { return (vi){_mm256_cvtps_epi32(x.low), _mm256_cvtps_epi32(x.high)}; }

INLINE __m256 scale_half(__m256 x, __m256i n) {
  return _mm256_castsi256_ps(_mm256_add_epi32(_mm256_castps_si256(x), _mm256_slli_epi32(n, 23)));
}
INLINE vf vf_scale(vf x, vi n) { return BOTH(vf, scale_half, x, n); }

INLINE void vi_store_int16(int16_t *to, vi x) {
  __m256i packed = _mm256_packs_epi32(x.low, x.high);  // interleaves the halves in fours
  _mm256_storeu_si256((__m256i *)to, _mm256_permute4x64_epi64(packed, 0xd8));
}

// Assembly, because a full tile leaves two free registers, and compilers spill the sums instead
// of reusing the one that held the broadcast.
INLINE vi vi_dot2(vi sums, const int16_t *a, vi pairs) {
  __m256i first, second;
  __asm__(
      "vbroadcastss %[a], %[second]\n\t"
      "vpmaddwd %[low], %[second], %[first]\n\t"
      "vpmaddwd %[high], %[second], %[second]\n\t"
      "vpaddd %[first], %[sum_low], %[sum_low]\n\t"
      "vpaddd %[second], %[sum_high], %[sum_high]"
      : [sum_low] "+x"(sums.low), [sum_high] "+x"(sums.high), [first] "=&x"(first),
        [second] "=&x"(second)
      : [a] "m"(*(const int16_t(*)[2])a), [low] "x"(pairs.low), [high] "x"(pairs.high));
  return sums;
}
