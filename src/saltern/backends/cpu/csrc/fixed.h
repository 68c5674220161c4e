// 16-bit fixed point, the arithmetic of matrix products and of attention.
//
// An int16 dot instruction does twice the multiplications of a float32 one, and integer sums are
// exact in any order. Both operands of a dot product are scaled to a Euclidean norm of at most
// sqrt(2^31), so by Cauchy-Schwarz its sum fits in an int32. Over 256 values that leaves a
// rounding error near 1e-4 of a typical value: half of float16's, and a sixteenth of BF16's.
#pragma once
#include "vector.h"

enum {
  GROUP = 256,                // the most values in one integer sum
  PAIR_BYTES = VECTOR_BYTES,  // two values for each of 16 columns
};

#define FIXED_NORM 46300.0f  // rounding adds at most sqrt(GROUP) / 2, and 46340^2 < 2^31
#define FIXED_LARGEST 32767.0f
#define PRODUCT_LARGEST 16383.0f  // so that product_winograd.c can add two
#define NEGLIGIBLE 1e-15f         // squares of smaller values may underflow, and hide from the norm

// The value of one integer step for `count` values, at most GROUP. It is not finite if they are
// not.
INLINE float fixed_step(const float *values, int count, float most_steps) {
  vf squares = vf_zero(), largest = vf_set(NEGLIGIBLE);
  for (int i = 0; i < count; i += LANES) {
    vf x = vf_load_below(values, i, count, 0);
    squares = vf_fma(x, x, squares);
    largest = vf_max(vf_abs(x), largest);
  }
  float by_norm = sqrtf(vf_sum(squares)) * (1 / FIXED_NORM);
  float by_largest = vf_largest(largest) * (1 / most_steps);
  return by_largest > by_norm ? by_largest : by_norm;
}

// Writes `count` values as multiples of `step`, then zeros up to `padded_count`.
INLINE void to_fixed(const float *values, int count, float step, int16_t *out, int padded_count) {
  vf scale = vf_set(1 / step);
  for (int i = 0; i < padded_count; i += LANES)
    vi_store_int16(out + i, vi_round(vf_mul(vf_load_below(values, i, count, 0), scale)));
}

// sums[r][p] += a[r][2 * pair ..] . columns[p][pair], for one pair. `rows` and `panels` must be
// constants, so that the sums stay in registers.
INLINE void dot_pair(int rows, int panels, vi sums[TILE_ROWS][MAX_TILE_PANELS], const int16_t *a,
                     int a_stride, const char *const columns[], int pair) {
  // Where the registers allow, every panel's pair is held, and a row is loaded once for them all.
  const int held = rows * panels + panels < VECTOR_REGISTERS ? panels : 1;
  UNROLLED_FOR (int first = 0; first < panels; first += held) {
    vi pairs[MAX_TILE_PANELS];
    UNROLLED_FOR (int p = 0; p < held; p++)
      pairs[p] = vi_load(columns[first + p] + (size_t)pair * PAIR_BYTES);
    UNROLLED_FOR (int r = 0; r < rows; r++)
      UNROLLED_FOR (int p = 0; p < held; p++)
        sums[r][first + p] =
            vi_dot2(sums[r][first + p], a + r * a_stride + 2 * (size_t)pair, pairs[p]);
  }
}

#define EACH_CELL(rows, panels)           \
  UNROLLED_FOR (int r = 0; r < rows; r++) \
    UNROLLED_FOR (int p = 0; p < panels; p++)

// Runs `CALL(rows)` with `rows`, from 1 to TILE_ROWS, as a constant.
#define ROWS_CASE(CALL, n)          \
  case n:                           \
    if (n <= TILE_ROWS) {           \
      CALL(n <= TILE_ROWS ? n : 1); \
    }                               \
    break;
#define WITH_CONSTANT_ROWS(rows, CALL) \
  switch (rows) {                      \
    ROWS_CASE(CALL, 1)                 \
    ROWS_CASE(CALL, 2)                 \
    ROWS_CASE(CALL, 3)                 \
    ROWS_CASE(CALL, 4)                 \
    ROWS_CASE(CALL, 5)                 \
    ROWS_CASE(CALL, 6)                 \
    ROWS_CASE(CALL, 7)                 \
    ROWS_CASE(CALL, 8)                 \
    ROWS_CASE(CALL, 9)                 \
    ROWS_CASE(CALL, 10)                \
    ROWS_CASE(CALL, 11)                \
    ROWS_CASE(CALL, 12)                \
  }
