"""A step's inputs as int32 tensors, which lie at the same addresses in every step."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import torch

from saltern.backends.runner import NO_BLOCK, Capacity, Slice
from saltern.backends.torch.staging import staged
from saltern.contracts.errors import EngineError

NO_SLOT = -1


@dataclass(frozen=True, slots=True)
class Paging:
    """Where a step's keys lie in one pool. Blocks are numbered from 0 in each pool."""

    slots: torch.Tensor  # [rows]: `block * block_size + offset`, or NO_SLOT for a padding row
    # [slices, blocks of a full context]. An entry that no row of the slice sees may hold anything.
    tables: torch.Tensor


@dataclass(frozen=True, slots=True, kw_only=True)
class Step:
    """The slices' rows lie end to end. Padding slices have no rows; padding rows have no slice."""

    tokens: torch.Tensor  # [rows]
    positions: torch.Tensor  # [rows]
    starts: torch.Tensor  # [slices + 1]: slice `i` has the rows from `starts[i]` to `starts[i + 1]`
    lengths: torch.Tensor  # [slices]: the last row's position plus one, or 0 for padding
    wanted: torch.Tensor  # [wanted rows]: their numbers
    full: Paging
    sliding: Paging  # for layers with a window
    longest: int  # the most rows in a slice, so 1 in a decode step
    types: torch.Tensor | None = None  # [rows], for an encoder


class StepBuffers:
    """Checks slices and copies them to the device."""

    def __init__(
        self,
        capacity: Capacity,
        device: torch.device,
        *,
        vocab_size: int,
        window: int | None,
        spare_blocks: int = 0,
    ) -> None:
        self._spare_blocks = spare_blocks
        self._capacity, self._vocab_size, self._window = capacity, vocab_size, window
        rows, slices = max(capacity.max_rows, capacity.max_slices), capacity.max_slices
        self._width = -(-capacity.max_model_len // capacity.block_size)
        # Multiples of 16 bytes, since Triton compiles a kernel again for each alignment.
        sizes = [rows] * 4 + [slices + 1, slices, max(capacity.max_wanted, slices)]
        self._ends = list(itertools.accumulate((size + -size % 4 for size in sizes), initial=0))
        self._flat = torch.zeros(self._ends[-1], dtype=torch.int32, device=device)
        self._tables = [
            torch.zeros((slices, self._width), dtype=torch.int32, device=device)
            for _ in range(2 if window else 1)
        ]

    def fill(
        self, slices: Sequence[Slice], padded: int | None = None, *, spares: bool = False
    ) -> Step:
        """With `padded`, the step has just that many rows, slices and wanted rows.

        With `spares`, a table may go on past its pool's last block, to the runner's own.
        The copies are queued behind the device's earlier work, and the host does not wait.
        """
        self.check(slices)
        flat = np.zeros(self._ends[-1], np.int32)
        tokens, positions, slots, window_slots, starts, lengths, wanted = (
            flat[start:stop] for start, stop in itertools.pairwise(self._ends)
        )
        counts = np.array([piece.stop - piece.start for piece in slices], np.int32)
        count, rows = len(slices), int(counts.sum())
        tokens[:rows] = np.frombuffer(
            b"".join([piece.tokens[piece.start : piece.stop] for piece in slices]), np.int32
        )
        if rows and not 0 <= tokens[:rows].min() <= tokens[:rows].max() < self._vocab_size:
            raise EngineError("A slice holds a token that is outside the vocabulary.")
        starts[1 : count + 1] = counts.cumsum()
        starts[count + 1 :] = rows
        lengths[:count] = [piece.stop for piece in slices]
        owners = np.repeat(np.arange(count), counts)
        positions[:rows] = np.arange(rows) + (lengths[:count] - starts[1 : count + 1])[owners]
        chosen = [
            row
            for piece, end in zip(slices, starts[1:].tolist(), strict=False)
            for row in range(end - piece.wanted, end)
        ]
        wanted[: len(chosen)] = chosen
        size = self._capacity.block_size
        for sliding, target in enumerate(self._tables):
            table = self._table(slices, self._spare_blocks * spares, sliding=bool(sliding))
            out = window_slots if sliding else slots
            out[:rows] = table[owners, positions[:rows] // size] * size + positions[:rows] % size
            out[rows:] = NO_SLOT
            _send(table, target[:count, : table.shape[1]])
        _send(flat, self._flat)
        if padded is not None:
            assert rows <= padded <= self._capacity.max_slices
            return self._view(padded, padded, padded, int(counts.max(initial=1)))
        return self._view(rows, count, len(chosen), int(counts.max(initial=1)))

    def _view(self, rows: int, slices: int, wanted: int, longest: int) -> Step:
        sizes = (rows, rows, rows, rows, slices + 1, slices, wanted)
        tokens, positions, slots, window_slots, starts, lengths, chosen = (
            self._flat[start : start + size] for start, size in zip(self._ends, sizes, strict=False)
        )
        return Step(
            tokens=tokens,
            positions=positions,
            starts=starts,
            lengths=lengths,
            wanted=chosen,
            full=Paging(slots, self._tables[0][:slices]),
            sliding=Paging(window_slots, self._tables[-1][:slices]),
            longest=longest,
        )

    def check(self, slices: Sequence[Slice]) -> None:
        capacity = self._capacity
        if (
            len(slices) > capacity.max_slices
            or sum(piece.stop - piece.start for piece in slices) > capacity.max_rows
            or sum(piece.wanted for piece in slices) > capacity.max_wanted
        ):
            raise EngineError("A step is larger than the runner's capacity.")
        for piece in slices:
            if not (
                0 <= piece.start < piece.stop <= min(len(piece.tokens), capacity.max_model_len)
                and 0 <= piece.wanted <= piece.stop - piece.start
            ):
                raise EngineError("A slice's rows are out of range.")

    def _table(
        self, slices: Sequence[Slice], spares: int, *, sliding: bool
    ) -> npt.NDArray[np.int32]:
        capacity, size = self._capacity, self._capacity.block_size
        first, count = (
            (capacity.blocks, capacity.window_blocks) if sliding else (0, capacity.blocks)
        )
        width = max((-(-piece.stop // size) for piece in slices), default=0)
        table = np.full((len(slices), width), first, np.int32)
        for row, piece in zip(table, slices, strict=True):
            blocks = piece.window_blocks if sliding else piece.blocks
            start = (
                max(0, piece.start + 1 - self._window) // size if sliding and self._window else 0
            )
            stop = -(-piece.stop // size)
            row[start:stop] = blocks[start:stop] if blocks and len(blocks) >= stop else NO_BLOCK
        table -= first
        if table.size and not 0 <= table.min() <= table.max() < count + spares:
            raise EngineError("A slice lacks a block, or names one outside the pool.")
        return table


def _send(source: npt.NDArray[np.int32], target: torch.Tensor) -> None:
    target.copy_(staged(source, target.device), non_blocking=True)
