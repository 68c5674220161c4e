// The library's whole interface. abi.py mirrors it, and checks the sizes at load.
// The same sources are built once per CPU tier, each into a library of its own.
#pragma once
#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

enum { ABI_VERSION = 12 };

// How a matrix is packed; packed.h has the layouts.
enum format {
  FORMAT_FIXED16,   // int16, times one scale per column
  FORMAT_BF16_DOT,  // BF16, for a BF16 dot instruction
  // Floats, multiplied in float32.
  FORMAT_BF16,
  FORMAT_F16,
  FORMAT_F32,
  // Blocks of small integers: ours, which are rotated before they are rounded, and GGUF's.
  FORMAT_INT8,
  FORMAT_INT6,
  FORMAT_INT4,
  FORMAT_Q8_0,
  FORMAT_Q5_0,
  FORMAT_Q4_0,
  FORMAT_Q5_1,
  FORMAT_Q4_1,
  FORMAT_Q6_K,
  FORMAT_Q5_K,
  FORMAT_Q4_K,
  // One layout, which meets activations of 8 bits or of 16.
  FORMAT_MXFP4_A8,
  FORMAT_MXFP4_A16,
};

enum op {
  OP_EMBED,
  OP_RMS_NORM,
  OP_LINEAR,
  OP_GLU,  // a gate and its up as one product
  OP_ANGLES,
  OP_ATTENTION,
  OP_WANTED,
  OP_JOIN,
  OP_GATE,  // for weights whose parts differ in format, and so cannot be one product
  OP_ADD_POSITIONS,
  OP_ADD_TYPES,
  OP_LAYER_NORM,
  OP_POOL,
  OP_FULL_ATTENTION,
  OP_SOFT_CAP,
  // These three come in this order. The first two write a row for each choice of an expert.
  OP_EXPERT_GLU,  // also routes the rows, by the logits in `add`
  OP_EXPERT_LINEAR,
  OP_MIX,
  // Only in a tower.
  OP_INPUT,  // does nothing: the caller has written its rows
  OP_GATHER,
  OP_TILE_ATTENTION,
  OP_REMEMBER,  // stores a layer's keys and values of the placeholders; see memory.c
  OP_CROSS_ATTENTION,
};

enum activation { ACT_NONE, ACT_GELU, ACT_GELU_TANH, ACT_RELU, ACT_SILU, ACT_TANH };

enum gating { GATING_SILU, GATING_GELU_TANH, GATING_CLAMPED };

enum pooling {
  POOL_FIRST,
  POOL_MAX,
  POOL_MEAN,
  POOL_MEAN_SQRT_LENGTH,
  POOL_WEIGHTED_MEAN,
  POOL_LAST,
};

// One recorded operation. Rows of activations lie `padded(width)` floats apart.
struct call {
  float *out;
  const float *in;
  // linear, rms_norm: rows to add; attention: the angles, if any; join, gate: the second rows
  const float *add;
  const char *matrix;  // packed
  // linear: the bias; rms_norm: the weight; layer_norm: the weight, then the bias, each in whole
  // vectors; angles: the frequencies; add_positions, add_types: the table; attention: the sinks;
  // gather: each row's taps, as int32
  const float *vector;
  const float *query_norm, *key_norm;
  int32_t op, format;
  int32_t in_width, out_width, add_width;
  int32_t wanted_only;    // runs on the wanted rows, not on all
  int32_t layer, window;  // layers with a window are numbered apart from those without
  int32_t variant;        // linear: the activation; glu, gate: the gating; pool: the pooling;
                          // gather: whether to interleave
  int32_t rows;           // in a tower, those of `out`
  float epsilon;
  // embed, angles: of the results; attention: of the scores, besides 1 / sqrt(head_dim);
  // a clamped gating: its alpha
  float scale;
  float limit;  // soft_cap: the cap; attention: the scores' cap, or 0; a clamped gating: its limit
};

// The sizes that stay fixed while a model is loaded.
struct shape {
  int32_t threads, vocab_size, max_inputs;
  int32_t layers, heads, kv_heads, head_dim;
  int32_t max_slices, max_rows, max_wanted, block_size, blocks;
  int32_t bidirectional;                   // each slice is a whole input, and has no blocks
  int32_t token_types, learned_positions;  // the rows of those tables, or 0
  // The row that a first token takes. If not 0, the one before is padding's row and its token id.
  int32_t first_position;
  // `layers` leaves out those with a window, whose blocks are numbered from `blocks` on.
  int32_t window_layers, window_blocks;
  int32_t window;                        // the widest
  int32_t experts, chosen, renormalize;  // as in ops.py's Experts, or 0
  int32_t tower;                         // the model is a media encoder; see saltern_run_stage
  // A sequence's first positions are placeholders, and cross-attention sees the first of those.
  int32_t memory_positions, memory_rows;  // whole spans, and any number; or both 0
};

// The ranks from `begin` to `end` reach a panel of outputs. Their weights start at `up[offset]`.
struct up_panel {
  uint32_t offset;
  uint16_t begin, end;
};

// What a LoRA adapter adds to one call: up * diag(scales) * down. The weights are float16.
struct update {
  const uint16_t *down;  // [16 ranks][input][rank]; embed: [token][rank]
  const float *scales;
  const uint16_t *up;             // lines of 16 outputs
  const struct up_panel *panels;  // numbered as in the call's matrix
  int32_t ranks;                  // of all the matrix's parts; 0 if it adds nothing
};

struct slice {
  const int32_t *tokens, *blocks;
  const int32_t *types;          // one per token, or NULL for zeros
  const int32_t *window_blocks;  // entries before the first row's window are not read
  // NULL, or for each row from `start` on NULL or the floats that stand for its token's embedding
  const float *const *embedded;
  const struct update *adapter;  // one for each call, or NULL
  int32_t token_count, block_count;
  int32_t start, stop, wanted, window_block_count;
};

struct draw {
  uint64_t seed;
  const int32_t *tokens, *bias_tokens;
  const float *bias_values;
  const uint32_t *mask;  // token t is allowed if bit t % 32 of word t / 32 is set; NULL allows all
  int32_t row, choice, prompt_length, length, bias_count, top_k;
  float temperature, top_p, min_p, presence_penalty, frequency_penalty, repetition_penalty;
};

struct score {
  int32_t row, token, top;
  int32_t top_offset;  // where its alternatives go in the output arrays
  int32_t rank;        // out: 0 if the logits are not finite
  float logprob;       // out
};

// Rows of block-quantized weights, taken apart as in formats/blocks.py. Unused parts are NULL.
struct blocks {
  const uint8_t *quants;
  const uint16_t *scales, *offsets;  // float16
  const int8_t *sub_scales, *sub_offsets;
  const uint8_t *exponents;  // MXFP4's, whose quants are codes, two to a byte
};

struct pool;
struct runtime;

// Writes ABI_VERSION, then the sizes of the structs above that abi.py mirrors.
EXPORT void saltern_abi(int32_t out[8]);
// The tiers that this CPU runs, best last, separated by spaces.
EXPORT const char *saltern_tiers(void);

// Returns NULL if the threads cannot be started.
EXPORT struct pool *saltern_pool_open(int32_t threads);
EXPORT void saltern_pool_close(struct pool *pool);

// `outputs` is a multiple of 16, and `packed` starts as zeros. saltern_pack takes the formats up to
// FORMAT_INT4, and rounds the weights if it must. saltern_pack_blocks takes the rest, unchanged.
EXPORT size_t saltern_packed_bytes(int32_t format, int32_t outputs, int32_t inputs);
EXPORT void saltern_pack(struct pool *pool, int32_t format, const float *weights, int32_t outputs,
                         int32_t inputs, char *packed);
EXPORT void saltern_pack_blocks(struct pool *pool, int32_t format, const struct blocks *blocks,
                                int32_t outputs, int32_t inputs, char *packed);

EXPORT size_t saltern_kv_bytes_per_token(const struct shape *shape);  // in one layer
EXPORT size_t saltern_workspace_bytes(const struct shape *shape);
// Lays a runtime out in `workspace`, which is zeroed and page-aligned. The caller keeps every
// argument alive. `kv` holds the blocks, then the window blocks. The last call's output is the
// logits, or an encoder's result.
EXPORT struct runtime *saltern_runtime(const struct shape *shape, struct pool *pool,
                                       const struct call *calls, int32_t call_count, char *kv,
                                       char *workspace);

// These return 0, or -1 without doing anything if a count or an index is out of range.
EXPORT int32_t saltern_forward(struct runtime *runtime, const struct slice *slices, int32_t count);
// Runs a tower's calls from `begin` to `end`, on the one input that its first call's rows hold.
EXPORT int32_t saltern_run_stage(struct runtime *runtime, int32_t begin, int32_t end);
EXPORT int32_t saltern_sample(struct runtime *runtime, const struct draw *draws, int32_t count,
                              int32_t *tokens);
EXPORT int32_t saltern_score(struct runtime *runtime, struct score *scores, int32_t count,
                             int32_t *top_tokens, float *top_logprobs);
