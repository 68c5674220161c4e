// Products with block formats. A block of weights is unpacked once, and tiles of rows go by.
// A block's sum is an exact integer on every tier.
#include "activations.h"

enum {
  BLOCK_TILE_ROWS = 4,
  PASS_ROWS = 64,  // their sums fit in the first-level cache
  FETCH_DISTANCE_BYTES = 1024,
  FETCH_ROWS = 4,  // of outputs, with each of the last blocks
};

#ifdef TIER_VNNI
enum { BLOCK_TILE_PANELS = 2 };
INLINE bool unpacks_first(int bits) { return true; }
INLINE int block_tile_rows(int bits) { return BLOCK_TILE_ROWS; }
#else
enum { BLOCK_TILE_PANELS = 1 };
INLINE bool unpacks_first(int bits) { return bits < 8; }
// With 5 and 6 bits a sum takes twice the registers.
INLINE int block_tile_rows(int bits) { return bits % 4 ? BLOCK_TILE_ROWS / 2 : BLOCK_TILE_ROWS; }
#endif

// One block of some neighbouring panels, which share each load of the activations.
struct weight_blocks {
  const char *lines[BLOCK_TILE_PANELS];
  struct block_scales scales[BLOCK_TILE_PANELS];
};

// Adds the blocks to the sums of a few rows, in which each term counts as one. `quads` is NULL to
// unpack them on the way.
INLINE void add_blocks(struct layout layout, int rows, const struct weight_blocks *blocks,
                       vi quads[][QUADS], const struct activations *a, float *sums) {
  const int count = QUADS / layout.parts;
  UNROLLED_FOR (int part = 0; part < layout.parts; part++) {
    dot4 dots[BLOCK_TILE_ROWS][BLOCK_TILE_PANELS];
    EACH_CELL (rows, BLOCK_TILE_PANELS)
      dots[r][p] = dot4_start(layout.zero ? a[r].corrections + part : NULL, layout.bits);
    UNROLLED_FOR (int i = 0; i < count; i++)
      UNROLLED_FOR (int p = 0; p < BLOCK_TILE_PANELS; p++) {
        const int index = part * count + i;
        const vi quad = quads ? quads[p][index] : decode_quad(layout, blocks->lines[p], index);
        UNROLLED_FOR (int r = 0; r < rows; r++)
          dots[r][p] = dot4_add(dots[r][p], a[r].quants + 4 * index, quad, i, layout.bits);
      }
    EACH_CELL (rows, BLOCK_TILE_PANELS) {
      const struct block_scales *block = &blocks->scales[p];
      float *out = sums + r / layout.terms * STRIP_COLUMNS + p * LANES;
      vf scale = vf_mul(block->scales[part], vf_set(a[r].step));
      vf sum = vf_fma(vf_from_vi(dot4_total(dots[r][p], layout.bits)), scale, vf_load(out));
      vf_store(out, layout.offsets ? vf_fma(block->offset, vf_set(a[r].sum), sum) : sum);
    }
  }
}

// Unpacks the blocks once, for any number of rows.
INLINE void add_blocks_to_many(struct layout layout, int rows, const struct weight_blocks *blocks,
                               const struct activations *a, float *sums) {
  vi unpacked[BLOCK_TILE_PANELS][QUADS],
      (*quads)[QUADS] = unpacks_first(layout.bits) ? unpacked : NULL;
  UNROLLED_FOR (int p = 0; p < BLOCK_TILE_PANELS; p++)
    UNROLLED_FOR (int index = 0; index < QUADS; index++)
      unpacked[p][index] = decode_quad(layout, blocks->lines[p], index);
  const int terms = layout.terms, tile = block_tile_rows(layout.bits) / terms;
  for (; rows >= tile; rows -= tile, a += tile * terms, sums += tile * STRIP_COLUMNS)
    add_blocks(layout, tile * terms, blocks, quads, a, sums);
  ROLLED_FOR (; tile > 1 && rows; rows--, a += terms, sums += STRIP_COLUMNS)
    add_blocks(layout, terms, blocks, quads, a, sums);
}

// If `few`, then `rows` is a constant that one tile covers.
INLINE void multiply_pass(struct layout layout, const struct job *job, const struct strip *strip,
                          int first, int rows, bool few) {
  const struct activations *operand = (const struct activations *)job->runtime->operand +
                                      (size_t)(strip->first_row + first) * layout.terms;
  const size_t blocks = divide_up(job->call->in_width, BLOCK), stride = operand_stride(layout, job);
  const int panels = strip->panels;
  float *const first_sums = strip->sums + first * STRIP_COLUMNS;
  for (size_t index = 0; index < blocks; index++, operand += stride) {
    if (!few && (blocks - index) * FETCH_ROWS < (size_t)rows + FETCH_ROWS) {
      const int row = (int)(blocks - index - 1) * FETCH_ROWS;
      fetch_outputs(job->call, strip, first + row, first + min_int(row + FETCH_ROWS, rows));
    }
    const struct block_place place = place_block(layout, index);
    ROLLED_FOR (int panel = 0; panel < panels; panel += BLOCK_TILE_PANELS) {
      struct weight_blocks tile;
      UNROLLED_FOR (int p = 0; p < BLOCK_TILE_PANELS; p++) {
        tile.lines[p] = strip->weights[panel + p] + place.quants;
        UNROLLED_FOR (int line = 0; line <= stored_bits(layout); line++)
          __builtin_prefetch(tile.lines[p] + FETCH_DISTANCE_BYTES * (few ? 1 : 2) +
                             line * VECTOR_BYTES);
        tile.scales[p] = decode_scales(layout, strip->weights[panel + p], place);
      }
      if (few)
        add_blocks(layout, rows * layout.terms, &tile, NULL, operand, first_sums + panel * LANES);
      else
        add_blocks_to_many(layout, rows, &tile, operand, first_sums + panel * LANES);
    }
  }
}

INLINE void multiply_passes(struct layout layout, const struct job *job,
                            const struct strip *strip) {
  if (strip->rows == 1) {
    multiply_pass(layout, job, strip, 0, 1, true);
  } else if (strip->rows == 2 && layout.terms == 1) {
    multiply_pass(layout, job, strip, 0, 2, true);
  } else {
    for (int row = 0; row < strip->rows; row += PASS_ROWS)
      multiply_pass(layout, job, strip, row, min_int(PASS_ROWS, strip->rows - row), false);
  }
}

void multiply_blocks(const struct job *job, const struct strip *strip) {
#define CASE(format) \
  case format: multiply_passes(layout_of(format), job, strip); break;
  switch (job->call->format) {
    case FORMAT_INT8: CASE(FORMAT_Q8_0)
    case FORMAT_INT4:
      CASE(FORMAT_Q4_0)
      CASE(FORMAT_INT6)
      CASE(FORMAT_Q5_0)
      CASE(FORMAT_Q5_1)
      CASE(FORMAT_Q4_1)
      CASE(FORMAT_Q6_K)
      CASE(FORMAT_Q5_K)
      CASE(FORMAT_Q4_K)
      CASE(FORMAT_MXFP4_A8)
      CASE(FORMAT_MXFP4_A16)
  }
}
