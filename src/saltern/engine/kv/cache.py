"""Gives sequences their blocks: from the prefix cache, from a sibling, or empty."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from saltern.backends.runner import NO_BLOCK, Capacity, Runner, Slice
from saltern.engine.disk.loading import Loading
from saltern.engine.disk.store import Store
from saltern.engine.kv.blocks import BlockPool, blocks_for
from saltern.engine.kv.index import Entry
from saltern.engine.kv.reuse import NO_PREFIX, Finder, Prefix
from saltern.engine.kv.windows import Windows, block_at, held_by, weigh
from saltern.engine.sequence import Sequence


class _Reader(NamedTuple):
    """The one sequence that was given blocks to read its prefix into, and has yet to start."""

    sequence: Sequence
    loading: Loading
    indices: Iterator[int]  # of the blocks that are yet to be taken in
    length: int  # of its prefix, in blocks


class KvCache:
    """Keeps block tables and the pool in agreement. A shared block is never written."""

    def __init__(
        self,
        capacity: Capacity,
        copy_block: Callable[[int, int], None],
        *,
        prefix_caching: bool,
        store: Store | None = None,
    ) -> None:
        self.pool = BlockPool(capacity.blocks, store, capacity.window_blocks)
        self.windows = None if capacity.window is None else Windows(capacity, self.pool)
        self.block_size = capacity.block_size
        self._capacity = capacity
        self._finder = Finder(
            self.pool, self.windows, self.block_size, prefix_caching=prefix_caching
        )
        self._copy_block = copy_block
        self._prefix_caching = prefix_caching
        self._reader: _Reader | None = None

    @property
    def reading(self) -> bool:
        return self._reader is not None

    @property
    def usage(self) -> tuple[int, int]:
        """How many blocks are used, by the measure of the fuller pool, and how many cached."""
        pool = self.pool
        used = weigh(self._capacity, pool.used, pool.windows.used)
        return used, min(pool.cached, pool.total - used)

    def adopt(self, runner: Runner) -> None:
        """Start empty, in another runner's memory. No block is in use."""
        self._copy_block = runner.copy_block
        self.pool.start_afresh(runner)

    def reserve(self, sequence: Sequence, *, spare: int = 0) -> bool:
        """Give a sequence blocks for all its known tokens, if that leaves `spare` available.

        Its window blocks last for one step at least.
        """
        pool, windows, blocks = self.pool, self.windows, sequence.blocks
        current, filled = divmod(sequence.computed, self.block_size)
        must_copy = filled > 0 and pool.holders(blocks[current]) > 1
        missing = blocks_for(len(sequence.tokens), self.block_size) - len(blocks)
        if not (missing or must_copy or (windows and windows.lacks(sequence, None))):
            return True
        prefix = NO_PREFIX if blocks else self._finder.find(sequence)
        missing -= len(prefix.blocks)
        revived = sum(pool.holders(block) == 0 for block in prefix.blocks)
        short, window_short = missing + must_copy + revived + spare - pool.available, 0
        if windows is not None:
            window_short = windows.lacks(sequence, prefix.window) + spare - windows.pool.available
        fits = short <= 0 and window_short <= 0
        if (reader := self._reader) is not None:
            other = reader.sequence
            would_fit = short <= len(other.blocks) and window_short <= len(held_by(other))
            if prefix.unread if fits else would_fit:
                self.release(other)  # what it has read so far stays cached
                return self.reserve(sequence, spare=spare)
        if not fits:
            return False
        pool.share(prefix.blocks)
        blocks.extend(prefix.blocks)
        sequence.computed += len(prefix.blocks) * self.block_size
        if windows is not None:
            windows.reserve(sequence, prefix.window, self._copy_block)
        if must_copy:
            pool.unshare(blocks, current, self._copy_block)
        blocks.extend(pool.allocate() for _ in range(missing))
        if prefix.unread:
            self._read(sequence, prefix)
        return True

    def must_wait(self, sequence: Sequence) -> bool:
        """Tell whether reserving would cut short another tenant's read from disk."""
        reader = self._reader
        if reader is None or reader.loading.finished or sequence.blocks:
            return False
        if reader.sequence.group.namespace.tenant == sequence.group.namespace.tenant:
            return False
        return bool(self._finder.find(sequence).unread)

    def may_start(self, sequence: Sequence) -> bool:
        """Ask after `reserve`. Until this says yes, another's `reserve` may take its blocks."""
        if self._reader is not None and self._reader.sequence is sequence:
            if not self._reader.loading.finished:
                return False
            self._reader = None
        return True

    def follow_disk(self, wait_s: float = 0.0) -> None:
        """Between steps, take in what the disk's threads have done. Wait this long for a load."""
        if (disk := self.pool.disk) is None:
            return
        disk.collect()
        if self._reader is None:
            return
        sequence, loading, indices, _ = self._reader
        loading.wait(wait_s)
        while (result := loading.take()) is not None:
            record, fault = result
            if fault and not record.gone:
                disk.discard(record, fault)
            if record.gone and self.windows is not None:  # it needs other window blocks now
                self.release(sequence)
            elif record.gone:  # the sequence computes the rest
                loading.cancel()
            elif (index := next(indices)) * self.block_size == sequence.computed:
                self._count(sequence, sequence.computed + self.block_size)
            elif self.windows is not None:
                self.windows.count(sequence, index)

    def lend(self, sequence: Sequence) -> bool:
        """Make room for one drafted token, if that takes no block from anyone."""
        if len(sequence.tokens) == len(sequence.blocks) * self.block_size:
            if not self.pool.available or (self.windows and not self.windows.lend(sequence)):
                return False
            sequence.blocks.append(self.pool.allocate())
        return True

    def trim(self, sequence: Sequence) -> None:
        """Give back the blocks that held only rejected drafts."""
        kept = blocks_for(sequence.computed, self.block_size)
        self.pool.release(sequence.blocks[kept:])
        del sequence.blocks[kept:]
        if self.windows is not None:
            self.windows.trim(sequence, kept)

    def uncomputed(self, sequence: Sequence) -> int:
        """Count the tokens that a waiting sequence would have to compute if it started now."""
        if sequence.group.session is not None:
            return len(sequence.tokens) - sequence.first_wanted
        if self._reader is not None and self._reader.sequence is sequence:
            return len(sequence.tokens) - self._reader.length * self.block_size
        known = 0 if sequence.blocks else self._finder.find(sequence).length
        return len(sequence.tokens) - sequence.computed - known * self.block_size

    def will_share(self, sequence: Sequence, leader: Sequence, position: int) -> bool:
        """Tell whether a sequence could use the block in which `leader` has this position."""
        size = self.block_size
        index = position // size
        return (
            self._prefix_caching
            and min(len(sequence.tokens), len(leader.tokens)) // size > index
            and sequence.hash(index, size) == leader.hash(index, size)
        )

    def fork(self, sequence: Sequence, choice: int) -> Sequence:
        """Share every block with a new choice. The partial one is copied when it is written."""
        self.pool.share(sequence.blocks)
        twin = sequence.fork(choice)
        if self.windows is not None:
            self.windows.fork(sequence, twin)
        return twin

    def release(self, sequence: Sequence) -> None:
        if self._reader is not None and self._reader.sequence is sequence:
            self._reader.loading.cancel()
            self._reader = None
        if sequence.landing is not None:
            sequence.landing.close()
            sequence.landing = None
        self.pool.release(sequence.blocks)
        del sequence.blocks[:]
        sequence.computed = 0
        sequence.rows.clear()
        if self.windows is not None:
            self.windows.release(sequence)

    def publish(self, sequence: Sequence, work: Slice) -> None:
        """Offer the blocks that a slice is about to fill, for later slices of its step to read."""
        for index in self._filled(work.start, work.stop):
            self._offer(sequence, index)
            if self.windows is not None:
                self.windows.offer(sequence, index)

    def commit(self, sequence: Sequence, stop: int) -> None:
        """Count `tokens[:stop]` as computed by a step that has run, and send them to disk."""
        start, full = sequence.computed, stop // self.block_size
        self._count(sequence, stop)
        if (disk := self.pool.disk) is not None and full:
            news = full > start // self.block_size or stop == len(sequence.group.request.prompt)
            if news and (entry := self.pool.entry(sequence.blocks[full - 1])) is not None:
                disk.keep(entry, full - start // self.block_size)
        if self.windows is not None:
            self.windows.slide(sequence)

    def _count(self, sequence: Sequence, stop: int) -> None:
        """Count `tokens[:stop]` as computed, and trade each repeated block for the original.

        So whoever holds a cached block holds its parents too, and they cannot be evicted first.
        """
        start, sequence.computed = sequence.computed, stop
        for index in self._filled(start, stop):
            self.pool.trade(sequence.blocks, index, self._offer(sequence, index))
            if self.windows is not None:
                self.windows.count(sequence, index)

    def _offer(self, sequence: Sequence, index: int) -> int:
        """Offer a full block for reuse. Return the block that has its prefix from now on."""
        pool, size, block = self.pool, self.block_size, sequence.blocks[index]
        parent = pool.entry(sequence.blocks[index - 1]) if index else None
        if index and parent is None:  # a repeat that is yet to be traded, or an operator dropped it
            return block
        digest = sequence.hash(index, size)
        if (entry := pool.index.find(digest)) is not None:
            if entry.block is not None:
                return entry.block
            pool.promote(entry, block)
            return block
        tokens = sequence.tokens[index * size : (index + 1) * size].tobytes()
        group = sequence.group
        pool.publish(
            Entry(digest, parent, group.namespace, tokens, block, group.extras(index, size))
        )
        return block

    def _filled(self, start: int, stop: int) -> range:
        if not self._prefix_caching:
            return range(0)
        return range(start // self.block_size, stop // self.block_size)

    def _read(self, sequence: Sequence, prefix: Prefix) -> None:
        assert self.pool.disk is not None
        targets = [
            (sequence.blocks[i] if entry.block is None else NO_BLOCK, block_at(sequence, i))
            for i, entry in prefix.unread.items()
        ]
        loading = self.pool.disk.load(list(prefix.unread.values()), targets)
        self._reader = _Reader(sequence, loading, iter(prefix.unread), prefix.length)
