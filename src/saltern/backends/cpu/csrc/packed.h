// The layout of a packed matrix.
//
// It is a row of panels, each holding 16 output columns: one float scale per column, then the
// weights as [input pair][column][2]. Inputs are padded with zeros to a multiple of 32.
#pragma once
#include "fixed.h"
#include "runtime.h"

enum { PANEL_HEADER_BYTES = VECTOR_BYTES };

INLINE size_t panel_bytes(int inputs) {
  return PANEL_HEADER_BYTES + (size_t)padded(inputs) / 2 * PAIR_BYTES;
}

// Rounds to the nearest BF16, ties to even.
INLINE int16_t to_bf16(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return value != value ? 0x7fc0 : (int16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}
