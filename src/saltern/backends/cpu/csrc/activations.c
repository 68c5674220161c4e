#include "activations.h"

enum { FETCH_AHEAD_ROWS = 4 };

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

// The remainder is at most half a step, or 126 of its own.
static void round_remainder(struct layout layout, float *values, float step,
                            struct activations *first) {
  for (int k = 0; k < BLOCK; k += LANES)
    vf_store(values + k,
             vf_fma(vf_from_int8(first->quants + k), vf_set(-step), vf_load(values + k)));
  round_block(layout, values, step * (1.0f / 252), first + 1);
}

// One block is a long chain of dependent instructions, so each stage is done for several at once.
void prepare_block_row(const struct job *job, const float *in, int row) {
  const struct layout layout = layout_of(job->call->format);
  const int inputs = job->call->in_width;
  const size_t stride = operand_stride(layout, job);
  _Alignas(VECTOR_BYTES) float values[GROUP + 1];
  float steps[GROUP / BLOCK];
  struct activations *out =
      (struct activations *)job->runtime->operand + (size_t)row * layout.terms;
  for (int start = 0; start < inputs; start += GROUP) {
    const int blocks = divide_up(min_int(GROUP, inputs - start), BLOCK);
    for (int k = 0; k < blocks * BLOCK; k += LANES)
      vf_store(values + k, vf_load_below(in, start + k, inputs, 0));
    values[blocks * BLOCK] = 0;
    for (int i = 0; i < blocks && is_rotated(job->call->format); i++)
      rotate_block(values + i * BLOCK, ACTIVATION_ROTATION, values + i * BLOCK);
    for (int i = 0; i < blocks; i++) steps[i] = block_step(layout, values + i * BLOCK);
    for (int i = 0; i < blocks; i++, out += stride) {
      __builtin_prefetch(out + FETCH_AHEAD_ROWS, 1);
      round_block(layout, values + i * BLOCK, steps[i], out);
      if (layout.terms == 2) round_remainder(layout, values + i * BLOCK, steps[i], out);
    }
  }
}

void copy_block_row(const struct job *job, int from, int to) {
  const struct layout layout = layout_of(job->call->format);
  const size_t stride = operand_stride(layout, job), terms = layout.terms;
  struct activations *block = (struct activations *)job->runtime->operand;
  for (int left = divide_up(job->call->in_width, BLOCK); left; left--, block += stride)
    for (size_t term = 0; term < terms; term++)
      block[to * terms + term] = block[from * terms + term];
}
