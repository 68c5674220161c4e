"""Gives sequences the blocks of the layers that slide, and takes back those that they have passed.

A sequence holds a run of them: `reach` behind the block of its last computed token, and enough
ahead for one step. That is `span` at most, however long it is.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable
from typing import NamedTuple

from saltern.backends.runner import NO_BLOCK, Capacity
from saltern.engine.kv.blocks import BlockPool, blocks_for
from saltern.engine.sequence import Sequence


def reach(capacity: Capacity) -> int:
    """How many earlier blocks the first token of a block sees."""
    return blocks_for((capacity.window or 1) - 1, capacity.block_size)


def span(capacity: Capacity) -> int:
    """The most window blocks that one sequence holds."""
    if capacity.window is None:
        return 0
    return reach(capacity) + 1 + blocks_for(capacity.max_rows, capacity.block_size)


def weigh(capacity: Capacity, blocks: int, window_blocks: int) -> int:
    """The larger of two shares of the two pools, in ordinary blocks."""
    if not window_blocks:
        return blocks
    return max(blocks, -(-window_blocks * capacity.blocks // capacity.window_blocks))


class Run(NamedTuple):
    """Window blocks from an index on. NO_BLOCK stands for one that is not in memory."""

    start: int
    blocks: list[int]


def held_by(sequence: Sequence) -> list[int]:
    table = sequence.window_blocks
    return [] if table is None else table[sequence.window_start :].tolist()


def block_at(sequence: Sequence, index: int) -> int:
    table = sequence.window_blocks
    return table[index] if table is not None and index < len(table) else NO_BLOCK


class Windows:
    """The part of `KvCache` that only a model with windows has. Its calls have the same names."""

    def __init__(self, capacity: Capacity, pool: BlockPool) -> None:
        self.pool = pool.windows
        self._index = pool.index
        self._size = capacity.block_size
        self._reach, self._span = reach(capacity), span(capacity)

    def first_seen(self, position: int) -> int:
        """The first block that has to be held for this position's block to be computed."""
        return max(0, position // self._size - self._reach)

    def longest_hit(self, present: list[bool]) -> int:
        """The most blocks after which a sequence can go on, given whose window blocks there are."""
        count = len(present)
        for index in reversed(range(count)):
            if index < count - self._reach:
                break
            if not present[index]:
                count = index
        return count

    def lacks(self, sequence: Sequence, found: Run | None) -> int:
        """Count the available blocks that `reserve` would take."""
        if found is not None:
            in_use = sum(b != NO_BLOCK and self.pool.holders(b) > 0 for b in found.blocks)
            return self._stop(sequence, found.start) - found.start - in_use
        missing = self._stop(sequence, sequence.window_start) - len(_table(sequence))
        return max(0, missing) + self._must_copy(sequence)

    def reserve(
        self, sequence: Sequence, found: Run | None, copy: Callable[[int, int], None]
    ) -> None:
        """`found` is for a sequence that had no blocks."""
        pool = self.pool
        if found is not None:
            pool.share(block for block in found.blocks if block != NO_BLOCK)
            run = [pool.allocate() if block == NO_BLOCK else block for block in found.blocks]
            sequence.window_blocks = array("i", [NO_BLOCK] * found.start + run)
            sequence.window_start = found.start
        table = _table(sequence)
        if self._must_copy(sequence):
            pool.unshare(table, sequence.computed // self._size, copy)
        missing = self._stop(sequence, sequence.window_start) - len(table)
        table.extend(pool.allocate() for _ in range(missing))

    def lend(self, sequence: Sequence) -> bool:
        """Add a block to a stream's run, which ends with its ordinary blocks."""
        if available := self.pool.available > 0:
            _table(sequence).append(self.pool.allocate())
        return available

    def trim(self, sequence: Sequence, kept: int) -> None:
        table = _table(sequence)
        self.pool.release(table[kept:])
        del table[kept:]

    def fork(self, sequence: Sequence, twin: Sequence) -> None:
        self.pool.share(held_by(sequence))
        twin.window_blocks, twin.window_start = _table(sequence)[:], sequence.window_start

    def release(self, sequence: Sequence) -> None:
        self.pool.release(held_by(sequence))
        sequence.window_blocks, sequence.window_start = None, 0

    def offer(self, sequence: Sequence, index: int) -> int:
        """Offer a full block for reuse. Return the block that has its tokens from now on."""
        block = _table(sequence)[index]
        entry = self._index.find(sequence.hash(index, self._size))
        if block == NO_BLOCK or entry is None or entry.block is None:
            return block
        if entry.window == NO_BLOCK and self.pool.entry(block) is None:
            self.pool.attach(entry, block)
        return block if entry.window == NO_BLOCK else entry.window

    def count(self, sequence: Sequence, index: int) -> None:
        """Offer a block that has been filled, and trade a repeated one for the original."""
        self.pool.trade(_table(sequence), index, self.offer(sequence, index))

    def slide(self, sequence: Sequence) -> None:
        """Let go of what the last computed token did not need. It stays cached."""
        start, stop = sequence.window_start, self.first_seen(sequence.computed - 1)
        if stop > start:
            table = _table(sequence)
            self.pool.release(table[start:stop][::-1])  # so the earliest is evicted first
            table[start:stop] = array("i", [NO_BLOCK]) * (stop - start)
            sequence.window_start = stop

    def _must_copy(self, sequence: Sequence) -> bool:
        current, filled = divmod(sequence.computed, self._size)
        return filled > 0 and self.pool.holders(_table(sequence)[current]) > 1

    def _stop(self, sequence: Sequence, start: int) -> int:
        return min(blocks_for(len(sequence.tokens), self._size), start + self._span)


def _table(sequence: Sequence) -> array[int]:
    assert sequence.window_blocks is not None
    return sequence.window_blocks
