// Winograd's inner product, for cores with more vector adders than multipliers:
//
//   x0 w0 + x1 w1  =  (x0 + w1) (x1 + w0)  -  x0 x1  -  w0 w1
//
// Here x0 is one pair of inputs and x1 the next. One dot instruction and two additions replace two
// dot instructions. The last two terms belong to a row and to a column, so each is computed once.
// Sums are exact modulo 2^32, and PRODUCT_LARGEST keeps the additions within an int16, so a finite
// row gets the bits of the plain product.
#include "wide_tile.h"

#ifdef TIER_WINOGRAD
enum { PANELS = 2 };

// One row in four keeps the plain product, or the adders would be the limit.
INLINE bool is_plain(int row) { return row % 4 == 3; }

// `count` is a multiple of two vectors.
int32_t winograd_row_term(const int16_t *values, int count) {
  vi sums = vi_zero();
  for (int i = 0; i < count; i += 2 * LANES) {
    vi pairs = vi_load(values + i);
    sums = vi_dot_pairs(sums, pairs, _mm512_srli_epi64(pairs, 32));
  }
  uint32_t lanes[LANES], total = 0;
  memcpy(lanes, &sums, sizeof lanes);
  for (int lane = 0; lane < LANES; lane++) total += lanes[lane];
  return (int32_t)total;
}

// Gives the terms negated.
void winograd_column_terms(const struct tile *tile, vi terms[STRIP_PANELS]) {
  vi sums[2][STRIP_PANELS];
  EACH_CELL (2, STRIP_PANELS) sums[r][p] = vi_zero();
  for (size_t line = 0; line < (size_t)tile->lines; line += 4)
    EACH_CELL (2, STRIP_PANELS) {
      const char *w0 = tile->weights[p] + (line + 2 * r) * PAIR_BYTES;
      sums[r][p] = vi_dot_pairs(sums[r][p], vi_load(w0), vi_load(w0 + PAIR_BYTES));
    }
  UNROLLED_FOR (int p = 0; p < STRIP_PANELS; p++)
    terms[p] = _mm512_sub_epi32(vi_zero(), _mm512_add_epi32(sums[0][p], sums[1][p]));
}

INLINE void dot_two_pairs(int rows, vi sums[TILE_ROWS][MAX_TILE_PANELS], const int16_t *a,
                          const char *const columns[], size_t pair) {
  vi w[2][PANELS];
  EACH_CELL (2, PANELS) w[r][p] = vi_load(columns[p] + (pair + r) * PAIR_BYTES);
  UNROLLED_FOR (int r = 0; r < rows; r++) {
    const int16_t *x = a + r * GROUP + 2 * pair;
    const vi x0 = broadcast_word(x), x1 = broadcast_word(x + 2);
    UNROLLED_FOR (int p = 0; p < PANELS; p++)
      if (is_plain(r))
        sums[r][p] = vi_dot_pairs(vi_dot_pairs(sums[r][p], x0, w[0][p]), x1, w[1][p]);
      else
        sums[r][p] =
            vi_dot_pairs(sums[r][p], _mm512_add_epi16(x0, w[1][p]), _mm512_add_epi16(x1, w[0][p]));
  }
}

INLINE void winograd_tile(int rows, struct tile *tile, int first) {
  vi sums[TILE_ROWS][MAX_TILE_PANELS];
  const char *columns[PANELS] = {tile->weights[first], tile->weights[first + 1]};
  const int16_t *operand = (const int16_t *)tile->operand;
  size_t ahead = tile->ahead;
  EACH_CELL (rows, PANELS)
    sums[r][p] = is_plain(r) ? vi_zero()
                             : _mm512_sub_epi32(tile->column_terms[first + p],
                                                broadcast_word(tile->row_terms + r));
  for (int turns = tile->lines / TURN_LINES; turns; turns--) {
    fetch_ahead(rows, PANELS, tile, &ahead);
    UNROLLED_FOR (int pair = 0; pair < TURN_LINES; pair += 2)
      dot_two_pairs(rows, sums, operand, columns, pair);
    operand += 2 * TURN_LINES;
    UNROLLED_FOR (int p = 0; p < PANELS; p++) columns[p] += TURN_LINES * VECTOR_BYTES;
  }
  tile->ahead = ahead;
  add_fixed_sums(rows, PANELS, sums, tile, first);
}

void winograd_tiles(int rows, int panels, struct tile *tile) {
#define TILE(constant_rows) winograd_tile(constant_rows, tile, first)
  for (int first = 0; first < panels; first += PANELS) {
    WITH_CONSTANT_ROWS(rows, TILE)
  }
}
#endif
