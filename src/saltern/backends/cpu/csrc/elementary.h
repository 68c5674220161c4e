// Our own exp, log, sin and cos. The C library's differ between versions and between CPUs.
#pragma once
#include "vector.h"

#define LOG2_E 1.44269504088896341f
#define LN_2 0.693147180559945309
#define EXP2_LIMIT 64.0f

// 2^x for x in [-EXP2_LIMIT, EXP2_LIMIT], to 2e-7. Below that range it stays at the limit's
// value, which is as good as zero and keeps products clear of slow subnormal numbers.
INLINE vf vf_exp2(vf x) {
  x = vf_max(vf_set(-EXP2_LIMIT), x);
  vi whole = vi_round(x);
  vf fraction = vf_sub(x, vf_from_vi(whole));
  vf y = vf_fma(vf_set(1.32647273e-3f), fraction, vf_set(9.67151265e-3f));
  y = vf_fma(y, fraction, vf_set(5.55073374e-2f));
  y = vf_fma(y, fraction, vf_set(2.40222421e-1f));
  y = vf_fma(y, fraction, vf_set(6.93146978e-1f));
  return vf_scale(vf_fma(y, fraction, vf_set(1.0f)), whole);
}

INLINE vf vf_silu(vf x) {
  vf exponent = vf_min(vf_set(EXP2_LIMIT), vf_mul(x, vf_set(-LOG2_E)));
  return vf_div(x, vf_add(vf_set(1.0f), vf_exp2(exponent)));
}

// The natural logarithm of a positive, finite x, from the series for atanh.
static inline double natural_log(double x) {
  int exponent;
  double mantissa = frexp(x, &exponent);
  if (mantissa < 0.7071067811865476) mantissa *= 2, exponent--;
  double z = (mantissa - 1) / (mantissa + 1), series = 0;
  for (int n = 19; n >= 1; n -= 2) series = series * (z * z) + 1.0 / n;
  return 2 * z * series + exponent * LN_2;
}

// For angles from 0 to about 1e8, from Taylor's series around the nearest quarter turn.
static inline void sine_cosine(double angle, float *sine, float *cosine) {
  const double quarter_turn = 1.5707963267948966;
  int64_t quarters = (int64_t)(angle / quarter_turn + 0.5);
  double x = angle - (double)quarters * quarter_turn, s = 1, c = 1;
  UNROLLED_FOR (int n = 12; n >= 2; n -= 2) {
    s = 1 - s * (x * x) * (1.0 / (n * (n + 1)));
    c = 1 - c * (x * x) * (1.0 / (n * (n - 1)));
  }
  s *= x;
  const double turned[4] = {s, c, -s, -c};
  *sine = (float)turned[quarters & 3];
  *cosine = (float)turned[(quarters + 1) & 3];
}
