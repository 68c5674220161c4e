// The embedding lookup reads one column of a packed matrix, so a tied output layer is stored once.
#include "packed.h"

// Picks one lane's four bytes out of a vector.
#define LANE_OF(vector, lane, to) memcpy(to, (const char *)&(vector) + 4 * (lane), 4)

static void read_blocks(int format, const char *panel, int lane, int inputs, float *out) {
  const struct layout layout = layout_of(format);
  for (int start = 0; start < inputs; start += BLOCK) {
    const struct block_place place = place_block(layout, start / BLOCK);
    const struct block_scales block = decode_scales(layout, panel, place);
    for (int index = 0; index < QUADS; index++) {
      const vi quad = decode_quad(layout, panel + place.quants, index);
      uint8_t quants[4];
      float scale, offset;
      LANE_OF(quad, lane, quants);
      LANE_OF(block.scales[index * layout.parts / QUADS], lane, &scale);
      LANE_OF(block.offset, lane, &offset);
      for (int k = 0; k < 4; k++) *out++ = scale * (float)(quants[k] - layout.zero) + offset;
    }
    if (is_rotated(format)) rotate_block(out - BLOCK, ACTIVATION_ROTATION, out - BLOCK);
  }
}

static float read_weight(int format, const char *panel, int lane, size_t input) {
  size_t in_pairs = (input / 2 * LANES + lane) * 2 + input % 2;
  switch (format) {
    case FORMAT_FIXED16:
      return ((const int16_t *)(panel + VECTOR_BYTES))[in_pairs] * ((const float *)panel)[lane];
    case FORMAT_F32: return ((const float *)panel)[input * LANES + lane];
    case FORMAT_F16: return from_half(((const uint16_t *)panel)[input * LANES + lane]);
    default: return from_bf16(((const uint16_t *)panel)[in_pairs]);
  }
}

void embed_rows(const void *context, int begin, int end, int thread) {
  const struct job *job = context;
  const struct call *call = job->call;
  for (int row = begin; row < end; row++) {
    int token = job->runtime->rows[row].token, lane = token % LANES;
    const char *panel = call->matrix + token / LANES * panel_bytes(call->format, call->out_width);
    float *out = out_row(call, row);
    if (job->runtime->rows[row].embedded) {
      memcpy(out, job->runtime->rows[row].embedded, call->out_width * sizeof *out);
      continue;
    }
    if (is_blocks(call->format))
      read_blocks(call->format, panel, lane, call->out_width, out);
    else
      for (int i = 0; i < call->out_width; i++) out[i] = read_weight(call->format, panel, lane, i);
    if (job->runtime->rows[row].adapter) add_embedding_update(job, row);
    const vf scale = vf_set(call->scale);
    for (int i = 0; i < call->out_width; i += LANES)
      vf_store(out + i, vf_mul(vf_load(out + i), scale));
  }
}
