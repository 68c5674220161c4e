// Attention within a tower's one long input, in 16-bit fixed point; see fixed.h.
//
// Each key meets a thousand queries or so, which repays rounding it. As in full_attention.c a query
// has a lane of its own, so the softmax needs no sum across lanes. A span's weights have one fixed
// scale, so they take a single pass, and it is the values that are scaled to keep the sums in
// range.
#include "elementary.h"
#include "fixed.h"
#include "runtime.h"

enum { KEYS = 128, MOST_PANELS = 2, TURN_PAIRS = 4 };

// A span's largest weight is 2^WEIGHT_BITS. The magnitudes of one dimension's values sum to at most
// VALUE_TOTAL, and rounding adds KEYS / 2, which leaves their products' sum below 2^31.
#define WEIGHT_BITS 14.0f
#define VALUE_TOTAL 130900.0f

// KEYS positions of one head.
struct span {
  float *key_steps, *value_steps;  // one per key, and one per dimension
  int16_t *keys, *values;          // [key][dim] and [dim][key]
  int count;
};

// 16 queries of one head, and their results over the spans so far.
struct panel {
  vi queries[MAX_HEAD_DIM / 2], weights[KEYS / 2];  // pairs of int16
  vf scores[KEYS], results[MAX_HEAD_DIM];
  vf step, largest, total;
  vf decay, gain;  // of the earlier spans' sums, and of this span's
};

INLINE int query_panels(void) { return min_int(tile_panels(TILE_ROWS), MOST_PANELS); }

INLINE size_t span_bytes(int dims) {
  return (KEYS + dims) * sizeof(float) + 2 * KEYS * dims * sizeof(int16_t);
}

size_t tile_attention_bytes(const struct shape *shape) {
  return span_bytes(padded_head(shape)) * divide_up(shape->max_rows, KEYS) * shape->heads;
}

INLINE struct span span_at(const struct job *job, int head, int first) {
  const int dims = padded_head(&job->runtime->shape);
  const size_t index = (size_t)head * divide_up(job->rows, KEYS) + first / KEYS;
  float *steps = (float *)(job->runtime->tile_spans + index * span_bytes(dims));
  int16_t *keys = (int16_t *)(steps + KEYS + dims);
  return (struct span){steps, steps + KEYS, keys, keys + KEYS * dims,
                       min_int(KEYS, job->rows - first)};
}

INLINE vi paired(vi low, vi high) {
  return vi_or(vi_field(low, 0, 0xffff), vi_field(high, -16, 0xffff0000));
}

// Rounds 16 dimensions of a span's values, or the `dims` that are left of the head.
static void round_values(const float *in, size_t stride, int dims, struct span span, int dim) {
  vf rows[KEYS], total = vf_zero(), largest = vf_set(NEGLIGIBLE);
  for (int key = 0; key < KEYS; key++) {
    rows[key] = key < span.count ? vf_load_below(in + key * stride, 0, dims, 0) : vf_zero();
    total = vf_add(total, vf_abs(rows[key]));
    largest = vf_max(vf_abs(rows[key]), largest);
  }
  const vf step = vf_max(vf_mul(largest, vf_set(1 / FIXED_LARGEST)),
                         vf_mul(total, vf_set(1 / VALUE_TOTAL))),
           scale = vf_div(vf_set(1), step);
  vf_store(span.value_steps + dim, step);
  for (int key = 0; key < KEYS; key += 2) {
    const vi pairs =
        paired(vi_round(vf_mul(rows[key], scale)), vi_round(vf_mul(rows[key + 1], scale)));
    UNROLLED_FOR (int lane = 0; lane < LANES; lane++)
      memcpy(span.values + (dim + lane) * KEYS + key, (const char *)&pairs + 4 * lane, 4);
  }
}

// An item is one span of one head.
static void round_spans(const void *context, int begin, int end, int thread) {
  const struct job *job = context;
  const struct shape *shape = &job->runtime->shape;
  const int head_dim = shape->head_dim, dims = padded_head(shape), width = job->call->out_width;
  const size_t stride = padded(job->call->in_width);
  for (int item = begin; item < end; item++) {
    const int head = item % shape->heads, first = item / shape->heads * KEYS;
    const struct span span = span_at(job, head, first);
    const float *keys = in_row(job->call, first) + width + head * head_dim;
    for (int key = 0; key < span.count; key++) {
      const float *in = keys + key * stride;
      for (int dim = 0; dim < dims; dim += LANES)
        __builtin_prefetch(in + width + dim), __builtin_prefetch(in + head_dim + dim, 0, 2);
      span.key_steps[key] = fixed_step(in, head_dim, FIXED_LARGEST);
      to_fixed(in, head_dim, span.key_steps[key], span.keys + key * dims, dims);
    }
    for (int dim = 0; dim < dims; dim += LANES)
      round_values(keys + width + dim, stride, head_dim - dim, span, dim);
  }
}

// Lanes past the input's end repeat its last query.
static void start_panel(const struct job *job, struct panel *panel, int head, int first) {
  const int head_dim = job->runtime->shape.head_dim, dims = padded_head(&job->runtime->shape);
  float steps[LANES];
  for (int lane = 0; lane < LANES; lane++) {
    const float *in = in_row(job->call, min_int(first + lane, job->rows - 1)) + head * head_dim;
    int16_t fixed[MAX_HEAD_DIM];
    steps[lane] = fixed_step(in, head_dim, FIXED_LARGEST);
    to_fixed(in, head_dim, steps[lane], fixed, dims);
    for (int dim = 0; dim < dims; dim += 2)
      memcpy((char *)&panel->queries[dim / 2] + 4 * lane, fixed + dim, 4);
  }
  panel->step = vf_mul(vf_load(steps), vf_set(LOG2_E / sqrtf((float)head_dim)));  // powers of two
  panel->largest = vf_set(-INFINITY), panel->total = vf_zero();
  for (int dim = 0; dim < head_dim; dim++) panel->results[dim] = vf_zero();
}

// Sums the products of `rows` rows of `a` with each panel's columns, over `count` values or more.
INLINE void multiply(int rows, vi sums[TILE_ROWS][MAX_TILE_PANELS], const int16_t *a, int stride,
                     const vi *first_columns, int count) {
  const int panels = query_panels();
  const char *columns[MOST_PANELS];
  UNROLLED_FOR (int p = 0; p < panels; p++)
    columns[p] = (const char *)first_columns + p * sizeof(struct panel);
  EACH_CELL (rows, panels) sums[r][p] = vi_zero();
  for (const int16_t *end = a + count; a < end; a += 2 * TURN_PAIRS) {
    UNROLLED_FOR (int pair = 0; pair < TURN_PAIRS; pair++)
      dot_pair(rows, panels, sums, a, stride, columns, pair);
    UNROLLED_FOR (int p = 0; p < panels; p++) columns[p] += TURN_PAIRS * PAIR_BYTES;
  }
}

INLINE void score_tile(int rows, struct panel *panels, struct span span, int key, int head_dim) {
  vi sums[TILE_ROWS][MAX_TILE_PANELS];
  const int dims = round_up(head_dim, LANES);
  multiply(rows, sums, span.keys + key * dims, dims, panels->queries, head_dim);
  EACH_CELL (rows, query_panels())
    panels[p].scores[key + r] = vf_mul(vf_from_vi(sums[r][p]), vf_set(span.key_steps[key + r]));
}

INLINE void mix_tile(int rows, struct panel *panels, struct span span, int dim) {
  vi sums[TILE_ROWS][MAX_TILE_PANELS];
  multiply(rows, sums, span.values + dim * KEYS, KEYS, panels->weights, span.count);
  EACH_CELL (rows, query_panels()) {
    vf *result = &panels[p].results[dim + r];
    const vf sum = vf_mul(vf_from_vi(sums[r][p]), vf_set(span.value_steps[dim + r]));
    *result = vf_fma(sum, panels[p].gain, vf_mul(*result, panels[p].decay));
  }
}

// Turns a span's scores into weights. Those of keys past its end meet values of zero.
static void weigh(struct panel *panel, int keys) {
  vf even = panel->scores[0], odd = panel->scores[keys - 1], total = vf_zero();
  for (int key = 0; key + 1 < keys; key += 2)
    even = vf_max(panel->scores[key], even), odd = vf_max(panel->scores[key + 1], odd);
  const vf own = vf_max(even, odd), step = panel->step, bits = vf_set(WEIGHT_BITS);
  for (int key = 0; key < keys; key++) {
    const vf weight = vf_exp2(vf_fma(vf_sub(panel->scores[key], own), step, bits));
    total = vf_add(total, weight);
    panel->scores[key] = weight;
  }
  for (int key = keys; key % (2 * TURN_PAIRS); key++) panel->scores[key] = vf_zero();
  for (int key = 0; key < round_up(keys, 2 * TURN_PAIRS); key += 2)
    panel->weights[key / 2] =
        paired(vi_round(panel->scores[key]), vi_round(panel->scores[key + 1]));
  const vf largest = vf_max(own, panel->largest);
  panel->decay = vf_exp2(vf_mul(vf_sub(panel->largest, largest), step));
  panel->gain = vf_exp2(vf_mul(vf_sub(own, largest), step));
  panel->total = vf_fma(total, panel->gain, vf_mul(panel->total, panel->decay));
  panel->largest = largest;
}

// Runs `CALL(rows)` over `count` rows, in tiles of even height that begin at `at`.
#define IN_TILES(count, CALL)                                                               \
  for (int at = 0, rows, tiles = divide_up(count, TILE_ROWS); tiles; at += rows, tiles--) { \
    rows = divide_up((count) - at, tiles);                                                  \
    WITH_CONSTANT_ROWS(rows, CALL)                                                          \
  }

static void attend_span(struct panel *panels, struct span span, int head_dim) {
#define SCORE(constant_rows) score_tile(constant_rows, panels, span, at, head_dim)
#define MIX(constant_rows) mix_tile(constant_rows, panels, span, at)
  IN_TILES(span.count, SCORE)
  for (int p = 0; p < query_panels(); p++) weigh(&panels[p], span.count);
  IN_TILES(head_dim, MIX)
}

static void finish_panel(const struct job *job, struct panel *panel, int head, int first) {
  const int head_dim = job->runtime->shape.head_dim;
  const vf scale = vf_div(vf_set(1), panel->total);
  for (int dim = 0; dim < head_dim; dim++) panel->results[dim] = vf_mul(panel->results[dim], scale);
  for (int lane = 0; lane < min_int(LANES, job->rows - first); lane++) {
    float *restrict out = out_row(job->call, first + lane) + head * head_dim;
    for (int dim = 0; dim < head_dim; dim++) out[dim] = ((float *)&panel->results[dim])[lane];
  }
}

// A head is a few lines in each row, which the hardware does not foresee.
static void fetch_rows(const struct job *job, int head, int first, int count) {
  const int head_dim = job->runtime->shape.head_dim;
  for (int row = first; row < min_int(first + count, job->rows); row++)
    for (int dim = head * head_dim; dim < (head + 1) * head_dim; dim += LANES) {
      __builtin_prefetch(in_row(job->call, row) + dim, 0, 2);
      __builtin_prefetch(out_row(job->call, row) + dim, 1, 2);
    }
}

// An item is some queries of one head. A thread's items follow one head, whose spans stay cached.
static void attend_items(const void *context, int begin, int end, int thread) {
  const struct job *job = context;
  const int queries = query_panels() * LANES, per_head = divide_up(job->rows, queries);
  struct panel panels[MOST_PANELS];
  for (int item = begin; item < end; item++) {
    const int head = item / per_head, first = item % per_head * queries;
    for (int p = 0; p < query_panels(); p++) start_panel(job, &panels[p], head, first + p * LANES);
    for (int key = 0, ahead = 0; key < job->rows; key += KEYS, ahead += queries / 4) {
      if (ahead < queries) fetch_rows(job, head, first + queries + ahead, queries / 4);
      attend_span(panels, span_at(job, head, key), job->runtime->shape.head_dim);
    }
    for (int p = 0; p < query_panels(); p++) finish_panel(job, &panels[p], head, first + p * LANES);
  }
}

void run_tile_attention(const struct job *job) {
  const struct runtime *runtime = job->runtime;
  const int heads = runtime->shape.heads, queries = query_panels() * LANES;
  parallel_for(runtime->pool, round_spans, job, heads * divide_up(job->rows, KEYS), 1);
  parallel_for(runtime->pool, attend_items, job, heads * divide_up(job->rows, queries), 1);
}
