// Cuts a step's attention into pieces, once for all layers.
//
// A long slice has rows enough for every thread: each piece is a few rows over all their spans.
// A short slice is split by span instead, so that one long sequence still uses every thread, and
// sequences with a common prefix read it once. Each span's result is computed from scratch and
// the results are folded left to right either way, so the cut changes no bit.
#include "runtime.h"

enum { PIECE_ROWS = 16, MAX_SPLIT_ROWS = 32 };

static int span_count(const struct slice *slice) { return divide_up(slice->stop, SPAN); }

// The leading spans that both slices read from the same blocks, in full.
static int common_spans(const struct shape *shape, const struct slice *a, const struct slice *b) {
  int blocks = min_int(a->stop, b->stop) / shape->block_size, same = 0;
  while (same < blocks && a->blocks[same] == b->blocks[same]) same++;
  return same * shape->block_size / SPAN;
}

// Chooses the slices to split, links each to the earlier one it shares most with, and gives every
// row its slots. Returns the most spans that a split slice has.
static int trace_lineages(struct runtime *runtime, const struct slice *slices, int count) {
  int row = 0, slot = 0, spare = SPARE_SLOTS, most_spans = 0;
  for (int i = 0; i < count; i++) {
    int rows = slices[i].stop - slices[i].start, spans = span_count(&slices[i]);
    struct lineage *lineage = &runtime->lineages[i];
    *lineage = (struct lineage){.first_row = row,
                                .split = rows <= MAX_SPLIT_ROWS && rows * (spans - 1) <= spare};
    if (lineage->split) {
      spare -= rows * (spans - 1);
      most_spans = max_int(most_spans, spans);
      for (int j = 0; j < i && lineage->shared_spans < slices[i].stop / SPAN; j++) {
        int shared =
            runtime->lineages[j].split ? common_spans(&runtime->shape, &slices[i], &slices[j]) : 0;
        if (shared > lineage->shared_spans) lineage->leader = j, lineage->shared_spans = shared;
      }
    }
    for (; rows; rows--, row++) {
      runtime->rows[row].first_slot = slot;
      slot += runtime->rows[row].slot_count = lineage->split ? spans : 1;
    }
  }
  return most_spans;
}

static void add_members(struct runtime *runtime, struct piece *piece, int first_row, int rows,
                        int span) {
  for (int row = first_row; row < first_row + rows; row++)
    runtime->members[piece->first_member + piece->member_count++] =
        (struct member){row, runtime->rows[row].first_slot + span};
}

// Makes the pieces of one span of the split slices. Returns the new number of members.
static int plan_span(struct runtime *runtime, const struct slice *slices, int count, int span,
                     int members) {
  int first_piece = runtime->piece_count;
  for (int i = 0; i < count; i++) {
    struct lineage *lineage = &runtime->lineages[i];
    if (!lineage->split || span >= span_count(&slices[i])) continue;
    if (span < lineage->shared_spans) {
      lineage->piece = runtime->lineages[lineage->leader].piece;
    } else {
      lineage->piece = runtime->piece_count++;
      runtime->pieces[lineage->piece] = (struct piece){slices[i].blocks, span, 1, 0, 0};
    }
    runtime->pieces[lineage->piece].member_count += slices[i].stop - slices[i].start;
  }
  for (struct piece *piece = runtime->pieces + first_piece;
       piece < runtime->pieces + runtime->piece_count; piece++) {
    piece->first_member = members;
    members += piece->member_count;
    piece->member_count = 0;
  }
  for (int i = 0; i < count; i++) {
    const struct lineage *lineage = &runtime->lineages[i];
    if (lineage->split && span < span_count(&slices[i]))
      add_members(runtime, &runtime->pieces[lineage->piece], lineage->first_row,
                  slices[i].stop - slices[i].start, span);
  }
  return members;
}

void plan_attention(struct runtime *runtime, const struct slice *slices, int count) {
  int spans = trace_lineages(runtime, slices, count), members = 0;
  runtime->piece_count = 0;
  for (int i = 0; i < count; i++) {
    if (runtime->lineages[i].split) continue;
    for (int start = slices[i].start; start < slices[i].stop; start += PIECE_ROWS) {
      int rows = min_int(PIECE_ROWS, slices[i].stop - start);
      struct piece *piece = &runtime->pieces[runtime->piece_count++];
      *piece = (struct piece){slices[i].blocks, 0, divide_up(start + rows, SPAN), members, 0};
      add_members(runtime, piece, runtime->lineages[i].first_row + start - slices[i].start, rows,
                  0);
      members += rows;
    }
  }
  for (int span = 0; span < spans; span++)
    members = plan_span(runtime, slices, count, span, members);
}
