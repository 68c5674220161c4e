"""Gives sequences their blocks: from the prefix cache, from a sibling, or empty."""

from __future__ import annotations

from collections.abc import Callable

from saltern.backends.runner import Capacity, Slice
from saltern.engine.blocks import BlockPool, blocks_for
from saltern.engine.index import Entry
from saltern.engine.sequence import Sequence


class KvCache:
    """Keeps block tables and the pool in agreement. A shared block is never written."""

    def __init__(
        self, capacity: Capacity, copy_block: Callable[[int, int], None], *, prefix_caching: bool
    ) -> None:
        self.pool = BlockPool(capacity.blocks)
        self.block_size = capacity.block_size
        self._copy_block = copy_block
        self._prefix_caching = prefix_caching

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
        if missing + must_copy + revived + spare > pool.available:
            return False
        pool.share(hits)
        blocks.extend(hits)
        sequence.computed += len(hits) * self.block_size
        if must_copy:
            shared, blocks[current] = blocks[current], pool.allocate()
            self._copy_block(shared, blocks[current])
            pool.release([shared])
        blocks.extend(pool.allocate() for _ in range(missing))
        return True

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
        hits = [] if sequence.blocks else self._known_prefix(sequence)
        return len(sequence.tokens) - sequence.computed - len(hits) * self.block_size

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
        self.pool.release(sequence.blocks)
        del sequence.blocks[:]
        sequence.computed = 0

    def publish(self, sequence: Sequence, work: Slice) -> None:
        """Offer the blocks that a slice is about to fill, for later slices of its step to read."""
        for index in self._filled(work.start, work.stop):
            self._offer(sequence, index)

    def commit(self, sequence: Sequence, stop: int) -> None:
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
        if (original := pool.find(digest)) is not None:
            return original
        tokens = sequence.tokens[index * size : (index + 1) * size].tobytes()
        pool.publish(Entry(digest, parent, sequence.group.namespace, tokens, block))
        return block

    def _filled(self, start: int, stop: int) -> range:
        if not self._prefix_caching:
            return range(0)
        return range(start // self.block_size, stop // self.block_size)

    def _known_prefix(self, sequence: Sequence) -> list[int]:
        """Find the blocks that a sequence need not compute: in the cache, or else a sibling's."""
        most = sequence.first_wanted // self.block_size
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
