// The state of a loaded model, shared by the kernels. All of it lies in one workspace, so a step
// allocates nothing.
#pragma once
#include "pool.h"
#include "vector.h"

enum {
  WIDTH_UNIT = 2 * LANES,  // rows and matrices are padded to a multiple of this
  MAX_HEAD_DIM = 256,
  PAGE_TOKENS = LANES,  // a KV block is one or more pages
  SPAN = 256,           // attention cuts keys into spans of this many absolute positions
  MAX_RANK = 512,       // of a LoRA adapter, in each of a product's three parts
  COHORT_ROWS = 4,
  SPARE_SLOTS = 1024,  // room for partial results, beyond one per row
};

INLINE int padded(int width) { return round_up(width, WIDTH_UNIT); }
INLINE int padded_head(const struct shape *shape) { return round_up(shape->head_dim, LANES); }

// A page holds 16 tokens of one KV head in one layer: keys as [dim pair][token][2], then values
// as [16 dims][token pair][dim][2], both int16, then each token's key step and value step.
INLINE size_t page_half_bytes(const struct shape *shape) {
  return (size_t)padded_head(shape) * PAGE_TOKENS * sizeof(int16_t);
}
INLINE size_t page_bytes(const struct shape *shape) {
  return 2 * page_half_bytes(shape) + 2 * VECTOR_BYTES;
}

// Which keys a layer sees. Each reach has its own plan, and a window has its own blocks and tables.
enum reach { REACH_ALL, REACH_WINDOW, REACH_MEMORY, REACHES };

INLINE enum reach reach_of(const struct call *call) {
  if (call->op == OP_CROSS_ATTENTION) return REACH_MEMORY;
  return call->window ? REACH_WINDOW : REACH_ALL;
}
INLINE const int32_t *blocks_of(const struct slice *slice, enum reach reach) {
  return reach == REACH_WINDOW ? slice->window_blocks : slice->blocks;
}
// The earliest key that a query sees in any layer of a reach.
INLINE int first_seen(const struct shape *shape, enum reach reach, int position) {
  if (reach == REACH_WINDOW) return max_int(0, position + 1 - shape->window);
  return reach == REACH_ALL ? shape->memory_positions : 0;
}
// One past the latest.
INLINE int end_seen(const struct shape *shape, enum reach reach, int position) {
  return reach == REACH_MEMORY ? shape->memory_rows : position + 1;
}

// One token of the step.
struct row {
  const int32_t *blocks[REACHES];
  const float *embedded;  // a media encoder's row, in place of the token; or NULL
  const struct update *adapter;
  int32_t token, position;
  int32_t type, learned_position;
  int32_t length;                                    // of its slice's sequence so far
  int32_t first_slot[REACHES], slot_count[REACHES];  // its partial attention results, in key order
};

// Some rows that attend to the same spans of keys. They share one pass over those keys.
struct piece {
  const int32_t *blocks;
  int32_t first_key, end_span;  // no member sees an earlier key, whose block may be gone
  int32_t first_member, member_count;
};

struct member {
  int32_t row, slot;
};

struct spans {
  int32_t begin, end;
};

// Where one slice's rows begin, and whose keys it shares.
struct lineage {
  int32_t first_row, split;
  struct spans seen, shared;
  int32_t leader;
  int32_t piece;  // for the span being planned
};

// The layers of one reach: their keys and values, and the step's attention to them.
struct cache {
  char *pages;  // [block][page][layer][kv head]
  int layers, first_block, end_block;
  struct piece *pieces;
  struct member *members;
  int piece_count;
};

// One thread's memory for sampling: an entry per token of the vocabulary.
struct sampler_scratch {
  float *logits, *weights;
  int32_t *counts;  // all zero between draws
  uint64_t *candidates;
};

// One expert of one row, and the slot in which it is computed.
struct choice {
  int32_t expert, slot;
  float weight;
};

// Some of one expert's slots.
struct band {
  int32_t expert, first_slot, rows;
};

// Where the current layer sends its rows; see experts.c.
struct routing {
  struct choice *choices;  // [row][chosen]
  int32_t *counts;         // one per expert
  struct band *bands;
  int band_count;
};

// Some rows with one adapter, or with none. They share one pass over its weights.
struct cohort {
  const struct update *adapter;
  int32_t count, rows[COHORT_ROWS];
};

struct runtime {
  struct shape shape;
  struct pool *pool;
  const struct call *calls;
  int call_count, memory_calls;
  struct cache caches[REACHES];

  struct row *rows;
  int32_t *wanted_rows;
  int row_count, wanted_count;
  struct slice *parts;  // see cut_slices

  char *operand;  // a product's left side, in the form that its matrix's format needs
  float *operand_steps;
  int32_t *operand_terms;  // see product_winograd.c

  int16_t *queries;  // [row][head][padded head]
  float *query_steps;
  float *partials;  // [slot][head][partial_floats]
  struct lineage *lineages;
  char *tile_spans;  // a tower's keys and values; see tile_attention.c

  struct cohort *cohorts[2];  // of all rows, and of the wanted ones
  int cohort_counts[2];       // 0 if none of those has an adapter
  float *ranks;               // each row of a product, between its adapter's two matrices

  struct routing *routing;
  struct sampler_scratch *samplers;
};

// A kernel's context: one call, on the rows of the current step.
struct job {
  const struct runtime *runtime;
  const struct call *call;
  int rows;
};

// A partial result is the weighted values, then the largest score and the sum of the weights.
INLINE size_t partial_floats(const struct shape *shape) {
  return (size_t)padded_head(shape) + LANES;
}

INLINE char *page_at(const struct shape *shape, const struct cache *cache, const int32_t *blocks,
                     int page, int layer, int kv_head) {
  int per_block = shape->block_size / PAGE_TOKENS;
  size_t index =
      (size_t)(blocks[page / per_block] - cache->first_block) * per_block + page % per_block;
  return cache->pages +
         ((index * cache->layers + layer) * shape->kv_heads + kv_head) * page_bytes(shape);
}

INLINE float *out_row(const struct call *call, int row) {
  return call->out + (size_t)row * padded(call->out_width);
}
INLINE const float *in_row(const struct call *call, int row) {
  return call->in + (size_t)row * padded(call->in_width);
}
INLINE const float *add_row(const struct call *call, int row) {
  return call->add + (size_t)row * padded(call->add_width);
}

// Runs a task whose items are the job's rows. A few rows are not worth waking a thread for.
INLINE void for_each_row(const struct job *job, task_fn *task) {
  parallel_for(job->runtime->pool, task, job, job->rows, 2);
}

void rms_normalize(const float *in, const float *weight, float epsilon, int width, float *out);
void plan_attention(struct runtime *runtime, enum reach reach, const struct slice *slices,
                    int count);
int count_memory_calls(const struct call *calls, int count);
// Fills `runtime->parts` with the slices' placeholders, or with their tokens. Returns how many.
int cut_slices(struct runtime *runtime, const struct slice *slices, int count, bool placeholders);
void plan_adapters(struct runtime *runtime);
void add_embedding_update(const struct job *job, int row);

task_fn embed_rows, rms_norm_rows, angle_rows, wanted_rows, join_rows, gate_rows, store_kv_rows;
task_fn add_position_rows, add_type_rows, layer_norm_rows, pool_rows, soft_cap_rows, gather_rows;
void run_product(const struct job *job);
void run_expert_glu(const struct job *job);
void run_expert_linear(const struct job *job);
task_fn mix_rows;
void run_attention(const struct job *job);
void run_full_attention(const struct job *job);
void run_tile_attention(const struct job *job);
size_t tile_attention_bytes(const struct shape *shape);
