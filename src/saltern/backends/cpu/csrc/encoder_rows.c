// The small operations of encoders and GPT-2: positions, types, gathers, layer norm and pooling.
#include "runtime.h"

// A table's rows are not padded.
static void add_entry(const struct call *call, int row, int entry) {
  const float *in = in_row(call, row), *values = call->vector + (size_t)entry * call->in_width;
  float *restrict out = out_row(call, row);
  for (int i = 0; i < call->in_width; i++) out[i] = in[i] + values[i];
}

void add_position_rows(const void *context, int begin, int end, int thread) {
  const struct job *job = context;
  for (int row = begin; row < end; row++)
    add_entry(job->call, row, job->runtime->rows[row].learned_position);
}

void add_type_rows(const void *context, int begin, int end, int thread) {
  const struct job *job = context;
  for (int row = begin; row < end; row++) add_entry(job->call, row, job->runtime->rows[row].type);
}

void gather_rows(const void *context, int begin, int end, int thread) {
  const struct call *call = ((const struct job *)context)->call;
  const int width = call->in_width, count = call->out_width / width;
  const int step = call->variant ? count : 1;
  for (int row = begin; row < end; row++)
    for (int tap = 0; tap < count; tap++) {
      const int from = ((const int32_t *)call->vector)[row * count + tap];
      const float *in = from < 0 ? NULL : in_row(call, from);
      float *restrict out = out_row(call, row) + (call->variant ? tap : tap * width);
      for (int i = 0; i < width; i++) out[i * step] = in ? in[i] : 0;
    }
}

// The mean is taken off before squaring, or a large one would cancel the variance away.
void layer_norm_rows(const void *context, int begin, int end, int thread) {
  const struct call *call = ((const struct job *)context)->call;
  const int width = call->in_width;
  const float *weight = call->vector, *bias = weight + round_up(width, LANES);
  for (int row = begin; row < end; row++) {
    const float *in = in_row(call, row);
    float *out = out_row(call, row);
    vf sum = vf_zero(), squares = vf_zero();
    for (int i = 0; i < width; i += LANES) sum = vf_add(sum, vf_load_below(in, i, width, 0));
    const float mean = vf_sum(sum) / (float)width;
    for (int i = 0; i < width; i += LANES) {
      vf x = vf_sub(vf_load_below(in, i, width, mean), vf_set(mean));
      squares = vf_fma(x, x, squares);
    }
    const vf scale = vf_set(1 / sqrtf(vf_sum(squares) / (float)width + call->epsilon));
    for (int i = 0; i < width; i += LANES) {
      vf x = vf_mul(vf_sub(vf_load(in + i), vf_set(mean)), scale);
      vf_store(out + i, vf_fma(x, vf_load(weight + i), vf_load(bias + i)));
    }
  }
}

static void pool_largest(const struct call *call, int first, int count, float *restrict out) {
  for (int row = first + 1; row < first + count; row++) {
    const float *in = in_row(call, row);
    for (int i = 0; i < call->in_width; i++) out[i] = out[i] > in[i] ? out[i] : in[i];
  }
}

static void pool_mean(const struct call *call, int first, int count, float *restrict out) {
  float total = 1;
  for (int n = 1; n < count; n++) {
    const float *in = in_row(call, first + n);
    const float weight = call->variant == POOL_WEIGHTED_MEAN ? (float)(n + 1) : 1;
    for (int i = 0; i < call->in_width; i++) out[i] += weight * in[i];
    total += weight;
  }
  if (call->variant == POOL_MEAN_SQRT_LENGTH) total = sqrtf(total);
  for (int i = 0; i < call->in_width; i++) out[i] /= total;
}

// A wanted row is the last of its input.
void pool_rows(const void *context, int begin, int end, int thread) {
  const struct job *job = context;
  const struct call *call = job->call;
  for (int input = begin; input < end; input++) {
    const int last = job->runtime->wanted_rows[input];
    const int count = job->runtime->rows[last].position + 1, first = last + 1 - count;
    float *out = out_row(call, input);
    memcpy(out, in_row(call, call->variant == POOL_LAST ? last : first),
           call->in_width * sizeof *out);
    if (call->variant == POOL_MAX)
      pool_largest(call, first, count, out);
    else if (call->variant != POOL_FIRST && call->variant != POOL_LAST)
      pool_mean(call, first, count, out);
  }
}
