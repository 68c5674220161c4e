// NEON with the dot product extension: a vector is four registers.
#pragma once
#include <arm_neon.h>

// 16 of the 32 registers hold sums.
enum { VECTOR_REGISTERS = 8, TILE_ROWS = 4 };
INLINE int tile_panels(int rows) { return rows == 1 ? 4 : rows == 2 ? 2 : 1; }

typedef struct {
  float32x4_t part[4];
} vf;
typedef struct {
  int32x4_t part[4];
} vi;

#define PARTWISE(type, expression)                                    \
  type result;                                                        \
  UNROLLED_FOR (int i = 0; i < 4; i++) result.part[i] = (expression); \
  return result

// NEON's own maximum treats NaN and the sign of zero otherwise than the reference does.
INLINE float32x4_t larger(float32x4_t a, float32x4_t b) { return vbslq_f32(vcgtq_f32(a, b), a, b); }
INLINE float32x4_t widen_halves(const uint16_t *from) {
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
}
INLINE int32x4_t lane_numbers(int part) {
  return vaddq_s32((int32x4_t){0, 1, 2, 3}, vdupq_n_s32(4 * part));
}

INLINE vf vf_set(float x) { PARTWISE(vf, vdupq_n_f32(x)); }
INLINE vf vf_load(const float *from) { PARTWISE(vf, vld1q_f32(from + 4 * i)); }
INLINE void vf_store(float *to, vf x) {
  UNROLLED_FOR (int i = 0; i < 4; i++) vst1q_f32(to + 4 * i, x.part[i]);
}
INLINE vf vf_from_halves(const void *from) {
  PARTWISE(vf, widen_halves((const uint16_t *)from + 4 * i));
}
INLINE vf vf_from_bf16(const void *pairs, int which) {
  PARTWISE(vf,
           vreinterpretq_f32_u32(vld1q_u32((const uint32_t *)pairs + 4 * i) >> 16 * which << 16));
}
INLINE vf vf_add(vf a, vf b) { PARTWISE(vf, vaddq_f32(a.part[i], b.part[i])); }
INLINE vf vf_sub(vf a, vf b) { PARTWISE(vf, vsubq_f32(a.part[i], b.part[i])); }
INLINE vf vf_mul(vf a, vf b) { PARTWISE(vf, vmulq_f32(a.part[i], b.part[i])); }
INLINE vf vf_div(vf a, vf b) { PARTWISE(vf, vdivq_f32(a.part[i], b.part[i])); }
INLINE vf vf_abs(vf a) { PARTWISE(vf, vabsq_f32(a.part[i])); }
INLINE vf vf_fma(vf a, vf b, vf c) { PARTWISE(vf, vfmaq_f32(c.part[i], a.part[i], b.part[i])); }
INLINE vf vf_max(vf a, vf b) { PARTWISE(vf, larger(a.part[i], b.part[i])); }
INLINE vf vf_min(vf a, vf b) {
  PARTWISE(vf, vbslq_f32(vcltq_f32(a.part[i], b.part[i]), a.part[i], b.part[i]));
}

INLINE vf vf_keep(vf x, int begin, int end, float fill) {
  PARTWISE(vf, vbslq_f32(vcgeq_s32(lane_numbers(i), vdupq_n_s32(begin)) &
                             vcltq_s32(lane_numbers(i), vdupq_n_s32(end)),
                         x.part[i], vdupq_n_f32(fill)));
}

INLINE unsigned vf_at_least(vf a, vf b) {
  uint32x4_t bits = vdupq_n_u32(0);
  UNROLLED_FOR (int i = 0; i < 4; i++)
    bits |= vcgeq_f32(a.part[i], b.part[i]) & vshlq_u32(vdupq_n_u32(1), lane_numbers(i));
  return vaddvq_u32(bits);
}

#define REDUCE(op, x)                                                        \
  float32x4_t four = op(op(x.part[0], x.part[2]), op(x.part[1], x.part[3])); \
  float32x4_t two = op(four, vextq_f32(four, four, 2));                      \
  return vgetq_lane_f32(op(two, vextq_f32(two, two, 1)), 0)

INLINE float vf_sum(vf x) { REDUCE(vaddq_f32, x); }
INLINE float vf_largest(vf x) { REDUCE(larger, x); }

INLINE vi vi_zero(void) { PARTWISE(vi, vdupq_n_s32(0)); }
INLINE vi vi_load(const void *from) { PARTWISE(vi, vld1q_s32((const int32_t *)from + 4 * i)); }
INLINE vf vf_from_vi(vi x) { PARTWISE(vf, vcvtq_f32_s32(x.part[i])); }
INLINE vi vi_round(vf x) { PARTWISE(vi, vcvtnq_s32_f32(x.part[i])); }

INLINE vf vf_scale(vf x, vi n) {
  PARTWISE(vf, vreinterpretq_f32_u32(vreinterpretq_u32_f32(x.part[i]) +
                                     (vreinterpretq_u32_s32(n.part[i]) << 23)));
}

INLINE void vi_store_int16(int16_t *to, vi x) {
  UNROLLED_FOR (int i = 0; i < 4; i++) vst1_s16(to + 4 * i, vmovn_s32(x.part[i]));
}

INLINE vi vi_dot2(vi sums, const int16_t *a, vi pairs) {
  PARTWISE(vi, vmlal_n_s16(vmlal_n_s16(sums.part[i], vmovn_s32(pairs.part[i]), a[0]),
                           vshrn_n_s32(pairs.part[i], 16), a[1]));
}

INLINE vf vf_from_int8(const void *from) {
  int8x16_t bytes = vld1q_s8(from);
  int16x8_t halves[2] = {vmovl_s8(vget_low_s8(bytes)), vmovl_high_s8(bytes)};
  PARTWISE(vf, vcvtq_f32_s32(i % 2 ? vmovl_high_s16(halves[i / 2])
                                   : vmovl_s16(vget_low_s16(halves[i / 2]))));
}

INLINE vi vi_or(vi a, vi b) { PARTWISE(vi, vorrq_s32(a.part[i], b.part[i])); }
INLINE vi vi_field(vi x, int shift, uint32_t mask) {
  PARTWISE(vi, vreinterpretq_s32_u32(
                   vshlq_u32(vreinterpretq_u32_s32(x.part[i]), vdupq_n_s32(-shift)) & mask));
}

INLINE vi vi_lookup(const uint8_t table[16], vi x) {
  PARTWISE(vi, vreinterpretq_s32_u8(vqtbl1q_u8(vld1q_u8(table), vreinterpretq_u8_s32(x.part[i]))));
}

// sdot takes signed bytes. Only 8-bit quants need a change for that, which also takes off their
// zero.
typedef vi dot4;

INLINE dot4 dot4_start(const int32_t *correction, int bits) {
  PARTWISE(vi, vdupq_n_s32(correction && bits < 8 ? *correction : 0));
}

INLINE dot4 dot4_add(dot4 sums, const int8_t *a, vi quad, int index, int bits) {
  int8x16_t four = vreinterpretq_s8_s32(vld1q_dup_s32((const int32_t *)a)),
            flip = vdupq_n_s8(bits == 8 ? -128 : 0);
  PARTWISE(vi, vdotq_s32(sums.part[i], vreinterpretq_s8_s32(quad.part[i]) ^ flip, four));
}

INLINE vi dot4_total(dot4 sums, int bits) { return sums; }
