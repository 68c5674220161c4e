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

// x * sigmoid(gate)
INLINE vf vf_gated(vf x, vf gate) {
  vf exponent = vf_min(vf_set(EXP2_LIMIT), vf_mul(gate, vf_set(-LOG2_E)));
  return vf_div(x, vf_add(vf_set(1.0f), vf_exp2(exponent)));
}

INLINE vf vf_silu(vf x) { return vf_gated(x, x); }
INLINE vf vf_relu(vf x) { return vf_max(vf_zero(), x); }

// Adding x - x keeps a NaN, which the sigmoid would lose.
INLINE vf vf_tanh(vf x) {
  return vf_add(vf_gated(vf_set(2.0f), vf_add(x, x)), vf_sub(vf_sub(x, x), vf_set(1.0f)));
}

INLINE vf vf_soft_cap(vf x, float cap) {
  return vf_mul(vf_tanh(vf_mul(x, vf_set(1 / cap))), vf_set(cap));
}

// The normal distribution's tail is half a polynomial to the power of -16, to 1.5e-7 (Abramowitz
// and Stegun, 26.2.19). That takes a third fewer instructions than a form with exp.
INLINE vf vf_gelu(vf x) {
  const vf size = vf_abs(x);
  vf y = vf_fma(vf_set(5.3830e-6f), size, vf_set(4.88906e-5f));
  y = vf_fma(y, size, vf_set(3.80036e-5f));
  y = vf_fma(y, size, vf_set(3.2776263e-3f));
  y = vf_fma(y, size, vf_set(2.11410061e-2f));
  y = vf_fma(y, size, vf_set(4.98673470e-2f));
  y = vf_fma(y, size, vf_set(1.0f));
  UNROLLED_FOR (int i = 0; i < 4; i++) y = vf_mul(y, y);
  return vf_fma(vf_div(size, y), vf_set(-0.5f), vf_relu(x));
}

// x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 x^3)))
INLINE vf vf_gelu_tanh(vf x) {
  return vf_gated(x, vf_mul(x, vf_fma(vf_mul(x, x), vf_set(7.13548163e-2f), vf_set(1.59576912f))));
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
