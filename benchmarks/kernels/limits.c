// What one thread of this machine can do at best. kernels.py calls these from several at once.
#include "fixed.h"

// Reads four streams, as the products do: one alone does not reach the memory's bandwidth.
float read_memory(const float *from, size_t bytes) {
  const size_t stream =
      bytes / sizeof *from / 4 / LANES * LANES - 21 * LANES;  // not aliased in the cache
  vf seen[4] = {vf_zero(), vf_zero(), vf_zero(), vf_zero()};
  for (size_t i = 0; i < stream; i += LANES)
    UNROLLED_FOR (int s = 0; s < 4; s++) seen[s] = vf_max(seen[s], vf_load(from + s * stream + i));
  return vf_sum(vf_add(vf_add(seen[0], seen[1]), vf_add(seen[2], seen[3])));
}

// These two run a tier's dot instructions on cached data with nothing else to do, and return how
// many multiplications that was. With too narrow a tile they would measure the loads instead.
double dot_int16(const int16_t *data, float *out, int repeats) {
  const int panels = tile_panels(TILE_ROWS);
  vi sums[TILE_ROWS][MAX_TILE_PANELS];
  EACH_CELL (TILE_ROWS, panels) sums[r][p] = vi_zero();
  for (int repeat = 0; repeat < repeats; repeat++)
    for (const int16_t *a = data, *w = data; a < data + GROUP; a += 8, w += 8 * LANES) {
      const char *columns[] = {(const char *)w, (const char *)(w + GROUP * LANES)};
      UNROLLED_FOR (int pair = 0; pair < 4; pair++)
        dot_pair(TILE_ROWS, panels, sums, a, GROUP, columns, pair);
    }
  EACH_CELL (TILE_ROWS, panels) vf_store(out + (r * panels + p) * LANES, vf_from_vi(sums[r][p]));
  return (double)repeats * GROUP * LANES * TILE_ROWS * panels;
}

INLINE double dot_bytes(const int8_t *data, float *out, int repeats, int bits) {
#ifdef TIER_VNNI
  enum { ROWS = 4, PANELS = 4, QUADS = 64, BLOCKS = 1 };
#else
  enum { ROWS = 4, PANELS = 1, QUADS = 8, BLOCKS = 32 };
#endif
  enum { BLOCK_BYTES = PANELS * QUADS * VECTOR_BYTES };
  for (int repeat = 0; repeat < repeats; repeat++)
    for (const int8_t *block = data; block < data + BLOCKS * BLOCK_BYTES; block += BLOCK_BYTES) {
      dot4 dots[ROWS][PANELS];
      EACH_CELL (ROWS, PANELS) dots[r][p] = dot4_start(NULL, bits);
      UNROLLED_FOR (int i = 0; i < QUADS; i++) {
        vi quads[PANELS];
        UNROLLED_FOR (int p = 0; p < PANELS; p++)
          quads[p] = vi_load(block + VECTOR_BYTES * (i * PANELS + p));
        EACH_CELL (ROWS, PANELS)
          dots[r][p] = dot4_add(dots[r][p], block + 4 * (QUADS * r + i), quads[p], i, bits);
      }
      EACH_CELL (ROWS, PANELS)
        vf_store(out + (r * PANELS + p) * LANES, vf_from_vi(dot4_total(dots[r][p], bits)));
      __asm__ volatile("" ::: "memory");  // or only the last block would be computed
    }
  return (double)repeats * BLOCKS * BLOCK_BYTES * ROWS;
}

double dot_int8(const int8_t *data, float *out, int repeats) {
  return dot_bytes(data, out, repeats, 8);
}
double dot_int4(const int8_t *data, float *out, int repeats) {
  return dot_bytes(data, out, repeats, 4);
}
