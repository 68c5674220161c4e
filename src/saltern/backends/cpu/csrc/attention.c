// Attention over the paged KV cache. attention_plan.c says how the work is cut.
#include "attention.h"

#include "elementary.h"

enum { SPAN_PAGES = SPAN / PAGE_TOKENS, PAGE_PAIRS = PAGE_TOKENS / 2 };
enum { LARGEST_SCORE, WEIGHT_SUM };  // after a partial result's values; a sum of 0 marks it empty

// A few queries against one span of one KV head.
struct tile {
  _Alignas(VECTOR_BYTES) int16_t queries[TILE_ROWS][MAX_HEAD_DIM];
  float scores[TILE_ROWS][SPAN], value_steps[SPAN];
  int16_t weights[TILE_ROWS][SPAN];
  float results[TILE_ROWS][MAX_HEAD_DIM + LANES];
  float query_steps[TILE_ROWS], weight_steps[TILE_ROWS];
  int begin[TILE_ROWS], end[TILE_ROWS];  // the keys of the span that each query sees
  int first_page, end_page;              // the pages that any of them sees
  char *pages[SPAN_PAGES];
  float cap;  // of the scores, or 0
  bool cold;  // the pages are probably not in this core's cache yet
};

INLINE void score_pages(int rows, int panels, const struct shape *shape, struct tile *tile,
                        int page) {
  vi sums[TILE_ROWS][MAX_TILE_PANELS];
  const char *const *keys = (const char *const *)tile->pages + page;
  EACH_CELL (rows, panels) sums[r][p] = vi_zero();
  const int pairs = padded_head(shape) / 2;
  // Pages are scattered, so the hardware cannot guess the next ones. These pages' values and later
  // pages' keys are fetched a line at a time, since a burst of requests would stall the arithmetic.
  char *next[MAX_TILE_PANELS];
  UNROLLED_FOR (int p = 0; p < panels; p++)
    next[p] = tile->pages[min_int(page + p + max_int(2, panels), tile->end_page - 1)];
  for (int turn = 0; turn < pairs; turn += 4)
    UNROLLED_FOR (int i = 0; i < 4; i++) {
      if (tile->cold)
        UNROLLED_FOR (int p = 0; p < panels; p++) {
          __builtin_prefetch(next[p] + (turn + i) * PAIR_BYTES);
          __builtin_prefetch(keys[p] + (pairs + turn + i) * PAIR_BYTES);
        }
      dot_pair(rows, panels, sums, tile->queries[0], MAX_HEAD_DIM, keys, turn + i);
    }
  if (tile->cold)
    UNROLLED_FOR (int p = 0; p < panels; p++)
      __builtin_prefetch(key_steps(shape, next[p])),
          __builtin_prefetch(value_steps(shape, next[p]));
  EACH_CELL (rows, panels) {
    vf steps = vf_load(key_steps(shape, tile->pages[page + p]));
    vf_store(tile->scores[r] + (page + p) * PAGE_TOKENS, vf_mul(vf_from_vi(sums[r][p]), steps));
  }
}

INLINE void score_keys(int rows, const struct shape *shape, struct tile *tile) {
  const int widest = tile_panels(rows);
  for (int page = tile->first_page, panels; page < tile->end_page; page += panels) {
    panels = page + widest <= tile->end_page ? widest : 1;
    if (panels == widest)
      score_pages(rows, widest, shape, tile, page);
    else
      score_pages(rows, 1, shape, tile, page);
  }
}

// A capped score is no multiple of its query's step, so that is multiplied in first.
static void cap_scores(struct tile *tile, int rows) {
  const float cap = tile->cap;
  for (int r = 0; r < rows; r++) {
    const vf step = vf_set(tile->query_steps[r]);
    float *scores = tile->scores[r];
    for (int at = tile->first_page * PAGE_TOKENS; at < tile->end_page * PAGE_TOKENS; at += LANES)
      vf_store(scores + at, vf_soft_cap(vf_mul(vf_load(scores + at), step), cap));
    tile->query_steps[r] = 1;
  }
}

// `x` holds keys `at` onwards. Slots that the query does not see may hold anything, NaN included.
INLINE vf visible(vf x, int at, int begin, int end, float fill) {
  return at >= begin && at + LANES <= end ? x : vf_keep(x, begin - at, end - at, fill);
}

INLINE float largest_score(const struct tile *tile, int r, int first, int last, int begin,
                           int end) {
  vf top = vf_set(-INFINITY);
  for (int at = first; at < last; at += LANES)
    top = vf_max(visible(vf_load(tile->scores[r] + at), at, begin, end, -INFINITY), top);
  return vf_largest(top);
}

// Turns one query's scores into weights, with each value's own step multiplied in.
INLINE void weigh_scores(struct tile *tile, int r, float largest, float *facts, int first, int last,
                         int begin, int end) {
  float *scores = tile->scores[r];
  vf step = vf_set(tile->query_steps[r]), sum = vf_zero(), total = vf_zero(), heaviest = vf_zero();
  for (int at = first; at < last; at += LANES) {
    vf weight = vf_exp2(vf_mul(vf_sub(vf_load(scores + at), vf_set(largest)), step));
    vf scaled = visible(vf_mul(weight, vf_load(tile->value_steps + at)), at, begin, end, 0);
    sum = vf_add(sum, visible(weight, at, begin, end, 0));
    total = vf_add(total, scaled);
    heaviest = vf_max(scaled, heaviest);
    vf_store(scores + at, scaled);
  }
  float by_total = vf_sum(total) * (1 / WEIGHT_TOTAL),
        by_heaviest = vf_largest(heaviest) * (1 / FIXED_LARGEST);
  tile->weight_steps[r] = by_heaviest > by_total ? by_heaviest : by_total;
  facts[LARGEST_SCORE] = largest * tile->query_steps[r];
  facts[WEIGHT_SUM] = vf_sum(sum);
}

// Each stage ends in a slow sum across lanes, so it is done for every query before the next.
// If `whole`, all the queries see all the span.
INLINE void weigh_stages(const struct shape *shape, struct tile *tile, int rows, bool whole) {
  const int first = whole ? 0 : tile->first_page * PAGE_TOKENS,
            last = whole ? SPAN : tile->end_page * PAGE_TOKENS;
  float largest[TILE_ROWS];
  for (int r = 0; r < rows; r++)
    largest[r] = largest_score(tile, r, first, last, whole ? 0 : tile->begin[r],
                               whole ? SPAN : tile->end[r]);
  for (int r = 0; r < rows; r++)
    weigh_scores(tile, r, largest[r], tile->results[r] + padded_head(shape), first, last,
                 whole ? 0 : tile->begin[r], whole ? SPAN : tile->end[r]);
  for (int r = 0; r < rows; r++)
    to_fixed(tile->scores[r] + first, last - first, tile->weight_steps[r], tile->weights[r] + first,
             last - first);
}

static void weigh(const struct shape *shape, struct tile *tile, int rows) {
  for (int page = tile->first_page; page < tile->end_page; page++)
    vf_store(tile->value_steps + page * PAGE_TOKENS,
             vf_load(value_steps(shape, tile->pages[page])));
  bool whole = true;
  for (int r = 0; r < rows; r++) whole &= tile->end[r] - tile->begin[r] == SPAN;
  if (whole)
    weigh_stages(shape, tile, rows, true);
  else
    weigh_stages(shape, tile, rows, false);
}

INLINE void mix_dims(int rows, int panels, const struct shape *shape, struct tile *tile, int dim) {
  vi sums[TILE_ROWS][MAX_TILE_PANELS];
  EACH_CELL (rows, panels) sums[r][p] = vi_zero();
  for (int page = tile->first_page; page < tile->end_page; page++) {
    const char *values[MAX_TILE_PANELS];
    UNROLLED_FOR (int p = 0; p < panels; p++)
      values[p] =
          page_values(shape, tile->pages[page]) + (dim / LANES + p) * PAGE_PAIRS * PAIR_BYTES;
    UNROLLED_FOR (int pair = 0; pair < PAGE_PAIRS; pair++)
      dot_pair(rows, panels, sums, tile->weights[0] + page * PAGE_TOKENS, SPAN, values, pair);
  }
  EACH_CELL (rows, panels)
    vf_store(tile->results[r] + dim + p * LANES,
             vf_mul(vf_from_vi(sums[r][p]), vf_set(tile->weight_steps[r])));
}

INLINE void attend_tile(int rows, const struct shape *shape, struct tile *tile) {
  score_keys(rows, shape, tile);
  if (tile->cap) cap_scores(tile, rows);
  weigh(shape, tile, rows);
  const int widest = tile_panels(rows), dims = padded_head(shape);
  int dim = 0;
  for (; dim + widest * LANES <= dims; dim += widest * LANES)
    mix_dims(rows, widest, shape, tile, dim);
  for (; widest > 1 && dim < dims; dim += LANES) mix_dims(rows, 1, shape, tile, dim);
}

// Merges the partial result `next` into `state`, which covers the keys before it.
static void fold(float *state, const float *next, int dims) {
  float *facts = state + dims;
  const float *next_facts = next + dims;
  if (next_facts[WEIGHT_SUM] == 0) return;
  if (facts[WEIGHT_SUM] == 0) {
    memcpy(state, next, (dims + 2) * sizeof *state);
    return;
  }
  // The side with the smaller largest score is scaled down to the other's.
  float gap = next_facts[LARGEST_SCORE] - facts[LARGEST_SCORE];
  const float *small = gap > 0 ? state : next, *large = gap > 0 ? next : state;
  vf scale = vf_exp2(vf_set(-fabsf(gap)));
  float largest = large[dims + LARGEST_SCORE];
  for (int i = 0; i < dims + LANES; i += LANES)
    vf_store(state + i, vf_fma(vf_load(small + i), scale, vf_load(large + i)));
  facts[LARGEST_SCORE] = largest;
}

INLINE float *partial_at(const struct runtime *runtime, int slot, int head) {
  return runtime->partials +
         ((size_t)slot * runtime->shape.heads + head) * partial_floats(&runtime->shape);
}

static void run_tile(const struct shape *shape, struct tile *tile, int rows,
                     float *const states[]) {
  tile->first_page = SPAN_PAGES, tile->end_page = 0;
  for (int r = 0; r < rows; r++) {
    tile->first_page = min_int(tile->first_page, tile->begin[r] / PAGE_TOKENS);
    tile->end_page = max_int(tile->end_page, divide_up(tile->end[r], PAGE_TOKENS));
  }
#define ATTEND(constant_rows) attend_tile(constant_rows, shape, tile)
  WITH_CONSTANT_ROWS(rows, ATTEND)
  for (int r = 0; r < rows; r++) fold(states[r], tile->results[r], padded_head(shape));
  tile->cold = false;
}

static void attend_span(const struct job *job, const struct piece *piece, int kv_head, int span,
                        struct tile *tile) {
  const struct runtime *runtime = job->runtime;
  const struct shape *shape = &runtime->shape;
  const int group = shape->heads / shape->kv_heads, dims = padded_head(shape),
            window = job->call->window;
  float *states[TILE_ROWS];
  const enum reach reach = reach_of(job->call);
  const struct cache *cache = &runtime->caches[reach];
  int rows = 0, pages = max_int(0, piece->first_key - span * SPAN) / PAGE_TOKENS;
  tile->cold = true;
  for (int m = 0; m < piece->member_count; m++) {
    struct member member = cache->members[piece->first_member + m];
    int after = end_seen(shape, reach, runtime->rows[member.row].position) - span * SPAN;
    int begin = window ? max_int(0, after - window) : 0, end = min_int(after, SPAN);
    for (; pages * PAGE_TOKENS < end; pages++)
      tile->pages[pages] = page_at(shape, cache, piece->blocks, span * SPAN_PAGES + pages,
                                   job->call->layer, kv_head);
    for (int head = kv_head * group; head < (kv_head + 1) * group; head++) {
      float *state = partial_at(runtime, member.slot, head);
      if (span == piece->first_key / SPAN) state[dims + WEIGHT_SUM] = 0;
      if (begin >= end) continue;
      size_t query = (size_t)member.row * shape->heads + head;
      memcpy(tile->queries[rows], runtime->queries + query * dims, dims * sizeof(int16_t));
      tile->query_steps[rows] = runtime->query_steps[query];
      tile->begin[rows] = begin, tile->end[rows] = end, states[rows] = state;
      if (++rows == TILE_ROWS) run_tile(shape, tile, rows, states), rows = 0;
    }
  }
  if (rows) run_tile(shape, tile, rows, states);
}

// An item is one piece of one KV head. A thread's items follow one head, whose pages stay cached.
static void attend_pieces(const void *context, int begin, int end, int thread) {
  const struct job *job = context;
  const struct shape *shape = &job->runtime->shape;
  const struct cache *cache = &job->runtime->caches[reach_of(job->call)];
  const int pieces = cache->piece_count, dims = padded_head(shape);
  struct tile tile;
  tile.cap = job->call->limit * LOG2_E;
  for (int r = 0; r < TILE_ROWS; r++) vf_store(tile.results[r] + dims, vf_zero());
  for (int item = begin; item < end; item++) {
    const struct piece *piece = &cache->pieces[item % pieces];
    for (int span = piece->first_key / SPAN; span < piece->end_span; span++)
      attend_span(job, piece, item / pieces, span, &tile);
  }
}

// A sink is a last partial result, of one key whose value is zero.
static void fold_sink(float *state, float score, int dims) {
  float sink[MAX_HEAD_DIM + LANES];
  memset(sink, 0, (dims + LANES) * sizeof *sink);
  sink[dims + LARGEST_SCORE] = score * LOG2_E, sink[dims + WEIGHT_SUM] = 1;
  fold(state, sink, dims);
}

static void finish_rows(const void *context, int begin, int end, int thread) {
  const struct job *job = context;
  const struct runtime *runtime = job->runtime;
  const int head_dim = runtime->shape.head_dim, dims = padded_head(&runtime->shape);
  const enum reach reach = reach_of(job->call);
  const float *sinks = job->call->vector;
  for (int r = begin; r < end; r++) {
    const int slot = runtime->rows[r].first_slot[reach], slots = runtime->rows[r].slot_count[reach];
    float *out = out_row(job->call, r);
    for (int head = 0; head < runtime->shape.heads; head++, out += head_dim) {
      float *state = partial_at(runtime, slot, head);
      for (int i = 1; i < slots; i++) fold(state, partial_at(runtime, slot + i, head), dims);
      if (sinks) fold_sink(state, sinks[head], dims);
      float scale = 1 / state[dims + WEIGHT_SUM];
      for (int i = 0; i < head_dim; i++) out[i] = state[i] * scale;
    }
  }
}

void run_attention(const struct job *job) {
  const struct runtime *runtime = job->runtime;
  const int pieces = runtime->caches[reach_of(job->call)].piece_count;
  parallel_for(runtime->pool, attend_pieces, job, pieces * runtime->shape.kv_heads, 1);
  for_each_row(job, finish_rows);
}
