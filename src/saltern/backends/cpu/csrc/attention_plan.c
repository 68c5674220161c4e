// Cuts a step's attention into pieces, once for all the layers of each reach.
//
// A long slice has rows enough for every thread: each piece is a few rows over all their spans.
// A short slice is split by span instead, so that one long sequence still uses every thread, and
// sequences with a common prefix read it once. Each span's result is computed from scratch and
// the results are folded left to right either way, so the cut changes no bit.
#include "runtime.h"

enum { PIECE_ROWS = 16, MAX_SPLIT_ROWS = 32 };

struct planner {
  struct runtime *runtime;
  enum reach reach;
  const struct slice *slices;
  int count, members;
};

static int first_key(const struct planner *planner, int position) {
  return first_seen(&planner->runtime->shape, planner->reach, position);
}

static int spans_through(const struct planner *planner, int position) {
  return divide_up(end_seen(&planner->runtime->shape, planner->reach, position), SPAN);
}

static struct spans seen_spans(const struct planner *planner, const struct slice *slice) {
  return (struct spans){first_key(planner, slice->start) / SPAN,
                        spans_through(planner, slice->stop - 1)};
}

// The spans that both slices see to the end, and in which `leader` sees the same blocks as `slice`
// and perhaps earlier ones.
static struct spans common_spans(const struct planner *planner, const struct slice *slice,
                                 const struct slice *leader) {
  const int block_size = planner->runtime->shape.block_size;
  const int own = first_key(planner, slice->start), led = first_key(planner, leader->start);
  const int key = led <= own ? own : round_up(led, SPAN);
  const int32_t *a = blocks_of(slice, planner->reach), *b = blocks_of(leader, planner->reach);
  int blocks = min_int(slice->stop, leader->stop) / block_size, same = key / block_size;
  while (same < blocks && a[same] == b[same]) same++;
  return (struct spans){key / SPAN, same * block_size / SPAN};
}

// Links a split slice to the earlier one that it shares most with.
static void choose_leader(const struct planner *planner, int index) {
  const struct slice *slice = &planner->slices[index];
  struct lineage *lineages = planner->runtime->lineages, *lineage = &lineages[index];
  const int whole = slice->stop / SPAN - lineage->seen.begin;
  for (int j = 0, most = 0; j < index && most < whole; j++) {
    if (!lineages[j].split) continue;
    const struct spans shared = common_spans(planner, slice, &planner->slices[j]);
    if (shared.end - shared.begin > most)
      lineage->leader = j, lineage->shared = shared, most = shared.end - shared.begin;
  }
}

// Chooses the slices to split, and gives every row its slots. Returns where the split ones end.
static int trace_lineages(const struct planner *planner) {
  struct runtime *runtime = planner->runtime;
  int row = 0, slot = 0, spare = SPARE_SLOTS, end_span = 0;
  for (int i = 0; i < planner->count; i++) {
    const struct spans seen = seen_spans(planner, &planner->slices[i]);
    int rows = planner->slices[i].stop - planner->slices[i].start, spans = seen.end - seen.begin;
    const bool split = rows <= MAX_SPLIT_ROWS && rows * (spans - 1) <= spare;
    runtime->lineages[i] = (struct lineage){.first_row = row, .split = split, .seen = seen};
    if (split) {
      spare -= rows * (spans - 1);
      end_span = max_int(end_span, seen.end);
      choose_leader(planner, i);
    }
    for (; rows; rows--, row++) {
      runtime->rows[row].first_slot[planner->reach] = slot;
      slot += runtime->rows[row].slot_count[planner->reach] = split ? spans : 1;
    }
  }
  return end_span;
}

static void add_members(const struct planner *planner, struct piece *piece, int first_row, int rows,
                        int nth_slot) {
  const struct runtime *runtime = planner->runtime;
  for (int row = first_row; row < first_row + rows; row++)
    runtime->caches[planner->reach].members[piece->first_member + piece->member_count++] =
        (struct member){row, runtime->rows[row].first_slot[planner->reach] + nth_slot};
}

static bool holds(struct spans spans, int span) { return spans.begin <= span && span < spans.end; }

// Makes the pieces of one span of the split slices.
static void plan_span(struct planner *planner, int span) {
  struct cache *cache = &planner->runtime->caches[planner->reach];
  struct lineage *lineages = planner->runtime->lineages;
  const struct slice *slices = planner->slices;
  const int first_piece = cache->piece_count;
  for (int i = 0; i < planner->count; i++) {
    struct lineage *lineage = &lineages[i];
    if (!lineage->split || !holds(lineage->seen, span)) continue;
    if (holds(lineage->shared, span)) {
      lineage->piece = lineages[lineage->leader].piece;
    } else {
      lineage->piece = cache->piece_count++;
      cache->pieces[lineage->piece] = (struct piece){
          .blocks = blocks_of(&slices[i], planner->reach),
          .first_key = max_int(span * SPAN, first_key(planner, slices[i].start)),
          .end_span = span + 1,
      };
    }
    cache->pieces[lineage->piece].member_count += slices[i].stop - slices[i].start;
  }
  for (struct piece *piece = cache->pieces + first_piece;
       piece < cache->pieces + cache->piece_count; piece++) {
    piece->first_member = planner->members;
    planner->members += piece->member_count;
    piece->member_count = 0;
  }
  for (int i = 0; i < planner->count; i++) {
    const struct lineage *lineage = &lineages[i];
    if (lineage->split && holds(lineage->seen, span))
      add_members(planner, &cache->pieces[lineage->piece], lineage->first_row,
                  slices[i].stop - slices[i].start, span - lineage->seen.begin);
  }
}

static void plan_rows(struct planner *planner, const struct slice *slice, int first_row) {
  struct cache *cache = &planner->runtime->caches[planner->reach];
  for (int start = slice->start; start < slice->stop; start += PIECE_ROWS) {
    const int rows = min_int(PIECE_ROWS, slice->stop - start);
    struct piece *piece = &cache->pieces[cache->piece_count++];
    *piece = (struct piece){
        .blocks = blocks_of(slice, planner->reach),
        .first_key = first_key(planner, start),
        .end_span = spans_through(planner, start + rows - 1),
        .first_member = planner->members,
    };
    add_members(planner, piece, first_row + start - slice->start, rows, 0);
    planner->members += rows;
  }
}

void plan_attention(struct runtime *runtime, enum reach reach, const struct slice *slices,
                    int count) {
  struct planner planner = {runtime, reach, slices, count, 0};
  const int end_span = trace_lineages(&planner);
  runtime->caches[reach].piece_count = 0;
  for (int i = 0; i < count; i++)
    if (!runtime->lineages[i].split)
      plan_rows(&planner, &slices[i], runtime->lineages[i].first_row);
  for (int span = 0; span < end_span; span++) plan_span(&planner, span);
}
