// Products with block formats. A block of weights is unpacked once, and tiles of rows go by.
// Activations are rounded to int8, with a scale for each row and block, so that an outlier
// coarsens only its 31 neighbours. A block's sum is an exact integer on every tier.
#include "product.h"

enum {
  BLOCK_TILE_ROWS = 4,
  PASS_ROWS = 64,  // their sums fit in the first-level cache
  FETCH_DISTANCE_BYTES = 1024,
  FETCH_ROWS = 4,
};

#ifdef TIER_VNNI
enum { BLOCK_TILE_PANELS = 2 };
#define HOLDS_QUADS(bits) true
INLINE int block_tile_rows(int bits) { return BLOCK_TILE_ROWS; }
#else
enum { BLOCK_TILE_PANELS = 1 };
#define HOLDS_QUADS(bits) ((bits) < 8)
// With 5 and 6 bits a sum takes twice the registers.
INLINE int block_tile_rows(int bits) { return bits % 4 ? BLOCK_TILE_ROWS / 2 : BLOCK_TILE_ROWS; }
#endif

// The operand is [block][row] of these.
struct activations {
  _Alignas(16) int8_t quants[BLOCK];
  float step;
  float sum;               // of the rounded values, for the weights' offset
  int32_t corrections[2];  // -zero times the sum of the quants, for each part
};

// Odd, so that one row's blocks do not all fall in one set of the cache.
INLINE size_t operand_stride(const struct job *job) { return (size_t)job->rows | 1; }

static const float FIRST_OF_PAIR[LANES] = {1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0};

// `values` has one readable entry beyond the block.
INLINE float block_step(struct layout layout, const float *values) {
  vf largest = vf_set(NEGLIGIBLE);
  UNROLLED_FOR (int k = 0; k < BLOCK; k += LANES) {
    vf x = vf_load(values + k);
    largest = vf_max(vf_abs(x), largest);
    // Without VNNI, two products are added in 16 bits. With 8-bit weights that is safe only if each
    // pair of activations also adds up to a byte.
    if (layout.bits == 8) {
      vf pairs = vf_mul(vf_add(x, vf_load(values + k + 1)), vf_load(FIRST_OF_PAIR));
      largest = vf_max(vf_abs(pairs), largest);
    }
  }
  return vf_largest(largest) * (1.0f / 127);
}

INLINE void round_block(struct layout layout, const float *values, float step,
                        struct activations *out) {
  int16_t wide[BLOCK];
  vf halves[2];  // whole numbers, so their sums are exact; or NaN, unless they are finite
  UNROLLED_FOR (int i = 0; i < 2; i++) {
    vf x = vf_load(values + i * LANES);
    vi rounded = vi_round(vf_mul(x, vf_set(1 / step)));
    vi_store_int16(wide + i * LANES, rounded);
    halves[i] = vf_fma(x, vf_zero(), vf_from_vi(rounded));
  }
  for (int k = 0; k < BLOCK; k++) out->quants[k] = (int8_t)wide[k];
  const float total = vf_sum(vf_add(halves[0], halves[1]));
  const float second = layout.parts == 2 ? vf_sum(halves[1]) : 0;
  const bool finite = total == total;
  out->step = finite ? step : NAN;
  out->sum = total * step;
  out->corrections[0] = finite ? -layout.zero * (int32_t)(total - second) : 0;
  out->corrections[1] = finite ? -layout.zero * (int32_t)second : 0;
}

// One block is a long chain of dependent instructions, so each stage is done for several at once.
void prepare_block_rows(const void *context, int begin, int end, int thread) {
  const struct job *job = context;
  const struct layout layout = layout_of(job->call->format);
  const int inputs = job->call->in_width;
  const size_t stride = operand_stride(job);
  _Alignas(VECTOR_BYTES) float values[GROUP + 1];
  float steps[GROUP / BLOCK];
  for (int row = begin; row < end; row++) {
    struct activations *out = (struct activations *)job->runtime->operand + row;
    for (int start = 0; start < inputs; start += GROUP) {
      const int blocks = divide_up(min_int(GROUP, inputs - start), BLOCK);
      for (int k = 0; k < blocks * BLOCK; k += LANES)
        vf_store(values + k, vf_load_below(in_row(job->call, row), start + k, inputs, 0));
      values[blocks * BLOCK] = 0;
      for (int i = 0; i < blocks && is_rotated(job->call->format); i++)
        rotate_block(values + i * BLOCK, ACTIVATION_ROTATION, values + i * BLOCK);
      for (int i = 0; i < blocks; i++) steps[i] = block_step(layout, values + i * BLOCK);
      for (int i = 0; i < blocks; i++, out += stride) {
        __builtin_prefetch(out + FETCH_ROWS, 1);
        round_block(layout, values + i * BLOCK, steps[i], out);
      }
    }
  }
}

// One block of some neighbouring panels, which share each load of the activations.
struct weight_blocks {
  const char *lines[BLOCK_TILE_PANELS];
  struct block_scales scales[BLOCK_TILE_PANELS];
};

#define EACH_BLOCK_CELL(rows) EACH_CELL (rows, BLOCK_TILE_PANELS)

// Adds the blocks to the sums of a few rows. `quads` is NULL to unpack them on the way.
INLINE void add_blocks(struct layout layout, int rows, const struct weight_blocks *blocks,
                       vi quads[][QUADS], const struct activations *a, float *sums) {
  const int count = QUADS / layout.parts;
  UNROLLED_FOR (int part = 0; part < layout.parts; part++) {
    dot4 dots[BLOCK_TILE_ROWS][BLOCK_TILE_PANELS];
    EACH_BLOCK_CELL(rows)
    dots[r][p] = dot4_start(layout.zero ? a[r].corrections + part : NULL, layout.bits);
    UNROLLED_FOR (int i = 0; i < count; i++)
      UNROLLED_FOR (int p = 0; p < BLOCK_TILE_PANELS; p++) {
        const int index = part * count + i;
        const vi quad = quads ? quads[p][index] : decode_quad(layout, blocks->lines[p], index);
        UNROLLED_FOR (int r = 0; r < rows; r++)
          dots[r][p] = dot4_add(dots[r][p], a[r].quants + 4 * index, quad, i, layout.bits);
      }
    EACH_BLOCK_CELL(rows) {
      const struct block_scales *block = &blocks->scales[p];
      float *out = sums + r * STRIP_COLUMNS + p * LANES;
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
      (*quads)[QUADS] = HOLDS_QUADS(layout.bits) ? unpacked : NULL;
  UNROLLED_FOR (int p = 0; p < BLOCK_TILE_PANELS; p++)
    UNROLLED_FOR (int index = 0; index < QUADS; index++)
      unpacked[p][index] = decode_quad(layout, blocks->lines[p], index);
  for (const int tile = block_tile_rows(layout.bits); rows >= tile;
       rows -= tile, a += tile, sums += tile * STRIP_COLUMNS)
    add_blocks(layout, tile, blocks, quads, a, sums);
  ROLLED_FOR (; rows; rows--, a++, sums += STRIP_COLUMNS)
    add_blocks(layout, 1, blocks, quads, a, sums);
}

// If `few`, then `rows` is a constant that one tile covers.
INLINE void multiply_pass(struct layout layout, const struct job *job, const struct strip *strip,
                          int first, int rows, bool few) {
  const struct activations *operand =
      (const struct activations *)job->runtime->operand + strip->first_row + first;
  const size_t blocks = divide_up(job->call->in_width, BLOCK), stride = operand_stride(job);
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
        UNROLLED_FOR (int line = 0; line <= layout.bits; line++)
          __builtin_prefetch(tile.lines[p] + FETCH_DISTANCE_BYTES + line * VECTOR_BYTES);
        tile.scales[p] = decode_scales(layout, strip->weights[panel + p], place);
      }
      if (few)
        add_blocks(layout, rows, &tile, NULL, operand, first_sums + panel * LANES);
      else
        add_blocks_to_many(layout, rows, &tile, operand, first_sums + panel * LANES);
    }
  }
}

INLINE void multiply_passes(struct layout layout, const struct job *job,
                            const struct strip *strip) {
  if (strip->rows == 1) {
    multiply_pass(layout, job, strip, 0, 1, true);
  } else if (strip->rows == 2) {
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
  }
}
