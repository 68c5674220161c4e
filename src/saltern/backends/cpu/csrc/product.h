// What the kernels for matrix products share. Each family of formats has two: one that prepares
// the rows of activations, and one that adds a strip's products to its sums.
#pragma once
#include "packed.h"

enum {
  STRIP_PANELS = 4,  // done together: memory gives its full bandwidth only to several streams
  STRIP_COLUMNS = STRIP_PANELS * LANES,
};

// Some rows by two or four panels: what one thread does at a time. In memory, each panel is
// followed by one that the thread's next strip will need.
struct strip {
  int first_row, rows, panels;
  int numbers[STRIP_PANELS];
  const char *weights[STRIP_PANELS];  // with two panels, the last two repeat the first
  float *sums;                        // [row][STRIP_COLUMNS]
};

task_fn prepare_wide_rows, prepare_block_rows;
void multiply_wide(const struct job *job, const struct strip *strip);  // 16 and 32 bits
void multiply_blocks(const struct job *job, const struct strip *strip);
