// Attention in which each row sees its whole input, straight from rows of [q | k | v].
//
// It works in float32. Inputs are mostly short and their keys are not kept, so rounding them to
// fixed point costs more than it saves. Each of 16 queries has a lane of the scores, so that the
// softmax needs no sum across lanes, and every sum is one chain in ascending order.
#include "elementary.h"
#include "fixed.h"
#include "runtime.h"

// Up to 16 queries of one head, and their results over the spans so far.
struct queries {
  _Alignas(VECTOR_BYTES) float by_dim[MAX_HEAD_DIM][LANES];
  float weights[SPAN][LANES];  // one span's scores, and then its weights
  float results[LANES][MAX_HEAD_DIM];
  float largest[LANES], total[LANES], decay[LANES];
  int count;
};

// Keys or values: `count` rows, `stride` floats apart.
struct span {
  const float *first;
  size_t stride;
  int count;
};

INLINE void score_tile(int rows, struct queries *queries, struct span keys, int key, int dims) {
  vf sums[TILE_ROWS];
  const float *first = keys.first + key * keys.stride;
  UNROLLED_FOR (int r = 0; r < rows; r++) sums[r] = vf_zero();
  for (int dim = 0; dim < dims; dim++) {
    const vf across = vf_load(queries->by_dim[dim]);
    UNROLLED_FOR (int r = 0; r < rows; r++)
      sums[r] = vf_fma(vf_set(first[r * keys.stride + dim]), across, sums[r]);
  }
  UNROLLED_FOR (int r = 0; r < rows; r++) vf_store(queries->weights[key + r], sums[r]);
}

static void score_span(struct queries *queries, struct span keys, int dims) {
#define SCORE(constant_rows) score_tile(constant_rows, queries, keys, key, dims)
  for (int key = 0, rows, tiles = divide_up(keys.count, TILE_ROWS); tiles; key += rows, tiles--) {
    rows = divide_up(keys.count - key, tiles);
    WITH_CONSTANT_ROWS(rows, SCORE)
  }
}

// Weights are relative to the largest score so far, so the earlier spans' sums decay when it rises.
static void weigh_span(struct queries *queries, int keys) {
  const vf before = vf_load(queries->largest);
  vf largest = before;
  for (int key = 0; key < keys; key++) largest = vf_max(vf_load(queries->weights[key]), largest);
  const vf decay = vf_exp2(vf_sub(before, largest));
  vf total = vf_mul(vf_load(queries->total), decay);
  for (int key = 0; key < keys; key++) {
    const vf weight = vf_exp2(vf_sub(vf_load(queries->weights[key]), largest));
    vf_store(queries->weights[key], weight);
    total = vf_add(total, weight);
  }
  vf_store(queries->largest, largest);
  vf_store(queries->total, total);
  vf_store(queries->decay, decay);
}

// Lanes past the head's end hold another head's values, and their results are dropped.
INLINE void mix_tile(int rows, struct queries *queries, struct span values, int query, int dim) {
  vf sums[TILE_ROWS];
  UNROLLED_FOR (int r = 0; r < rows; r++)
    sums[r] = vf_mul(vf_load(queries->results[query + r] + dim), vf_set(queries->decay[query + r]));
  const float *weights = queries->weights[0] + query, *value = values.first + dim;
  for (int key = 0; key < values.count; key++, weights += LANES, value += values.stride) {
    const vf along = vf_load(value);
    UNROLLED_FOR (int r = 0; r < rows; r++) sums[r] = vf_fma(vf_set(weights[r]), along, sums[r]);
  }
  UNROLLED_FOR (int r = 0; r < rows; r++) vf_store(queries->results[query + r] + dim, sums[r]);
}

static void mix_span(struct queries *queries, struct span values, int dims) {
#define MIX(constant_rows) mix_tile(constant_rows, queries, values, query, dim)
  for (int query = 0, rows, tiles = divide_up(queries->count, TILE_ROWS); tiles;
       query += rows, tiles--) {
    rows = divide_up(queries->count - query, tiles);
    for (int dim = 0; dim < dims; dim += LANES) {
      WITH_CONSTANT_ROWS(rows, MIX)
    }
  }
}

static void start_queries(struct queries *queries, struct span from, int dims) {
  const vf scale = vf_set(LOG2_E / sqrtf((float)dims));  // scores are powers of two
  queries->count = from.count;
  for (int dim = 0; dim < dims; dim++) vf_store(queries->by_dim[dim], vf_zero());
  for (int query = 0; query < from.count; query++) {
    const float *values = from.first + query * from.stride;
    for (int dim = 0; dim < dims; dim++) queries->by_dim[dim][query] = values[dim];
    for (int dim = 0; dim < dims; dim += LANES) vf_store(queries->results[query] + dim, vf_zero());
  }
  for (int dim = 0; dim < dims; dim++)
    vf_store(queries->by_dim[dim], vf_mul(vf_load(queries->by_dim[dim]), scale));
  vf_store(queries->largest, vf_set(-INFINITY));
  vf_store(queries->total, vf_zero());
}

// A head is a few lines in each row, which the hardware does not foresee.
INLINE void fetch_head(struct span span, int dims) {
  for (int row = 0; row < span.count; row++)
    for (int dim = 0; dim < dims; dim += LANES)
      __builtin_prefetch(span.first + row * span.stride + dim, 0, 2);
}

static void attend_from(const struct job *job, int row, int head) {
  const struct call *call = job->call;
  const int dims = job->runtime->shape.head_dim, width = call->out_width;
  const int position = job->runtime->rows[row].position, length = job->runtime->rows[row].length;
  const size_t stride = padded(call->in_width);
  const float *input = in_row(call, row - position) + head * dims;
  const struct span own = {input + position * stride, stride, min_int(LANES, length - position)};
  struct queries queries;
  fetch_head((struct span){own.first + dims, stride, own.count},
             dims);  // each is for the next head
  start_queries(&queries, own, dims);
  for (int key = 0; key < length; key += SPAN) {
    const float *keys = input + key * stride + width;
    const int count = min_int(SPAN, length - key);
    if (position == 0) fetch_head((struct span){keys + dims, stride, count}, dims);
    score_span(&queries, (struct span){keys, stride, count}, dims);
    if (position == 0) fetch_head((struct span){keys + width + dims, stride, count}, dims);
    weigh_span(&queries, count);
    fetch_head((struct span){out_row(call, row) + head * dims, padded(width), own.count}, dims);
    mix_span(&queries, (struct span){keys + width, stride, count}, dims);
  }
  for (int query = 0; query < queries.count; query++) {
    float *restrict out = out_row(call, row + query) + head * dims;
    const float scale = 1 / queries.total[query];
    for (int dim = 0; dim < dims; dim++) out[dim] = queries.results[query][dim] * scale;
  }
}

// An item is one head, and the sets of queries that begin within 16 rows of the step.
static void attend_items(const void *context, int begin, int end, int thread) {
  const struct job *job = context;
  const int heads = job->runtime->shape.heads;
  for (int item = begin; item < end; item++) {
    const int first = item / heads * LANES;
    for (int row = first; row < min_int(first + LANES, job->rows); row++)
      if (job->runtime->rows[row].position % LANES == 0) attend_from(job, row, item % heads);
  }
}

void run_full_attention(const struct job *job) {
  parallel_for(job->runtime->pool, attend_items, job,
               divide_up(job->rows, LANES) * job->runtime->shape.heads, 2);
}
