// The layouts of packed matrices.
//
// A matrix is a row of panels. A panel holds 16 output columns, one to a vector lane, as lines of
// 64 bytes in ascending order of inputs. Inputs are padded with zeros to a multiple of 64.
//
//   FIXED16         a line of float scales, then lines of [column][2 inputs]
//   BF16, BF16_DOT  lines of [column][2 inputs]
//   F16             lines of [2 inputs][column]
//   F32             lines of [column]
//   blocks          see blocks.h
#pragma once
#include "blocks.h"
#include "fixed.h"
#include "runtime.h"

INLINE int padded_inputs(int inputs) { return round_up(inputs, RECORD); }
INLINE int weight_bytes(int format) {
  return format == FORMAT_F32 ? 4 : 2;
}  // not of block formats
INLINE int panel_header_bytes(int format) { return format == FORMAT_FIXED16 ? VECTOR_BYTES : 0; }

INLINE size_t panel_bytes(int format, int inputs) {
  if (is_blocks(format)) return records_bytes(layout_of(format), padded_inputs(inputs) / RECORD);
  return panel_header_bytes(format) + (size_t)padded_inputs(inputs) * LANES * weight_bytes(format);
}
