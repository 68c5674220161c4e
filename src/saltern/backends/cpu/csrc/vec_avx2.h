// AVX2 with FMA and F16C: a vector is two registers.
#pragma once
#include <immintrin.h>

// 12 of the 16 registers hold sums.
enum { VECTOR_REGISTERS = 8, TILE_ROWS = 6 };
INLINE int tile_panels(int rows) { return rows == 1 ? 4 : rows <= 3 ? 2 : 1; }

typedef struct {
  __m256 low, high;
} vf;
typedef struct {
  __m256i low, high;
} vi;

#define BOTH(type, op, a, b) \
  (type) { op((a).low, (b).low), op((a).high, (b).high) }

INLINE vf vf_set(float x) { return (vf){_mm256_set1_ps(x), _mm256_set1_ps(x)}; }
INLINE vf vf_load(const float *from) {
  return (vf){_mm256_loadu_ps(from), _mm256_loadu_ps(from + 8)};
}
INLINE void vf_store(float *to, vf x) {
  _mm256_storeu_ps(to, x.low), _mm256_storeu_ps(to + 8, x.high);
}
INLINE vf vf_from_halves(const void *from) {
  return (vf){_mm256_cvtph_ps(_mm_loadu_si128(from)),
              _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)from + 1))};
}
INLINE __m256 bf16_half(const __m256i *pairs, int which) {
  __m256i x = _mm256_loadu_si256(pairs);
  return _mm256_castsi256_ps(which ? _mm256_blend_epi16(_mm256_setzero_si256(), x, 0xaa)
                                   : _mm256_slli_epi32(x, 16));
}
INLINE vf vf_from_bf16(const void *pairs, int which) {
  return (vf){bf16_half(pairs, which), bf16_half((const __m256i *)pairs + 1, which)};
}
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

#define REDUCE(op, x)                                                                          \
  __m256 eight = _mm256_##op##_ps(x.low, x.high);                                              \
  __m128 four = _mm_##op##_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps(eight, 1)); \
  __m128 two = _mm_##op##_ps(four, _mm_movehl_ps(four, four));                                 \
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
      : [a] "m"(*(const int16_t (*)[2])a), [low] "x"(pairs.low), [high] "x"(pairs.high));
  return sums;
}

INLINE __m256 int8_half(const void *from) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(from)));
}
INLINE vf vf_from_int8(const void *from) {
  return (vf){int8_half(from), int8_half((const char *)from + 8)};
}
INLINE vi vi_or(vi a, vi b) { return BOTH(vi, _mm256_or_si256, a, b); }

INLINE __m256i field_half(__m256i x, int shift, uint32_t mask) {
  x = shift < 0 ? _mm256_slli_epi32(x, -shift) : _mm256_srli_epi32(x, shift);
  return _mm256_and_si256(x, _mm256_set1_epi32((int)mask));
}
INLINE vi vi_field(vi x, int shift, uint32_t mask) {
  return (vi){field_half(x.low, shift, mask), field_half(x.high, shift, mask)};
}

INLINE vi vi_lookup(const uint8_t table[16], vi x) {
  const __m256i entries = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)table));
  return (vi){_mm256_shuffle_epi8(entries, x.low), _mm256_shuffle_epi8(entries, x.high)};
}

typedef struct {
  vi narrow, wide;  // int16 and int32
  const int32_t *correction;
} dot4;

INLINE dot4 dot4_start(const int32_t *correction, int bits) {
  return (dot4){vi_zero(), vi_zero(), correction};
}

// The empty assembly stops compilers from regrouping a tile's sums, which spills them.
INLINE vi pinned(vi x) {
  __asm__ volatile("" : "+x"(x.low), "+x"(x.high));
  return x;
}

INLINE vi widened(vi wide, vi narrow) {
  vi ones = {_mm256_set1_epi16(1), _mm256_set1_epi16(1)},
     sums = BOTH(vi, _mm256_madd_epi16, narrow, ones);
  return BOTH(vi, _mm256_add_epi32, wide, sums);
}

INLINE vi broadcast_word(const void *from) {
  __m256i word;  // unlike vpbroadcastd, this takes no vector unit on AMD
  __asm__("vbroadcastss %1, %0" : "=x"(word) : "m"(*(const char (*)[4])from));
  return (vi){word, word};
}

INLINE dot4 dot4_add(dot4 sums, const int8_t *a, vi quad, int index, int bits) {
  const int chain = NARROW_CHAIN(bits);
  vi four = broadcast_word(a), products = BOTH(vi, _mm256_maddubs_epi16, quad, four);
  sums.narrow = index % chain ? BOTH(vi, _mm256_add_epi16, sums.narrow, products) : products;
  if (chain < 8 && (index + 1) % chain == 0)
    sums.wide = pinned(widened(sums.wide, sums.narrow));
  else
    sums.narrow = pinned(sums.narrow);
  return sums;
}

INLINE vi dot4_total(dot4 sums, int bits) {
  vi total = NARROW_CHAIN(bits) < 8 ? sums.wide : widened(vi_zero(), sums.narrow);
  if (!sums.correction) return total;
  vi correction = broadcast_word(sums.correction);
  return BOTH(vi, _mm256_add_epi32, total, correction);
}
