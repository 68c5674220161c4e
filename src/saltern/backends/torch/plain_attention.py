"""Paged attention in plain torch: gather each sequence's keys, then take two batched products.

The shapes are padded so that the library's sums do not depend on the batch. Keys start at a
multiple of `_SPAN`, and the weighted values are added span by span.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from saltern.backends.torch.activations import soft_cap
from saltern.backends.torch.kernels import Layer
from saltern.backends.torch.plain_cache import PerStep, as_heads, head_numbers
from saltern.backends.torch.step import Step

_SPAN = 128  # MKL cuts a longer sum at places that depend on its length
_KEY_MULTIPLE = 16  # whole vectors, in the softmax
ROW_MULTIPLE = 4  # MKL has other kernels, which sum differently, for fewer rows
_PIECE_ROWS = 64  # fewer waste less on masked keys, and more gather the keys less often
_SPARE_KEYS = 512  # of padding, which cost about as much as one more group
_BAG_ROWS = 2
BAG_KEYS = 4096
"""A piece with no more rows and keys reads its values where they lie, through a larger index."""
GROUP_ITEMS = 1 << 21
"""The most floats in a group's scores or keys, unless one row needs more."""


@dataclass(frozen=True, slots=True)
class _Piece:
    """Consecutive rows of one slice."""

    slice: int
    row: int
    position: int  # of that row
    first_key: int
    keys: int


@dataclass(frozen=True, slots=True)
class _Group:
    """Pieces with equal numbers of rows, padded to one number of keys."""

    rows: torch.Tensor  # [pieces * rows]
    heads: torch.Tensor  # [pieces, kv_heads, keys]: where they are in the cache
    positions: torch.Tensor  # [pieces, 1, rows, 1, 1], counted from each piece's first key
    window: int | None
    bags: tuple[torch.Tensor, torch.Tensor] | None  # each query's heads, and where spans start

    def mask(self) -> torch.Tensor:
        behind = self.positions - torch.arange(self.heads.shape[2], device=self.heads.device)
        hidden = (behind < 0) | (behind >= self.window) if self.window else behind < 0
        return torch.where(hidden, -torch.inf, 0.0)


class PagedAttention:
    def __init__(self) -> None:
        self._plan = PerStep(_masked_groups)

    def __call__(self, queries: torch.Tensor, layer: Layer, step: Step) -> torch.Tensor:
        out = torch.zeros_like(queries)
        for group, mask in self._plan(layer, step):
            mixed = _attend(queries, layer, group, group.mask() if mask is None else mask)
            out.index_copy_(0, group.rows, mixed)
        return out.flatten(1)


def _masked_groups(layer: Layer, step: Step) -> list[tuple[_Group, torch.Tensor | None]]:
    """Only small masks are kept from layer to layer."""
    groups = _groups(step.starts.tolist(), step.lengths.tolist(), layer.paging(step).tables, layer)
    return [(each, each.mask() if each.positions.shape[2] <= 8 else None) for each in groups]


def _groups(
    starts: list[int], lengths: list[int], tables: torch.Tensor, layer: Layer
) -> Iterator[_Group]:
    by_rows: defaultdict[int, list[_Piece]] = defaultdict(list)
    for number, (start, stop) in enumerate(itertools.pairwise(starts)):
        seen = min(lengths[number], layer.window or lengths[number]) or 1
        most = max(1, min(_PIECE_ROWS, 4 * GROUP_ITEMS // (layer.heads * seen)))
        for row in range(start, stop, most):
            rows, position = min(most, stop - row), lengths[number] - (stop - row)
            first = max(0, position + 1 - layer.window) // _SPAN * _SPAN if layer.window else 0
            keys = _padded(position + rows - first, _KEY_MULTIPLE)
            by_rows[rows].append(_Piece(number, row, position, first, keys))
    _, kv_heads, _, head_dim = layer.keys.shape
    for rows, pieces in by_rows.items():
        pieces.sort(key=lambda piece: -piece.keys)
        start = 0
        while start < len(pieces):
            keys = pieces[start].keys
            most = max(1, GROUP_ITEMS // (keys * max(rows * layer.heads, kv_heads * head_dim)))
            spare = itertools.accumulate(keys - each.keys for each in pieces[start : start + most])
            stop = start + sum(total * rows <= _SPARE_KEYS for total in spare)
            yield _group(pieces[start:stop], rows, keys, tables, layer)
            start = stop


def _group(
    pieces: list[_Piece], rows: int, keys: int, tables: torch.Tensor, layer: Layer
) -> _Group:
    block_size = layer.keys.shape[2]
    facts = [(piece.slice, piece.row, piece.position, piece.first_key) for piece in pieces]
    slices, first_rows, positions, first_keys = tables.new_tensor(facts).long().split(1, dim=1)

    def count(stop: int) -> torch.Tensor:
        return torch.arange(stop, device=tables.device)

    # A key that no row sees may be NaN or freed, so the nearest one that is seen stands in for it.
    places = (first_keys + count(keys)).minimum(positions + (rows - 1))
    if layer.window:
        places = places.maximum(positions + (1 - layer.window))
    heads = head_numbers(tables[slices, places // block_size], places % block_size, layer)
    bags = None
    halves = layer.values.dtype == torch.float16 and not tables.is_cuda
    if halves and rows <= _BAG_ROWS and keys <= BAG_KEYS:
        spans = count(len(pieces) * rows * layer.heads)[:, None] * keys + count(keys)[::_SPAN]
        repeated = heads.repeat_interleave(rows * layer.heads // heads.shape[1], dim=1)
        bags = repeated.flatten(), spans.flatten()
    return _Group(
        rows=(first_rows + count(rows)).flatten(),
        heads=heads,
        bags=bags,
        positions=(positions - first_keys + count(rows)).view(-1, 1, rows, 1, 1),
        window=layer.window,
    )


def _attend(queries: torch.Tensor, layer: Layer, group: _Group, mask: torch.Tensor) -> torch.Tensor:
    pieces, kv_heads, _ = group.heads.shape
    rows, shared, head_dim = group.positions.shape[2], layer.heads // kv_heads, queries.shape[2]
    batch, used = pieces * kv_heads, rows * shared

    def by_head(x: torch.Tensor) -> torch.Tensor:
        return x[:, :used].view(pieces, kv_heads, rows, shared, -1)

    padded = queries.new_zeros((batch, _padded(used, ROW_MULTIPLE), head_dim))
    picked = queries.index_select(0, group.rows).view(pieces, rows, kv_heads, shared, head_dim)
    torch.mul(picked.transpose(1, 2), layer.scale, out=by_head(padded))
    scores = torch.bmm(padded, _gather(layer.keys, group.heads).mT)
    if layer.soft_cap is not None:
        scores = soft_cap(scores, layer.soft_cap)
    by_head(scores).add_(mask)
    if layer.sinks is None:
        weights = scores.softmax(-1)
    else:
        wider = torch.nn.functional.pad(scores, (_KEY_MULTIPLE, 0), value=-torch.inf)
        by_head(wider)[..., 0] = layer.sinks.view(kv_heads, 1, shared)
        weights = wider.softmax(-1)[..., _KEY_MULTIPLE:]
    out, *others = _weighted_spans(weights, used, layer.values, group)
    for other in others:
        out.add_(other)
    return by_head(out).transpose(1, 2).reshape(pieces * rows, layer.heads, head_dim)


def _weighted_spans(
    weights: torch.Tensor, used: int, cache: torch.Tensor, group: _Group
) -> list[torch.Tensor]:
    """Each span's float32 [pieces * kv_heads, `used` or more, head_dim].

    `embedding_bag` copies nothing, but takes float16 weights and rounds its sums to float16. The
    products do the same, and add in the same order, so the two give the same bits.
    """
    if group.bags is not None:
        heads, spans = group.bags
        shares = weights[:, :used].half().flatten()
        sums = torch.nn.functional.embedding_bag(
            heads, as_heads(cache), spans, mode="sum", per_sample_weights=shares
        )
        return list(sums.float().view(len(weights), used, -1, cache.shape[3]).unbind(2))

    def rounded(x: torch.Tensor) -> torch.Tensor:
        return x.half().float() if cache.dtype == torch.float16 else x

    pairs = rounded(weights).split(_SPAN, dim=2), _gather(cache, group.heads).split(_SPAN, dim=1)
    return [rounded(torch.bmm(*pair)) for pair in zip(*pairs, strict=True)]


def _gather(cache: torch.Tensor, heads: torch.Tensor) -> torch.Tensor:
    """Return float32 [pieces * kv_heads, keys, head_dim]."""
    picked = as_heads(cache).index_select(0, heads.view(-1))
    return picked.float().view(-1, heads.shape[2], cache.shape[3])


def _padded(count: int, multiple: int) -> int:
    return count + -count % multiple
