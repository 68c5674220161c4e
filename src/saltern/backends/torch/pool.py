"""The KV cache. Each block is one piece of memory: [layers, 2, kv_heads, block_size, head_dim]."""

import math

import torch

from saltern.backends.cpu.pages import zeroed_pages
from saltern.backends.runner import Capacity
from saltern.backends.torch.recorder import Cache, Recorder


def bytes_per_token(recorder: Recorder, dtype: torch.dtype, *, sliding: bool) -> int:
    layers = recorder.pooled(sliding=sliding)
    return sum(2 * layer.kv_heads * layer.head_dim for layer in layers) * int(dtype.itemsize)


class Pool:
    """The ordinary blocks, then the window blocks."""

    def __init__(
        self, recorder: Recorder, capacity: Capacity, dtype: torch.dtype, device: torch.device
    ) -> None:
        first = recorder.layers[0]
        side = (first.kv_heads, capacity.block_size, first.head_dim)
        self._kinds = [
            self._allocate(
                (blocks, len(recorder.pooled(sliding=sliding)), 2, *side),
                dtype,
                device,
            )
            for sliding, blocks in ((False, capacity.blocks), (True, capacity.window_blocks))
        ]

    def layer(self, cache: Cache) -> torch.Tensor:
        return self._kinds[cache.sliding][:, cache.layer, cache.side]

    def copy(self, source: int, target: int) -> None:
        self._block(target).copy_(self._block(source))

    def read(self, block: int, into: bytearray) -> None:
        if into:  # a model whose every layer slides has ordinary blocks of no size
            torch.frombuffer(into, dtype=torch.uint8).copy_(self._block(block))

    def write(self, block: int, data: bytearray) -> None:
        if data:
            self._block(block).copy_(torch.frombuffer(data, dtype=torch.uint8))

    def _block(self, block: int) -> torch.Tensor:
        assert block >= 0
        full, sliding = self._kinds
        values = full[block] if block < len(full) else sliding[block - len(full)]
        return values.flatten().view(torch.uint8)

    def _allocate(
        self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        size_bytes = math.prod(shape) * dtype.itemsize
        if device.type != "cpu" or not size_bytes:
            return torch.empty(shape, dtype=dtype, device=device)
        return torch.from_numpy(zeroed_pages(size_bytes).bytes).view(dtype).view(shape)
