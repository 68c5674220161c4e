// An adapter's products are chains of float32 multiply-adds in a fixed order, on the unrounded
// activations. So they are the same for every format of the model's own weights.
#include "adapters.h"

// Going down, the inputs are cut into so many runs, each with a sum of its own. One row alone then
// has enough independent sums, and reads enough streams of memory.
enum { RUNS = 4, RANK_BYTES = LANES * sizeof(uint16_t), AHEAD_BYTES = 1024 };

#define WITH_COHORT_ROWS(rows, DO) \
  switch (rows) {                  \
    case 1: DO(1); break;          \
    case 2: DO(2); break;          \
    case 3: DO(3); break;          \
    case 4: DO(4); break;          \
  }
_Static_assert(COHORT_ROWS == 4, "there is a case for each count");

static const struct update *adapter_of(const struct runtime *runtime, bool wanted_only, int row) {
  return runtime->rows[wanted_only ? runtime->wanted_rows[row] : row].adapter;
}

// Makes a pass for each adapter, by ascending address, from NULL on. Returns how many it made.
static int form_cohorts(const struct runtime *runtime, bool wanted_only, struct cohort *cohorts) {
  const int rows = wanted_only ? runtime->wanted_count : runtime->row_count;
  int count = 0;
  for (uintptr_t current = 0, next; current != UINTPTR_MAX; current = next) {
    struct cohort *open = NULL;
    next = UINTPTR_MAX;
    for (int row = 0; row < rows; row++) {
      const struct update *adapter = adapter_of(runtime, wanted_only, row);
      if ((uintptr_t)adapter > current && (uintptr_t)adapter < next) next = (uintptr_t)adapter;
      if ((uintptr_t)adapter != current) continue;
      if (!open || open->count == COHORT_ROWS)
        *(open = &cohorts[count++]) = (struct cohort){.adapter = adapter};
      open->rows[open->count++] = row;
    }
  }
  return count && cohorts[count - 1].adapter ? count : 0;
}

void plan_adapters(struct runtime *runtime) {
  for (int wanted_only = 0; wanted_only < 2 && runtime->cohorts[0]; wanted_only++)
    runtime->cohort_counts[wanted_only] =
        form_cohorts(runtime, wanted_only, runtime->cohorts[wanted_only]);
}

INLINE const struct update *update_of(const struct adapted *adapted, const struct cohort *cohort) {
  const struct update *update = cohort->adapter ? cohort->adapter + adapted->number : NULL;
  return update && update->ranks ? update : NULL;
}

INLINE float *ranks_of(const struct adapted *adapted, int row) {
  return adapted->job.runtime->ranks + (size_t)row * adapted->panels * LANES;
}

struct adapted adapted_product(const struct job *job) {
  const struct runtime *runtime = job->runtime;
  struct adapted adapted = {.job = *job,
                            .cohorts = runtime->cohorts[job->call->wanted_only],
                            .cohort_count = runtime->cohort_counts[job->call->wanted_only]};
  if (adapted.cohort_count) adapted.number = (int)(job->call - runtime->calls);
  for (int i = 0; i < adapted.cohort_count; i++) {
    const struct update *update = update_of(&adapted, &adapted.cohorts[i]);
    if (update) adapted.panels = max_int(adapted.panels, divide_up(update->ranks, LANES));
  }
  return adapted;
}

// Takes some rows down to one panel of ranks. The last run also takes the inputs left over.
INLINE void go_down(int rows, const struct adapted *adapted, const struct cohort *cohort,
                    const struct update *update, int panel) {
  const int inputs = adapted->job.call->in_width, length = inputs / RUNS;
  const int together = rows == 1 ? 4 : rows <= 3 ? 2 : 1;
  const char *weights = (const char *)update->down + (size_t)panel * inputs * RANK_BYTES;
  const float *in[COHORT_ROWS];
  vf totals[COHORT_ROWS];
  UNROLLED_FOR (int r = 0; r < rows; r++)
    in[r] = in_row(adapted->job.call, cohort->rows[r]), totals[r] = vf_zero();
  ROLLED_FOR (int first = 0; first < RUNS; first += together) {
    vf sums[COHORT_ROWS][RUNS];
    UNROLLED_FOR (int r = 0; r < rows; r++)
      UNROLLED_FOR (int run = 0; run < together; run++) sums[r][run] = vf_zero();
    ROLLED_FOR (size_t k = first * length; k < (size_t)(first + 1) * length; k++)
      UNROLLED_FOR (int run = 0; run < together; run++) {
        const size_t input = k + (size_t)run * length;
        const vf line = vf_from_halves(weights + input * RANK_BYTES);
        __builtin_prefetch(weights + input * RANK_BYTES + AHEAD_BYTES * (RUNS / together));
        UNROLLED_FOR (int r = 0; r < rows; r++)
          sums[r][run] = vf_fma(vf_set(in[r][input]), line, sums[r][run]);
      }
    UNROLLED_FOR (int r = 0; r < rows; r++)
      UNROLLED_FOR (int run = 0; run < together; run++) totals[r] = vf_add(totals[r], sums[r][run]);
  }
  const vf scales = vf_load(update->scales + panel * LANES);
  UNROLLED_FOR (int r = 0; r < rows; r++) {
    ROLLED_FOR (size_t input = RUNS * length; input < (size_t)inputs; input++)
      totals[r] =
          vf_fma(vf_set(in[r][input]), vf_from_halves(weights + input * RANK_BYTES), totals[r]);
    vf_store(ranks_of(adapted, cohort->rows[r]) + panel * LANES, vf_mul(totals[r], scales));
  }
}

// An item is one panel of one cohort.
static void prepare_items(const void *context, int begin, int end, int thread) {
  const struct adapted *adapted = context;
  for (int item = begin; item < end; item++) {
    const struct cohort *cohort = &adapted->cohorts[item / adapted->panels];
    const struct update *update = update_of(adapted, cohort);
    const int panel = item % adapted->panels;
    for (int r = 0; r < cohort->count && panel == 0; r++)
      prepare_rows(&adapted->job, cohort->rows[r], cohort->rows[r] + 1, thread);
    if (!update || panel * LANES >= update->ranks) continue;
#define DOWN(rows) go_down(rows, adapted, cohort, update, panel)
    WITH_COHORT_ROWS(cohort->count, DOWN)
  }
}

void prepare_adapted(const struct adapted *adapted) {
  parallel_for(adapted->job.runtime->pool, prepare_items, adapted,
               adapted->cohort_count * adapted->panels, 1);
}

// Adds one panel of outputs to `sums[r] + at`, from each row's ranks.
INLINE void go_up(int rows, const struct update *update, int panel, const float *const ranks[],
                  float *const sums[], int at) {
  const struct up_panel place = update->panels[panel];
  const char *weights = (const char *)update->up + (size_t)place.offset * RANK_BYTES;
  vf totals[COHORT_ROWS];
  UNROLLED_FOR (int r = 0; r < rows; r++) totals[r] = vf_load(sums[r] + at);
  ROLLED_FOR (size_t rank = place.begin; rank < place.end; rank++, weights += RANK_BYTES) {
    const vf line = vf_from_halves(weights);
    UNROLLED_FOR (int r = 0; r < rows; r++)
      totals[r] = vf_fma(vf_set(ranks[r][rank]), line, totals[r]);
  }
  UNROLLED_FOR (int r = 0; r < rows; r++) vf_store(sums[r] + at, totals[r]);
}

void fetch_updates(const struct adapted *adapted, const struct strip *strip) {
  const struct update *last = NULL;
  for (int i = 0; i < adapted->cohort_count; i++) {
    const struct update *update = update_of(adapted, &adapted->cohorts[i]);
    for (int p = 0; p < strip->panels && update && update != last; p++) {
      const struct up_panel place = update->panels[strip->numbers[p]];
      const char *weights = (const char *)update->up + (size_t)place.offset * RANK_BYTES;
      for (int at = 0; at < (place.end - place.begin) * RANK_BYTES; at += VECTOR_BYTES)
        __builtin_prefetch(weights + at, 0, 2);
    }
    last = update;
  }
}

void add_updates(const struct adapted *adapted, const struct strip *strip) {
  for (int i = 0; i < adapted->cohort_count; i++) {
    const struct cohort *cohort = &adapted->cohorts[i];
    const struct update *update = update_of(adapted, cohort);
    const float *ranks[COHORT_ROWS];
    float *sums[COHORT_ROWS];
    int count = 0;
    for (int r = 0; r < cohort->count && update; r++) {
      const int row = cohort->rows[r] - strip->first_row;
      if (row < 0 || row >= strip->rows) continue;
      ranks[count] = ranks_of(adapted, cohort->rows[r]);
      sums[count++] = strip->sums + row * STRIP_COLUMNS;
    }
#define UP(rows)                                 \
  ROLLED_FOR (int p = 0; p < strip->panels; p++) \
  go_up(rows, update, strip->numbers[p], ranks, sums, p *LANES)
    WITH_COHORT_ROWS(count, UP)
  }
}

void add_embedding_update(const struct job *job, int row) {
  const struct call *call = job->call;
  const struct row *token = &job->runtime->rows[row];
  const struct update *update = token->adapter + (call - job->runtime->calls);
  if (!update->ranks) return;
  const uint16_t *entry = update->down + (size_t)token->token * update->ranks;
  float ranks[MAX_RANK], *out = out_row(call, row);
  for (int i = 0; i < update->ranks; i++) ranks[i] = from_half(entry[i]) * update->scales[i];
  for (int at = 0; at < call->out_width; at += LANES)
    go_up(1, update, at / LANES, &(const float *){ranks}, &out, at);
}
