// What sampling and scoring share: reading a row of logits, and ranking its tokens.
#pragma once
#include "runtime.h"

INLINE const float *logits_row(const struct runtime *runtime, int row) {
  return out_row(&runtime->calls[runtime->call_count - 1], row);
}

// A token and its logit as one integer. Lower is likelier, and a tie goes to the lowest id.
INLINE uint64_t candidate(float logit, int token) {
  uint32_t bits;
  logit += 0.0f;  // -0 ties with +0
  memcpy(&bits, &logit, sizeof bits);
  return (uint64_t)(bits >> 31 ? bits : ~bits ^ 0x80000000u) << 32 | (uint32_t)token;
}

INLINE int candidate_token(uint64_t candidate) { return (int)(uint32_t)candidate; }

// A weight from 0 to 1 as an integer, so that sums of weights do not depend on their order.
INLINE uint64_t mass(float weight) { return (uint64_t)(int64_t)(weight * 0x1p40f); }

bool all_finite(const float *logits, int count);
float largest_logit(const float *logits, int count);

// Keeps the fewest likeliest candidates whose total reaches `target`, in their order, and returns
// how many. A candidate counts as the mass of its weight, or as 1 if `weights` is NULL.
int keep_likeliest(uint64_t *candidates, int count, const float *weights, uint64_t target);
