"""Which blocks are on disk or on their way there, and which of them should go first.

Records form a forest, and only a leaf is ever chosen. So a use need only stamp the last block of
its prefix: a parent takes over the stamp of a child that goes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from heapq import heapify, heappop, heappush

from saltern.contracts.block_extras import Extras
from saltern.contracts.tenancy import Namespace
from saltern.engine.disk.labels import LABEL_BYTES
from saltern.engine.disk.layout import Row


@dataclass(slots=True, eq=False)
class Space:
    """The blocks of one namespace. It is dormant until its name is known."""

    root: bytes
    namespace: Namespace | None = None
    children: dict[Record, None] = field(default_factory=dict)


@dataclass(slots=True, eq=False)
class Record:
    digest: bytes
    parent: Record | None
    space: Space
    packed_tokens: bytes
    slot: int  # its row in the catalog
    used: int
    written: int | None = None  # in which opening of the folder; only the writer sets it
    windowed: bool = False  # whether its file has the window block too; only the writer sets it
    gone: bool = False  # set before its block of memory can be put to another use
    children: dict[Record, None] = field(default_factory=dict)
    extras: Extras | None = None
    note_bytes: int = 0  # 0 if it has no note

    @property
    def parent_hash(self) -> bytes:
        return self.space.root if self.parent is None else self.parent.digest

    @property
    def lead_bytes(self) -> int:
        """Those of its label and note, which lie between its file's header and its block."""
        return (self.parent is None) * LABEL_BYTES + self.note_bytes

    @property
    def row(self) -> Row:
        noted = self.note_bytes > 0
        link = self.digest if noted else self.parent_hash
        return Row(link, self.packed_tokens, self.parent is None, self.used, self.windowed, noted)


def descendants(top: Space | Record) -> list[Record]:
    """Parents first."""
    family = list(top.children)
    for member in family:
        family.extend(member.children)
    return family


class Account:
    """A count of blocks, and the least recently used of their leaves."""

    def __init__(self) -> None:
        self.blocks = 0
        self._leaves: dict[bytes, Record] = {}
        self._heap: list[tuple[int, bytes]] = []  # with outdated items, which are skipped

    def oldest(self) -> Record:
        while True:
            used, digest = self._heap[0]
            if (leaf := self._leaves.get(digest)) is not None and leaf.used == used:
                return leaf
            heappop(self._heap)

    def review(self, record: Record) -> None:
        """Follow a change of its stamp or its children, or its end."""
        if record.gone or record.children:
            self._leaves.pop(record.digest, None)
            return
        self._leaves[record.digest] = record
        heappush(self._heap, (record.used, record.digest))
        if len(self._heap) > 2 * len(self._leaves) + 16:
            self._heap = [(leaf.used, digest) for digest, leaf in self._leaves.items()]
            heapify(self._heap)


class Ledger:
    def __init__(self, spaces: list[Space]) -> None:
        self.spaces = {space.root: space for space in spaces}
        self.everyone = Account()
        self.tenants: defaultdict[str | None, Account] = defaultdict(Account)
        records = [record for space in spaces for record in descendants(space)]
        self._records = {record.digest: record for record in records}
        self._clock = max((record.used for record in records), default=0)
        self._slots = max((record.slot + 1 for record in records), default=0)
        self._free_slots = list(set(range(self._slots)) - {record.slot for record in records})
        _enter(self.everyone, records)

    def __iter__(self) -> Iterator[Record]:
        return iter(self._records.values())

    def find(self, digest: bytes) -> Record | None:
        return self._records.get(digest)

    def name(self, space: Space, namespace: Namespace) -> list[Record]:
        """Wake a dormant space. Return its records, parents first."""
        space.namespace = namespace
        _enter(self.tenants[namespace.tenant], records := descendants(space))
        return records

    def renumber(self) -> None:
        """Close the gaps between slots."""
        for slot, record in enumerate(self):
            record.slot = slot
        self._slots, self._free_slots = len(self._records), []

    def add(self, digest: bytes, parent: Record | None, space: Space, tokens: bytes) -> Record:
        if not self._free_slots:
            self._free_slots.append(self._slots)
            self._slots += 1
        self._clock += 1
        record = Record(digest, parent, space, tokens, self._free_slots.pop(), self._clock)
        self._records[digest] = record
        self.spaces[space.root] = space
        (parent or space).children[record] = None
        self._review(record, 1)
        return record

    def touch(self, record: Record) -> None:
        self._clock += 1
        record.used = self._clock
        self._review(record, 0)

    def remove(self, leaf: Record) -> None:
        assert not leaf.children
        leaf.gone = True
        del self._records[leaf.digest]
        del (leaf.parent or leaf.space).children[leaf]
        if leaf.parent is not None:
            leaf.parent.used = max(leaf.parent.used, leaf.used)
        elif not leaf.space.children:
            del self.spaces[leaf.space.root]
        self._free_slots.append(leaf.slot)
        self._review(leaf, -1)

    def _review(self, record: Record, change: int) -> None:
        accounts = [self.everyone]
        if (namespace := record.space.namespace) is not None:
            accounts.append(self.tenants[namespace.tenant])
        for account in accounts:
            account.blocks += change
            account.review(record)
            if record.parent is not None:
                account.review(record.parent)


def _enter(account: Account, records: list[Record]) -> None:
    account.blocks += len(records)
    for record in records:
        if not record.children:
            account.review(record)
