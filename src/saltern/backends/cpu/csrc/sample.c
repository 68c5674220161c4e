// Picks tokens. There is no generator state: a token's noise is a function of the seed, the
// choice, the output position and the token's id.
#include <fenv.h>
#include <float.h>

#include "elementary.h"
#include "logits.h"

enum { NO_TOKEN = -1, NOISE_RUN = 4 * LANES };

// Penalties come first, then the bias. Each token is penalized once, however often it appears.
static void adjust(const struct draw *draw, float *logits, int32_t *counts) {
  if (draw->repetition_penalty != 1 || draw->presence_penalty != 0 ||
      draw->frequency_penalty != 0) {
    for (int i = 0; i < draw->prompt_length; i++) counts[draw->tokens[i]] = 1;
    for (int i = draw->prompt_length; i < draw->length; i++)
      counts[draw->tokens[i]] =
          max_int(counts[draw->tokens[i]], 1) + 1;  // one more than its outputs
    for (int i = 0; i < draw->length; i++) {
      int token = draw->tokens[i], outputs = counts[token] - 1;
      if (outputs < 0) continue;
      counts[token] = 0;
      float logit = logits[token];
      logit = logit > 0 ? logit / draw->repetition_penalty : logit * draw->repetition_penalty;
      if (outputs) logit -= draw->presence_penalty + draw->frequency_penalty * (float)outputs;
      logits[token] = fminf(fmaxf(logit, -FLT_MAX / 4), FLT_MAX / 4);
    }
  }
  for (int i = 0; i < draw->bias_count; i++) logits[draw->bias_tokens[i]] += draw->bias_values[i];
}

// Most of a grammar's words allow every token or none.
static void apply_mask(const uint32_t *mask, int vocab, float *logits) {
  for (int first = 0; first < vocab; first += 32) {
    const uint32_t word = mask[first / 32];
    if (word == UINT32_MAX) continue;
    if (word == 0 && first + 32 <= vocab) {
      vf_store(logits + first, vf_set(-INFINITY));
      vf_store(logits + first + LANES, vf_set(-INFINITY));
      continue;
    }
    for (uint32_t banned = ~word; banned; banned &= banned - 1)
      if (first + __builtin_ctz(banned) < vocab) logits[first + __builtin_ctz(banned)] = -INFINITY;
  }
}

static int first_at(const float *logits, float largest) {
  for (int i = 0;; i += LANES) {
    unsigned lanes = vf_at_least(vf_load(logits + i), vf_set(largest));
    if (lanes) return i + __builtin_ctz(lanes);
  }
}

// Each token's probability over the likeliest's. Tokens at the floor of vf_exp2 get 0.
static void weigh_tokens(const float *logits, int vocab, float largest, float temperature,
                         float *weights) {
  vf scale = vf_set(fminf(LOG2_E / temperature, FLT_MAX)), floor = vf_exp2(vf_set(-EXP2_LIMIT));
  for (int i = 0; i < vocab; i += LANES) {
    vf below = vf_sub(vf_load_below(logits, i, vocab, -INFINITY), vf_set(largest));
    vf_store(weights + i, vf_sub(vf_exp2(vf_mul(below, scale)), floor));
  }
}

// Zeroes the weights of the tokens that top-k, then top-p, then min-p remove.
static void filter(const struct draw *draw, const float *logits, int vocab, float *weights,
                   uint64_t *candidates) {
  bool top_k = draw->top_k > 0 && draw->top_k < vocab, top_p = draw->top_p < 1;
  if (top_k || top_p) {
    int count = vocab;
    for (int token = 0; token < vocab; token++) candidates[token] = candidate(logits[token], token);
    if (top_k) count = keep_likeliest(candidates, count, NULL, (uint64_t)draw->top_k);
    if (top_p) {
      uint64_t total = 0;
      for (int i = 0; i < count; i++) total += mass(weights[candidate_token(candidates[i])]);
      uint64_t target = (uint64_t)ceil((double)total * draw->top_p);
      count = keep_likeliest(candidates, count, weights, target ? target : 1);
    }
    for (int i = 0, token = 0; i <= count; i++, token++) {
      int kept = i < count ? candidate_token(candidates[i]) : vocab;
      for (; token < kept; token++) weights[token] = 0;
    }
  }
  if (draw->min_p > 0)
    for (int token = 0; token < vocab; token++)
      weights[token] = weights[token] < draw->min_p ? 0 : weights[token];
}

// Philox4x32-10 (Salmon et al., 2011), for the NOISE_RUN tokens from `first` on. Token t takes
// word t / 16 % 4 of the counter (t / 64 * 16 + t % 16, position, choice, 0).
static void philox(const struct draw *draw, int first, uint32_t words[4][LANES]) {
  for (int i = 0; i < LANES; i++) {
    uint32_t a = (uint32_t)(first / 4 + i), b = (uint32_t)(draw->length - draw->prompt_length);
    uint32_t c = (uint32_t)draw->choice, d = 0;
    uint32_t key_low = (uint32_t)draw->seed, key_high = (uint32_t)(draw->seed >> 32);
    UNROLLED_FOR (int round = 0; round < 10;
                  round++, key_low += 0x9e3779b9u, key_high += 0xbb67ae85u) {
      uint64_t from_a = (uint64_t)a * 0xd2511f53u, from_c = (uint64_t)c * 0xcd9e8d57u;
      a = (uint32_t)(from_c >> 32) ^ b ^ key_low, b = (uint32_t)from_c;
      c = (uint32_t)(from_a >> 32) ^ d ^ key_high, d = (uint32_t)from_a;
    }
    words[0][i] = a, words[1][i] = b, words[2][i] = c, words[3][i] = d;
  }
}

// Gumbel-max, as a race: each token takes an exponential time, divided by its weight, and the
// first one home wins. A time is at least its uniform draw, which rules most tokens out cheaply.
static int race(const struct draw *draw, const float *weights, int vocab) {
  int winner = NO_TOKEN;
  double best_time = INFINITY;
  for (int first = 0; first < vocab; first += NOISE_RUN) {
    unsigned running = 0;
    for (int at = first; at < first + NOISE_RUN; at += LANES)
      running |= vf_at_least(vf_load(weights + at), vf_set(FLT_MIN));
    if (!running) continue;
    uint32_t words[4][LANES];
    philox(draw, first, words);
    for (int w = 0; w < 4; w++) {
      float at_most_uniform[LANES];
      for (int i = 0; i < LANES; i++)
        at_most_uniform[i] = (float)(int32_t)(words[w][i] >> 8) * 0x1p-24f;
      vf reach = vf_mul(vf_load(weights + first + w * LANES), vf_set((float)best_time * 1.001f));
      for (unsigned lanes = vf_at_least(reach, vf_load(at_most_uniform)); lanes;
           lanes &= lanes - 1) {
        int lane = __builtin_ctz(lanes), token = first + w * LANES + lane;
        if (weights[token] == 0) continue;
        double time = -natural_log(1 - (words[w][lane] + 0.5) * 0x1p-32) / weights[token];
        if (time < best_time) best_time = time, winner = token;
      }
    }
  }
  return winner;
}

static bool has_adjustments(const struct draw *draw) {
  return draw->bias_count || draw->repetition_penalty != 1 || draw->presence_penalty != 0 ||
         draw->frequency_penalty != 0;
}

static int draw_token(const struct runtime *runtime, const struct draw *draw,
                      const struct sampler_scratch *scratch) {
  const int vocab = runtime->shape.vocab_size;
  const float *logits = logits_row(runtime, draw->row);
  if (!all_finite(logits, vocab)) return NO_TOKEN;
  if (has_adjustments(draw) || draw->mask) {
    logits = memcpy(scratch->logits, logits, vocab * sizeof *logits);
    adjust(draw, scratch->logits, scratch->counts);
    if (draw->mask) apply_mask(draw->mask, vocab, scratch->logits);
  }
  float largest = largest_logit(logits, vocab);
  if (!isfinite(largest)) return NO_TOKEN;
  if (draw->temperature == 0) return first_at(logits, largest);
  weigh_tokens(logits, vocab, largest, draw->temperature, scratch->weights);
  filter(draw, logits, vocab, scratch->weights, scratch->candidates);
  return race(draw, scratch->weights, vocab);
}

struct sampling {
  const struct runtime *runtime;
  const struct draw *draws;
  int32_t *tokens;
};

static void draw_tokens(const void *context, int begin, int end, int thread) {
  const struct sampling *sampling = context;
  for (int i = begin; i < end; i++)
    sampling->tokens[i] =
        draw_token(sampling->runtime, &sampling->draws[i], &sampling->runtime->samplers[thread]);
}

static bool all_below(const int32_t *tokens, int count, int vocab) {
  bool inside = true;
  for (int i = 0; i < count; i++) inside &= (uint32_t)tokens[i] < (uint32_t)vocab;
  return inside;
}

int32_t saltern_sample(struct runtime *runtime, const struct draw *draws, int32_t count,
                       int32_t *tokens) {
  const int vocab = runtime->shape.vocab_size;
  for (const struct draw *draw = draws; draw < draws + count; draw++) {
    if (draw->row < 0 || draw->row >= runtime->wanted_count) return -1;
    if (has_adjustments(draw) && !(all_below(draw->tokens, draw->length, vocab) &&
                                   all_below(draw->bias_tokens, draw->bias_count, vocab)))
      return -1;
  }
  fesetenv(FE_DFL_ENV);
  parallel_for(runtime->pool, draw_tokens, &(struct sampling){runtime, draws, tokens}, count, 1);
  return 0;
}
