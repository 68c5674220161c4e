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
    heads: torch.Tensor  # [pieces, kv_heads, keys]: where they are in the cache
    positions: torch.Tensor  # [pieces, 1, rows, 1, 1], counted from each piece's first key
    window: int | None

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
    block_size = layer.keys.shape[2]
    facts = [(piece.slice, piece.row, piece.position, piece.first_key) for piece in pieces]
    slices, first_rows, positions, first_keys = tables.new_tensor(facts).long().split(1, dim=1)

    def count(stop: int) -> torch.Tensor:
        return torch.arange(stop, device=tables.device)

    # A key that no row sees may be NaN or freed, so the nearest one that is seen stands in for it.
    places = (first_keys + count(keys)).minimum(positions + (rows - 1))
    if layer.window:
        places = places.maximum(positions + (1 - layer.window))
    return _Group(
        rows=(first_rows + count(rows)).flatten(),
        heads=head_numbers(tables[slices, places // block_size], places % block_size, layer),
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
    values = _gather(layer.values, group.heads)
    out, *others = map(torch.bmm, weights.split(_SPAN, dim=2), values.split(_SPAN, dim=1))
    for other in others:
        out.add_(other)
    return by_head(out).transpose(1, 2).reshape(pieces * rows, layer.heads, head_dim)


def _gather(cache: torch.Tensor, heads: torch.Tensor) -> torch.Tensor:
    """Return float32 [pieces * kv_heads, keys, head_dim]."""
    picked = as_heads(cache).index_select(0, heads.view(-1))
    return picked.float().view(-1, heads.shape[2], cache.shape[3])


def _padded(count: int, multiple: int) -> int:
    return count + -count % multiple
