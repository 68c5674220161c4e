"""Gives sequences their blocks: from the prefix cache, from a sibling, or empty."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from saltern.backends.runner import Capacity, Runner, Slice
from saltern.engine.blocks import BlockPool, blocks_for
from saltern.engine.disk.loading import Loading
from saltern.engine.disk.store import Store
from saltern.engine.index import Entry
from saltern.engine.sequence import Sequence


class _Reader(NamedTuple):
    """The one sequence that was given blocks to read its prefix into, and has yet to start."""

    sequence: Sequence
    loading: Loading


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
        self.pool = BlockPool(capacity.blocks, store)
        self.block_size = capacity.block_size
        self._copy_block = copy_block
        self._prefix_caching = prefix_caching
        self._reader: _Reader | None = None

    @property
    def reading(self) -> bool:
        return self._reader is not None

    def adopt(self, runner: Runner) -> None:
        """Start empty, in another runner's memory. No block is in use."""
        self._copy_block = runner.copy_block
        self.pool.start_afresh(runner)

    def reserve(self, sequence: Sequence, *, spare: int = 0) -> bool:
        """Give a sequence blocks for all its known tokens, if that leaves `spare` available."""
        pool, blocks = self.pool, sequence.blocks
        current, filled = divmod(sequence.computed, self.block_size)
        must_copy = filled > 0 and pool.holders(blocks[current]) > 1
        missing = blocks_for(len(sequence.tokens), self.block_size) - len(blocks)
        if not missing and not must_copy:
            return True
        hits = [] if blocks else self._known_prefix(sequence)
        missing -= len(hits)
        revived = sum(pool.holders(block) == 0 for block in hits)
        short = missing + must_copy + revived + spare - pool.available
        on_disk = [] if short > 0 or blocks else self._on_disk(sequence, len(hits))
        if (reader := self._reader) and (on_disk or 0 < short <= len(reader.sequence.blocks)):
            self.release(reader.sequence)  # what it has read so far stays cached
            return self.reserve(sequence, spare=spare)
        if short > 0:
            return False
        pool.share(hits)
        blocks.extend(hits)
        sequence.computed += len(hits) * self.block_size
        if must_copy:
            shared, blocks[current] = blocks[current], pool.allocate()
            self._copy_block(shared, blocks[current])
            pool.release([shared])
        blocks.extend(pool.allocate() for _ in range(missing))
        if pool.disk is not None and on_disk:
            targets = blocks[len(hits) : len(hits) + len(on_disk)].tolist()
            self._reader = _Reader(sequence, pool.disk.load(on_disk, targets))
        return True

    def must_wait(self, sequence: Sequence) -> bool:
        """Tell whether reserving would cut short another tenant's read from disk."""
        reader = self._reader
        if reader is None or reader.loading.finished or sequence.blocks:
            return False
        if reader.sequence.group.namespace.tenant == sequence.group.namespace.tenant:
            return False
        return bool(self._on_disk(sequence, len(self._known_prefix(sequence))))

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
        sequence, loading = self._reader
        loading.wait(wait_s)
        while (result := loading.take()) is not None:
            record, fault = result
            if fault and not record.gone:
                disk.discard(record, fault)
            if record.gone:  # the sequence computes the rest
                loading.cancel()
            else:
                self._count(sequence, sequence.computed + self.block_size)

    def lend(self, sequence: Sequence) -> bool:
        """Make room for one drafted token, if that takes no block from anyone."""
        if len(sequence.tokens) == len(sequence.blocks) * self.block_size:
            if not self.pool.available:
                return False
            sequence.blocks.append(self.pool.allocate())
        return True

    def trim(self, sequence: Sequence) -> None:
        """Give back the blocks that held only rejected drafts."""
        kept = blocks_for(sequence.computed, self.block_size)
        self.pool.release(sequence.blocks[kept:])
        del sequence.blocks[kept:]

    def uncomputed(self, sequence: Sequence) -> int:
        """Count the tokens that a waiting sequence would have to compute if it started now."""
        if sequence.group.session is not None:
            return len(sequence.tokens) - sequence.first_wanted
        known = 0 if sequence.blocks else len(self._known_prefix(sequence))
        known += len(self._on_disk(sequence, known + sequence.computed // self.block_size))
        return len(sequence.tokens) - sequence.computed - known * self.block_size

    def will_share(self, sequence: Sequence, leader: Sequence) -> bool:
        """Tell whether a sequence could use the next block that `leader` fills."""
        size = self.block_size
        index = leader.computed // size
        return (
            self._prefix_caching
            and min(len(sequence.tokens), len(leader.tokens)) // size > index
            and sequence.hash(index, size) == leader.hash(index, size)
        )

    def fork(self, sequence: Sequence, choice: int) -> Sequence:
        """Share every block with a new choice. The partial one is copied when it is written."""
        self.pool.share(sequence.blocks)
        return sequence.fork(choice)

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

    def publish(self, sequence: Sequence, work: Slice) -> None:
        """Offer the blocks that a slice is about to fill, for later slices of its step to read."""
        for index in self._filled(work.start, work.stop):
            self._offer(sequence, index)

    def commit(self, sequence: Sequence, stop: int) -> None:
        """Count `tokens[:stop]` as computed by a step that has run, and send them to disk."""
        start, full = sequence.computed, stop // self.block_size
        self._count(sequence, stop)
        if (disk := self.pool.disk) is None or not full:
            return
        news = full > start // self.block_size or stop == len(sequence.group.request.prompt)
        if news and (entry := self.pool.entry(sequence.blocks[full - 1])) is not None:
            disk.keep(entry)

    def _count(self, sequence: Sequence, stop: int) -> None:
        """Count `tokens[:stop]` as computed, and trade each repeated block for the original.

        So whoever holds a cached block holds its parents too, and they cannot be evicted first.
        """
        start, sequence.computed = sequence.computed, stop
        for index in self._filled(start, stop):
            block = sequence.blocks[index]
            original = self._offer(sequence, index)
            if original != block:
                self.pool.share([original])
                self.pool.release([block])
                sequence.blocks[index] = original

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
        pool.publish(Entry(digest, parent, sequence.group.namespace, tokens, block))
        return block

    def _filled(self, start: int, stop: int) -> range:
        if not self._prefix_caching:
            return range(0)
        return range(start // self.block_size, stop // self.block_size)

    def _on_disk(self, sequence: Sequence, start: int) -> list[Entry]:
        """Find the blocks that a sequence could read, from the first that is not in memory."""
        entries = []
        if self.pool.disk is not None and sequence.group.session is None:
            for index in range(start, sequence.reusable // self.block_size):
                if (entry := self.pool.index.find(sequence.hash(index, self.block_size))) is None:
                    break
                entries.append(entry)
        return entries

    def _known_prefix(self, sequence: Sequence) -> list[int]:
        """Find the blocks that a sequence need not compute: in the cache, or else a sibling's."""
        most = sequence.reusable // self.block_size
        if self._prefix_caching:
            hits = []
            for index in range(most):
                block = self.pool.find(sequence.hash(index, self.block_size))
                if block is None:
                    break
                hits.append(block)
            return hits
        group = sequence.group
        sibling = max((*group.running, *group.waiting), key=lambda other: other.computed)
        common = min(sibling.computed, len(group.request.prompt)) // self.block_size
        return sibling.blocks[: min(common, most)].tolist()
