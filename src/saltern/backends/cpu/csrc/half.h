// Conversions of single 16-bit floats. Rounding is to the nearest, ties to even.
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

static inline float float_of_bits(uint32_t bits) {
  float x;
  memcpy(&x, &bits, sizeof x);
  return x;
}
static inline uint32_t bits_of_float(float x) {
  uint32_t bits;
  memcpy(&bits, &x, sizeof bits);
  return bits;
}

static inline float from_bf16(uint16_t bits) { return float_of_bits((uint32_t)bits << 16); }

static inline uint16_t to_bf16(float x) {
  uint32_t bits = bits_of_float(x);
  return x != x ? 0x7fc0 : (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

static inline float from_half(uint16_t bits) {
  uint32_t rest = bits & 0x7fffu;
  float size = rest < 0x400 ? (float)rest * 0x1p-24f  // subnormal
                            : float_of_bits((rest << 13) + ((rest < 0x7c00 ? 112u : 224u) << 23));
  return bits >> 15 ? -size : size;
}

// For numbers only. One that is too large becomes the largest float16.
static inline uint16_t to_half(float x) {
  float size = fminf(fabsf(x), 65504.0f);
  uint32_t bits = bits_of_float(size), sign = bits_of_float(x) >> 31 << 15;
  if (size < 0x1p-14f) return (uint16_t)(sign | (uint32_t)lrintf(size * 0x1p24f));
  return (uint16_t)(sign | (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13);
}
