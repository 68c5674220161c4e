// What the tiles for 16-bit and 32-bit weights share.
#pragma once
#include "product.h"

enum { TURN_LINES = 4 };  // of each panel, between two rounds of prefetching

// One group of inputs, for a few rows.
struct tile {
  const char *weights[STRIP_PANELS];
  const char *operand;
  const float *steps;
  float *sums;
  int lines;  // in each panel
  // The next group is fetched at an even pace while this one is used, by all its tiles in turn.
  size_t ahead, ahead_step;
  const int32_t *row_terms;  // these two are for Winograd's tiles
  const vi *column_terms;
};

// Keeps pace with one turn of a tile. A tile as wide as the strip and one row high reads four
// streams without pause, which the hardware follows better by itself.
INLINE void fetch_ahead(int rows, int panels, const struct tile *tile, size_t *ahead) {
  if (rows == 1 && panels == STRIP_PANELS) return;
  UNROLLED_FOR (int i = 0; i < panels; i++, *ahead += tile->ahead_step)
    UNROLLED_FOR (int p = 0; p < STRIP_PANELS; p++) __builtin_prefetch(tile->weights[p] + *ahead);
}

INLINE void add_fixed_sums(int rows, int panels, vi sums[TILE_ROWS][MAX_TILE_PANELS],
                           const struct tile *tile, int first) {
  float *out = tile->sums + first * LANES;
  const float *steps = tile->steps;
  EACH_CELL (rows, panels) {
    float *sum = out + r * STRIP_COLUMNS + p * LANES;
    vf_store(sum, vf_fma(vf_from_vi(sums[r][p]), vf_set(steps[r]), vf_load(sum)));
  }
}

typedef void tiles_fn(int rows, int panels, struct tile *tile);

// See product_winograd.c. Fewer rows wait for memory, and would not repay the columns' terms.
#ifdef TIER_WINOGRAD
#define USES_WINOGRAD(format, rows) ((format) == FORMAT_FIXED16 && (rows) >= 24)
#else
#define USES_WINOGRAD(format, rows) false
#endif
int32_t winograd_row_term(const int16_t *values, int count);
void winograd_column_terms(const struct tile *tile, vi terms[STRIP_PANELS]);
tiles_fn winograd_tiles;
