// The small operations, in which each row stands alone.
#include "gating.h"
#include "runtime.h"

void rms_normalize(const float *in, const float *weight, float epsilon, int width, float *out) {
  vf squares = vf_zero();
  for (int i = 0; i < width; i += LANES) {
    vf x = vf_load_below(in, i, width, 0);
    squares = vf_fma(x, x, squares);
  }
  vf scale = vf_set(1 / sqrtf(vf_sum(squares) / (float)width + epsilon));
  for (int i = 0; i < width; i += LANES)
    vf_store(out + i, vf_mul(vf_mul(vf_load(in + i), scale), vf_load(weight + i)));
}

void rms_norm_rows(const void *context, int begin, int end, int thread) {
  const struct call *call = ((const struct job *)context)->call;
  for (int row = begin; row < end; row++) {
    float *out = out_row(call, row);
    rms_normalize(in_row(call, row), call->vector, call->epsilon, call->in_width, out);
    for (int i = 0; call->add && i < call->in_width; i += LANES)
      vf_store(out + i, vf_add(vf_load(out + i), vf_load(add_row(call, row) + i)));
  }
}

// Writes a row's cosines, then its sines. The angle is rounded to float32, as in training.
void angle_rows(const void *context, int begin, int end, int thread) {
  const struct job *job = context;
  int half = job->call->out_width / 2;
  for (int row = begin; row < end; row++) {
    float *out = out_row(job->call, row), position = (float)job->runtime->rows[row].position;
    for (int i = 0; i < half; i++)
      sine_cosine(position * job->call->vector[i], out + half + i, out + i);
    for (int i = 0; i < 2 * half; i++) out[i] *= job->call->scale;
  }
}

void wanted_rows(const void *context, int begin, int end, int thread) {
  const struct job *job = context;
  const struct call *call = job->call;
  for (int row = begin; row < end; row++)
    memcpy(out_row(call, row), in_row(call, job->runtime->wanted_rows[row]),
           call->in_width * sizeof(float));
}

void join_rows(const void *context, int begin, int end, int thread) {
  const struct call *call = ((const struct job *)context)->call;
  for (int row = begin; row < end; row++) {
    memcpy(out_row(call, row), in_row(call, row), call->in_width * sizeof(float));
    memcpy(out_row(call, row) + call->in_width, add_row(call, row),
           call->add_width * sizeof(float));
  }
}

void gate_rows(const void *context, int begin, int end, int thread) {
  const struct call *call = ((const struct job *)context)->call;
  const size_t stride = padded(call->in_width);
  for (size_t at = begin * stride; at < end * stride; at += LANES)
    vf_store(call->out + at,
             vf_gate(call->variant, call, vf_load(call->in + at), vf_load(call->add + at)));
}

void soft_cap_rows(const void *context, int begin, int end, int thread) {
  const struct call *call = ((const struct job *)context)->call;
  const size_t stride = padded(call->in_width);
  const float cap = call->limit;
  for (size_t at = begin * stride; at < end * stride; at += LANES)
    vf_store(call->out + at, vf_soft_cap(vf_load(call->in + at), cap));
}
