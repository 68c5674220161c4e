"""Writes to the KV cache in plain torch, and what the layers of one step share."""

from collections.abc import Callable
from typing import Generic, TypeVar

import torch

from saltern.backends.torch.kernels import Layer
from saltern.backends.torch.step import NO_SLOT, Step

HALF_MAX = 65504.0

_T = TypeVar("_T")


class PerStep(Generic[_T]):
    """Makes a plan for a step's first layer of each kind, and keeps it for the others."""

    def __init__(self, make: Callable[[Layer, Step], _T]) -> None:
        self._make = make
        self._step: Step | None = None
        self._served: set[int] = set()
        self._plans: dict[object, _T] = {}

    def __call__(self, layer: Layer, step: Step) -> _T:
        address = layer.keys.data_ptr()
        # A layer that comes again begins a new step, whose inputs may lie in the same tensors.
        if step is not self._step or address in self._served:
            self._step, self._served, self._plans = step, set(), {}
        self._served.add(address)
        kind = (layer.window, layer.heads, layer.keys.shape, layer.keys.stride(0))
        if kind not in self._plans:
            self._plans[kind] = self._make(layer, step)
        return self._plans[kind]


class CacheWriter:
    def __init__(self) -> None:
        self._plan = PerStep(_targets)

    def __call__(self, heads: torch.Tensor, layer: Layer, step: Step) -> None:
        """`heads` is [rows, 2 * kv_heads, head_dim]: the keys, then the values."""
        targets = self._plan(layer, step)
        heads = heads[: len(targets) // layer.keys.shape[1]]
        if layer.keys.dtype == torch.float16:
            heads = heads.clamp(-HALF_MAX, HALF_MAX)
        sides = heads.to(layer.keys.dtype).chunk(2, dim=1)
        for cache, side in zip((layer.keys, layer.values), sides, strict=True):
            as_heads(cache).index_copy_(0, targets, side.flatten(0, 1))


def as_heads(cache: torch.Tensor) -> torch.Tensor:
    """View a layer's keys or values as [any, head_dim]. The other layers' lie between its own."""
    blocks, kv_heads, block_size, head_dim = cache.shape
    count = (blocks - 1) * (cache.stride(0) // head_dim) + kv_heads * block_size
    return cache.as_strided((count, head_dim), (head_dim, 1))


def head_numbers(blocks: torch.Tensor, offsets: torch.Tensor, layer: Layer) -> torch.Tensor:
    """Rows of `as_heads`. Takes [n, m], and returns [n, kv_heads, m]."""
    _, kv_heads, block_size, head_dim = layer.keys.shape
    firsts = blocks.long() * (layer.keys.stride(0) // head_dim) + offsets
    return firsts[:, None] + torch.arange(kv_heads, device=blocks.device)[:, None] * block_size


def _targets(layer: Layer, step: Step) -> torch.Tensor:
    slots, block_size = layer.paging(step).slots, layer.keys.shape[2]
    slots = slots[slots != NO_SLOT, None]  # the padding rows are the last
    return head_numbers(slots // block_size, slots % block_size, layer).flatten()
