// Products with 16-bit and 32-bit weights. A tile of sums stays in registers while a group of
// inputs goes by. The operand is [group][row][GROUP], of int16, BF16 or float.
#include "amx.h"
#include "wide_tile.h"

INLINE int operand_bytes(int format) { return format <= FORMAT_BF16_DOT ? 2 : 4; }

void prepare_wide_row(const struct job *job, const float *in, int row) {
  const struct call *call = job->call;
  const size_t size = operand_bytes(call->format);
  for (int start = 0; start < call->in_width; start += GROUP) {
    const float *values = in + start;
    int count = min_int(GROUP, call->in_width - start);
    size_t at = (size_t)(start / GROUP) * job->rows + row;
    char *out = job->runtime->operand + at * GROUP * size;
    if (call->format == FORMAT_FIXED16) {
      float step = job->runtime->operand_steps[at] = fixed_step(values, count, PRODUCT_LARGEST);
      to_fixed(values, count, step, (int16_t *)out, round_up(count, LANES));
    } else if (call->format == FORMAT_BF16_DOT) {
      for (int i = 0; i < count; i++) ((uint16_t *)out)[i] = to_bf16(values[i]);
    } else {
      memcpy(out, values, count * size);
    }
    memset(out + count * size, 0, (padded_inputs(count) - count) * size);
    if (USES_WINOGRAD(call->format, job->rows))
      job->runtime->operand_terms[at] = winograd_row_term((int16_t *)out, padded_inputs(count));
  }
}

void copy_wide_row(const struct job *job, int from, int to) {
  const struct runtime *runtime = job->runtime;
  const size_t size = GROUP * operand_bytes(job->call->format);
  for (size_t at = 0, left = divide_up(job->call->in_width, GROUP); left; left--, at += job->rows) {
    memcpy(runtime->operand + (at + to) * size, runtime->operand + (at + from) * size, size);
    runtime->operand_steps[at + to] = runtime->operand_steps[at + from];
    runtime->operand_terms[at + to] = runtime->operand_terms[at + from];
  }
}

INLINE void fixed_tile(int rows, int panels, struct tile *tile, int first) {
  vi sums[TILE_ROWS][MAX_TILE_PANELS];
  const char *columns[MAX_TILE_PANELS];
  const int16_t *operand = (const int16_t *)tile->operand;
  size_t ahead = tile->ahead;
  EACH_CELL (rows, panels) sums[r][p] = vi_zero();
  UNROLLED_FOR (int p = 0; p < panels; p++) columns[p] = tile->weights[first + p];
  for (int turns = tile->lines / TURN_LINES; turns; turns--) {
    fetch_ahead(rows, panels, tile, &ahead);
    UNROLLED_FOR (int pair = 0; pair < TURN_LINES; pair++)
      dot_pair(rows, panels, sums, operand, GROUP, columns, pair);
    operand += 2 * TURN_LINES;
    UNROLLED_FOR (int p = 0; p < panels; p++) columns[p] += TURN_LINES * VECTOR_BYTES;
  }
  tile->ahead = ahead;
  add_fixed_sums(rows, panels, sums, tile, first);
}

// Adds the products of one line of each panel.
INLINE void float_line(int format, int rows, int panels, vf sums[TILE_ROWS][MAX_TILE_PANELS],
                       const struct tile *tile, int first, size_t line) {
#ifdef TIER_BF16
  if (format == FORMAT_BF16_DOT) {
    EACH_CELL (rows, panels)
      sums[r][p] = vf_dot2_bf16(sums[r][p], (const int16_t *)tile->operand + r * GROUP + 2 * line,
                                vi_load(tile->weights[first + p] + line * VECTOR_BYTES));
    return;
  }
#endif
  const int inputs = format == FORMAT_F32 ? 1 : 2;
  UNROLLED_FOR (int i = 0; i < inputs; i++)
    UNROLLED_FOR (int p = 0; p < panels; p++) {
      const char *from = tile->weights[first + p] + line * VECTOR_BYTES;
      vf weights = format == FORMAT_F32   ? vf_load((const float *)from)
                   : format == FORMAT_F16 ? vf_from_halves(from + i * VECTOR_BYTES / 2)
                                          : vf_from_bf16(from, i);
      UNROLLED_FOR (int r = 0; r < rows; r++)
        sums[r][p] = vf_fma(vf_set(((const float *)tile->operand)[r * GROUP + inputs * line + i]),
                            weights, sums[r][p]);
    }
}

INLINE void float_tile(int format, int rows, int panels, struct tile *tile, int first) {
  vf sums[TILE_ROWS][MAX_TILE_PANELS];
  float *out = tile->sums + first * LANES;
  size_t ahead = tile->ahead;
  EACH_CELL (rows, panels) sums[r][p] = vf_load(out + r * STRIP_COLUMNS + p * LANES);
  for (size_t turn = 0; turn < (size_t)tile->lines; turn += TURN_LINES) {
    fetch_ahead(rows, panels, tile, &ahead);
    ROLLED_FOR (size_t line = turn; line < turn + TURN_LINES; line++)
      float_line(format, rows, panels, sums, tile, first, line);
  }
  tile->ahead = ahead;
  EACH_CELL (rows, panels) vf_store(out + r * STRIP_COLUMNS + p * LANES, sums[r][p]);
}

INLINE void any_tile(int format, int rows, int panels, struct tile *tile, int first) {
  if (format == FORMAT_FIXED16)
    fixed_tile(rows, panels, tile, first);
  else
    float_tile(format, rows, panels, tile, first);
}

// Covers a strip of two or four panels with the widest tiles that fit.
INLINE void tiles_across(int format, int rows, int panels, struct tile *tile) {
  const int widest = tile_panels(rows);
  int first = 0;
  for (; first + widest <= panels; first += widest) any_tile(format, rows, widest, tile, first);
  if (widest > 2 && first < panels) any_tile(format, rows, 2, tile, first);
}

// A function for each format keeps them small enough to compile quickly.
#define ACROSS(constant_rows) tiles_across(format, constant_rows, panels, tile)
#define DEFINE_TILES(name, FORMAT)                            \
  static void name(int rows, int panels, struct tile *tile) { \
    const int format = FORMAT;                                \
    WITH_CONSTANT_ROWS(rows, ACROSS)                          \
  }
DEFINE_TILES(fixed_tiles, FORMAT_FIXED16)
DEFINE_TILES(bf16_tiles, FORMAT_BF16)
DEFINE_TILES(f16_tiles, FORMAT_F16)
DEFINE_TILES(f32_tiles, FORMAT_F32)
#ifdef TIER_BF16
DEFINE_TILES(bf16_dot_tiles, FORMAT_BF16_DOT)
#endif

static tiles_fn *const TILES[] = {
    [FORMAT_FIXED16] = fixed_tiles,     [FORMAT_BF16] = bf16_tiles,
    [FORMAT_F16] = f16_tiles,           [FORMAT_F32] = f32_tiles,
#ifdef TIER_BF16
    [FORMAT_BF16_DOT] = bf16_dot_tiles,
#endif
};

void multiply_wide(const struct job *job, const struct strip *strip) {
#ifdef TIER_AMX
  if (job->call->format == FORMAT_BF16_DOT) {
    multiply_bf16_amx(job, strip);
    return;
  }
#endif
  const int format = job->call->format, inputs = padded_inputs(job->call->in_width);
  const int input_bytes = LANES * weight_bytes(format),
            row_tiles = divide_up(strip->rows, TILE_ROWS);
  for (int start = 0; start < inputs; start += GROUP) {
    struct tile tile = {.lines = min_int(GROUP, inputs - start) * input_bytes / VECTOR_BYTES};
    for (int p = 0; p < STRIP_PANELS; p++)
      tile.weights[p] =
          strip->weights[p] + panel_header_bytes(format) + (size_t)start * input_bytes;
    tile.ahead = GROUP * input_bytes;
    tile.ahead_step = divide_up(TURN_LINES * VECTOR_BYTES, row_tiles * strip->panels);
    vi column_terms[STRIP_PANELS];
    tiles_fn *multiply_tiles = TILES[format];
    if (USES_WINOGRAD(format, strip->rows)) {
      winograd_column_terms(&tile, column_terms);
      tile.column_terms = column_terms, multiply_tiles = winograd_tiles;
    }
    for (int row = 0, rows, tiles = row_tiles; tiles; row += rows, tiles--) {
      size_t at = (size_t)(start / GROUP) * job->rows + strip->first_row + row;
      rows = divide_up(strip->rows - row, tiles);  // tiles of even height beat one short tail
      tile.operand = job->runtime->operand + at * GROUP * operand_bytes(format);
      tile.steps = job->runtime->operand_steps + at;
      tile.row_terms = job->runtime->operand_terms + at;
      tile.sums = strip->sums + row * STRIP_COLUMNS;
      if (start + GROUP >= inputs) fetch_outputs(job->call, strip, row, row + rows);
      multiply_tiles(rows, strip->panels, &tile);
    }
  }
}
