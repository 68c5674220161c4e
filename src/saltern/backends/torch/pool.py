"""The KV cache. Each block is one piece of memory: [layers, 2, kv_heads, block_size, head_dim]."""

import math
from collections.abc import Sequence

import torch

from saltern.backends.cpu.pages import zeroed_pages
from saltern.backends.runner import Capacity
from saltern.backends.torch.recorder import Cache, Recorder


def bytes_per_token(recorder: Recorder, dtype: torch.dtype, *, sliding: bool) -> int:
    layers = recorder.pooled(sliding=sliding)
    return sum(2 * layer.kv_heads * layer.head_dim for layer in layers) * int(dtype.itemsize)


class Pool:
    """The ordinary blocks, then the window blocks. Each kind ends in the runner's spare blocks.

    On a GPU every thread queues its copies on the one stream that runs the steps, so a copy comes
    after each step that was queued before it.
    """

    def __init__(
        self,
        recorder: Recorder,
        capacity: Capacity,
        dtype: torch.dtype,
        device: torch.device,
        spare_blocks: int = 0,
    ) -> None:
        self._counts = capacity.blocks, capacity.window_blocks
        first = recorder.layers[0]
        side = (first.kv_heads, capacity.block_size, first.head_dim)
        self._kinds = [
            self._allocate(
                (blocks + spare_blocks, len(recorder.pooled(sliding=sliding)), 2, *side),
                dtype,
                device,
            )
            for sliding, blocks in ((False, capacity.blocks), (True, capacity.window_blocks))
        ]

    def layer(self, cache: Cache) -> torch.Tensor:
        return self._kinds[cache.sliding][:, cache.layer, cache.side]

    def copy(self, source: int, target: int) -> None:
        self._block(target).copy_(self._block(source))

    def copy_spare(self, index: int, targets: Sequence[int]) -> None:
        """`targets` has an ordinary block, and for a model with windows a window block."""
        for kind, count, target in zip(self._kinds, self._counts, targets, strict=False):
            self._block(target).copy_(kind[count + index].flatten().view(torch.uint8))

    def read(self, block: int, into: bytearray) -> None:
        if into:  # a model whose every layer slides has ordinary blocks of no size
            torch.frombuffer(into, dtype=torch.uint8).copy_(self._block(block))

    def write(self, block: int, data: bytearray) -> None:
        if data:
            self._block(block).copy_(torch.frombuffer(data, dtype=torch.uint8))

    def _block(self, block: int) -> torch.Tensor:
        assert 0 <= block < sum(self._counts)
        (full, sliding), count = self._kinds, self._counts[0]
        values = full[block] if block < count else sliding[block - count]
        return values.flatten().view(torch.uint8)

    def _allocate(
        self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        size_bytes = math.prod(shape) * dtype.itemsize
        if device.type != "cpu" or not size_bytes:
            return torch.empty(shape, dtype=dtype, device=device)
        return torch.from_numpy(zeroed_pages(size_bytes).bytes).view(dtype).view(shape)
