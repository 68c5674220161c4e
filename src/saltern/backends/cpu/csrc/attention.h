// The parts of a KV page, and the fixed-point ranges that attention uses.
#pragma once
#include "fixed.h"
#include "runtime.h"

// A sum of weights times values fits in an int32: (WEIGHT_TOTAL + SPAN / 2) * VALUE_LARGEST < 2^31.
#define VALUE_LARGEST 8191.0f
#define WEIGHT_TOTAL 262000.0f

INLINE char *page_values(const struct shape *shape, char *page) {
  return page + page_half_bytes(shape);
}
INLINE float *key_steps(const struct shape *shape, char *page) {
  return (float *)(page + 2 * page_half_bytes(shape));
}
INLINE float *value_steps(const struct shape *shape, char *page) {
  return key_steps(shape, page) + PAGE_TOKENS;
}
