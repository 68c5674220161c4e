"""The batch-invariant product: plain or gated, of one matrix or of each row's experts.

The weights are the matrix unit's left operand and the rows its right, which may be as narrow as 16.
So one row and thousands use the same kind of instruction, and each output is a chain of them in
ascending order of input, whatever the tile. A matrix with few outputs has several such chains, its
segments, which are added in order: by separate programs if rows are few, and otherwise by one.
"""

import triton
import triton.language as tl

from saltern.backends.torch.triton.elementary import activate, gate

_BAND = tl.constexpr(8)
"""This many tiles of rows pass over the weights together, which then stay in the L2 cache."""


@triton.jit(do_not_specialize=["rows", "row_tiles"])
def multiply(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    add: tl.tensor,
    out: tl.tensor,
    counts: tl.tensor,  # [experts]: the rows that chose each
    members: tl.tensor,  # [experts, rows]: each such `row * chosen + rank`, which is a row of `out`
    rows: tl.tensor,
    row_tiles: tl.tensor,
    outputs: tl.tensor,  # of `out`: a gated matrix has twice as many
    inputs: tl.tensor,
    weight_stride: tl.tensor,
    segment: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    SEGMENTS: tl.constexpr,  # "one", "together", or "apart": `out` is [segments, rows, outputs]
    EXPERTS: tl.constexpr,
    EXPERT_LANES: tl.constexpr,
    SHARED: tl.constexpr,  # this many consecutive rows of `out` read one row of `x`
    RAGGED: tl.constexpr,  # DEPTH does not divide the inputs
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    per_band = _BAND * tl.cdiv(outputs, OUTPUTS)
    band, place = tl.program_id(0) // per_band, tl.program_id(0) % per_band
    height = tl.minimum(row_tiles - band * _BAND, _BAND)
    row_tile = band * _BAND + place % height
    columns = place // height * OUTPUTS + tl.arange(0, OUTPUTS)
    lines = tl.minimum(columns, outputs - 1).to(tl.int64)  # of the weights
    if counts is None:
        targets = row_tile * ROWS + tl.arange(0, ROWS)
        live = targets < rows
    else:
        experts = tl.arange(0, EXPERT_LANES)
        tiles = tl.cdiv(tl.load(counts + experts, experts < EXPERTS, 0), ROWS)
        passed = tl.cumsum(tiles, 0) <= row_tile
        expert = tl.sum(passed.to(tl.int32), 0)
        if expert >= EXPERTS:
            return
        ranks = (row_tile - tl.sum(tl.where(passed, tiles, 0), 0)) * ROWS + tl.arange(0, ROWS)
        live = ranks < tl.load(counts + expert)
        targets = tl.load(members + expert * rows + ranks, live, 0)
        lines += expert.to(tl.int64) * outputs * (2 if GATED else 1)
    sources = x + (targets // SHARED).to(tl.int64) * inputs
    at = targets.to(tl.int64)[None, :] * outputs + columns[:, None]
    kept = live[None, :] & (columns < outputs)[:, None]

    if SEGMENTS == "apart":
        first = tl.program_id(1) * segment
        last = tl.minimum(first + segment, inputs)
        at += tl.program_id(1).to(tl.int64) * rows * outputs
    else:
        first, last = 0, inputs
    matrix = (weight, weight_stride, outputs, inputs)
    if SEGMENTS == "together":
        sums = tl.zeros((OUTPUTS, ROWS), tl.float32)
        for start in range(0, inputs, segment):
            stop = tl.minimum(start + segment, inputs)
            part, _ = _chain(
                matrix, scales, lines, sources, live, start, stop, GATED, RAGGED, DEPTH
            )
            sums += part
    else:
        sums, ups = _chain(matrix, scales, lines, sources, live, first, last, GATED, RAGGED, DEPTH)

    if GATED:
        if bias is not None:
            sums += tl.load(bias + lines)[:, None]
            ups += tl.load(bias + lines + outputs)[:, None]
        sums = gate(sums, ups, alpha, limit, ACTIVATION)
    else:
        sums = _finish(sums, bias, lines[:, None], add, at, kept, ACTIVATION)
    tl.store(out + at, sums, kept)


@triton.jit(do_not_specialize=["rows", "segments"])
def add_segments(
    parts: tl.tensor,
    bias: tl.tensor,
    add: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    segments: tl.tensor,
    ACTIVATION: tl.constexpr,
    MOST: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    columns = tl.program_id(1) * LANES + tl.arange(0, LANES)
    kept = columns < outputs
    at = tl.program_id(0) * outputs + columns
    sums = tl.zeros((LANES,), tl.float32)
    for index in tl.static_range(MOST):  # unrolled, so that all the loads are in flight at once
        sums += tl.load(parts + index * rows * outputs + at, kept & (index < segments), 0.0)
    sums = _finish(sums, bias, tl.minimum(columns, outputs - 1), add, at, kept, ACTIVATION)
    tl.store(out + at, sums, kept)


@triton.jit
def _finish(
    sums: tl.tensor,
    bias: tl.tensor,
    lines: tl.tensor,
    add: tl.tensor,
    at: tl.tensor,
    kept: tl.tensor,
    ACTIVATION: tl.constexpr,
) -> tl.tensor:
    if bias is not None:
        sums += tl.load(bias + lines)
    sums = activate(sums, ACTIVATION)
    if add is not None:
        sums += tl.load(add + at, kept).to(tl.float32)
    return sums


@triton.jit
def _chain(
    matrix: tl.tuple,
    scales: tl.tensor,
    lines: tl.tensor,
    sources: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    GATED: tl.constexpr,
    RAGGED: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tuple:
    """Sum over the inputs from `start` to `stop`, for the lines and for their up lines."""
    weight, stride, outputs, inputs = matrix
    sums = tl.zeros((lines.shape[0], sources.shape[0]), tl.float32)
    ups = sums
    for base in range(start, stop, DEPTH):
        offset = tl.multiple_of(base, DEPTH)
        depths = offset + tl.arange(0, DEPTH)[:, None]
        present = live[None, :] & (depths < inputs) if RAGGED else live[None, :]
        x = tl.load(sources[None, :] + depths, present, 0.0)
        if scales is None:
            x = x.to(weight.dtype.element_ty)
        tile = _weights(weight, scales, lines, stride, offset, x.dtype, RAGGED, DEPTH)
        sums = tl.dot(tile, x, sums, input_precision="ieee")
        if GATED:
            tile = _weights(weight, scales, lines + outputs, stride, offset, x.dtype, RAGGED, DEPTH)
            ups = tl.dot(tile, x, ups, input_precision="ieee")
    return sums, ups


@triton.jit
def _weights(
    weight: tl.tensor,
    scales: tl.tensor,
    lines: tl.tensor,
    stride: tl.tensor,
    offset: tl.tensor,
    DTYPE: tl.constexpr,
    RAGGED: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Load [lines, DEPTH]."""
    if scales is None:
        tile = _load(weight, lines, stride, offset + tl.arange(0, DEPTH), RAGGED)
    else:
        count: tl.constexpr = lines.shape[0]
        codes = _load(weight, lines, stride, offset // 2 + tl.arange(0, DEPTH // 2), RAGGED)
        powers = _load(
            scales, lines, stride // 16, offset // 32 + tl.arange(0, DEPTH // 32), RAGGED
        )
        # An E2M1 number's bits, moved to their places in a bfloat16, give its value / 2 ** 126.
        # A byte's two numbers move together, each in one half of a word.
        spread = codes.to(tl.uint32) * 0x1001
        words = (spread << 6 & 0x01C001C0) | (spread << 12 & 0x80008000)
        pairs = tl.join(words.to(tl.uint16), (words >> 16).to(tl.uint16))
        numbers = tl.reshape(pairs.to(tl.bfloat16, bitcast=True), (count, DEPTH // 32, 32))
        scaled = (
            numbers * _power(tl.full((1, 1, 1), 127 + 126, tl.uint8)) * _power(powers)[:, :, None]
        )
        tile = tl.reshape(scaled, (count, DEPTH)).to(DTYPE)
    return tile


@triton.jit
def _load(
    table: tl.tensor, lines: tl.tensor, width: tl.tensor, places: tl.tensor, RAGGED: tl.constexpr
) -> tl.tensor:
    pointers = table + lines[:, None] * width + places[None, :]
    return tl.load(pointers, (places < width)[None, :], 0) if RAGGED else tl.load(pointers)


@triton.jit
def _power(exponents: tl.tensor) -> tl.tensor:
    """`2 ** (exponents - 127)`, in bfloat16."""
    return (exponents.to(tl.uint16) << 7).to(tl.bfloat16, bitcast=True)
