// The block formats. A weight is `scale * (quant - zero) + offset`, with an unsigned quant.
//
// A panel is a run of records, each of two blocks of 32 inputs: first their scales, then their
// quants. The scales are float16 [block][column], and the offsets, if any, follow in the same form.
// In a nested format they are int8 instead, and multiply the float16 scale and offset in a line
// that precedes every fourth record.
//
// A quad is a line of [column][4 inputs], and a block has eight. With 8 bits they are stored as
// they are. Otherwise line i holds the low four bits of quads i and i + 4, and one or two more
// lines hold the higher bits of all eight.
//
// MXFP4 stores four-bit codes, which a table turns into quants of five bits. Its scales are powers
// of two: a line of [column][4 blocks] exponents precedes every second record.
#pragma once
#include "saltern.h"
#include "vector.h"

enum { BLOCK = 32, QUADS = BLOCK / 4, RECORD = 2 * BLOCK, NEST_RECORDS = 4, CODED_RECORDS = 2 };

struct layout {
  int bits, zero;
  int parts;  // the scales that a block has, per column
  bool offsets, nested;
  bool coded;  // MXFP4
  int terms;   // the bytes of an activation; see activations.h
};

INLINE bool is_blocks(int format) { return format >= FORMAT_INT8; }
INLINE bool is_rotated(int format) { return format >= FORMAT_INT8 && format <= FORMAT_INT4; }

INLINE struct layout layout_of(int format) {
  switch (format) {
    case FORMAT_INT8:
    case FORMAT_Q8_0: return (struct layout){8, 128, 1, false, false, false, 1};
    case FORMAT_INT6: return (struct layout){6, 32, 1, false, false, false, 1};
    case FORMAT_Q5_0: return (struct layout){5, 16, 1, false, false, false, 1};
    case FORMAT_INT4:
    case FORMAT_Q4_0: return (struct layout){4, 8, 1, false, false, false, 1};
    case FORMAT_Q5_1: return (struct layout){5, 0, 1, true, false, false, 1};
    case FORMAT_Q4_1: return (struct layout){4, 0, 1, true, false, false, 1};
    case FORMAT_Q6_K: return (struct layout){6, 32, 2, false, true, false, 1};
    case FORMAT_Q5_K: return (struct layout){5, 0, 1, true, true, false, 1};
    case FORMAT_MXFP4_A8: return (struct layout){5, 12, 1, false, false, true, 1};
    case FORMAT_MXFP4_A16: return (struct layout){5, 12, 1, false, false, true, 2};
    default: return (struct layout){4, 0, 1, true, true, false, 1};
  }
}

INLINE int stored_bits(struct layout layout) { return layout.coded ? 4 : layout.bits; }

INLINE size_t scales_bytes(struct layout layout) {
  if (layout.coded) return 0;
  return (layout.offsets && !layout.nested ? 2 : 1) * VECTOR_BYTES;
}
INLINE size_t quants_bytes(struct layout layout) {
  return (size_t)stored_bits(layout) * VECTOR_BYTES;
}

INLINE size_t records_bytes(struct layout layout, size_t records) {
  size_t nests = layout.nested ? (records + NEST_RECORDS - 1) / NEST_RECORDS : 0;
  if (layout.coded) nests = (records + CODED_RECORDS - 1) / CODED_RECORDS;
  return records * (scales_bytes(layout) + 2 * quants_bytes(layout)) + nests * VECTOR_BYTES;
}

// Where the parts of one block lie, from the start of its panel. Each is a run over the columns.
struct block_place {
  size_t quants, scales, offsets;
  size_t nest_scales, nest_offsets;
};

INLINE struct block_place place_block(struct layout layout, size_t block) {
  size_t record = block / 2, second = block % 2;
  if (layout.coded) {
    size_t line = records_bytes(layout, record - record % CODED_RECORDS), within = block % 4;
    return (struct block_place){.quants = line + VECTOR_BYTES + within * quants_bytes(layout),
                                .scales = line + within};
  }
  size_t start =
      records_bytes(layout, record + 1) - scales_bytes(layout) - 2 * quants_bytes(layout);
  size_t nest = records_bytes(layout, record - record % NEST_RECORDS);
  size_t run = layout.nested ? (size_t)layout.parts * LANES : LANES * sizeof(uint16_t);
  return (struct block_place){
      .quants = start + scales_bytes(layout) + second * quants_bytes(layout),
      .scales = start + second * run,
      .offsets = start + (2 + second) * run,
      .nest_scales = nest,
      .nest_offsets = nest + LANES * sizeof(uint16_t),
  };
}

// Twice the value of each MXFP4 code, plus the zero.
static const uint8_t CODE_QUANTS[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

INLINE vi decode_quad(struct layout layout, const char *lines, int index) {
  const uint32_t each_byte = 0x01010101;
  const int extra = layout.bits - 4;
  if (layout.bits == 8) return vi_load(lines + index * VECTOR_BYTES);
  vi low = vi_field(vi_load(lines + index % 4 * VECTOR_BYTES), index / 4 * 4, 15 * each_byte);
  if (layout.coded) return vi_lookup(CODE_QUANTS, low);
  if (!extra) return low;
  vi high = vi_load(lines + (4 + index * extra / 8) * VECTOR_BYTES);
  return vi_or(low, vi_field(high, index * extra % 8 - 4, (((1u << extra) - 1) << 4) * each_byte));
}

struct block_scales {
  vf scales[2], offset;
};

INLINE struct block_scales decode_scales(struct layout layout, const char *panel,
                                         struct block_place place) {
  struct block_scales block = {{vf_zero(), vf_zero()}, vf_zero()};
  if (layout.coded) {
    const size_t within = place.scales % VECTOR_BYTES;
    const vi exponents = vi_field(vi_load(panel + place.scales - within), 8 * (int)within, 255);
    block.scales[0] = vf_scale(vf_zero(), exponents);
    return block;
  }
  if (!layout.nested) {
    block.scales[0] = vf_from_halves(panel + place.scales);
    if (layout.offsets) block.offset = vf_from_halves(panel + place.offsets);
    return block;
  }
  UNROLLED_FOR (int part = 0; part < layout.parts; part++)
    block.scales[part] = vf_mul(vf_from_halves(panel + place.nest_scales),
                                vf_from_int8(panel + place.scales + part * LANES));
  if (layout.offsets)
    block.offset =
        vf_mul(vf_from_halves(panel + place.nest_offsets), vf_from_int8(panel + place.offsets));
  return block;
}

// A Walsh-Hadamard transform of one block. Done to both weights and activations it keeps their
// dot product, and it spreads an outlier over the whole block, so that both round more finely.
// The two scales multiply to 1 / BLOCK; so the activations' transform also undoes the weights'.
#define WEIGHT_ROTATION 0.25f
#define ACTIVATION_ROTATION 0.125f

INLINE void rotate_block(const float *in, float scale, float *out) {
  float stages[6][BLOCK];
  for (int k = 0; k < BLOCK; k++) stages[0][k] = in[k] * scale;
  UNROLLED_FOR (int s = 0; s < 5; s++)
    ROLLED_FOR (int k = 0; k < BLOCK / 2; k++) {
      stages[s + 1][k] = stages[s][2 * k] + stages[s][2 * k + 1];
      stages[s + 1][BLOCK / 2 + k] = stages[s][2 * k] - stages[s][2 * k + 1];
    }
  memcpy(out, stages[5], sizeof stages[5]);
}

// Chooses a float16 scale and the quants for each column of one block.
void quantize_block(struct layout layout, float weights[BLOCK][LANES], uint8_t quants[LANES][BLOCK],
                    uint16_t scales[LANES]);
