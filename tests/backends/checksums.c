// Runs a small random model in every portable format, and prints a checksum of each result.
// It is linked against one tier's library, so it also runs where there is no Python: under QEMU.
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "saltern.h"

enum { VOCAB = 96, HIDDEN = 256, HEADS = 3, HEAD_DIM = 40, QKV = (HEADS + 2) * HEAD_DIM };
enum { MIXED = HEADS * HEAD_DIM, INNER = 512, ROWS = 70, TOKENS = 300, BLOCKS = 19, DRAWS = 16 };
enum { EXPERTS = 5, CHOSEN = 2, UNCHOSEN = 2, EXPERT_INNER = 256 };

static uint64_t state = 1, checksum;
static struct pool *pool;

static uint32_t next(void) { return (uint32_t)((state = state * 6364136223846793005u + 1) >> 33); }

static void add_to_checksum(const void *data, size_t size) {
  for (size_t i = 0; i < size; i++)
    checksum = (checksum ^ ((const uint8_t *)data)[i]) * 1099511628211u;
}

static void *zeros(size_t size) {
  size = (size / 4096 + 2) * 4096;
  return memset(aligned_alloc(4096, size), 0, size);
}

static float *floats(int count, float scale) {
  float *values = zeros(count * sizeof *values);
  for (int i = 0; i < count; i++) values[i] = (float)((int)(next() % 2001) - 1000) / 1000 * scale;
  return values;
}

// Four inputs of each row are 1 or -1, in every pattern, and fixed point takes them to its limit.
static float *spikes(int count, float scale) {
  float *values = zeros(count * sizeof *values);
  for (int row = 0; row < count; row += HIDDEN)
    for (int i = 0; i < 4; i++) values[row + i] = next() % 2 ? scale : -scale;
  return values;
}

static float *(*make_weights)(int count, float scale) = floats;

static void *bytes(int count, int mask) {
  uint8_t *values = zeros(count);
  for (int i = 0; i < count; i++) values[i] = next() & mask;
  return values;
}

static uint16_t *halves(int count, int exponent) {
  uint16_t *values = zeros(count * sizeof *values);
  for (int i = 0; i < count; i++) values[i] = (uint16_t)((15 + exponent) << 10 | (next() & 0x83ff));
  return values;
}

static const char *matrix(int format, int outputs, int inputs) {
  outputs = (outputs + 31) / 32 * 32;
  int count = outputs * inputs, nested = format >= FORMAT_Q6_K;
  size_t size = saltern_packed_bytes(format, outputs, inputs);
  char *packed = zeros(size);
  if (format <= FORMAT_INT4) {
    saltern_pack(pool, format, make_weights(count, 0.15f), outputs, inputs, packed);
  } else if (format >= FORMAT_MXFP4_A8) {
    uint8_t *exponents = bytes(count / 32, 3);
    for (int i = 0; i < count / 32; i++) exponents[i] += 119;
    const struct blocks blocks = {.quants = bytes(count / 2, 255), .exponents = exponents};
    saltern_pack_blocks(pool, format, &blocks, outputs, inputs, packed);
  } else {
    int five = format == FORMAT_Q5_0 || format == FORMAT_Q5_1 || format == FORMAT_Q5_K;
    int mask = format == FORMAT_Q8_0 ? 255 : format == FORMAT_Q6_K ? 63 : five ? 31 : 15;
    struct blocks blocks;
    blocks.quants = bytes(count, mask);
    blocks.scales = halves(count / 32, nested ? -14 : format == FORMAT_Q8_0 ? -11 : -8);
    blocks.offsets = halves(count / 32, nested ? -11 : -5);
    blocks.sub_scales = bytes(count / 16, format == FORMAT_Q6_K ? 255 : 63);
    blocks.sub_offsets = bytes(count / 32, 63);
    saltern_pack_blocks(pool, format, &blocks, outputs, inputs, packed);
  }
  add_to_checksum(packed, size);
  return packed;
}

static struct call calls[24];
static int call_count, renormalize;

// Appends a call that reads the output of `from`.
static struct call *append(int op, const struct call *from, int width) {
  struct call *call = &calls[call_count++];
  *call = (struct call){.op = op,
                        .out_width = width,
                        .out = zeros(TOKENS * (width + 32) * sizeof(float)),
                        .epsilon = 1e-5f,
                        .scale = 1};
  if (from) call->in = from->out, call->in_width = from->out_width;
  return call;
}

static struct call *product(int op, const struct call *from, int width, int format) {
  struct call *call = append(op, from, width);
  call->format = format;
  call->matrix = matrix(format, op == OP_GLU ? 2 * width : width, from->out_width);
  call->vector = floats(2 * width + 32, 0.1f);
  return call;
}

static void record_model(int format) {
  call_count = 0;
  struct call *embedded = append(OP_EMBED, NULL, HIDDEN),
              *angles = append(OP_ANGLES, NULL, HEAD_DIM);
  embedded->format = format, embedded->matrix = matrix(format, VOCAB, HIDDEN);
  float *frequencies = floats(HEAD_DIM, 1);
  for (int i = 0; i < HEAD_DIM; i++) frequencies[i] *= frequencies[i];
  angles->vector = frequencies;
  struct call *x = append(OP_RMS_NORM, embedded, HIDDEN);
  x->vector = floats(HIDDEN, 2);
  x = append(OP_ATTENTION, product(OP_LINEAR, x, QKV, format), MIXED);
  x->add = angles->out, x->add_width = HEAD_DIM, x->window = 280, x->key_norm = floats(64, 2);
  x = product(OP_LINEAR, x, HIDDEN,
              format <= FORMAT_INT4 ? format : FORMAT_FIXED16);  // a ragged width
  x->add = embedded->out;
  product(OP_LINEAR, product(OP_GLU, x, INNER, format), VOCAB, format);
}

// Scales, caps, sinks, the other gatings, and layers with part of a RoPE or none.
static void record_variants(int format) {
  static const float FREQUENCIES[] = {1, 0.3f, 0.07f};
  enum { ROTATED = 6 };
  call_count = 0;
  struct call *x = append(OP_EMBED, NULL, HIDDEN), *angles = append(OP_ANGLES, NULL, ROTATED);
  x->format = format, x->matrix = matrix(format, VOCAB, HIDDEN), x->scale = 3.3f;
  angles->vector = FREQUENCIES, angles->scale = 1.2f;
  for (int gating = GATING_GELU_TANH; gating <= GATING_CLAMPED; gating++) {
    struct call *mixed = append(OP_ATTENTION, product(OP_LINEAR, x, QKV, format), MIXED);
    if (gating == GATING_CLAMPED) {
      mixed->add = angles->out, mixed->add_width = ROTATED;
      mixed->window = 20, mixed->vector = floats(HEADS, 4);
    } else {
      mixed->scale = 5.5f, mixed->limit = 1.5f;
    }
    struct call *gated = product(OP_GLU, mixed, HIDDEN, format),
                *normed = append(OP_RMS_NORM, gated, HIDDEN);
    normed->vector = floats(HIDDEN, 2), normed->add = x->out, normed->add_width = HIDDEN;
    struct call *apart = append(OP_GATE, normed, HIDDEN);
    apart->add = x->out;
    gated->variant = apart->variant = gating;
    gated->scale = apart->scale = 1.7f, gated->limit = apart->limit = 0.3f;
    x = apart;
  }
  append(OP_SOFT_CAP, product(OP_LINEAR, x, VOCAB, format), VOCAB)->limit = 2;
}

// A matrix times its own kind of rows, and nothing else.
static void record_product(int format) {
  call_count = 0;
  struct call *embedded = append(OP_EMBED, NULL, HIDDEN);
  embedded->format = format, embedded->matrix = matrix(format, VOCAB, HIDDEN);
  product(OP_LINEAR, embedded, VOCAB, format);
}

// One expert's weights are made unreadable, so that the program would crash on touching them.
static struct call *grouped(int op, const struct call *from, int width, int format) {
  const int outputs = op == OP_EXPERT_GLU ? 2 * width : width;
  struct call *call = append(op, from, width);
  call->format = format;
  call->matrix = matrix(format, EXPERTS * outputs, from->out_width);
  call->vector = floats(EXPERTS * outputs, 0.1f);
  const size_t size = saltern_packed_bytes(format, outputs, from->out_width),
               page = sysconf(_SC_PAGESIZE), start = (size_t)call->matrix + UNCHOSEN * size,
               first = (start + page - 1) / page, end = (start + size) / page;
  if (first < end && mprotect((void *)(first * page), (end - first) * page, PROT_NONE)) exit(3);
  return call;
}

static void record_experts(int format) {
  call_count = 0;
  struct call *x = append(OP_EMBED, NULL, HIDDEN);
  x->format = format, x->matrix = matrix(format, VOCAB, HIDDEN);
  struct call *router = product(OP_LINEAR, x, EXPERTS, FORMAT_F32);
  ((float *)router->vector)[UNCHOSEN] = -100;
  struct call *y = grouped(OP_EXPERT_GLU, x, EXPERT_INNER, format);
  y->add = router->out, y->add_width = EXPERTS;
  y = append(OP_MIX, grouped(OP_EXPERT_LINEAR, y, HIDDEN, format), HIDDEN);
  y->add = x->out, y->add_width = HIDDEN;
  product(OP_LINEAR, y, VOCAB, format);
}

// Every activation in turn, around attention over whole inputs.
static void record_encoder(int format, int pooling) {
  call_count = 0;
  struct call *x = append(OP_EMBED, NULL, HIDDEN);
  x->format = format, x->matrix = matrix(format, VOCAB, HIDDEN);
  x = append(OP_ADD_TYPES, x, HIDDEN), x->vector = floats(2 * HIDDEN, 0.1f);
  x = append(OP_ADD_POSITIONS, x, HIDDEN), x->vector = floats((TOKENS + 2) * HIDDEN, 0.1f);
  x = append(OP_FULL_ATTENTION, product(OP_LINEAR, x, 3 * MIXED, format), MIXED);
  for (int activation = ACT_GELU; activation <= ACT_TANH; activation++) {
    struct call *normed = append(OP_LAYER_NORM, x, MIXED);
    normed->vector = floats(2 * MIXED + 32, 4);
    x = product(OP_LINEAR, normed, MIXED, format), x->variant = activation, x->add = normed->out;
  }
  x = append(OP_POOL, x, MIXED), x->variant = pooling, x->wanted_only = 1;
}

// Two inputs in one step.
static void run_encoder(int first_length) {
  const struct shape shape = {2,      VOCAB, INNER, 0, HEADS, HEADS, HEAD_DIM,   2,
                              TOKENS, 2,     16,    0, 1,     2,     TOKENS + 2, 2};
  struct runtime *runtime = saltern_runtime(&shape, pool, calls, call_count, NULL,
                                            zeros(saltern_workspace_bytes(&shape)));
  int32_t tokens[TOKENS], types[TOKENS];
  for (int i = 0; i < TOKENS; i++) tokens[i] = next() % VOCAB, types[i] = next() % 2;
  const struct slice slices[] = {
      {tokens, NULL, types, NULL, NULL, NULL, TOKENS, 0, 0, first_length, 1, 0},
      {tokens + 9, NULL, NULL, NULL, NULL, NULL, 9, 0, 0, 9, 1, 0}};
  if (saltern_forward(runtime, slices, 2)) exit(1);
  for (int row = 0; row < 2; row++) {
    const float *result = calls[call_count - 1].out + row * ((MIXED + 31) / 32 * 32);
    if (result[0] - result[0] != 0) exit(2);
    add_to_checksum(result, MIXED * sizeof *result);
  }
}

static const struct update *adapter;

// Updates the embedding and every product. Panels take different runs of the ranks, or none.
static const struct update *random_adapter(void) {
  enum { RANKS = 21 };
  struct update *updates = zeros(call_count * sizeof *updates);
  for (int i = 0; i < call_count; i++) {
    if (!calls[i].matrix) continue;
    const int count = (calls[i].out_width + 31) / 32 * 4;
    struct up_panel *panels = zeros(count * sizeof *panels);
    for (int p = 0; p < count; p++)
      panels[p] = (struct up_panel){p * RANKS, p % 3 * 7, p % 2 ? RANKS : 14};
    updates[i].down = halves(32 * INNER, -4), updates[i].scales = floats(32, 1);
    updates[i].up = halves(count * RANKS * 16, -3), updates[i].panels = panels;
    updates[i].ranks = RANKS;
  }
  return updates;
}

// A convolution, and attention over three spans of keys, the last of them ragged.
static void run_tower(int rows) {
  call_count = 0;
  struct call *x = append(OP_INPUT, NULL, HEAD_DIM);
  x->out = floats(TOKENS * 64, 3);
  int32_t *taps = zeros(2 * rows * sizeof *taps);
  for (int i = 0; i < 2 * rows; i++) taps[i] = (int)(next() % 50) - 1;
  x = append(OP_GATHER, x, 2 * HEAD_DIM), x->vector = (float *)taps, x->variant = rows % 2;
  x = append(OP_TILE_ATTENTION, product(OP_LINEAR, x, 3 * MIXED, FORMAT_FIXED16), MIXED);
  for (int i = 0; i < call_count; i++) calls[i].rows = rows;
  struct shape shape = {2, 0, INNER, 0, HEADS, HEADS, HEAD_DIM, 1, TOKENS, 1, 16, 0, 1, .tower = 1};
  struct runtime *runtime = saltern_runtime(&shape, pool, calls, call_count, NULL,
                                            zeros(saltern_workspace_bytes(&shape)));
  if (saltern_run_stage(runtime, 0, call_count)) exit(1);
  if (x->out[0] - x->out[0] != 0) exit(2);
  add_to_checksum(x->out, rows * 128 * sizeof(float));
}

// Steps grow from one row to ROWS.
static void run_calls(int length) {
  struct shape shape = {2, VOCAB, INNER, 1, HEADS, 1, HEAD_DIM, 1, ROWS, ROWS, 16, BLOCKS};
  shape.experts = EXPERTS, shape.chosen = CHOSEN, shape.renormalize = renormalize;
  shape.window_layers = 1, shape.window_blocks = BLOCKS, shape.window = 280;
  struct runtime *runtime = saltern_runtime(
      &shape, pool, calls, call_count, zeros(saltern_kv_bytes_per_token(&shape) * 16 * 2 * BLOCKS),
      zeros(saltern_workspace_bytes(&shape)));
  int32_t tokens[TOKENS], blocks[BLOCKS], recent[BLOCKS], drawn[DRAWS], top_tokens[20];
  for (int i = 0; i < TOKENS; i++) tokens[i] = next() % VOCAB;
  for (int i = 0; i < BLOCKS; i++) blocks[i] = BLOCKS - 1 - i, recent[i] = BLOCKS + i;
  for (int start = 0, rows = 1; start < length; start += rows, rows += rows < 8 ? 1 : 20) {
    if (rows > length - start) rows = length - start;
    if (rows > ROWS) rows = ROWS;
    if (saltern_forward(runtime,
                        &(struct slice){tokens, blocks, NULL, recent, NULL, adapter, TOKENS, BLOCKS,
                                        start, start + rows, rows, BLOCKS},
                        1))
      exit(1);
    add_to_checksum(calls[call_count - 1].out, rows * VOCAB * sizeof(float));
  }
  struct draw draws[DRAWS];
  for (int i = 0; i < DRAWS; i++)
    draws[i] = (struct draw){.seed = 7,
                             .tokens = tokens,
                             .choice = i,
                             .prompt_length = 5,
                             .length = length,
                             .top_k = 50,
                             .temperature = (float)(i % 4),
                             .top_p = 0.9f,
                             .frequency_penalty = 0.1f,
                             .repetition_penalty = 1.1f};
  struct score score = {.token = 3, .top = 20};
  float top_logprobs[20];
  if (saltern_sample(runtime, draws, DRAWS, drawn) ||
      saltern_score(runtime, &score, 1, top_tokens, top_logprobs))
    exit(1);
  if (score.rank == 0) exit(2);  // logits that are not finite would prove nothing
  add_to_checksum(drawn, sizeof drawn);
  add_to_checksum(top_tokens, sizeof top_tokens);
  add_to_checksum(top_logprobs, sizeof top_logprobs);
}

int main(void) {
  pool = saltern_pool_open(2);
  for (int format = FORMAT_FIXED16; format <= FORMAT_MXFP4_A16; format++) {
    if (format == FORMAT_BF16_DOT) continue;
    record_model(format), run_calls(format == FORMAT_FIXED16 ? TOKENS : 28);
    record_product(format), run_calls(TOKENS);
    printf("format %d: %016llx\n", format, (unsigned long long)checksum);
    checksum = 0;
  }
  for (int pooling = POOL_FIRST; pooling <= POOL_LAST; pooling++) {
    record_encoder(pooling % 2 ? FORMAT_INT8 : FORMAT_FIXED16, pooling);
    run_encoder(pooling == POOL_MEAN ? TOKENS - 9 : 21);
  }
  printf("encoders: %016llx\n", (unsigned long long)checksum);
  const int expert_formats[] = {FORMAT_FIXED16, FORMAT_INT8, FORMAT_INT4, FORMAT_MXFP4_A16};
  for (int i = 0; i < 4; i++) renormalize = i % 2, record_experts(expert_formats[i]), run_calls(64);
  printf("experts: %016llx\n", (unsigned long long)checksum);
  record_variants(FORMAT_FIXED16), run_calls(TOKENS);
  record_variants(FORMAT_INT4), run_calls(28);
  printf("variants: %016llx\n", (unsigned long long)checksum);
  record_model(FORMAT_FIXED16), adapter = random_adapter(), run_calls(28);
  record_model(FORMAT_INT4), run_calls(28), adapter = NULL;
  printf("adapters: %016llx\n", (unsigned long long)checksum);
  run_tower(TOKENS - 1), run_tower(18);
  printf("towers: %016llx\n", (unsigned long long)checksum);
  make_weights = spikes;
  record_product(FORMAT_FIXED16), run_calls(TOKENS);
  printf("spikes: %016llx\n", (unsigned long long)checksum);
  saltern_pool_close(pool);
}
