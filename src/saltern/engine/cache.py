"""Gives sequences their blocks: from the prefix cache, from a sibling, or empty."""

from __future__ import annotations

from collections.abc import Callable

from saltern.backends.runner import Capacity, Slice
from saltern.engine.blocks import BlockPool, blocks_for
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
        for index in self._filled_by(work):
            self.pool.publish(sequence.blocks[index], sequence.hash(index, self.block_size))

    def commit(self, sequence: Sequence, work: Slice) -> None:
        """Count a slice as computed, and trade each block that it repeated for the original.

        So whoever holds a cached block holds its parents too, and they cannot be evicted first.
        """
        sequence.computed = work.stop
        for index in self._filled_by(work):
            block = sequence.blocks[index]
            original = self.pool.publish(block, sequence.hashes[index])
            if original != block:
                self.pool.share([original])
                self.pool.release([block])
                sequence.blocks[index] = original

    def _filled_by(self, work: Slice) -> range:
        if not self._prefix_caching:
            return range(0)
        return range(work.start // self.block_size, work.stop // self.block_size)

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
