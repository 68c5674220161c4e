// A vector is 16 lanes on every tier, whatever the registers hold, and every operation rounds as
// IEEE 754 says. So one kernel source gives the same bits on all of them.
//
// vec_scalar.h is the reference, and documents each operation. A tier's header also picks its
// register tile: up to TILE_ROWS rows by `tile_panels(rows)` vectors of columns.
#pragma once
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "half.h"

#if defined(EMULATE_AVX512) && defined(TIER_AVX512)  // unrolled, it takes far too long to compile
#define INLINE static __attribute__((noinline, unused))
#define UNROLLED_FOR for
#elif defined(TIER_AVX512) || defined(TIER_AVX2) || defined(TIER_NEON)
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED_FOR _Pragma("GCC unroll 16") for
#else  // plain C has no register tiles to gain by it, and would take minutes to compile
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED_FOR _Pragma("GCC unroll 1") for
#endif

#define ROLLED_FOR _Pragma("GCC unroll 1") for

// How many results of vpmaddubsw fit in an int16, for quants of so many bits.
#define NARROW_CHAIN(bits) ((bits) <= 6 ? 8 >> ((bits) - 4) : 1)

enum { LANES = 16, VECTOR_BYTES = 64, MAX_TILE_PANELS = 4 };

#if defined(TIER_AVX512)
#include "vec_avx512.h"
#elif defined(TIER_AVX2)
#include "vec_avx2.h"
#elif defined(TIER_NEON)
#include "vec_neon.h"
#else
#include "vec_scalar.h"
#endif

INLINE int min_int(int a, int b) { return a < b ? a : b; }
INLINE int max_int(int a, int b) { return a > b ? a : b; }
INLINE int divide_up(int value, int unit) { return (value + unit - 1) / unit; }
INLINE int round_up(int value, int unit) { return divide_up(value, unit) * unit; }

INLINE vf vf_zero(void) { return vf_set(0.0f); }

// Loads the vector at `values + at`, with `fill` in the lanes from `count` on. The buffer must
// reach to the end of that vector.
INLINE vf vf_load_below(const float *values, int at, int count, float fill) {
  vf x = vf_load(values + at);
  return at + LANES <= count ? x : vf_keep(x, 0, count - at, fill);
}
