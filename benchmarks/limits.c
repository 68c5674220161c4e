// What one thread of this machine can do at best. kernels.py calls these from several at once.
#include "vector.h"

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
// many multiplications that was.
double dot_int16(const int16_t *data, float *out, int repeats) {
  vi sums[TILE_ROWS];
  UNROLLED_FOR (int r = 0; r < TILE_ROWS; r++) sums[r] = vi_zero();
  for (int repeat = 0; repeat < repeats; repeat++)
    UNROLLED_FOR (size_t pair = 0; pair < 128; pair++) {
      vi weights = vi_load(data + 32 * pair);
      UNROLLED_FOR (int r = 0; r < TILE_ROWS; r++)
        sums[r] = vi_dot2(sums[r], data + 256 * r + 2 * pair, weights);
    }
  UNROLLED_FOR (int r = 0; r < TILE_ROWS; r++) vf_store(out + r * LANES, vf_from_vi(sums[r]));
  return (double)repeats * 256 * LANES * TILE_ROWS;
}

INLINE double dot_bytes(const int8_t *data, float *out, int repeats, int bits) {
  enum { ROWS = 4, BLOCKS = 32 };
  for (int repeat = 0; repeat < repeats; repeat++)
    for (const int8_t *block = data; block < data + BLOCKS * 512; block += 512) {
      dot4 dots[ROWS];
      UNROLLED_FOR (int r = 0; r < ROWS; r++) dots[r] = dot4_start(NULL, bits);
      UNROLLED_FOR (int i = 0; i < 8; i++) {
        vi quad = vi_load(block + VECTOR_BYTES * i);
        UNROLLED_FOR (int r = 0; r < ROWS; r++)
          dots[r] = dot4_add(dots[r], block + 32 * r + 4 * i, quad, i, bits);
      }
      UNROLLED_FOR (int r = 0; r < ROWS; r++)
        vf_store(out + r * LANES, vf_from_vi(dot4_total(dots[r], bits)));
      __asm__ volatile("" ::: "memory");  // or only the last block would be computed
    }
  return (double)repeats * BLOCKS * 32 * LANES * ROWS;
}

double dot_int8(const int8_t *data, float *out, int repeats) {
  return dot_bytes(data, out, repeats, 8);
}
double dot_int4(const int8_t *data, float *out, int repeats) {
  return dot_bytes(data, out, repeats, 4);
}
