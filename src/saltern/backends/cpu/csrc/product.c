// Matrix products: rows of activations times a packed matrix.
//
// Each output is the same chain of operations, in ascending order of inputs, whatever the tile,
// the thread or the number of rows. Shapes choose the schedule, never the arithmetic.
#include "elementary.h"
#include "packed.h"

enum {
  UNIT_PANELS = WIDTH_UNIT / LANES,  // an item of work; for SwiGLU, a gate panel and its up panel
  STRIP_PANELS = 4,  // done together: memory gives its full bandwidth only to several streams
  STRIP_COLUMNS = STRIP_PANELS * LANES,
  MAX_BAND_ROWS = 264,
  GROUP_BYTES = GROUP / 2 * PAIR_BYTES,
  PAIRS_PER_TURN = 4,
};

static void prepare_rows(const void *context, int begin, int end, int thread) {
  const struct job *job = context;
  const struct call *call = job->call;
  for (int row = begin; row < end; row++)
    for (int start = 0; start < call->in_width; start += GROUP) {
      const float *values = in_row(call, row) + start;
      int count = min_int(GROUP, call->in_width - start);
      size_t at = (size_t)(start / GROUP) * job->rows + row;
      int16_t *out = job->runtime->operand + at * GROUP;
      if (call->format == FORMAT_BF16) {
        for (int i = 0; i < count; i++) out[i] = to_bf16(values[i]);
        for (int i = count; i < padded(count); i++) out[i] = 0;
      } else {
        float step = job->runtime->operand_steps[at] = fixed_step(values, count);
        to_fixed(values, count, step, out, padded(count));
      }
    }
}

// One group of inputs, for a few rows and a few panels.
struct tile {
  const int16_t *operand;
  const float *steps;
  const char *weights;
  float *sums;  // [row][STRIP_COLUMNS]
  size_t panel_stride;
  int pairs;
  // The strip's next group is fetched at an even pace, while this one is being used.
  uintptr_t ahead;
  size_t ahead_step;
};

// Keeps pace with one turn of a tile. A tile as wide as the strip and one row high reads four
// streams without pause, which the hardware follows better by itself.
INLINE void fetch_ahead(int rows, int panels, uintptr_t *ahead, size_t step, size_t panel_stride) {
  if (rows == 1 && panels == STRIP_PANELS) return;
  UNROLL for (int i = 0; i < panels; i++, *ahead += step)
    UNROLL for (int p = 0; p < STRIP_PANELS; p++)
      __builtin_prefetch((const void *)(*ahead + p * panel_stride), 0, 3);
}

INLINE void fixed_tile(int rows, int panels, struct tile *tile) {
  vi sums[TILE_ROWS][MAX_TILE_PANELS];
  const char *columns[MAX_TILE_PANELS];
  const int16_t *operand = tile->operand;
  const size_t stride = tile->panel_stride, step = tile->ahead_step;
  uintptr_t ahead = tile->ahead;
  EACH_CELL(rows, panels) sums[r][p] = vi_zero();
  UNROLL for (int p = 0; p < panels; p++) columns[p] = tile->weights + p * stride;
  for (int turns = tile->pairs / PAIRS_PER_TURN; turns; turns--) {
    fetch_ahead(rows, panels, &ahead, step, stride);
    UNROLL for (int pair = 0; pair < PAIRS_PER_TURN; pair++)
      dot_pair(rows, panels, sums, operand, GROUP, columns, pair);
    operand += 2 * PAIRS_PER_TURN;
    UNROLL for (int p = 0; p < panels; p++) columns[p] += PAIRS_PER_TURN * PAIR_BYTES;
  }
  tile->ahead = ahead;
  float *out = tile->sums;
  const float *steps = tile->steps;
  EACH_CELL(rows, panels) {
    float *sum = out + r * STRIP_COLUMNS + p * LANES;
    vf_store(sum, vf_fma(vf_from_vi(sums[r][p]), vf_set(steps[r]), vf_load(sum)));
  }
}

#ifdef TIER_BF16
INLINE void bf16_tile(int rows, int panels, struct tile *tile) {
  vf sums[TILE_ROWS][MAX_TILE_PANELS];
  const size_t stride = tile->panel_stride, step = tile->ahead_step;
  uintptr_t ahead = tile->ahead;
  EACH_CELL(rows, panels) sums[r][p] = vf_load(tile->sums + r * STRIP_COLUMNS + p * LANES);
  for (size_t turn = 0; turn < (size_t)tile->pairs; turn += PAIRS_PER_TURN) {
    fetch_ahead(rows, panels, &ahead, step, stride);
    UNROLL for (size_t pair = turn; pair < turn + PAIRS_PER_TURN; pair++)
      EACH_CELL(rows, panels)
        sums[r][p] = vf_dot2_bf16(sums[r][p], tile->operand + r * GROUP + 2 * pair,
                                  vi_load(tile->weights + p * stride + pair * PAIR_BYTES));
  }
  tile->ahead = ahead;
  EACH_CELL(rows, panels) vf_store(tile->sums + r * STRIP_COLUMNS + p * LANES, sums[r][p]);
}
#endif

INLINE void any_tile(int format, int rows, int panels, struct tile *tile) {
#ifdef TIER_BF16
  if (format == FORMAT_BF16)
    bf16_tile(rows, panels, tile);
  else
#endif
    fixed_tile(rows, panels, tile);
  tile->weights += panels * tile->panel_stride;
  tile->sums += panels * LANES;
}

// Covers a strip of two or four panels with the widest tiles that fit.
INLINE void tiles_across(int format, int rows, int panels, struct tile *tile) {
  const int widest = tile_panels(rows);
  for (; panels >= widest; panels -= widest) any_tile(format, rows, widest, tile);
  if (widest > UNIT_PANELS && panels) any_tile(format, rows, UNIT_PANELS, tile);
}

// Some rows by a few panels: what one thread does at a time.
struct strip {
  int first_row, rows, first_panel, panels;
};

static void multiply_strip(const struct job *job, struct strip strip, float *sums) {
  const struct call *call = job->call;
  const int inputs = padded(call->in_width), row_tiles = divide_up(strip.rows, TILE_ROWS);
  struct tile tile = {.panel_stride = panel_bytes(inputs)};
  const char *first = call->matrix + strip.first_panel * tile.panel_stride + PANEL_HEADER_BYTES;
  for (int start = 0; start < inputs; start += GROUP) {
    const char *weights = first + (size_t)(start / GROUP) * GROUP_BYTES;
    bool last = start + GROUP >= inputs;
    tile.pairs = min_int(GROUP, inputs - start) / 2;
    tile.ahead = last ? (uintptr_t)first + strip.panels * tile.panel_stride : (uintptr_t)weights + GROUP_BYTES;
    tile.ahead_step = divide_up(GROUP_BYTES, row_tiles * strip.panels * tile.pairs / PAIRS_PER_TURN);
    for (int row = 0, rows; row < strip.rows; row += rows) {
      size_t at = (size_t)(start / GROUP) * job->rows + strip.first_row + row;
      rows = next_tile_rows(strip.rows - row);
      tile.operand = job->runtime->operand + at * GROUP;
      tile.steps = job->runtime->operand_steps + at;
      tile.weights = weights;
      tile.sums = sums + row * STRIP_COLUMNS;
#define ACROSS(constant_rows) tiles_across(call->format, constant_rows, strip.panels, &tile)
      WITH_CONSTANT_ROWS(rows, ACROSS)
    }
  }
}

INLINE vf scaled_sum(const struct call *call, int panel, const float *sum) {
  vf scale = vf_load((const float *)(call->matrix + panel * panel_bytes(call->in_width)));
  return vf_fma(vf_load(sum), scale, call->vector ? vf_load(call->vector + panel * LANES) : vf_zero());
}

static void finish_strip(const struct call *call, struct strip strip, const float *sums) {
  for (int row = strip.first_row; row < strip.first_row + strip.rows; row++, sums += STRIP_COLUMNS) {
    float *out = out_row(call, row);
    for (int p = 0; p < strip.panels; p++) {
      int panel = strip.first_panel + p;
      vf y = scaled_sum(call, panel, sums + p * LANES);
      if (call->op == OP_SWIGLU) {
        p++;
        vf_store(out + panel / 2 * LANES, vf_mul(vf_silu(y), scaled_sum(call, panel + 1, sums + p * LANES)));
      } else {
        if (call->add) y = vf_add(y, vf_load(call->add + (out - call->out) + panel * LANES));
        vf_store(out + panel * LANES, y);
      }
    }
  }
}

// The output is cut into bands of rows, and each band into units of two panels.
struct product {
  struct job job;
  int units, band_rows;
};

static void multiply_units(const void *context, int begin, int end, int thread) {
  const struct product *product = context;
  _Alignas(VECTOR_BYTES) float sums[MAX_BAND_ROWS * STRIP_COLUMNS];
  while (begin < end) {
    int unit = begin % product->units, first_row = begin / product->units * product->band_rows;
    int units = min_int(min_int(end - begin, product->units - unit), STRIP_PANELS / UNIT_PANELS);
    struct strip strip = {first_row, min_int(product->band_rows, product->job.rows - first_row),
                          unit * UNIT_PANELS, units * UNIT_PANELS};
    memset(sums, 0, (size_t)strip.rows * STRIP_COLUMNS * sizeof *sums);
    multiply_strip(&product->job, strip, sums);
    finish_strip(product->job.call, strip, sums);
    begin += units;
  }
}

void run_product(const struct job *job) {
  const struct call *call = job->call;
  int units = divide_up(call->out_width, call->op == OP_SWIGLU ? LANES : WIDTH_UNIT);
  // Each band reads the weights again, so there are more only when threads would lack work.
  int for_threads = min_int(divide_up(4 * job->runtime->shape.threads, units), job->rows / (4 * TILE_ROWS));
  int band_rows = divide_up(job->rows, max_int(divide_up(job->rows, MAX_BAND_ROWS), for_threads));
  struct product product = {*job, units, band_rows};
  for_each_row(job, prepare_rows);
  parallel_for(job->runtime->pool, multiply_units, &product, units * divide_up(job->rows, band_rows),
               STRIP_PANELS / UNIT_PANELS);
}
