"""The native CPU `Runner`: hands each step to the kernels, which run without the GIL."""

import itertools
from array import array
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from saltern.backends.cpu import abi
from saltern.backends.cpu.adapters import PackedAdapter
from saltern.backends.cpu.library import ThreadPool
from saltern.backends.cpu.media_encoder import CpuMediaEncoder, TowerPlan
from saltern.backends.cpu.plan import Plan
from saltern.backends.cpu.runtime import Runtime, check_status
from saltern.backends.cpu.weight_cache import MappedWeights
from saltern.backends.lora import Lora
from saltern.backends.runner import Capacity, Draw, Score, Slice
from saltern.contracts.errors import EngineError
from saltern.contracts.request import TokenScore


class CpuRunner:
    def __init__(
        self,
        plan: Plan,
        capacity: Capacity,
        pool: ThreadPool,
        weights: MappedWeights,
        tower: TowerPlan | None = None,
    ) -> None:
        self.fingerprint = plan.fingerprint(
            tower.digest(weights.digest) if tower else weights.digest
        )
        self.media_encoder = CpuMediaEncoder(tower, pool, weights) if tower else None
        self._kernels = pool.kernels
        self._capacity = capacity
        self._runtime = Runtime(plan, capacity, pool, weights)
        self._vocab_size = self._runtime.width
        self._hidden = plan.calls[0].out.width
        self._plan = plan
        self._adapters: dict[int, PackedAdapter] = {}

    def forward(self, slices: Sequence[Slice]) -> None:
        tables = [self._row_addresses(piece) if piece.embedded else None for piece in slices]
        # These references keep an adapter's memory, even if it is unloaded during the step.
        adapters = [self._adapter(piece.adapter) if piece.adapter else None for piece in slices]
        packed = b"".join(map(_pack_slice, slices, tables, adapters))
        check_status(
            self._kernels.saltern_forward(self._runtime.address, packed, len(slices)), "slice"
        )

    def sample(self, draws: Sequence[Draw]) -> list[int]:
        packed = b"".join([self._pack_draw(draw) for draw in draws])
        tokens = array("i", bytes(4 * len(draws)))
        status = self._kernels.saltern_sample(
            self._runtime.address, packed, len(draws), tokens.buffer_info()[0]
        )
        check_status(status, "draw")
        return tokens.tolist()

    def score(self, scores: Sequence[Score]) -> list[TokenScore | None]:
        tops = [min(score.top, self._vocab_size) for score in scores]
        *offsets, total = itertools.accumulate(tops, initial=0)
        packed = array("B")
        for score, top, offset in zip(scores, tops, offsets, strict=True):
            packed.frombytes(abi.SCORE.pack(score.row, score.token, top, offset, 0, 0))
        tokens, logprobs = array("i", bytes(4 * total)), array("f", bytes(4 * total))
        status = self._kernels.saltern_score(
            self._runtime.address,
            packed.buffer_info()[0],
            len(scores),
            tokens.buffer_info()[0],
            logprobs.buffer_info()[0],
        )
        check_status(status, "score")
        best = tuple(zip(tokens, logprobs, strict=True))
        return [
            TokenScore(token, logprob, rank, best[offset : offset + top]) if rank else None
            for _, token, top, offset, rank, logprob in abi.SCORE.iter_unpack(packed)
        ]

    def logits(self, row: int) -> npt.NDArray[np.float32]:
        assert 0 <= row < self._capacity.max_wanted
        return self._runtime.outputs(row, 1).reshape(-1)

    def copy_block(self, source: int, target: int) -> None:
        self._runtime.check_open()
        kv = self._runtime.kv
        assert kv is not None and (source < self._capacity.blocks) == (
            target < self._capacity.blocks
        )
        np.copyto(kv.block(target), kv.block(source))

    def read_block(self, block: int, into: bytearray) -> None:
        if (kv := self._runtime.kv) is not None:  # this reference keeps the memory mapped
            np.copyto(np.frombuffer(into, np.uint8), kv.block(block))

    def write_block(self, block: int, data: bytearray) -> None:
        if (kv := self._runtime.kv) is not None:
            np.copyto(kv.block(block), np.frombuffer(data, np.uint8))

    def load_adapter(self, slot: int, lora: Lora) -> None:
        assert slot > 0
        self._adapters[slot] = PackedAdapter(lora, self._plan)

    def unload_adapter(self, slot: int) -> None:
        self._adapters.pop(slot, None)

    def release(self, *, thorough: bool) -> None:
        if self.media_encoder:
            self.media_encoder.release()
        self._runtime.release(thorough=thorough)

    def restore(self) -> None:
        self._runtime.restore()

    def close(self) -> None:
        if self.media_encoder:
            self.media_encoder.close()
        self._runtime.close()
        self._adapters.clear()

    def _row_addresses(self, piece: Slice) -> npt.NDArray[np.intp]:
        """Where each row's embedding lies, or 0 for a token."""
        addresses = np.zeros(max(piece.stop - piece.start, 0), np.intp)
        for position, rows in piece.embedded:
            first, count = position - piece.start, len(rows)
            form = (rows.dtype, rows.shape[1:], rows.strides[1:])
            if form != (np.dtype(np.float32), (self._hidden,), (4,)):
                raise EngineError(f"Embedded rows must each be {self._hidden} adjacent float32s.")
            if not 0 <= first <= len(addresses) - count:
                raise EngineError("Embedded rows must lie within their slice.")
            addresses[first : first + count] = rows.ctypes.data + rows.strides[0] * np.arange(count)
        return addresses

    def _adapter(self, slot: int) -> PackedAdapter:
        if (adapter := self._adapters.get(slot)) is None:
            raise EngineError(f"A slice names adapter slot {slot}, which is empty.")
        return adapter

    def _pack_draw(self, draw: Draw) -> bytes:
        sampling, bias = draw.sampling, draw.bias
        tokens, token_count = draw.tokens.buffer_info()
        bias_tokens, bias_count = bias.tokens.buffer_info() if bias else (0, 0)
        bias_values, value_count = bias.values.buffer_info() if bias else (0, 0)
        assert 0 <= draw.prompt_length <= draw.length <= token_count and bias_count == value_count
        mask, words = (0, 0) if draw.mask is None else draw.mask.buffer_info()
        assert draw.mask is None or words * 8 * draw.mask.itemsize >= self._vocab_size
        return abi.DRAW.pack(
            sampling.seed,
            tokens,
            bias_tokens,
            bias_values,
            mask,
            draw.row,
            draw.choice,
            draw.prompt_length,
            draw.length,
            bias_count,
            min(sampling.top_k, self._vocab_size),
            sampling.temperature,
            sampling.top_p,
            sampling.min_p,
            sampling.presence_penalty,
            sampling.frequency_penalty,
            sampling.repetition_penalty,
        )


def _pack_slice(
    piece: Slice, embedded: npt.NDArray[np.intp] | None, adapter: PackedAdapter | None
) -> bytes:
    tokens, token_count = piece.tokens.buffer_info()
    blocks, block_count = piece.blocks.buffer_info()
    recent, recent_count = piece.window_blocks.buffer_info() if piece.window_blocks else (0, 0)
    rows = 0 if embedded is None else embedded.ctypes.data
    counts = (token_count, block_count, piece.start, piece.stop, piece.wanted, recent_count)
    return abi.SLICE.pack(
        tokens, blocks, 0, recent, rows, adapter.address if adapter else 0, *counts
    )
