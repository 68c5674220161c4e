// Turns rows of [q | k | v] into fixed point: queries for this step, keys and values for the cache.
// Cross-attention has the two apart: rows of [k | v] for its memory, and rows of q.
#include "attention.h"
#include "elementary.h"

// Copies one head to `out`, normalized if there is a weight for that, and rotated as far as the
// angles go.
static void place_head(const struct call *call, const float *head, const float *norm,
                       const float *angles, int head_dim, float *restrict out) {
  float normalized[MAX_HEAD_DIM];
  if (norm) {
    rms_normalize(head, norm, call->epsilon, head_dim, normalized);
    head = normalized;
  }
  const int half = call->add_width / 2;
  for (int i = 2 * half; i < head_dim; i++) out[i] = head[i];
  for (int i = 0; i < half; i++) {
    float cosine = angles[i], sine = angles[half + i];
    out[i] = head[i] * cosine - head[half + i] * sine;
    out[half + i] = head[half + i] * cosine + head[i] * sine;
  }
}

static void store_key(const struct shape *shape, const float *key, char *page, int slot) {
  int16_t fixed[MAX_HEAD_DIM];
  int dims = padded_head(shape);
  float step = key_steps(shape, page)[slot] = fixed_step(key, shape->head_dim, FIXED_LARGEST);
  to_fixed(key, shape->head_dim, step, fixed, dims);
  for (int i = 0; i < dims; i += 2)
    memcpy(page + i / 2 * PAIR_BYTES + slot * 2 * sizeof *fixed, fixed + i, 2 * sizeof *fixed);
}

static void store_value(const struct shape *shape, const float *value, char *page, int slot) {
  vf largest = vf_set(NEGLIGIBLE), poison = vf_zero();  // poison turns NaN if a value is not finite
  for (int i = 0; i < shape->head_dim; i += LANES) {
    vf x = vf_load_below(value, i, shape->head_dim, 0);
    largest = vf_max(vf_abs(x), largest);
    poison = vf_fma(x, vf_zero(), poison);
  }
  float step = value_steps(shape, page)[slot] =
      vf_largest(largest) * (1 / VALUE_LARGEST) + vf_sum(poison);
  int16_t fixed[MAX_HEAD_DIM],
      *values = (int16_t *)page_values(shape, page) + slot / 2 * 2 * LANES + slot % 2;
  int dims = padded_head(shape);
  to_fixed(value, shape->head_dim, step, fixed, dims);
  for (int i = 0; i < dims; i += LANES, values += PAGE_TOKENS * LANES)
    UNROLLED_FOR (int lane = 0; lane < LANES; lane++) values[2 * lane] = fixed[i + lane];
}

void store_kv_rows(const void *context, int begin, int end, int thread) {
  const struct job *job = context;
  const struct runtime *runtime = job->runtime;
  const struct shape *shape = &runtime->shape;
  const struct call *call = job->call;
  const int head_dim = shape->head_dim, dims = padded_head(shape);
  const enum reach reach = reach_of(call);
  const size_t queries = call->op == OP_REMEMBER ? 0 : shape->heads;
  // Scores are powers of two.
  const float score_scale = LOG2_E / sqrtf((float)head_dim) * call->scale;
  float placed[MAX_HEAD_DIM] = {0};
  for (int r = begin; r < end; r++) {
    const struct row *row = &runtime->rows[r];
    const float *head = in_row(call, r), *angles = call->add ? add_row(call, r) : NULL;
    for (size_t at = r * queries; at < (r + 1) * queries; at++, head += head_dim) {
      place_head(call, head, call->query_norm, angles, head_dim, placed);
      float step = fixed_step(placed, head_dim, FIXED_LARGEST);
      to_fixed(placed, head_dim, step, runtime->queries + at * dims, dims);
      runtime->query_steps[at] = step * score_scale;
    }
    if (call->op == OP_CROSS_ATTENTION) continue;
    char *page = page_at(shape, &runtime->caches[reach], row->blocks[reach],
                         row->position / PAGE_TOKENS, call->layer, 0);
    for (int h = 0; h < shape->kv_heads; h++, head += head_dim, page += page_bytes(shape)) {
      place_head(call, head, call->key_norm, angles, head_dim, placed);
      store_key(shape, placed, page, row->position % PAGE_TOKENS);
      store_value(shape, head + shape->kv_heads * head_dim, page, row->position % PAGE_TOKENS);
    }
  }
}
