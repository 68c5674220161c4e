"""The KV blocks, and the prefixes that they cache."""

from __future__ import annotations

from collections.abc import Callable

from saltern.backends.runner import NO_BLOCK, Runner
from saltern.contracts.tenancy import Namespace, Tenant
from saltern.engine.disk.store import Store
from saltern.engine.disk.tier import DiskTier
from saltern.engine.kv.index import Entry, PrefixIndex
from saltern.engine.kv.pool import Pool


def blocks_for(tokens: int, block_size: int) -> int:
    return -(-tokens // block_size)


class WindowPool(Pool):
    """The blocks of layers that slide. A cached one is attached to an entry that is in memory."""

    def __init__(self, total: int, first: int, on_eviction: Callable[[Entry], None]) -> None:
        super().__init__(total, first)
        self._on_eviction = on_eviction

    def attach(self, entry: Entry, block: int) -> None:
        """Offer a full block for reuse. It is held, and the entry has none."""
        self._entry_of[block] = entry
        entry.window = block

    def detach(self, entry: Entry) -> None:
        if entry.window != NO_BLOCK:
            self._vacate(entry.window)
            entry.window = NO_BLOCK
            entry.windows_lost += 1

    def _evict(self, block: int) -> None:
        self.detach(entry := self._entry_of[block])
        self._on_eviction(entry)


class BlockPool(Pool):
    """The ordinary blocks, which are the units of the prefix index."""

    def __init__(self, total: int, store: Store | None = None, window_blocks: int = 0) -> None:
        super().__init__(total)
        self.index = PrefixIndex((total,) if store is None else (total, store.blocks))
        self.disk = None if store is None else DiskTier(store, self.index)
        self.windows = WindowPool(window_blocks, total, self._prune)

    def find(self, digest: bytes) -> int | None:
        entry = self.index.find(digest)
        return None if entry is None else entry.block

    def wake(self, namespace: Namespace) -> None:
        """Call this before looking for a namespace's blocks: the disk may not know its name."""
        if self.disk is not None:
            self.disk.wake(namespace)

    def limit(self, tenant: Tenant) -> None:
        if self.disk is not None:
            self.disk.limit(tenant)
        super().limit(tenant)
        self.windows.limit(tenant)

    def publish(self, entry: Entry) -> None:
        """Offer a full block for reuse. It is held, and no other has its prefix."""
        assert entry.block is not None
        self._entry_of[entry.block] = entry
        self.index.add(entry)

    def promote(self, entry: Entry, block: int) -> None:
        """Offer a held block for a prefix that was only on disk. Its parent is held too."""
        self._entry_of[block] = entry
        self.index.move(entry, block)

    def drop(self, entry: Entry) -> int:
        """Forget a prefix and all that continue it. Return how many blocks that was."""
        return self._forget(self.index.remove(entry))

    def reset(self) -> int:
        dormant = 0 if self.disk is None else self.disk.forget_dormant()
        return dormant + self._forget(self.index.clear())

    def start_afresh(self, runner: Runner) -> None:
        """Forget every block, and keep those of other weights on disk from now on."""
        disk, self.disk = self.disk, None
        self.reset()
        if disk is not None:
            self.disk = disk.hand_over(runner)
            self.reset()  # an earlier server may have left blocks of those weights

    def _forget(self, entries: list[Entry]) -> int:
        """A block that is in use stays with its holders, and is freed when they let go."""
        if self.disk is not None:
            self.disk.forget(entries)
        for entry in entries:
            if entry.block is not None:
                self._vacate(entry.block)
        return len(entries)

    def _evict(self, block: int) -> None:
        """The least recently used block has no child in memory."""
        entry = self._entry_of[block]
        if self.disk is not None and self.disk.holds(entry):
            self._vacate(block)
            self.index.move(entry, None)
        else:
            self.drop(entry)

    def _vacate(self, block: int) -> None:
        self.windows.detach(self._entry_of[block])
        super()._vacate(block)

    def _prune(self, entry: Entry | None) -> None:
        """No hit can end at a block without a window block, so such a leaf is of no use."""
        while entry is not None and entry.window == NO_BLOCK and not entry.children:
            if entry.block not in self._cached or (self.disk and self.disk.holds(entry)):
                return
            self.drop(entry)
            entry = entry.parent
