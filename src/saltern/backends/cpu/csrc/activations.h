// The left side of a product with a block format. Activations are rounded to int8, with a scale for
// each row and block, so that an outlier coarsens only its 31 neighbours.
#pragma once
#include "product.h"

// The operand is [block][row][term] of these. A second term holds what the first rounded away,
// which gives 16 bits from the same instructions.
struct activations {
  _Alignas(16) int8_t quants[BLOCK];
  float step;
  float sum;               // of the rounded values, for the weights' offset
  int32_t corrections[2];  // -zero times the sum of the quants, for each part
};

// Odd, so that one row's blocks do not all fall in one set of the cache.
INLINE size_t operand_stride(struct layout layout, const struct job *job) {
  return (size_t)job->rows * layout.terms | 1;
}
