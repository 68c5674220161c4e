"""Queues steps on the device: from a graph if one fits, and ahead of time if one can be guessed."""

from __future__ import annotations

import os
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from saltern.backends.runner import Capacity, Draw, Slice
from saltern.backends.torch.ahead import RunAhead, is_decode
from saltern.backends.torch.graphs import Capture, CudaCapture, Graphs
from saltern.backends.torch.pool import Pool
from saltern.backends.torch.staging import Fetch, send
from saltern.backends.torch.step import Step, StepBuffers


@dataclass(frozen=True, slots=True, kw_only=True)
class Launching:
    """How steps reach a device. None of this changes a result."""

    warm_up: bool = False  # compile every kernel at load, where no watchdog is waiting
    capture: Callable[[], Capture] | None = None
    run_ahead: bool = False

    @classmethod
    def on(cls, device: str) -> Launching:
        if device == "cpu":
            return cls()
        if os.environ.get("SALTERN_CUDA_EAGER") == "1":
            return cls(warm_up=True)
        return cls(warm_up=True, capture=CudaCapture, run_ahead=True)

    def spare_blocks(self, capacity: Capacity) -> int:
        """In each pool, besides the engine's."""
        return capacity.max_slices if self.run_ahead else int(self.warm_up)


class Stepper:
    def __init__(
        self,
        program: Callable[[Step], torch.Tensor],
        pool: Pool,
        buffers: StepBuffers,
        capacity: Capacity,
        launching: Launching,
        no_logits: torch.Tensor,
    ) -> None:
        """`no_logits` is [0, vocabulary], on the device."""
        self._program, self._buffers = program, buffers
        self._guessed = self._no_logits = no_logits
        self._ahead = RunAhead(capacity, pool.copy_spare) if launching.run_ahead else None
        self._graphs: Graphs | None = None
        if launching.warm_up:
            self._warm_up(capacity)
        if launching.capture is not None:
            logits = no_logits.new_empty((capacity.max_slices, no_logits.shape[1]))
            self._graphs = Graphs(program, buffers, logits, launching.capture())

    def run(self, slices: Sequence[Slice]) -> torch.Tensor:
        """Return the wanted rows' logits, which no later step overwrites."""
        if self._ahead is None:
            return self._queue(slices)
        self._buffers.check(slices)
        rows = self._ahead.claim(slices)
        guessed, self._guessed = self._guessed, self._no_logits
        if rows == list(range(len(guessed))):
            return guessed
        rest = [piece for piece, row in zip(slices, rows, strict=True) if row is None]
        fresh = self._queue(rest)
        if len(rest) == len(slices):
            return fresh
        unguessed = iter(range(len(guessed), len(guessed) + len(fresh)))
        order = [
            next(unguessed) if row is None else row
            for piece, row in zip(slices, rows, strict=True)
            for _ in range(piece.wanted)
        ]
        return torch.cat([guessed, fresh])[send(np.array(order, np.int64), fresh.device)]

    def follow(self, draws: Sequence[Draw], tokens: torch.Tensor) -> list[int]:
        """Queue the likely next step from the draws' tokens, and only then wait for them."""
        fetch = Fetch(tokens)
        slices, sources = self._ahead.guess(draws) if self._ahead else ([], [])
        if slices:
            if len(sources) < len(tokens):
                tokens = tokens[send(np.array(sources, np.int64), tokens.device)]
            self._guessed = self._queue(slices, tokens.clamp(min=0))  # NO_TOKEN is never claimed
        drawn: list[int] = fetch.wait().tolist()
        if self._ahead and slices:
            self._ahead.learn(drawn)
        return drawn

    def _queue(self, slices: Sequence[Slice], guess: torch.Tensor | None = None) -> torch.Tensor:
        if not slices:
            return self._no_logits
        graphs = self._graphs if all(map(is_decode, slices)) else None
        padded = graphs.bucket(len(slices)) if graphs else None
        step = self._buffers.fill(slices, padded, spares=guess is not None)
        if guess is not None:
            step.tokens[: len(guess)] = guess
        return graphs.replay(len(slices)) if graphs else self._program(step)

    def _warm_up(self, capacity: Capacity) -> None:
        """Run steps of 16, 32, 64 and so on rows, which write to the first spare block alone."""
        length = min(capacity.max_model_len, capacity.max_rows)
        count = -(-length // capacity.block_size)
        tokens, blocks = array("i", [0]) * length, array("i", [capacity.blocks]) * count
        windows = array("i", [capacity.blocks + capacity.window_blocks]) * count
        most = min(capacity.max_rows, length * capacity.max_slices)
        for rows in sorted({min(16 << power, most) for power in range(most.bit_length())}):
            sizes = [min(length, rows - start) for start in range(0, rows, length)]
            slices = [Slice(tokens, blocks, 0, size, 0, windows) for size in sizes]
            slices[0].wanted = min(sizes[0], capacity.max_wanted)
            self._program(self._buffers.fill(slices, spares=True))
