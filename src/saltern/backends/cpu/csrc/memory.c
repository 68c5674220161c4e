// A model with cross-attention runs a step in two passes. Placeholders take only the first calls,
// which store each layer's keys and values of the encoder's rows. Tokens take only the rest.
#include "runtime.h"

int count_memory_calls(const struct call *calls, int count) {
  while (count && calls[count - 1].op != OP_REMEMBER) count--;
  return count;
}

int cut_slices(struct runtime *runtime, const struct slice *slices, int count, bool placeholders) {
  const int boundary = runtime->shape.memory_positions;
  int kept = 0;
  for (const struct slice *slice = slices; slice < slices + count; slice++) {
    struct slice part = *slice;
    if (placeholders)
      part.stop = min_int(part.stop, boundary), part.wanted = 0;
    else
      part.start = max_int(part.start, boundary);
    if (part.start >= part.stop) continue;
    if (part.embedded) part.embedded += part.start - slice->start;
    runtime->parts[kept++] = part;
  }
  return kept;
}
