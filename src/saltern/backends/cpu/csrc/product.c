// Matrix products: rows of activations times a packed matrix. This file cuts the work.
//
// Each output is the same chain of operations, in ascending order of inputs, whatever the tile,
// the thread or the number of rows. Shapes choose the schedule, never the arithmetic.
#include "product.h"

#include "adapters.h"
#include "gating.h"

struct product {
  struct job job;
  const struct adapted *adapted;
  int units, band_rows;
};

INLINE vf scaled_sum(const struct call *call, const struct strip *strip, int row, int p) {
  vf sum = vf_load(strip->sums + row * STRIP_COLUMNS + p * LANES);
  if (call->format == FORMAT_FIXED16) sum = vf_mul(sum, vf_load((const float *)strip->weights[p]));
  return sum;
}

INLINE vf finished_sum(const struct call *call, const struct strip *strip, int row, int p) {
  const vf sum = scaled_sum(call, strip, row, p);
  return call->vector ? vf_add(sum, vf_load(call->vector + strip->numbers[p] * LANES)) : sum;
}

INLINE vf activated(enum activation activation, vf x) {
  switch (activation) {
    case ACT_NONE: break;
    case ACT_GELU: return vf_gelu(x);
    case ACT_GELU_TANH: return vf_gelu_tanh(x);
    case ACT_RELU: return vf_relu(x);
    case ACT_SILU: return vf_silu(x);
    case ACT_TANH: return vf_tanh(x);
  }
  return x;
}

// `variant` is a gating if `gated`, and otherwise an activation.
INLINE void finish_with(bool gated, int variant, const struct call *shared_call,
                        const struct strip *shared_strip) {
  const struct call own_call = *shared_call, *call = &own_call;  // copies, which no store can alias
  const struct strip own_strip = *shared_strip, *strip = &own_strip;
  for (int row = 0; row < strip->rows; row++)
    for (int p = 0; p < strip->panels; p++) {
      size_t at = output_at(call, strip, row, p);
      vf y = finished_sum(call, strip, row, p);
      if (gated) {
        y = vf_gate(variant, call, y, finished_sum(call, strip, row, ++p));
      } else {
        y = activated(variant, y);
        if (call->add) y = vf_add(y, vf_load(call->add + at));
      }
      vf_store(call->out + at, y);
    }
}

// The common activations get a loop of their own, free of the choice.
static void finish_strip(const struct call *call, const struct strip *strip) {
  if (call->op == OP_GLU && call->variant == GATING_SILU)
    finish_with(true, GATING_SILU, call, strip);
  else if (call->op == OP_GLU)
    finish_with(true, call->variant, call, strip);
  else if (call->variant == ACT_NONE)
    finish_with(false, ACT_NONE, call, strip);
  else if (call->variant == ACT_GELU)
    finish_with(false, ACT_GELU, call, strip);
  else
    finish_with(false, call->variant, call, strip);
}

// Updates are added to the true sums, so the columns' scales come first.
static void finish_adapted(const struct adapted *adapted, const struct strip *strip) {
  struct call call = *adapted->job.call;
  if (call.format == FORMAT_FIXED16)
    for (int row = 0; row < strip->rows; row++)
      for (int p = 0; p < strip->panels; p++)
        vf_store(strip->sums + row * STRIP_COLUMNS + p * LANES, scaled_sum(&call, strip, row, p));
  call.format = FORMAT_F32;  // which has no scales
  add_updates(adapted, strip);
  finish_strip(&call, strip);
}

// Units alternate between two runs, so that strip after strip reads four unbroken streams.
static void choose_panels(const struct call *call, int place, int count, struct strip *strip) {
  const int units = unit_count(call);
  const size_t stride = panel_bytes(call->format, call->in_width);
  for (int p = 0; p < STRIP_PANELS; p++) {
    int turn = place + p / 2 % count, unit = turn / 2 + turn % 2 * divide_up(units, 2);
    strip->numbers[p] = unit + p % 2 * units;
    strip->weights[p] = call->matrix + strip->numbers[p] * stride;
  }
}

_Static_assert((int)STREAMS == (int)STRIP_PANELS, "each panel of a strip is a stream");

void expect_unit(const struct runtime *runtime, int thread, const struct call *call, int place) {
  struct strip strip;
  choose_panels(call, place, min_int(unit_count(call) - place, STRIP_PANELS / 2), &strip);
  expect_streams(runtime->pool, thread, strip.weights);
}

void expect_next_product(const struct runtime *runtime, const struct call *call) {
  do call = call + 1 < runtime->calls + runtime->call_count ? call + 1 : runtime->calls;
  while (call->op != OP_LINEAR && call->op != OP_GLU && call->op != OP_EXPERT_GLU);
  if (call->op == OP_EXPERT_GLU) return;  // whose weights are not chosen yet
  const int units = unit_count(call), threads = runtime->shape.threads;
  for (int thread = 0; thread < threads; thread++)
    expect_unit(runtime, thread, call, (int)((int64_t)units * thread / threads));
}

int multiply_strip(const struct job *job, const struct adapted *adapted, int first_row, int rows,
                   int place, int most) {
  const struct call *call = job->call;
  const int count = min_int(min_int(most, unit_count(call) - place), STRIP_PANELS / 2);
  _Alignas(VECTOR_BYTES) float sums[MAX_BAND_ROWS * STRIP_COLUMNS];
  struct strip strip = {.first_row = first_row, .rows = rows, .panels = 2 * count, .sums = sums};
  choose_panels(call, place, count, &strip);
  if (adapted) fetch_updates(adapted, &strip);
  memset(sums, 0, (size_t)rows * STRIP_COLUMNS * sizeof *sums);
  (is_blocks(call->format) ? multiply_blocks : multiply_wide)(job, &strip);
  adapted ? finish_adapted(adapted, &strip) : finish_strip(call, &strip);
  return count;
}

static void multiply_units(const void *context, int begin, int end, int thread) {
  const struct product *product = context;
  while (begin < end) {
    const int first_row = begin / product->units * product->band_rows;
    const int rows = min_int(product->band_rows, product->job.rows - first_row);
    begin += multiply_strip(&product->job, product->adapted, first_row, rows,
                            begin % product->units, end - begin);
  }
}

void prepare_rows(const void *context, int begin, int end, int thread) {
  const struct job *job = context;
  const bool blocks = is_blocks(job->call->format);
  for (int row = begin; row < end; row++)
    (blocks ? prepare_block_row : prepare_wide_row)(job, in_row(job->call, row), row);
}

void run_product(const struct job *job) {
  const struct call *call = job->call;
  const int units = unit_count(call);
  // Each band reads the weights again, so there are more only when threads would lack work.
  int for_threads =
      min_int(divide_up(4 * job->runtime->shape.threads, units), job->rows / (4 * TILE_ROWS));
  int band_rows = divide_up(job->rows, max_int(divide_up(job->rows, MAX_BAND_ROWS), for_threads));
  const struct adapted adapted = adapted_product(job);
  struct product product = {*job, adapted.panels ? &adapted : NULL, units, band_rows};
  product.adapted ? prepare_adapted(&adapted) : for_each_row(job, prepare_rows);
  expect_next_product(job->runtime, call);
  parallel_for(job->runtime->pool, multiply_units, &product,
               units * divide_up(job->rows, band_rows), STRIP_PANELS / 2);
}
