// LoRA adapters. A product's rows go down to an adapter's ranks while its operand is prepared, and
// up again before each strip is finished, so adapters add no loop and no barrier.
#pragma once
#include "product.h"

// One product, in a step where some row's adapter changes it.
struct adapted {
  struct job job;
  const struct cohort *cohorts;
  int cohort_count;
  int number;  // of the call
  int panels;  // of ranks, in the widest update; 0 if there is none
};

struct adapted adapted_product(const struct job *job);
// Does what `prepare_rows` does, and takes the rows down.
void prepare_adapted(const struct adapted *adapted);
void fetch_updates(const struct adapted *adapted, const struct strip *strip);
void add_updates(const struct adapted *adapted, const struct strip *strip);
