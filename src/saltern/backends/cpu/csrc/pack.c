// Packs matrices into the layouts of packed.h.
#include <fenv.h>

#include "packed.h"

size_t saltern_packed_bytes(int32_t format, int32_t outputs, int32_t inputs) {
  return (size_t)outputs / LANES * panel_bytes(format, inputs);
}

struct packing {
  const float *weights;
  const struct blocks *blocks;
  char *packed;
  int format, inputs;
};

// The caller's rows are not padded, so each group is copied to where whole vectors can be read.
static int copy_group(const float *weights, int inputs, int start, float group[GROUP]) {
  int count = min_int(GROUP, inputs - start);
  memset(group, 0, GROUP * sizeof *group);
  memcpy(group, weights + start, (size_t)count * sizeof *group);
  return count;
}

// One step serves all of a column's groups: the coarsest that any of them needs.
static void pack_fixed_column(const float *weights, int inputs, char *panel, int lane) {
  float group[GROUP], step = 0;
  for (int start = 0; start < inputs; start += GROUP)
    step =
        fmaxf(step, fixed_step(group, copy_group(weights, inputs, start, group), PRODUCT_LARGEST));
  ((float *)panel)[lane] = step;
  char *pairs = panel + VECTOR_BYTES + lane * 2 * sizeof(int16_t);
  for (int start = 0; start < inputs; start += GROUP) {
    int16_t values[GROUP];
    int count = padded(copy_group(weights, inputs, start, group));
    to_fixed(group, count, step, values, count);
    for (int i = 0; i < count; i += 2, pairs += PAIR_BYTES)
      memcpy(pairs, values + i, 2 * sizeof *values);
  }
}

static void pack_float_column(int format, const float *weights, int inputs, char *panel, int lane) {
  for (size_t i = 0; i < (size_t)inputs; i++)
    if (format == FORMAT_F32)
      ((float *)panel)[i * LANES + lane] = weights[i];
    else if (format == FORMAT_F16)
      ((uint16_t *)panel)[i * LANES + lane] = to_half(weights[i]);
    else
      ((uint16_t *)panel)[(i / 2 * LANES + lane) * 2 + i % 2] = to_bf16(weights[i]);
}

static void put_quants(int bits, const uint8_t quants[BLOCK], char *lines, int lane) {
  const uint32_t each_byte = 0x01010101;
  uint32_t quads[QUADS], *words = (uint32_t *)lines + lane;
  memcpy(quads, quants, BLOCK);
  for (int i = 0, extra = bits - 4; i < QUADS; i++) {
    if (bits == 8) {
      words[i * LANES] = quads[i];
      continue;
    }
    words[i % 4 * LANES] |= (quads[i] & 15 * each_byte) << i / 4 * 4;
    if (extra)
      words[(4 + i * extra / 8) * LANES] |= (quads[i] >> 4 & 15 * each_byte) << i * extra % 8;
  }
}

static void quantize_panel(struct layout layout, const float *weights, int inputs, char *panel) {
  for (int start = 0; start < inputs; start += BLOCK) {
    float block[BLOCK][LANES];
    uint8_t quants[LANES][BLOCK];
    for (int lane = 0; lane < LANES; lane++) {
      float column[BLOCK] = {0};
      memcpy(column, weights + (size_t)lane * inputs + start,
             min_int(BLOCK, inputs - start) * sizeof *column);
      rotate_block(column, WEIGHT_ROTATION, column);
      for (int k = 0; k < BLOCK; k++) block[k][lane] = column[k];
    }
    struct block_place place = place_block(layout, start / BLOCK);
    quantize_block(layout, block, quants, (uint16_t *)(panel + place.scales));
    for (int lane = 0; lane < LANES; lane++)
      put_quants(layout.bits, quants[lane], panel + place.quants, lane);
  }
}

static void pack_panels(const void *context, int begin, int end, int thread) {
  const struct packing *packing = context;
  const int format = packing->format, inputs = packing->inputs;
  for (size_t index = begin; index < (size_t)end; index++) {
    const float *weights = packing->weights + index * LANES * inputs;
    char *panel = packing->packed + index * panel_bytes(format, inputs);
    if (is_blocks(format)) {
      quantize_panel(layout_of(format), weights, inputs, panel);
      continue;
    }
    for (int lane = 0; lane < LANES; lane++, weights += inputs)
      if (format == FORMAT_FIXED16)
        pack_fixed_column(weights, inputs, panel, lane);
      else
        pack_float_column(format, weights, inputs, panel, lane);
  }
}

void saltern_pack(struct pool *pool, int32_t format, const float *weights, int32_t outputs,
                  int32_t inputs, char *packed) {
  fesetenv(FE_DFL_ENV);
  parallel_for(pool, pack_panels, &(struct packing){weights, NULL, packed, format, inputs},
               outputs / LANES, 1);
}

// `at` numbers the block among all those of the source.
static void copy_block(struct layout layout, const struct blocks *from, size_t at, char *panel,
                       struct block_place place, int lane) {
  put_quants(layout.bits, from->quants + at * BLOCK, panel + place.quants, lane);
  size_t half = layout.nested ? at / (2 * NEST_RECORDS) : at;
  ((uint16_t *)(panel + (layout.nested ? place.nest_scales : place.scales)))[lane] =
      from->scales[half];
  if (layout.offsets)
    ((uint16_t *)(panel + (layout.nested ? place.nest_offsets : place.offsets)))[lane] =
        from->offsets[half];
  if (!layout.nested) return;
  for (int part = 0; part < layout.parts; part++)
    panel[place.scales + part * LANES + lane] = (char)from->sub_scales[at * layout.parts + part];
  if (layout.offsets) panel[place.offsets + lane] = (char)from->sub_offsets[at];
}

// The quants are twice the values, so the scale is half. That makes zeros of the blocks with the
// two lowest exponents, whose weights are below 1e-37.
static void copy_coded_block(struct layout layout, const struct blocks *from, size_t at,
                             char *panel, struct block_place place, int lane) {
  const uint8_t *pairs = from->quants + at * BLOCK / 2;
  uint8_t codes[BLOCK];
  for (int i = 0; i < BLOCK / 2; i++)
    codes[2 * i] = pairs[i] & 15, codes[2 * i + 1] = pairs[i] >> 4;
  put_quants(stored_bits(layout), codes, panel + place.quants, lane);
  panel[place.scales + 4 * lane] = (char)max_int(from->exponents[at] - 1, 0);
}

static void copy_panels(const void *context, int begin, int end, int thread) {
  const struct packing *packing = context;
  const struct layout layout = layout_of(packing->format);
  const size_t blocks = packing->inputs / BLOCK;
  for (size_t index = begin; index < (size_t)end; index++) {
    char *panel = packing->packed + index * panel_bytes(packing->format, packing->inputs);
    for (size_t block = 0; block < blocks; block++)
      for (int lane = 0; lane < LANES; lane++)
        (layout.coded ? copy_coded_block : copy_block)(layout, packing->blocks,
                                                       (index * LANES + lane) * blocks + block,
                                                       panel, place_block(layout, block), lane);
  }
}

void saltern_pack_blocks(struct pool *pool, int32_t format, const struct blocks *blocks,
                         int32_t outputs, int32_t inputs, char *packed) {
  parallel_for(pool, copy_panels, &(struct packing){NULL, blocks, packed, format, inputs},
               outputs / LANES, 1);
}
