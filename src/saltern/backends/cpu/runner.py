"""The native CPU `Runner`: hands each step to the kernels, which run without the GIL."""

import ctypes
import itertools
from array import array
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from saltern.backends.cpu import abi
from saltern.backends.cpu.library import ThreadPool
from saltern.backends.cpu.pages import zeroed_pages
from saltern.backends.cpu.plan import Plan
from saltern.backends.cpu.weight_cache import MappedWeights
from saltern.backends.runner import Capacity, Draw, Score, Slice
from saltern.contracts.errors import EngineError
from saltern.contracts.request import TokenScore


class CpuRunner:
    def __init__(
        self, plan: Plan, capacity: Capacity, pool: ThreadPool, weights: MappedWeights
    ) -> None:
        self.fingerprint = plan.fingerprint(weights.digest)
        self._pool = pool
        self._kernels = kernels = pool.kernels
        self._capacity = capacity
        shape = plan.shape(pool.threads, capacity)
        self._vocab_size: int = shape.vocab_size
        per_token: int = kernels.saltern_kv_bytes_per_token(ctypes.byref(shape))

        layout = plan.buffers(capacity)
        buffers = zeroed_pages(layout.size_bytes)
        workspace = zeroed_pages(kernels.saltern_workspace_bytes(ctypes.byref(shape)))
        kv = zeroed_pages(per_token * capacity.block_size * capacity.blocks)
        calls = plan.bind(layout, buffers.address, weights.pages.address)
        self._kv: npt.NDArray[np.uint8] | None = kv.bytes.reshape(capacity.blocks, -1)
        self._logits_address: int = calls[-1].out
        self._runtime: int = kernels.saltern_runtime(
            ctypes.byref(shape), pool.address, calls, len(calls), kv.address, workspace.address
        )
        # All that the runtime points into. Empty once closed.
        self._borrowed: list[object] = [plan, weights, buffers, workspace, kv, calls]
        self._weights: MappedWeights | None = weights
        self._scratch = [buffers, kv]  # not the workspace, in which the runtime itself lies

    def forward(self, slices: Sequence[Slice]) -> None:
        self._check_open()
        packed = b"".join([_pack_slice(piece) for piece in slices])
        _check(self._kernels.saltern_forward(self._runtime, packed, len(slices)), "slice")

    def sample(self, draws: Sequence[Draw]) -> list[int]:
        self._check_open()
        packed = b"".join([self._pack_draw(draw) for draw in draws])
        tokens = array("i", bytes(4 * len(draws)))
        status = self._kernels.saltern_sample(
            self._runtime, packed, len(draws), tokens.buffer_info()[0]
        )
        _check(status, "draw")
        return tokens.tolist()

    def score(self, scores: Sequence[Score]) -> list[TokenScore | None]:
        self._check_open()
        tops = [min(score.top, self._vocab_size) for score in scores]
        *offsets, total = itertools.accumulate(tops, initial=0)
        packed = array("B")
        for score, top, offset in zip(scores, tops, offsets, strict=True):
            packed.frombytes(abi.SCORE.pack(score.row, score.token, top, offset, 0, 0))
        tokens, logprobs = array("i", bytes(4 * total)), array("f", bytes(4 * total))
        status = self._kernels.saltern_score(
            self._runtime,
            packed.buffer_info()[0],
            len(scores),
            tokens.buffer_info()[0],
            logprobs.buffer_info()[0],
        )
        _check(status, "score")
        best = tuple(zip(tokens, logprobs, strict=True))
        return [
            TokenScore(token, logprob, rank, best[offset : offset + top]) if rank else None
            for _, token, top, offset, rank, logprob in abi.SCORE.iter_unpack(packed)
        ]

    def logits(self, row: int) -> npt.NDArray[np.float32]:
        self._check_open()
        assert 0 <= row < self._capacity.max_wanted
        address = self._logits_address + 4 * row * abi.padded(self._vocab_size)
        return np.frombuffer(ctypes.string_at(address, 4 * self._vocab_size), np.float32)

    def copy_block(self, source: int, target: int) -> None:
        self._check_open()
        assert self._kv is not None and min(source, target) >= 0
        self._kv[target] = self._kv[source]

    def read_block(self, block: int, into: bytearray) -> None:
        if (kv := self._kv) is not None:  # this reference keeps the memory mapped
            np.copyto(np.frombuffer(into, np.uint8), kv[block])

    def write_block(self, block: int, data: bytearray) -> None:
        if (kv := self._kv) is not None:
            np.copyto(kv[block], np.frombuffer(data, np.uint8))

    def release(self, *, thorough: bool) -> None:
        for pages in self._scratch:
            pages.release()
        if (weights := self._weights) is not None:
            weights.release(thorough=thorough)

    def restore(self) -> None:
        if (weights := self._weights) is not None:
            weights.pages.touch()

    def close(self) -> None:
        self._pool.close()
        self._borrowed.clear()
        self._kv, self._weights, self._scratch = None, None, []

    def _check_open(self) -> None:
        if not self._borrowed:
            raise EngineError("The model has been unloaded.")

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


def _pack_slice(piece: Slice) -> bytes:
    tokens, token_count = piece.tokens.buffer_info()
    blocks, block_count = piece.blocks.buffer_info()
    return abi.SLICE.pack(
        tokens, blocks, token_count, block_count, piece.start, piece.stop, piece.wanted, 0
    )


def _check(status: int, subject: str) -> None:
    if status:
        raise EngineError(f"The kernels refused a {subject} with a count or index out of range.")
