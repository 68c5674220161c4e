// Lays out a loaded model, and replays its recorded calls once per step.
#include "runtime.h"

#include <fenv.h>

#include "fixed.h"

// AddressSanitizer sees a workspace as one block, unless a poisoned gap follows each part of it.
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
enum { GAP_BYTES = 4096 };
#else
#define ASAN_POISON_MEMORY_REGION(start, bytes) ((void)0)
enum { GAP_BYTES = 0 };
#endif

void saltern_abi(int32_t out[8]) {
  const int32_t facts[8] = {ABI_VERSION,           sizeof(struct call),  sizeof(struct shape),
                            sizeof(struct slice),  sizeof(struct draw),  sizeof(struct score),
                            sizeof(struct blocks), sizeof(struct update)};
  memcpy(out, facts, sizeof facts);
}

size_t saltern_kv_bytes_per_token(const struct shape *shape) {
  return page_bytes(shape) / PAGE_TOKENS * shape->kv_heads;
}

// Hands out consecutive parts of a workspace. With no base it only measures.
struct carver {
  char *base;
  size_t used;
};

static void *carve(struct carver *carver, size_t bytes) {
  char *part = carver->base ? carver->base + carver->used : NULL;
  if (part) ASAN_POISON_MEMORY_REGION(part + bytes, GAP_BYTES);
  carver->used += (bytes + GAP_BYTES + VECTOR_BYTES - 1) / VECTOR_BYTES * VECTOR_BYTES;
  return part;
}

#define CARVE(field, count) ((field) = carve(carver, (size_t)(count) * sizeof *(field)))

static struct runtime *lay_out(const struct shape *shape, struct carver *carver) {
  struct runtime runtime = {.shape = *shape}, *home;
  size_t rows = shape->max_rows, slots = rows + SPARE_SLOTS;
  size_t groups = divide_up(shape->max_inputs, GROUP),
         vocab = round_up(shape->vocab_size, 4 * LANES);
  CARVE(home, 1);
  CARVE(runtime.rows, rows);
  CARVE(runtime.wanted_rows, rows);
  const size_t choices = rows * shape->chosen,
               operand_rows = (choices ? choices : rows) + 1;  // see operand_stride
  CARVE(runtime.operand, groups * operand_rows * GROUP * sizeof(float));
  CARVE(runtime.operand_steps, groups * operand_rows);
  CARVE(runtime.operand_terms, groups * operand_rows);
  if (shape->experts) {
    struct routing routing = {0};
    CARVE(routing.choices, choices);
    CARVE(routing.counts, shape->experts);
    CARVE(routing.bands, choices);
    if (CARVE(runtime.routing, 1)) *runtime.routing = routing;
  }
  if (!shape->bidirectional) {
    CARVE(runtime.queries, rows * shape->heads * padded_head(shape));
    CARVE(runtime.query_steps, rows * shape->heads);
    for (int i = 0; i < 2; i++) CARVE(runtime.cohorts[i], rows);
    CARVE(runtime.ranks, rows * 3 * MAX_RANK);
    CARVE(runtime.lineages, shape->max_slices);
    CARVE(runtime.parts, shape->memory_positions ? shape->max_slices : 0);
    for (int reach = 0; reach < REACHES; reach++) {
      CARVE(runtime.caches[reach].pieces, slots);
      CARVE(runtime.caches[reach].members, slots);
    }
    CARVE(runtime.partials, slots * shape->heads * partial_floats(shape));
  }
  if (shape->tower) CARVE(runtime.tile_spans, tile_attention_bytes(shape));
  CARVE(runtime.samplers, shape->threads);
  for (int thread = 0; thread < shape->threads; thread++) {
    struct sampler_scratch scratch;
    CARVE(scratch.logits, vocab);
    CARVE(scratch.weights, vocab);
    CARVE(scratch.counts, vocab);
    CARVE(scratch.candidates, vocab);
    if (home) runtime.samplers[thread] = scratch;
  }
  if (home) *home = runtime;
  return home;
}

size_t saltern_workspace_bytes(const struct shape *shape) {
  struct carver carver = {0};
  lay_out(shape, &carver);
  return carver.used;
}

struct runtime *saltern_runtime(const struct shape *shape, struct pool *pool,
                                const struct call *calls, int32_t call_count, char *kv,
                                char *workspace) {
  struct runtime *runtime = lay_out(shape, &(struct carver){.base = workspace});
  struct cache *all = &runtime->caches[REACH_ALL], *window = &runtime->caches[REACH_WINDOW];
  all->pages = kv, all->layers = shape->layers, all->end_block = shape->blocks;
  if (shape->window_layers) {
    const size_t tokens = (size_t)shape->blocks * shape->block_size;
    window->pages = kv + tokens * shape->layers * saltern_kv_bytes_per_token(shape);
    window->layers = shape->window_layers;
    window->first_block = shape->blocks, window->end_block = shape->blocks + shape->window_blocks;
  }
  if (shape->memory_positions) {  // whose keys and values lie in the same layers of the same blocks
    struct cache *memory = &runtime->caches[REACH_MEMORY];
    memory->pages = kv, memory->layers = shape->layers, memory->end_block = shape->blocks;
    runtime->memory_calls = count_memory_calls(calls, call_count);
  }
  runtime->pool = pool;
  runtime->calls = calls, runtime->call_count = call_count;
  return runtime;
}

static bool table_fits(const struct runtime *runtime, enum reach reach, const struct slice *slice,
                       int entries) {
  const struct shape *shape = &runtime->shape;
  const struct cache *cache = &runtime->caches[reach];
  const int32_t *blocks = blocks_of(slice, reach);
  const int end = divide_up(slice->stop, shape->block_size);
  if (end > entries) return false;
  const int first = reach == REACH_WINDOW ? first_seen(shape, reach, slice->start) : 0;
  for (int i = first / shape->block_size; i < end; i++)
    if (blocks[i] < cache->first_block || blocks[i] >= cache->end_block) return false;
  return true;
}

static bool slice_fits(const struct runtime *runtime, const struct slice *slice) {
  const struct shape *shape = &runtime->shape;
  if (slice->start < 0 || slice->start >= slice->stop || slice->stop > slice->token_count)
    return false;
  if (slice->wanted < 0 || slice->wanted > slice->stop - slice->start) return false;
  const int past_memory = slice->stop - shape->memory_positions;
  if (slice->wanted > max_int(0, past_memory)) return false;  // a placeholder has no logits
  if (!shape->bidirectional && !table_fits(runtime, REACH_ALL, slice, slice->block_count))
    return false;
  if (shape->window_layers && !table_fits(runtime, REACH_WINDOW, slice, slice->window_block_count))
    return false;
  if (shape->bidirectional && slice->start) return false;
  if (shape->learned_positions && past_memory > shape->learned_positions - shape->first_position)
    return false;
  for (int i = slice->start; i < slice->stop; i++) {
    if (slice->tokens[i] < 0 || slice->tokens[i] >= shape->vocab_size) return false;
    if (slice->types && (slice->types[i] < 0 || slice->types[i] >= shape->token_types))
      return false;
  }
  return true;
}

static bool step_fits(const struct runtime *runtime, const struct slice *slices, int count) {
  const struct shape *shape = &runtime->shape;
  if (shape->tower || count > shape->max_slices) return false;
  int64_t rows = 0, wanted = 0;
  for (const struct slice *slice = slices; slice < slices + count; slice++) {
    if (!slice_fits(runtime, slice)) return false;
    rows += slice->stop - slice->start, wanted += slice->wanted;
  }
  return rows <= shape->max_rows && wanted <= shape->max_wanted;
}

static void list_rows(struct runtime *runtime, const struct slice *slices, int count) {
  const struct shape *shape = &runtime->shape;
  const int padding = shape->first_position - 1;
  runtime->row_count = runtime->wanted_count = 0;
  for (const struct slice *slice = slices; slice < slices + count; slice++) {
    int next_position = shape->first_position + slice->start - shape->memory_positions;
    for (int position = slice->start; position < slice->stop; position++) {
      const int token = slice->tokens[position];
      if (position >= slice->stop - slice->wanted)
        runtime->wanted_rows[runtime->wanted_count++] = runtime->row_count;
      runtime->rows[runtime->row_count++] = (struct row){
          .blocks = {slice->blocks, slice->window_blocks, slice->blocks},
          .embedded = slice->embedded ? slice->embedded[position - slice->start] : NULL,
          .adapter = slice->adapter,
          .token = token,
          .position = position,
          .type = slice->types ? slice->types[position] : 0,
          .learned_position = token == padding ? padding : next_position++,
          .length = slice->stop,
      };
    }
  }
}

static void run_call(const struct runtime *runtime, const struct call *call) {
  struct job job = {runtime, call, call->wanted_only ? runtime->wanted_count : runtime->row_count};
  if (runtime->shape.tower) job.rows = call->rows;
  if (job.rows == 0) return;
  switch ((enum op)call->op) {
    case OP_EMBED: for_each_row(&job, embed_rows); break;
    case OP_RMS_NORM: for_each_row(&job, rms_norm_rows); break;
    case OP_ANGLES: for_each_row(&job, angle_rows); break;
    case OP_WANTED: for_each_row(&job, wanted_rows); break;
    case OP_JOIN: for_each_row(&job, join_rows); break;
    case OP_GATE: for_each_row(&job, gate_rows); break;
    case OP_ADD_POSITIONS: for_each_row(&job, add_position_rows); break;
    case OP_ADD_TYPES: for_each_row(&job, add_type_rows); break;
    case OP_LAYER_NORM: for_each_row(&job, layer_norm_rows); break;
    case OP_POOL: for_each_row(&job, pool_rows); break;
    case OP_SOFT_CAP: for_each_row(&job, soft_cap_rows); break;
    case OP_FULL_ATTENTION: run_full_attention(&job); break;
    case OP_INPUT: break;
    case OP_GATHER: for_each_row(&job, gather_rows); break;
    case OP_TILE_ATTENTION: run_tile_attention(&job); break;
    case OP_EXPERT_GLU: run_expert_glu(&job); break;
    case OP_EXPERT_LINEAR: run_expert_linear(&job); break;
    case OP_MIX: for_each_row(&job, mix_rows); break;
    case OP_LINEAR:
    case OP_GLU: run_product(&job); break;
    case OP_REMEMBER: for_each_row(&job, store_kv_rows); break;
    case OP_CROSS_ATTENTION:
    case OP_ATTENTION: for_each_row(&job, store_kv_rows), run_attention(&job); break;
  }
}

int32_t saltern_forward(struct runtime *runtime, const struct slice *slices, int32_t count) {
  if (!step_fits(runtime, slices, count)) return -1;
  fesetenv(FE_DFL_ENV);  // another library may have left this thread flushing subnormals
  if (runtime->shape.memory_positions) {
    list_rows(runtime, runtime->parts, cut_slices(runtime, slices, count, true));
    for (int i = 0; i < runtime->memory_calls; i++) run_call(runtime, &runtime->calls[i]);
    count = cut_slices(runtime, slices, count, false), slices = runtime->parts;
  }
  list_rows(runtime, slices, count);
  plan_adapters(runtime);
  for (int reach = 0; reach < REACHES; reach++)
    if (runtime->caches[reach].layers) plan_attention(runtime, reach, slices, count);
  for (int i = runtime->memory_calls; i < runtime->call_count; i++)
    run_call(runtime, &runtime->calls[i]);
  return 0;
}

int32_t saltern_run_stage(struct runtime *runtime, int32_t begin, int32_t end) {
  if (!runtime->shape.tower || begin < 0 || begin > end || end > runtime->call_count) return -1;
  fesetenv(FE_DFL_ENV);
  for (int i = begin; i < end; i++) {
    for (int row = 0; row < runtime->calls[i].rows; row++)
      runtime->rows[row] =
          (struct row){.position = row, .learned_position = row, .length = runtime->calls[i].rows};
    run_call(runtime, &runtime->calls[i]);
  }
  return 0;
}
