// Products with BF16 weights on AMX. Four tiles of sums stay in registers while all inputs go by.
// The instruction has a rounding of its own, so a single row goes through it too.
#include "amx.h"

#ifdef TIER_AMX
enum {
  TURN_INPUTS = 32,                      // of one instruction
  TURN_BYTES = AMX_ROWS * VECTOR_BYTES,  // of each panel
  OPERAND_STRIDE = GROUP * sizeof(uint16_t),
  SUMS_STRIDE = STRIP_COLUMNS * sizeof(float),
  FETCH_DISTANCE_BYTES = 2 * TURN_BYTES,
};

INLINE const char *operand_at(const struct job *job, int row, int input) {
  const size_t at = (size_t)(input / GROUP) * job->rows + row;
  return job->runtime->operand + at * OPERAND_STRIDE + input % GROUP * sizeof(uint16_t);
}

INLINE void fetch_lines(const char *from, int lines) {
  for (int line = 0; line < lines; line++) __builtin_prefetch(from + line * VECTOR_BYTES, 0, 2);
}

// Up to 16 rows, by four panels. Tiles 0 to 3 are sums, 4 is the rows, and the rest are weights.
static void multiply_few(const struct job *job, const struct strip *strip) {
  struct amx_shapes shapes = {.palette = 1};
  for (int tile = 0; tile < AMX_TILES; tile++)
    amx_shape(&shapes, tile, tile <= 4 ? strip->rows : AMX_ROWS, VECTOR_BYTES);
  AMX_CONFIGURE(shapes);  // which zeroes the tiles
  const int inputs = padded_inputs(job->call->in_width);
  size_t at = 0;
  for (int input = 0; input < inputs; input += TURN_INPUTS, at += TURN_BYTES) {
    AMX_LOAD(4, operand_at(job, strip->first_row, input), OPERAND_STRIDE);
#define PANEL(p, tile)                                                  \
  fetch_lines(strip->weights[p] + at + FETCH_DISTANCE_BYTES, AMX_ROWS); \
  AMX_STREAM(tile, strip->weights[p] + at, VECTOR_BYTES);               \
  AMX_DOT(p, 4, tile)
    PANEL(0, 5);
    PANEL(1, 6);
    PANEL(2, 7);
    PANEL(3, 6);
  }
  AMX_STORE(0, strip->sums, SUMS_STRIDE);
  AMX_STORE(1, strip->sums + LANES, SUMS_STRIDE);
  AMX_STORE(2, strip->sums + 2 * LANES, SUMS_STRIDE);
  AMX_STORE(3, strip->sums + 3 * LANES, SUMS_STRIDE);
}

// Tiles 0 and 1 are the sums of the rows in tile 4, and 2 and 3 of those in 5. The rest are
// weights.
static void configure_pass(int rows) {
  const int upper = min_int(rows, AMX_ROWS), lower = rows - upper;
  const int lines[AMX_TILES] = {upper, upper, lower, lower, upper, lower, AMX_ROWS, AMX_ROWS};
  struct amx_shapes shapes = {.palette = 1};
  for (int tile = 0; tile < AMX_TILES; tile++) amx_shape(&shapes, tile, lines[tile], VECTOR_BYTES);
  AMX_CONFIGURE(shapes);
}

// What a pass asks of memory: so many lines of both its panels in each turn, from `offset` on.
struct fetch {
  size_t offset;
  int lines;
};

// Up to 32 rows, by panels `p` and `p + 1`.
INLINE void multiply_pass(const struct job *job, const struct strip *strip, int row, bool lower,
                          int p, struct fetch fetch) {
  const char *const left = strip->weights[p], *const right = strip->weights[p + 1];
  const int inputs = padded_inputs(job->call->in_width);
  AMX_ZERO(0);
  AMX_ZERO(1);
  if (lower) {
    AMX_ZERO(2);
    AMX_ZERO(3);
  }
  size_t at = 0;
  for (int input = 0; input < inputs; input += TURN_INPUTS, at += TURN_BYTES) {
    const char *operand = operand_at(job, strip->first_row + row, input);
    AMX_LOAD(4, operand, OPERAND_STRIDE);
    AMX_STREAM(6, left + at, VECTOR_BYTES);
    AMX_DOT(0, 4, 6);
    fetch_lines(left + fetch.offset, fetch.lines);
    AMX_STREAM(7, right + at, VECTOR_BYTES);
    AMX_DOT(1, 4, 7);
    fetch_lines(right + fetch.offset, fetch.lines);
    fetch.offset += (size_t)fetch.lines * VECTOR_BYTES;
    if (lower) {
      AMX_LOAD(5, operand + AMX_ROWS * OPERAND_STRIDE, OPERAND_STRIDE);
      AMX_DOT(2, 5, 6);
      AMX_DOT(3, 5, 7);
    }
  }
  float *sums = strip->sums + row * STRIP_COLUMNS + p * LANES;
  AMX_STORE(0, sums, SUMS_STRIDE);
  AMX_STORE(1, sums + LANES, SUMS_STRIDE);
  if (lower) {
    AMX_STORE(2, sums + AMX_ROWS * STRIP_COLUMNS, SUMS_STRIDE);
    AMX_STORE(3, sums + AMX_ROWS * STRIP_COLUMNS + LANES, SUMS_STRIDE);
  }
}

// A lone pass fetches just ahead of itself. Several share the fetching of the next strip, so that
// memory and the tiles work at once.
static void multiply_many(const struct job *job, const struct strip *strip) {
  const size_t panel = panel_bytes(FORMAT_BF16_DOT, job->call->in_width);
  const int passes = divide_up(strip->rows, 2 * AMX_ROWS);
  struct fetch fetch = {passes == 1 ? FETCH_DISTANCE_BYTES : panel, 0};
  for (int pass = 0; pass < passes; pass++) {
    const int row = pass * 2 * AMX_ROWS, rows = min_int(2 * AMX_ROWS, strip->rows - row);
    if (pass == 0 || rows < 2 * AMX_ROWS) configure_pass(rows);
    fetch.offset += panel / AMX_ROWS * fetch.lines;
    fetch.lines = AMX_ROWS * (pass + 1) / passes - AMX_ROWS * pass / passes;
    fetch_outputs(job->call, strip, row, row + rows);
    for (int p = 0; p < strip->panels; p += 2)
      rows > AMX_ROWS ? multiply_pass(job, strip, row, true, p, fetch)
                      : multiply_pass(job, strip, row, false, p, fetch);
  }
}

void multiply_bf16_amx(const struct job *job, const struct strip *strip) {
  (strip->rows <= AMX_ROWS ? multiply_few : multiply_many)(job, strip);
  AMX_RELEASE();
}
#endif
