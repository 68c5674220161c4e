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
from saltern.backends.torch.step import Step

_SPAN = 128  # MKL cuts a longer sum at places that depend on its length
_KEY_MULTIPLE = 32  # whole vectors, in the softmax
ROW_MULTIPLE = 4  # MKL has other kernels, which sum differently, for fewer rows
_PIECE_ROWS = 64  # fewer waste less on masked keys, and more gather the keys less often
GROUP_ITEMS = 1 << 21
"""The most floats in a group's scores or keys, unless one row needs more."""


@dataclass(frozen=True, slots=True)
class _Piece:
    """Consecutive rows of one slice."""

    slice: int
    row: int
    position: int  # of that row
    first_key: int


@dataclass(frozen=True, slots=True)
class _Group:
    """Pieces with equal numbers of rows and of keys."""

    rows: torch.Tensor  # [pieces * rows]
    slots: torch.Tensor  # [pieces, kv_heads, keys], counted in heads from the layer's first
    positions: torch.Tensor  # [pieces, 1, rows, 1, 1], counted from each piece's first key


class PagedAttention:
    """Keeps a step's plan for its later layers."""

    def __init__(self) -> None:
        self._plans: dict[int | None, tuple[object, list[_Group]]] = {}

    def __call__(self, queries: torch.Tensor, layer: Layer, step: Step) -> torch.Tensor:
        starts, lengths = step.starts.tolist(), step.lengths.tolist()
        tables = layer.paging(step).tables[:, : -(-max(lengths) // layer.keys.shape[2])]
        shapes = (layer.heads, layer.keys.shape, layer.keys.stride(), queries.device)
        facts = (starts, lengths, tables.cpu().numpy().tobytes(), shapes)
        known, groups = self._plans.get(layer.window, (None, []))
        if known != facts:
            groups = list(_plan(starts, lengths, tables, layer))
            self._plans[layer.window] = facts, groups
        out = torch.zeros_like(queries)
        for group in groups:
            out.index_copy_(0, group.rows, _attend(queries, layer, group))
        return out.flatten(1)


def _plan(
    starts: list[int], lengths: list[int], tables: torch.Tensor, layer: Layer
) -> Iterator[_Group]:
    by_shape: defaultdict[tuple[int, int], list[_Piece]] = defaultdict(list)
    for number, (start, stop) in enumerate(itertools.pairwise(starts)):
        seen = min(lengths[number], layer.window or lengths[number]) or 1
        most = max(1, min(_PIECE_ROWS, 4 * GROUP_ITEMS // (layer.heads * seen)))
        for row in range(start, stop, most):
            rows, position = min(most, stop - row), lengths[number] - (stop - row)
            first = max(0, position + 1 - layer.window) // _SPAN * _SPAN if layer.window else 0
            keys = _padded(position + rows - first, _KEY_MULTIPLE)
            by_shape[rows, keys].append(_Piece(number, row, position, first))
    _, kv_heads, _, head_dim = layer.keys.shape
    for (rows, keys), pieces in by_shape.items():
        most = max(1, GROUP_ITEMS // (keys * max(rows * layer.heads, kv_heads * head_dim)))
        for start in range(0, len(pieces), most):
            yield _group(pieces[start : start + most], rows, keys, tables, layer)


def _group(
    pieces: list[_Piece], rows: int, keys: int, tables: torch.Tensor, layer: Layer
) -> _Group:
    _, kv_heads, block_size, head_dim = layer.keys.shape
    facts = [(piece.slice, piece.row, piece.position, piece.first_key) for piece in pieces]
    slices, first_rows, positions, first_keys = tables.new_tensor(facts).long().split(1, dim=1)

    def count(stop: int) -> torch.Tensor:
        return torch.arange(stop, device=tables.device)

    # A key that no row sees may be NaN or freed, so the nearest one that is seen stands in for it.
    places = (first_keys + count(keys)).minimum(positions + (rows - 1))
    if layer.window:
        places = places.maximum(positions + (1 - layer.window))
    blocks = tables[slices, places // block_size].long()
    slots = blocks * (layer.keys.stride(0) // head_dim) + places % block_size
    return _Group(
        rows=(first_rows + count(rows)).flatten(),
        slots=slots[:, None] + count(kv_heads)[:, None] * block_size,
        positions=(positions - first_keys + count(rows)).view(-1, 1, rows, 1, 1),
    )


def _attend(queries: torch.Tensor, layer: Layer, group: _Group) -> torch.Tensor:
    pieces, kv_heads, keys = group.slots.shape
    rows, shared, head_dim = group.positions.shape[2], layer.heads // kv_heads, queries.shape[2]
    batch, used = pieces * kv_heads, rows * shared

    def by_head(x: torch.Tensor) -> torch.Tensor:
        return x[:, :used].view(pieces, kv_heads, rows, shared, -1)

    padded = queries.new_zeros((batch, _padded(used, ROW_MULTIPLE), head_dim))
    picked = queries.index_select(0, group.rows).view(pieces, rows, kv_heads, shared, head_dim)
    torch.mul(picked.transpose(1, 2), layer.scale, out=by_head(padded))
    scores = products(padded, _gather(layer.keys, group.slots).mT)
    if layer.soft_cap is not None:
        scores = soft_cap(scores, layer.soft_cap)
    behind = group.positions - torch.arange(keys, device=queries.device)
    hidden = (behind < 0) | (behind >= layer.window) if layer.window else behind < 0
    by_head(scores).add_(torch.where(hidden, -torch.inf, 0.0))
    if layer.sinks is None:
        weights = scores.softmax(-1)
    else:
        wider = torch.nn.functional.pad(scores, (_KEY_MULTIPLE, 0), value=-torch.inf)
        by_head(wider)[..., 0] = layer.sinks.view(kv_heads, 1, shared)
        weights = wider.softmax(-1)[..., _KEY_MULTIPLE:]
    values = _gather(layer.values, group.slots)
    out, *others = map(products, weights.split(_SPAN, dim=2), values.split(_SPAN, dim=1))
    for other in others:
        out.add_(other)
    return by_head(out).transpose(1, 2).reshape(pieces * rows, layer.heads, head_dim)


def products(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return torch.bmm(left, right)


def _gather(cache: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
    """Return float32 [pieces * kv_heads, keys, head_dim]."""
    blocks, kv_heads, block_size, head_dim = cache.shape
    count = (blocks - 1) * (cache.stride(0) // head_dim) + kv_heads * block_size
    rows = cache.as_strided((count, head_dim), (head_dim, 1)).index_select(0, slots.view(-1))
    return rows.float().view(-1, slots.shape[2], head_dim)


def _padded(count: int, multiple: int) -> int:
    return count + -count % multiple
