"""Counts the holders of one kind of KV block, and keeps those that cache a prefix until needed."""

from __future__ import annotations

from abc import ABC, abstractmethod
from array import array
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Sequence

from saltern.contracts.tenancy import Tenant
from saltern.engine.disk.tier import share_of
from saltern.engine.kv.index import Entry


class Pool(ABC):
    """Each block is used (held by a sequence), cached (kept for its prefix alone) or free."""

    def __init__(self, total: int, first: int = 0) -> None:
        self.total = total
        self.used = 0
        self._first = first
        self._holders: dict[int, int] = {}  # grows as blocks are first handed out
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

    def limit(self, tenant: Tenant) -> None:
        """Hold a tenant's cached blocks to its share, from now on."""
        self._most_kept[tenant.name] = share_of(self.total, tenant)
        self._enforce_limit(tenant.name)

    def allocate(self) -> int:
        """Take an empty block. One that was never used costs memory, so freed ones go first."""
        if not self._freed and len(self._holders) < self.total:
            self._freed.append(self._first + len(self._holders))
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

    def trade(self, table: array[int], index: int, block: int) -> None:
        """Hold another block in the place of one in a table."""
        if (old := table[index]) != block:
            self.share([block])
            self.release([old])
            table[index] = block

    def unshare(self, table: array[int], index: int, copy: Callable[[int, int], None]) -> None:
        """Hold a copy in the place of a block that is about to be written."""
        shared, table[index] = table[index], self.allocate()
        copy(shared, table[index])
        self.release([shared])

    def vacate(self) -> None:
        """Take every cached block out of memory. Those that are on disk stay there."""
        while self._cached:
            self._evict(next(iter(self._cached)))

    @abstractmethod
    def _evict(self, block: int) -> None:
        """Free a cached block."""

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
