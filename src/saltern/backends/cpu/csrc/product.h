// What the kernels for matrix products share. Each family of formats has two: one that prepares
// the rows of activations, and one that adds a strip's products to its sums.
#pragma once
#include "packed.h"

enum {
  STRIP_PANELS = 4,  // done together: memory gives its full bandwidth only to several streams
  STRIP_COLUMNS = STRIP_PANELS * LANES,
  MAX_BAND_ROWS = 264,
};

// Some rows by two or four panels: what one thread does at a time. In memory, each panel is
// followed by one that the thread's next strip will need.
struct strip {
  int first_row, rows, panels;
  int numbers[STRIP_PANELS];
  const char *weights[STRIP_PANELS];  // with two panels, the last two repeat the first
  float *sums;                        // [row][STRIP_COLUMNS]
};

INLINE size_t output_at(const struct call *call, const struct strip *strip, int row, int p) {
  return (size_t)(strip->first_row + row) * padded(call->out_width) + strip->numbers[p] * LANES;
}

// A strip's outputs are a line in each row, which the hardware does not foresee. So the kernels ask
// for them, a few rows at a time, towards the end of their work.
INLINE void fetch_outputs(const struct call *call, const struct strip *strip, int begin, int end) {
  for (int row = begin; row < end; row++)
    for (int p = 0; p < strip->panels; p += call->op == OP_GLU ? 2 : 1) {
      __builtin_prefetch(call->out + output_at(call, strip, row, p), 1, 2);
      if (call->add) __builtin_prefetch(call->add + output_at(call, strip, row, p), 0, 2);
    }
}

// These write one row of the operand, from activations or from another of its rows.
void prepare_wide_row(const struct job *job, const float *in, int row);
void prepare_block_row(const struct job *job, const float *in, int row);
void copy_wide_row(const struct job *job, int from, int to);
void copy_block_row(const struct job *job, int from, int to);
void multiply_wide(const struct job *job, const struct strip *strip);  // 16 and 32 bits
void multiply_blocks(const struct job *job, const struct strip *strip);

// The output is cut into bands of rows, and each band into units. A unit is a panel from the
// matrix's first half and its fellow from the second: with a gating, a gate panel and its up panel.
INLINE int unit_count(const struct call *call) {
  return divide_up(call->out_width, call->op == OP_GLU ? LANES : 2 * LANES);
}

task_fn prepare_rows;
struct adapted;
// Does one strip of a band: at most `most` units, from `place` on. Returns how many it did.
// `adapted` is NULL unless an adapter changes the product.
int multiply_strip(const struct job *job, const struct adapted *adapted, int first_row, int rows,
                   int place, int most);
// Tells a thread which unit it will do next, so that memory is not idle in between.
void expect_unit(const struct runtime *runtime, int thread, const struct call *call, int place);
void expect_next_product(const struct runtime *runtime, const struct call *call);
