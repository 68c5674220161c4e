// Plain C: the tier that runs anywhere, and the definition of every vector operation.
#pragma once

// VECTOR_REGISTERS is how many whole vectors the registers hold.
enum { VECTOR_REGISTERS = 1, TILE_ROWS = 2 };
INLINE int tile_panels(int rows) { return (void)rows, 1; }

typedef struct {
  float lane[LANES];
} vf;
typedef struct {
  int32_t lane[LANES];
} vi;

#define LANEWISE(type, expression)                               \
  type result;                                                   \
  for (int i = 0; i < LANES; i++) result.lane[i] = (expression); \
  return result

INLINE vf vf_set(float x) { LANEWISE(vf, x); }
INLINE vf vf_load(const float *from) { LANEWISE(vf, from[i]); }
INLINE void vf_store(float *to, vf x) { memcpy(to, &x, sizeof x); }
INLINE vf vf_from_halves(const void *from) { LANEWISE(vf, from_half(((const uint16_t *)from)[i])); }
// Each lane holds two BF16. Takes the first (0) or the second (1).
INLINE vf vf_from_bf16(const void *pairs, int which) {
  LANEWISE(vf, from_bf16(((const uint16_t *)pairs)[2 * i + which]));
}
INLINE vf vf_add(vf a, vf b) { LANEWISE(vf, a.lane[i] + b.lane[i]); }
INLINE vf vf_sub(vf a, vf b) { LANEWISE(vf, a.lane[i] - b.lane[i]); }
INLINE vf vf_mul(vf a, vf b) { LANEWISE(vf, a.lane[i] * b.lane[i]); }
INLINE vf vf_div(vf a, vf b) { LANEWISE(vf, a.lane[i] / b.lane[i]); }
INLINE vf vf_abs(vf a) { LANEWISE(vf, fabsf(a.lane[i])); }
// a * b + c, rounded once.
INLINE vf vf_fma(vf a, vf b, vf c) { LANEWISE(vf, fmaf(a.lane[i], b.lane[i], c.lane[i])); }
// These two return `b` if either is NaN.
INLINE vf vf_max(vf a, vf b) { LANEWISE(vf, a.lane[i] > b.lane[i] ? a.lane[i] : b.lane[i]); }
INLINE vf vf_min(vf a, vf b) { LANEWISE(vf, a.lane[i] < b.lane[i] ? a.lane[i] : b.lane[i]); }

// Keeps the lanes from `begin` up to `end`, and puts `fill` in the rest.
INLINE vf vf_keep(vf x, int begin, int end, float fill) {
  LANEWISE(vf, i >= begin && i < end ? x.lane[i] : fill);
}

// Bit i is set where a >= b in lane i.
INLINE unsigned vf_at_least(vf a, vf b) {
  unsigned bits = 0;
  for (int i = 0; i < LANES; i++) bits |= (unsigned)(a.lane[i] >= b.lane[i]) << i;
  return bits;
}

// Both reductions fold the upper half onto the lower, four times.
INLINE float vf_sum(vf x) {
  for (int half = LANES / 2; half; half /= 2)
    for (int i = 0; i < half; i++) x.lane[i] += x.lane[i + half];
  return x.lane[0];
}

INLINE float vf_largest(vf x) {
  for (int half = LANES / 2; half; half /= 2)
    for (int i = 0; i < half; i++)
      x.lane[i] = x.lane[i] > x.lane[i + half] ? x.lane[i] : x.lane[i + half];
  return x.lane[0];
}

INLINE vi vi_zero(void) { LANEWISE(vi, 0); }
INLINE vi vi_load(const void *from) {
  vi x;
  memcpy(&x, from, sizeof x);
  return x;
}
INLINE vf vf_from_vi(vi x) { LANEWISE(vf, (float)x.lane[i]); }
// To the nearest integer, ties to even. What does not fit gives an unspecified value.
INLINE vi vi_round(vf x) { LANEWISE(vi, (int32_t)lrintf(x.lane[i])); }

// x * 2^n, by adding to the exponent field. The result must be a normal number.
INLINE vf vf_scale(vf x, vi n) {
  uint32_t bits[LANES];
  memcpy(bits, &x, sizeof x);
  for (int i = 0; i < LANES; i++) bits[i] += (uint32_t)n.lane[i] << 23;
  memcpy(&x, bits, sizeof x);
  return x;
}

// Each lane must fit in 16 bits.
INLINE void vi_store_int16(int16_t *to, vi x) {
  for (int i = 0; i < LANES; i++) to[i] = (int16_t)x.lane[i];
}

// Each lane of `pairs` holds two int16. Adds their dot product with a[0], a[1], modulo 2^32.
INLINE vi vi_dot2(vi sums, const int16_t *a, vi pairs) {
  LANEWISE(vi, (int32_t)((uint32_t)sums.lane[i] + (uint32_t)(a[0] * (int16_t)pairs.lane[i]) +
                         (uint32_t)(a[1] * (pairs.lane[i] >> 16))));
}

INLINE vf vf_from_int8(const void *from) { LANEWISE(vf, ((const int8_t *)from)[i]); }
INLINE vi vi_or(vi a, vi b) { LANEWISE(vi, a.lane[i] | b.lane[i]); }

// Shifts each lane right, or left if `shift` is negative, and masks it.
INLINE vi vi_field(vi x, int shift, uint32_t mask) {
  LANEWISE(
      vi,
      (int32_t)((shift < 0 ? (uint32_t)x.lane[i] << -shift : (uint32_t)x.lane[i] >> shift) & mask));
}

// Replaces each byte, which is below 16, with its entry in the table.
INLINE vi vi_lookup(const uint8_t table[16], vi x) {
  uint8_t bytes[VECTOR_BYTES];
  memcpy(bytes, &x, sizeof x);
  for (int i = 0; i < VECTOR_BYTES; i++) bytes[i] = table[bytes[i]];
  memcpy(&x, bytes, sizeof x);
  return x;
}

// A dot product of bytes, under way. Its total is the sum of (quant - zero) * a over up to eight
// quads, where `*correction` is -zero times the sum of all those `a`.
typedef vi dot4;

INLINE dot4 dot4_start(const int32_t *correction, int bits) {
  LANEWISE(vi, correction ? *correction : 0);
}

// Each lane of `quad` holds four unsigned quants of `bits` bits, and `index` counts from 0. With
// 8 bits zero is 128, and neither a[0] + a[1] nor a[2] + a[3] may exceed 128 in size.
INLINE dot4 dot4_add(dot4 sums, const int8_t *a, vi quad, int index, int bits) {
  LANEWISE(vi, sums.lane[i] + a[0] * (quad.lane[i] & 255) + a[1] * (quad.lane[i] >> 8 & 255) +
                   a[2] * (quad.lane[i] >> 16 & 255) + a[3] * (quad.lane[i] >> 24 & 255));
}

INLINE vi dot4_total(dot4 sums, int bits) { return sums; }
