// Packs matrices, and reads single columns back for the embedding lookup.
#include "packed.h"

#include <fenv.h>

size_t saltern_packed_bytes(int32_t format, int32_t outputs, int32_t inputs) {
  (void)format;  // both take 16 bits a weight
  return (size_t)outputs / LANES * panel_bytes(inputs);
}

// The caller's rows are not padded, so each group is copied to where whole vectors can be read.
static int copy_group(const float *weights, int inputs, int start, float group[GROUP]) {
  int count = min_int(GROUP, inputs - start);
  memset(group, 0, GROUP * sizeof *group);
  memcpy(group, weights + start, (size_t)count * sizeof *group);
  return count;
}

// One step serves all of a column's groups: the coarsest that any of them needs.
static float column_step(const float *weights, int inputs) {
  float group[GROUP], step = 0;
  for (int start = 0; start < inputs; start += GROUP) {
    float needed = fixed_step(group, copy_group(weights, inputs, start, group));
    if (needed > step || needed != needed) step = needed;
  }
  return step;
}

static void pack_column(int format, const float *weights, int inputs, char *panel, int lane) {
  float group[GROUP], step = format == FORMAT_BF16 ? 1 : column_step(weights, inputs);
  memcpy(panel + lane * sizeof step, &step, sizeof step);
  char *pairs = panel + PANEL_HEADER_BYTES + lane * 2 * sizeof(int16_t);
  for (int start = 0; start < inputs; start += GROUP) {
    int16_t values[GROUP];
    int count = padded(copy_group(weights, inputs, start, group));
    if (format == FORMAT_BF16)
      for (int i = 0; i < count; i++) values[i] = to_bf16(group[i]);
    else
      to_fixed(group, count, step, values, count);
    for (int i = 0; i < count; i += 2, pairs += PAIR_BYTES) memcpy(pairs, values + i, 2 * sizeof *values);
  }
}

struct packing {
  const float *weights;
  char *packed;
  int format, inputs;
};

static void pack_panels(const void *context, int begin, int end, int thread) {
  const struct packing *packing = context;
  for (size_t column = (size_t)begin * LANES; column < (size_t)end * LANES; column++)
    pack_column(packing->format, packing->weights + column * packing->inputs, packing->inputs,
                packing->packed + column / LANES * panel_bytes(packing->inputs), column % LANES);
}

void saltern_pack(struct pool *pool, int32_t format, const float *weights, int32_t outputs,
                  int32_t inputs, char *packed) {
  fesetenv(FE_DFL_ENV);
  parallel_for(pool, pack_panels, &(struct packing){weights, packed, format, inputs}, outputs / LANES, 1);
}

void embed_rows(const void *context, int begin, int end, int thread) {
  const struct job *job = context;
  const struct call *call = job->call;
  for (int row = begin; row < end; row++) {
    int token = job->runtime->rows[row].token, lane = token % LANES;
    const char *panel = call->matrix + token / LANES * panel_bytes(call->out_width);
    const int16_t *pairs = (const int16_t *)(panel + PANEL_HEADER_BYTES) + 2 * lane;
    float step = ((const float *)panel)[lane], *out = out_row(call, row);
    for (int i = 0; i < call->out_width; i++) {
      int16_t value = pairs[i / 2 * 2 * LANES + i % 2];
      uint32_t widened = (uint32_t)(uint16_t)value << 16;
      if (call->format == FORMAT_BF16)
        memcpy(out + i, &widened, sizeof widened);
      else
        out[i] = value * step;
    }
  }
}
