// A mixture of experts. Each choice of an expert by a row gets a slot, and the slots are sorted by
// expert. An expert's rows then lie together, as a band of one product over all the slots, and the
// threads share all the bands in one loop. A row's slots decide where it is computed, never how.
#include "elementary.h"
#include "product.h"

INLINE struct choice *choices_of(const struct runtime *runtime, int row) {
  return runtime->routing->choices + (size_t)row * runtime->shape.chosen;
}

// Best first. Every comparison with a NaN fails, which still leaves distinct experts in the list.
static void choose(const float *logits, int experts, int chosen, struct choice *choices) {
  for (int expert = 0; expert < experts; expert++) {
    int place = min_int(expert, chosen);
    for (; place && logits[expert] > logits[choices[place - 1].expert]; place--)
      if (place < chosen) choices[place] = choices[place - 1];
    if (place < chosen) choices[place].expert = expert;
  }
}

INLINE vf exp_below(vf x, float largest) {
  return vf_exp2(vf_min(vf_zero(), vf_mul(vf_sub(x, vf_set(largest)), vf_set(LOG2_E))));
}

static void weigh(const struct shape *shape, const float *logits, struct choice *choices) {
  const float largest = logits[choices[0].expert];
  float total = 0, lanes[LANES];
  for (int i = 0; i < shape->chosen; i++) {
    vf_store(lanes, exp_below(vf_set(logits[choices[i].expert]), largest));
    total += choices[i].weight = lanes[0];
  }
  if (!shape->renormalize) {
    vf sums = vf_zero();
    for (int i = 0; i < shape->experts; i += LANES) {
      const vf terms = exp_below(vf_load(logits + i), largest);
      sums = vf_add(sums, vf_keep(terms, 0, shape->experts - i, 0));
    }
    total = vf_sum(sums);
  }
  for (int i = 0; i < shape->chosen; i++) choices[i].weight /= total;
}

static void route_rows(const void *context, int begin, int end, int thread) {
  const struct job *job = context;
  const struct shape *shape = &job->runtime->shape;
  for (int row = begin; row < end; row++) {
    const float *logits = add_row(job->call, row);
    choose(logits, shape->experts, shape->chosen, choices_of(job->runtime, row));
    weigh(shape, logits, choices_of(job->runtime, row));
  }
}

// A counting sort. An expert that no row chose gets no band, so its weights are never read.
static void assign_slots(struct routing *routing, int experts, int slots) {
  int32_t *const counts = routing->counts;
  memset(counts, 0, experts * sizeof *counts);
  for (int i = 0; i < slots; i++) counts[routing->choices[i].expert]++;
  routing->band_count = 0;
  for (int expert = 0, slot = 0; expert < experts; expert++) {
    int left = counts[expert];
    counts[expert] = slot;
    for (int bands = divide_up(left, MAX_BAND_ROWS); bands; bands--) {
      const int rows = divide_up(left, bands);
      routing->bands[routing->band_count++] = (struct band){expert, slot, rows};
      slot += rows, left -= rows;
    }
  }
  for (int i = 0; i < slots; i++) routing->choices[i].slot = counts[routing->choices[i].expert]++;
}

// The plain product that one expert does. Its matrix and its biases follow the previous expert's.
static struct call expert_call(const struct call *grouped, int expert) {
  struct call call = *grouped;
  call.op = grouped->op == OP_EXPERT_GLU ? OP_GLU : OP_LINEAR, call.add = NULL;
  const size_t panels = (size_t)expert * 2 * unit_count(&call);
  call.matrix += panels * panel_bytes(call.format, call.in_width);
  if (call.vector) call.vector += panels * LANES;
  return call;
}

static int units_per_band(const struct call *grouped) {
  const struct call call = expert_call(grouped, 0);
  return unit_count(&call);
}

static void expect_bands(const struct runtime *runtime, const struct call *grouped) {
  const struct routing *routing = runtime->routing;
  const int units = units_per_band(grouped), threads = runtime->shape.threads;
  for (int thread = 0; thread < threads; thread++) {
    const int item = (int)((int64_t)units * routing->band_count * thread / threads);
    const struct call call = expert_call(grouped, routing->bands[item / units].expert);
    expect_unit(runtime, thread, &call, item % units);
  }
}

static void multiply_bands(const void *context, int begin, int end, int thread) {
  const struct job *job = context;
  const int units = units_per_band(job->call);
  while (begin < end) {
    const struct band *band = &job->runtime->routing->bands[begin / units];
    const struct call call = expert_call(job->call, band->expert);
    begin += multiply_strip(&(struct job){job->runtime, &call, job->rows}, NULL, band->first_slot,
                            band->rows, begin % units, end - begin);
  }
}

static void run_bands(const struct job *slots) {
  const int items = units_per_band(slots->call) * slots->runtime->routing->band_count;
  parallel_for(slots->runtime->pool, multiply_bands, slots, items, STRIP_PANELS / 2);
}

static struct job slots_of(const struct job *job) {
  return (struct job){job->runtime, job->call, job->rows * job->runtime->shape.chosen};
}

// A row is rounded once, and copied to its other slots.
static void scatter_rows(const void *context, int begin, int end, int thread) {
  const struct job slots = slots_of(context);
  const bool blocks = is_blocks(slots.call->format);
  for (int row = begin; row < end; row++) {
    const struct choice *choices = choices_of(slots.runtime, row);
    const int first = choices[0].slot;
    (blocks ? prepare_block_row : prepare_wide_row)(&slots, in_row(slots.call, row), first);
    for (int i = 1; i < slots.runtime->shape.chosen; i++)
      (blocks ? copy_block_row : copy_wide_row)(&slots, first, choices[i].slot);
  }
}

void run_expert_glu(const struct job *job) {
  const struct job slots = slots_of(job);
  for_each_row(job, route_rows);
  assign_slots(job->runtime->routing, job->runtime->shape.experts, slots.rows);
  expect_bands(job->runtime, job->call);
  for_each_row(job, scatter_rows);
  expect_bands(job->runtime, job->call + 1);
  run_bands(&slots);
}

void run_expert_linear(const struct job *job) {
  const struct job slots = slots_of(job);
  for_each_row(&slots, prepare_rows);
  expect_next_product(job->runtime, job->call);
  run_bands(&slots);
}

// Adds a row's experts from the best down.
void mix_rows(const void *context, int begin, int end, int thread) {
  const struct job *job = context;
  const struct call *call = job->call;
  const int chosen = job->runtime->shape.chosen;
  for (int row = begin; row < end; row++) {
    const struct choice *choices = choices_of(job->runtime, row);
    const float *add = add_row(call, row);
    for (int at = 0; at < call->out_width; at += LANES) {
      vf sum = vf_zero();
      for (int i = 0; i < chosen; i++)
        sum = vf_fma(vf_load(in_row(call, choices[i].slot) + at), vf_set(choices[i].weight), sum);
      vf_store(out_row(call, row) + at, vf_add(sum, vf_load(add + at)));
    }
  }
}
