// Products with block formats. A block of weights is unpacked once, and tiles of rows go by.
// Activations are rounded to int8, with a scale for each row and block, so that an outlier
// coarsens only its 31 neighbours. A block's sum is an exact integer on every tier.
#include "product.h"

enum {
  BLOCK_TILE_ROWS = 4,
  PASS_ROWS = 64,  // their sums fit in the first-level cache
  FETCH_DISTANCE_BYTES = 1024,
};

// The operand is [block][row] of these.
struct activations {
  _Alignas(16) int8_t quants[BLOCK];
  float step;
  float sum;               // of the rounded values, for the weights' offset
  int32_t corrections[2];  // -zero times the sum of the quants, for each part
};

static const float FIRST_OF_PAIR[LANES] = {1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0};

// `values` has one readable entry beyond the block.
INLINE void round_block(struct layout layout, const float *values, struct activations *out) {
  vf halves[2] = {vf_load(values), vf_load(values + LANES)};
  vf largest = vf_max(vf_max(vf_abs(halves[0]), vf_abs(halves[1])), vf_set(NEGLIGIBLE));
  // Without VNNI, two products are added in 16 bits. With 8-bit weights that is safe only if each
  // pair of activations also adds up to a byte.
  if (layout.bits == 8)
    UNROLLED_FOR (int i = 0; i < 2; i++) {
      vf pairs = vf_mul(vf_add(halves[i], vf_load(values + i * LANES + 1)), vf_load(FIRST_OF_PAIR));
      largest = vf_max(vf_abs(pairs), largest);
    }
  const float step = vf_largest(largest) * (1.0f / 127);
  int16_t wide[BLOCK];
  float sums[2];
  UNROLLED_FOR (int i = 0; i < 2; i++) {
    vi rounded = vi_round(vf_mul(halves[i], vf_set(1 / step)));
    vi_store_int16(wide + i * LANES, rounded);
    sums[i] =
        vf_sum(vf_add(vf_from_vi(rounded), vf_mul(halves[i], vf_zero())));  // NaN unless finite
  }
  for (int k = 0; k < BLOCK; k++) out->quants[k] = (int8_t)wide[k];
  const float total = sums[0] + sums[1];
  const bool finite = total == total;
  out->step = finite ? step : NAN;
  out->sum = total * step;
  out->corrections[0] = finite ? -layout.zero * (int32_t)(layout.parts == 2 ? sums[0] : total) : 0;
  out->corrections[1] = finite ? -layout.zero * (int32_t)sums[1] : 0;
}

void prepare_block_rows(const void *context, int begin, int end, int thread) {
  const struct job *job = context;
  const struct layout layout = layout_of(job->call->format);
  const int inputs = job->call->in_width;
  for (int row = begin; row < end; row++) {
    const float *values = in_row(job->call, row);
    struct activations *out = (struct activations *)job->runtime->operand + row;
    for (int start = 0; start < inputs; start += BLOCK, out += job->rows) {
      float block[BLOCK + 1];
      block[BLOCK] = 0;
      UNROLLED_FOR (int k = 0; k < BLOCK; k += LANES)
        vf_store(block + k, vf_load_below(values, start + k, inputs, 0));
      if (is_rotated(job->call->format)) rotate_block(block, ACTIVATION_ROTATION, block);
      round_block(layout, block, out);
    }
  }
}

// Adds one block of one panel to the sums of a few rows. `quads` is NULL to unpack them on the way.
INLINE void add_block(struct layout layout, int rows, const char *lines, const vi *quads,
                      const struct block_scales *block, const struct activations *a, float *sums) {
  const int count = QUADS / layout.parts;
  UNROLLED_FOR (int part = 0; part < layout.parts; part++) {
    dot4 dots[BLOCK_TILE_ROWS];
    UNROLLED_FOR (int r = 0; r < rows; r++)
      dots[r] = dot4_start(layout.zero ? a[r].corrections + part : NULL, layout.bits);
    UNROLLED_FOR (int i = 0; i < count; i++) {
      const int index = part * count + i;
      const vi quad = quads ? quads[index] : decode_quad(layout, lines, index);
      UNROLLED_FOR (int r = 0; r < rows; r++)
        dots[r] = dot4_add(dots[r], a[r].quants + 4 * index, quad, i, layout.bits);
    }
    UNROLLED_FOR (int r = 0; r < rows; r++) {
      vf scale = vf_mul(block->scales[part], vf_set(a[r].step));
      vf sum = vf_fma(vf_from_vi(dot4_total(dots[r], layout.bits)), scale,
                      vf_load(sums + r * STRIP_COLUMNS));
      vf_store(sums + r * STRIP_COLUMNS,
               layout.offsets ? vf_fma(block->offset, vf_set(a[r].sum), sum) : sum);
    }
  }
}

// With 5 and 6 bits a sum takes twice the registers.
INLINE int tile_rows(struct layout layout) {
  return layout.bits % 4 ? BLOCK_TILE_ROWS / 2 : BLOCK_TILE_ROWS;
}

// Unpacks the block once, for any number of rows.
INLINE void add_block_to_many(struct layout layout, int rows, const char *lines,
                              const struct block_scales *block, const struct activations *a,
                              float *sums) {
  vi unpacked[QUADS];
  const vi *quads = layout.bits == 8 ? NULL : unpacked;
  UNROLLED_FOR (int index = 0; index < QUADS; index++)
    unpacked[index] = decode_quad(layout, lines, index);
  for (const int tile = tile_rows(layout); rows >= tile;
       rows -= tile, a += tile, sums += tile * STRIP_COLUMNS)
    add_block(layout, tile, lines, quads, block, a, sums);
  ROLLED_FOR (; rows; rows--, a++, sums += STRIP_COLUMNS)
    add_block(layout, 1, lines, quads, block, a, sums);
}

// If `few`, then `rows` is a constant that one tile covers.
INLINE void multiply_pass(struct layout layout, const struct job *job, const struct strip *strip,
                          int first, int rows, bool few) {
  const struct activations *operand =
      (const struct activations *)job->runtime->operand + strip->first_row + first;
  const size_t blocks = divide_up(job->call->in_width, BLOCK), operand_stride = job->rows;
  const int panels = strip->panels;
  float *const first_sums = strip->sums + first * STRIP_COLUMNS;
  for (size_t index = 0; index < blocks; index++, operand += operand_stride) {
    const struct block_place place = place_block(layout, index);
    ROLLED_FOR (int p = 0; p < panels; p++) {
      const char *lines = strip->weights[p] + place.quants;
      UNROLLED_FOR (int line = 0; line <= layout.bits; line++)
        __builtin_prefetch(lines + FETCH_DISTANCE_BYTES + line * VECTOR_BYTES);
      const struct block_scales block = decode_scales(layout, strip->weights[p], place);
      if (few)
        add_block(layout, rows, lines, NULL, &block, operand, first_sums + p * LANES);
      else
        add_block_to_many(layout, rows, lines, &block, operand, first_sums + p * LANES);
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
