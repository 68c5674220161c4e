"""The pool of KV blocks: who holds each one, and which prefix it caches."""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Sequence

from saltern.backends.runner import Runner
from saltern.contracts.tenancy import Namespace, Tenant
from saltern.engine.disk.store import Store
from saltern.engine.disk.tier import DiskTier, share_of
from saltern.engine.index import Entry, PrefixIndex


def blocks_for(tokens: int, block_size: int) -> int:
    return -(-tokens // block_size)


class BlockPool:
    """Each block is used (held by a sequence), cached (kept for its prefix alone) or free."""

    def __init__(self, total: int, store: Store | None = None) -> None:
        self.total = total
        self.used = 0
        self.index = PrefixIndex((total,) if store is None else (total, store.blocks))
        self.disk = None if store is None else DiskTier(store, self.index)
        self._holders: list[int] = []  # grows as blocks are first handed out
        self._freed: list[int] = []
        self._entry_of: dict[int, Entry] = {}
        # The cached blocks, least recently used first: all together, and by tenant.
        self._cached: OrderedDict[int, None] = OrderedDict()
        self._kept: defaultdict[str | None, OrderedDict[int, None]] = defaultdict(OrderedDict)
        self._most_kept: dict[str | None, int] = {}
        self._changed_tenants: set[str | None] = set()

    @property
    def available(self) -> int:
        return self.total - self.used

    @property
    def cached(self) -> int:
        return len(self._cached)

    def cached_for(self, tenant: str | None) -> int:
        return len(self._kept.get(tenant, ()))

    def take_changed_tenants(self) -> set[str | None]:
        """Those whose `cached_for` may have changed since the last call."""
        changed, self._changed_tenants = self._changed_tenants, set()
        return changed

    def holders(self, block: int) -> int:
        return self._holders[block]

    def entry(self, block: int) -> Entry | None:
        return self._entry_of.get(block)

    def find(self, digest: bytes) -> int | None:
        entry = self.index.find(digest)
        return None if entry is None else entry.block

    def wake(self, namespace: Namespace) -> None:
        """Call this before looking for a namespace's blocks: the disk may not know its name."""
        if self.disk is not None:
            self.disk.wake(namespace)

    def limit(self, tenant: Tenant) -> None:
        """Hold a tenant's cached blocks to its share, from now on."""
        self._most_kept[tenant.name] = share_of(self.total, tenant)
        if self.disk is not None:
            self.disk.limit(tenant)
        self._enforce_limit(tenant.name)

    def allocate(self) -> int:
        """Take an empty block. One that was never used costs memory, so freed ones go first."""
        if not self._freed and len(self._holders) < self.total:
            self._freed.append(len(self._holders))
            self._holders.append(0)
        elif not self._freed:
            self._evict(next(iter(self._cached)))
        block = self._freed.pop()
        self._holders[block] = 1
        self.used += 1
        return block

    def share(self, blocks: Iterable[int]) -> None:
        """Add a holder to blocks that are used or cached."""
        for block in blocks:
            if self._holders[block] == 0:
                self._uncache(block)
                self.used += 1
            self._holders[block] += 1

    def release(self, blocks: Sequence[int]) -> None:
        """Let go of a chain, tail first, so that no block is evicted before its children."""
        tenant = None
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block] == 0:
                self.used -= 1
                if (entry := self._entry_of.get(block)) is None:
                    self._freed.append(block)
                else:
                    tenant = entry.namespace.tenant
                    self._cached[block] = self._kept[tenant][block] = None
                    self._changed_tenants.add(tenant)
        self._enforce_limit(tenant)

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

    def vacate(self) -> None:
        """Take every cached block out of memory. Those that are on disk stay there."""
        while self._cached:
            self._evict(next(iter(self._cached)))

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
        if self._holders[block] == 0:
            self._uncache(block)
            self._freed.append(block)
        del self._entry_of[block]

    def _uncache(self, block: int) -> None:
        tenant = self._entry_of[block].namespace.tenant
        del self._cached[block], self._kept[tenant][block]
        self._changed_tenants.add(tenant)

    def _enforce_limit(self, tenant: str | None) -> None:
        kept = self._kept[tenant]
        while len(kept) > self._most_kept.get(tenant, self.total):
            self._evict(next(iter(kept)))
