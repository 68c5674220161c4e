"""Finds what a sequence need not compute: in memory, on disk, or among a sibling's blocks."""

from __future__ import annotations

from typing import NamedTuple

from saltern.backends.runner import NO_BLOCK
from saltern.engine.kv.blocks import BlockPool
from saltern.engine.kv.index import Entry
from saltern.engine.kv.windows import Run, Windows, block_at
from saltern.engine.sequence import Sequence


class Prefix(NamedTuple):
    length: int  # in blocks
    blocks: list[int]  # the first of them, which are in memory
    unread: dict[int, Entry]  # by index, those whose block or window block is only on disk
    window: Run | None = None


NO_PREFIX = Prefix(0, [], {})


class Finder:
    def __init__(
        self, pool: BlockPool, windows: Windows | None, block_size: int, *, prefix_caching: bool
    ) -> None:
        self._pool = pool
        self._windows = windows
        self._size = block_size
        self._prefix_caching = prefix_caching

    def find(self, sequence: Sequence) -> Prefix:
        """For a sequence that has no blocks. It takes none."""
        most = sequence.reusable // self._size
        if not self._prefix_caching:
            return self._of_sibling(sequence, most)
        entries, disk = self._entries(sequence, most), self._pool.disk
        window = None
        if self._windows is not None:
            present = [entry.window != NO_BLOCK for entry in entries]
            if disk is not None and sequence.group.session is None:
                present = [e.window != NO_BLOCK or disk.holds_window(e) for e in entries]
            del entries[self._windows.longest_hit(present) :]
            window = self._run(sequence, [entry.window for entry in entries])
        blocks = [entry.block for entry in entries if entry.block is not None]
        indices = list(range(len(blocks), len(entries)))
        if window is not None:
            behind = range(window.start, len(blocks))
            indices[:0] = [index for index in behind if entries[index].window == NO_BLOCK]
        return Prefix(len(entries), blocks, {index: entries[index] for index in indices}, window)

    def _entries(self, sequence: Sequence, most: int) -> list[Entry]:
        """One that is about to pull its prompt reads nothing from disk."""
        entries, pulls = [], sequence.group.session is not None
        for index in range(most):
            entry = self._pool.index.find(sequence.hash(index, self._size))
            if entry is None or (pulls and entry.block is None):
                break
            entries.append(entry)
        return entries

    def _of_sibling(self, sequence: Sequence, most: int) -> Prefix:
        group = sequence.group
        sibling = max((*group.running, *group.waiting), key=lambda other: other.computed)
        length = min(most, min(sibling.computed, len(group.request.prompt)) // self._size)
        window = None
        if self._windows is not None:
            table = [block_at(sibling, index) for index in range(length)]
            length = self._windows.longest_hit([block != NO_BLOCK for block in table])
            window = self._run(sequence, table[:length])
        return Prefix(length, sibling.blocks[:length].tolist(), {}, window)

    def _run(self, sequence: Sequence, table: list[int]) -> Run:
        """Keep what the first token to be computed here will see."""
        assert self._windows is not None
        position = len(table) * self._size
        if sequence.group.session is not None and sequence.pullable:
            position = max(position, len(sequence.group.request.prompt) - 1)
        start = self._windows.first_seen(position)
        return Run(start, table[start:])
