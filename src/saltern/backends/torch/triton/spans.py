"""Paged attention over fixed spans of absolute position.

Each span of keys yields a softmax state from scratch: the peak score, the sum of the weights, and
the weighted values. The states are folded from left to right, and one that saw no key changes
nothing. So a row gets the same bits whether one program walks all its spans or several share them,
and whichever rows share its tile. Prefill, decode and verification all run one compiled kernel.
"""

import triton
import triton.language as tl

from saltern.backends.torch.triton.elementary import tanh

SPAN = tl.constexpr(256)

_LOG2_E = tl.constexpr(1.4426950408889634)  # scores are kept in base 2
_NO_PEAK = tl.constexpr(-1e30)  # finite, so that the difference of two is not NaN


@triton.jit(do_not_specialize=["slices", "table_stride", "kept_spans"])
def attend_tiles(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    states: tl.tensor,  # [rows, heads, kept_spans, 2]: each span's peak and sum
    parts: tl.tensor,  # [rows, heads, kept_spans, DIM]: its weighted values
    starts: tl.tensor,
    lengths: tl.tensor,
    tables: tl.tensor,
    slices: tl.tensor,
    table_stride: tl.tensor,
    block_stride: tl.tensor,
    kept_spans: tl.tensor,  # if 0, each program folds all its spans and writes `out`
    scale: tl.tensor,
    cap: tl.tensor,
    window: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """A tile holds consecutive rows of one slice, each with the query heads of one key head."""
    ROWS: tl.constexpr = QUERIES // GROUP
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # a prompt's costliest tiles start first
    tile, kv_head = program // KV_HEADS, program % KV_HEADS
    piece = _slice_of(tile, starts, slices, ROWS)
    start, stop = tl.load(starts + piece), tl.load(starts + piece + 1)
    shift = tl.load(lengths + piece) - stop  # from a row to its position
    first_row = start + (tile - start // ROWS - piece) * ROWS
    last_row = tl.minimum(first_row + ROWS, stop) - 1
    if first_row > last_row:
        return
    oldest, end = _oldest(first_row + shift, window), last_row + shift + 1
    first_span, sharers = oldest // SPAN + tl.program_id(1), tl.num_programs(1)
    turns = tl.cdiv(tl.cdiv(end, SPAN) - first_span, sharers)
    if turns <= 0:
        return

    lanes, dims = tl.arange(0, QUERIES), tl.arange(0, LANES)[None, :]
    rows, heads = first_row + lanes // GROUP, kv_head * GROUP + lanes % GROUP
    live, positions = rows <= last_row, rows + shift
    own = rows.to(tl.int64) * (KV_HEADS * GROUP) + heads
    query = tl.load(queries + own[:, None] * DIM + dims, live[:, None] & (dims < DIM), 0.0)
    table = tables + piece.to(tl.int64) * table_stride

    all_peak, all_total, all_mixed = _empty(QUERIES, LANES)
    # Both loops count from 0, or Triton does not prefetch. The stores' addresses would crowd the
    # registers if they were computed ahead of the loops.
    for turn in tl.range(turns, disable_licm=True):
        span = first_span + turn * sharers
        low = tl.maximum(oldest // KEYS * KEYS, span * SPAN)
        high = tl.minimum(end, (span + 1) * SPAN)
        peak, total, mixed = _empty(QUERIES, LANES)
        for index in range(tl.cdiv(high - low, KEYS)):
            base = low + index * KEYS
            places = base + tl.arange(0, KEYS)
            # Other slots may hold NaN, which a weight of zero would not hide, so the nearest that
            # the tile sees stands in for them.
            read = tl.minimum(tl.maximum(places, oldest), end - 1).to(tl.uint32)
            blocks = tl.load(table + read // BLOCK).to(tl.int64)
            slots = blocks * block_stride + (kv_head * BLOCK + read % BLOCK) * DIM
            at = slots[:, None] + dims
            key, value = tl.load(keys + at, dims < DIM, 0.0), tl.load(values + at, dims < DIM, 0.0)
            scores = tl.dot(query, tl.trans(key), input_precision="ieee")
            if cap is None:
                scores *= scale * _LOG2_E
            else:
                scores = tanh(scores * (scale / cap)) * (cap * _LOG2_E)
            seen = places[None, :] <= positions[:, None]
            if window is not None:
                seen &= places[None, :] > (positions - window)[:, None]
            scores = tl.where(seen, scores, -float("inf"))
            higher = tl.maximum(peak, tl.max(scores, 1))
            weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
            peak, total = higher, total * fade + tl.sum(weights, 1)
            mixed = tl.dot(
                weights.to(value.dtype), value, mixed * fade[:, None], input_precision="ieee"
            )
        if kept_spans > 0:
            nth = span - _oldest(positions, window) // SPAN
            needed = live & (nth >= 0) & (positions // SPAN >= span)
            kept = own * kept_spans + nth
            tl.store(states + 2 * kept, peak, needed)
            tl.store(states + 2 * kept + 1, total, needed)
            tl.store(parts + kept[:, None] * DIM + dims, mixed, needed[:, None] & (dims < DIM))
        all_peak, all_total, all_mixed = _fold(all_peak, all_total, all_mixed, peak, total, mixed)
    if kept_spans == 0:
        result = _result(all_peak, all_total, all_mixed, sinks, heads)
        tl.store(out + own[:, None] * DIM + dims, result, live[:, None] & (dims < DIM))


@triton.jit(do_not_specialize=["slices", "kept_spans"])
def fold_spans(
    states: tl.tensor,
    parts: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    starts: tl.tensor,
    slices: tl.tensor,
    kept_spans: tl.tensor,
    window: tl.tensor,
    DIM: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Finish one head of one row, from the spans that `attend_tiles` kept."""
    row, head = tl.program_id(0), tl.program_id(1) + tl.arange(0, 1)
    position = tl.load(positions + row)
    if row >= tl.load(starts + slices):
        return
    count = position // SPAN - _oldest(position, window) // SPAN + 1
    own, dims = row * tl.num_programs(1) + head, tl.arange(0, LANES)[None, :]
    peak, total, mixed = _empty(1, LANES)
    for base in range(0, count, 8):
        for index in tl.static_range(8):  # unrolled, so that all the loads are in flight at once
            kept, present = own * kept_spans + base + index, base + index < count
            peak, total, mixed = _fold(
                peak,
                total,
                mixed,
                tl.load(states + 2 * kept, present, _NO_PEAK),
                tl.load(states + 2 * kept + 1, present, 0.0),
                tl.load(parts + kept[:, None] * DIM + dims, present & (dims < DIM), 0.0),
            )
    tl.store(out + own[:, None] * DIM + dims, _result(peak, total, mixed, sinks, head), dims < DIM)


@triton.jit
def _slice_of(
    tile: tl.tensor, starts: tl.tensor, slices: tl.tensor, ROWS: tl.constexpr
) -> tl.tensor:
    """Slice `i` owns the tiles from `starts[i] // ROWS + i` on, which is at most one too many."""
    begun = tl.zeros((256,), tl.int32)
    for base in range(0, slices, 256):
        pieces = base + tl.arange(0, 256)
        firsts = tl.load(starts + pieces, pieces < slices, 0) // ROWS + pieces
        begun += ((pieces < slices) & (firsts <= tile)).to(tl.int32)
    return tl.sum(begun, 0) - 1


@triton.jit
def _oldest(position: tl.tensor, window: tl.tensor) -> tl.tensor:
    return position * 0 if window is None else tl.maximum(position + 1 - window, 0)


@triton.jit
def _empty(QUERIES: tl.constexpr, LANES: tl.constexpr) -> tl.tuple:
    return (
        tl.full((QUERIES,), _NO_PEAK, tl.float32),
        tl.full((QUERIES,), 0.0, tl.float32),
        tl.full((QUERIES, LANES), 0.0, tl.float32),
    )


@triton.jit
def _fold(
    peak: tl.tensor,
    total: tl.tensor,
    mixed: tl.tensor,
    next_peak: tl.tensor,
    next_total: tl.tensor,
    next_mixed: tl.tensor,
) -> tl.tuple:
    higher = tl.maximum(peak, next_peak)
    fade, next_fade = tl.exp2(peak - higher), tl.exp2(next_peak - higher)
    mixed = mixed * fade[:, None] + next_mixed * next_fade[:, None]
    return higher, total * fade + next_total * next_fade, mixed


@triton.jit
def _result(
    peak: tl.tensor, total: tl.tensor, mixed: tl.tensor, sinks: tl.tensor, heads: tl.tensor
) -> tl.tensor:
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + heads) * _LOG2_E - peak)
    return mixed * (1.0 / total)[:, None]
