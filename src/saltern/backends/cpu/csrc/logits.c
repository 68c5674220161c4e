// Ranks tokens without sorting the vocabulary, and computes logprobs.
#include "logits.h"

#include <fenv.h>
#include <stdlib.h>

#include "elementary.h"

enum { DIGIT_BITS = 11, DIGITS = 1 << DIGIT_BITS };

bool all_finite(const float *logits, int count) {
  vf poison = vf_zero();
  for (int i = 0; i < count; i += LANES)
    poison = vf_add(poison, vf_mul(vf_load_below(logits, i, count, 0), vf_zero()));
  return vf_sum(poison) == 0;
}

float largest_logit(const float *logits, int count) {
  vf largest = vf_set(-INFINITY);
  for (int i = 0; i < count; i += LANES)
    largest = vf_max(vf_load_below(logits, i, count, -INFINITY), largest);
  return vf_largest(largest);
}

// A radix selection: each pass fixes one more digit of the last candidate to keep.
int keep_likeliest(uint64_t *candidates, int count, const float *weights, uint64_t target) {
  uint64_t lowest = 0;  // candidates below this are kept, and already taken off the target
  for (int shift = 64 - DIGIT_BITS, undecided = count; undecided > 1;
       shift = max_int(0, shift - DIGIT_BITS)) {
    uint64_t totals[DIGITS] = {0};
    for (int i = 0; i < count; i++)
      if (candidates[i] >= lowest)
        totals[(candidates[i] - lowest) >> shift] +=
            weights ? mass(weights[candidate_token(candidates[i])]) : 1;
    uint64_t digit = 0;
    for (; digit < DIGITS && totals[digit] < target; digit++) target -= totals[digit];
    if (digit == DIGITS) break;  // all of them together fall short
    lowest += digit << shift;
    uint64_t highest = lowest + (((uint64_t)1 << shift) - 1);
    int kept = undecided = 0;
    for (int i = 0; i < count; i++) {
      uint64_t next = candidates[kept] = candidates[i];
      kept += next <= highest;
      undecided += next <= highest && next >= lowest;
    }
    count = kept;
  }
  return count;
}

static double log_sum_exp(const float *logits, int count) {
  enum { RUN = 64 * LANES };  // float32 sums stay short, so they stay accurate
  float largest = largest_logit(logits, count);
  double total = 0;
  for (int start = 0; start < count; start += RUN) {
    vf sum = vf_zero();
    for (int i = start; i < min_int(start + RUN, count); i += LANES) {
      vf below = vf_sub(vf_load_below(logits, i, count, -INFINITY), vf_set(largest));
      sum = vf_add(sum, vf_exp2(vf_mul(below, vf_set(LOG2_E))));
    }
    total += vf_sum(sum);
  }
  return largest + natural_log(total);
}

static int compare_candidates(const void *a, const void *b) {
  uint64_t left = *(const uint64_t *)a, right = *(const uint64_t *)b;
  return (left > right) - (left < right);
}

struct scoring {
  const struct runtime *runtime;
  struct score *scores;
  int32_t *top_tokens;
  float *top_logprobs;
};

static void score_row(const struct scoring *scoring, struct score *score, uint64_t *candidates) {
  const int vocab = scoring->runtime->shape.vocab_size;
  const float *logits = logits_row(scoring->runtime, score->row);
  score->rank = 0;
  if (!all_finite(logits, vocab)) return;
  const double norm = log_sum_exp(logits, vocab);
  const float logit = logits[score->token];
  int ahead = 0;
  for (int token = 0; token < score->token; token++) ahead += logits[token] >= logit;
  for (int token = score->token + 1; token < vocab; token++) ahead += logits[token] > logit;
  score->rank = ahead + 1;
  score->logprob = (float)(logit - norm);
  if (score->top == 0) return;
  for (int token = 0; token < vocab; token++) candidates[token] = candidate(logits[token], token);
  keep_likeliest(candidates, vocab, NULL, (uint64_t)score->top);
  qsort(candidates, (size_t)score->top, sizeof *candidates, compare_candidates);
  for (int i = 0; i < score->top; i++) {
    int token = scoring->top_tokens[score->top_offset + i] = candidate_token(candidates[i]);
    scoring->top_logprobs[score->top_offset + i] = (float)(logits[token] - norm);
  }
}

static void score_rows(const void *context, int begin, int end, int thread) {
  const struct scoring *scoring = context;
  for (int i = begin; i < end; i++)
    score_row(scoring, &scoring->scores[i], scoring->runtime->samplers[thread].candidates);
}

int32_t saltern_score(struct runtime *runtime, struct score *scores, int32_t count,
                      int32_t *top_tokens, float *top_logprobs) {
  const int vocab = runtime->shape.vocab_size;
  for (const struct score *score = scores; score < scores + count; score++)
    if (score->row < 0 || score->row >= runtime->wanted_count || score->token < 0 ||
        score->token >= vocab || score->top < 0 || score->top > vocab)
      return -1;
  fesetenv(FE_DFL_ENV);
  parallel_for(runtime->pool, score_rows,
               &(struct scoring){runtime, scores, top_tokens, top_logprobs}, count, 1);
  return 0;
}
