"""Guesses the step that follows a decode step, so that the device need not wait for the engine.

The guess gives each sequence the token just drawn for it, which the host has yet to see. It writes
where the engine would: to the next slot of the sequence's last block, which nobody else reads. If
that block is full, it writes to a spare block, which is copied once the engine names the real one.
So a wrong guess harms nothing, provided that the device runs all later work after it.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from saltern.backends.runner import Capacity, Draw, Slice

_PAUSE_STEPS = 8
"""Steps without a guess after a draft spoiled one, since drafts come in runs."""


@dataclass(frozen=True, slots=True)
class _Guess:
    row: int  # in the guessed step
    source: int  # the draw that gives its token
    tokens: array[int]  # the engine's own array, by which the sequence is known
    position: int
    blocks: tuple[int, ...]  # where it writes, in each pool
    spare: bool


def is_decode(piece: Slice) -> bool:
    return piece.wanted == 1 == piece.stop - piece.start


class RunAhead:
    """Each pool needs `capacity.max_slices` spare blocks, numbered on from its last."""

    def __init__(
        self, capacity: Capacity, copy_spare: Callable[[int, Sequence[int]], None]
    ) -> None:
        """`copy_spare` copies the spare block of some index to a block of each pool."""
        self._capacity, self._copy_spare = capacity, copy_spare
        self._last: list[Slice] = []
        self._guesses: dict[int, _Guess] = {}
        self._drawn: Sequence[int] = ()
        self._pause = 0

    def guess(self, draws: Sequence[Draw]) -> tuple[list[Slice], list[int]]:
        """Return slices whose last token is yet to be set, and for each the draw that gives it."""
        last, self._last = self._last, []
        if self._pause or [draw.row for draw in draws] != list(range(len(last))):
            return [], []
        slices: list[Slice] = []
        for source, (piece, draw) in enumerate(zip(last, draws, strict=True)):
            if self._goes_on(piece, draw):
                row, spare = len(slices), piece.stop % self._capacity.block_size == 0
                slices.append(self._following(piece, row if spare else None))
                blocks = self._written(slices[-1])
                guess = _Guess(row, source, piece.tokens, piece.stop, blocks, spare)
                self._guesses[id(piece.tokens)] = guess
        return slices, [guess.source for guess in self._guesses.values()]

    def learn(self, drawn: Sequence[int]) -> None:
        """Take the tokens of the draws that the guess followed."""
        self._drawn = drawn

    def claim(self, slices: Sequence[Slice]) -> list[int | None]:
        """Return each slice's row of the guessed step, or None if it has yet to be computed."""
        self._pause = max(0, self._pause - 1)
        rows = [self._claim(piece) for piece in slices]
        self._last = list(slices) if all(map(is_decode, slices)) else []
        self._guesses, self._drawn = {}, ()
        return rows

    def _claim(self, piece: Slice) -> int | None:
        guess = self._guesses.get(id(piece.tokens))
        if guess is None or piece.start != guess.position:
            return None
        if not is_decode(piece):
            self._pause = _PAUSE_STEPS
            return None
        if not self._drawn or piece.tokens[piece.start] != self._drawn[guess.source]:
            return None
        if guess.spare:
            self._copy_spare(guess.row, self._written(piece))
        elif self._written(piece) != guess.blocks:
            return None
        return guess.row

    def _goes_on(self, piece: Slice, draw: Draw) -> bool:
        """A prompt's last block may be shared, so only a sequence with output is followed."""
        return (
            draw.tokens is piece.tokens
            and id(piece.tokens) not in self._guesses
            and draw.prompt_length < draw.length == piece.stop < self._capacity.max_model_len
            and draw.length + 1 - draw.prompt_length < draw.sampling.max_tokens
        )

    def _following(self, piece: Slice, spare: int | None) -> Slice:
        capacity, stop = self._capacity, piece.stop
        tokens, blocks, windows = piece.tokens[:stop], piece.blocks, piece.window_blocks
        tokens.append(0)
        if spare is not None:
            full, first = stop // capacity.block_size, capacity.blocks + spare
            blocks = blocks[:full] + array("i", [first])
            if windows is not None:
                windows = windows[:full] + array("i", [first + capacity.window_blocks])
        return Slice(tokens, blocks, stop, stop + 1, 1, windows)

    def _written(self, piece: Slice) -> tuple[int, ...]:
        index = piece.start // self._capacity.block_size
        return tuple(table[index] for table in (piece.blocks, piece.window_blocks) if table)
