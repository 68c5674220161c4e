"""Which prefixes are cached, at any level, and the record of each change to that.

Entries form a forest: none is there without its parent.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby

from saltern.backends.runner import NO_BLOCK
from saltern.contracts.adapters import Adapter
from saltern.contracts.block_extras import Extras
from saltern.contracts.kv_events import DISK, MEMORY, Change, Created, Removed, Stored, Updated
from saltern.contracts.tenancy import Namespace
from saltern.engine.kv.hashing import event_hash


@dataclass(slots=True, eq=False)
class Entry:
    """One full block of a prefix."""

    digest: bytes
    parent: Entry | None
    namespace: Namespace
    packed_tokens: bytes
    block: int | None  # None if it is only on disk
    extras: Extras | None = None
    children: dict[Entry, None] = field(default_factory=dict)
    window: int = NO_BLOCK  # the window block of the same tokens, while there is one
    windows_lost: int = 0  # rises before that block can be put to another use

    @property
    def level(self) -> int:
        return DISK if self.block is None else MEMORY

    @property
    def adapter(self) -> Adapter | None:
        """As it was named when the block was stored. Its parent's may have had another name."""
        return None if self.extras is None else self.extras.adapter


class PrefixIndex:
    def __init__(self, blocks_per_level: tuple[int, ...]) -> None:
        self._created = Created(blocks_per_level)
        self._entries: dict[bytes, Entry] = {}  # parents first
        self._roots: dict[Namespace, dict[Entry, None]] = {}
        # Cheap to note in a step. `take_changes` joins them into events.
        self._notes: list[tuple[type[Change], int, Entry]] = []
        self._cleared = True

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._entries.values())

    def find(self, digest: bytes) -> Entry | None:
        return self._entries.get(digest)

    def roots(self, namespace: Namespace) -> list[Entry]:
        return list(self._roots.get(namespace, ()))

    def add(self, entry: Entry) -> None:
        self._entries[entry.digest] = entry
        if entry.parent is None:
            self._roots.setdefault(entry.namespace, {})[entry] = None
        else:
            entry.parent.children[entry] = None
        self._notes.append((Stored, entry.level, entry))

    def move(self, entry: Entry, block: int | None) -> None:
        """Put an entry in memory, or take it out."""
        entry.block = block
        self._notes.append((Updated, entry.level, entry))

    def remove(self, entry: Entry) -> list[Entry]:
        """Take out an entry and all that follow from it. Return them, children first."""
        if entry.parent is not None:
            del entry.parent.children[entry]
        else:
            del self._roots[entry.namespace][entry]
            if not self._roots[entry.namespace]:
                del self._roots[entry.namespace]
        family = [entry]
        for member in family:
            family.extend(member.children)
            member.children.clear()  # or each would wait for the garbage collector
            del self._entries[member.digest]
        family.reverse()
        self._notes.extend((Removed, member.level, member) for member in family)
        return family

    def clear(self) -> list[Entry]:
        """Take out every entry, which is announced as one change. Return them, children first."""
        entries = list(reversed(self._entries.values()))
        for entry in entries:
            entry.children.clear()
        self._entries, self._roots, self._notes, self._cleared = {}, {}, [], True
        return entries

    def take_changes(self) -> list[Change]:
        changes: list[Change] = [self._created] if self._cleared else []
        notes, self._notes, self._cleared = self._notes, [], False
        for (kind, level), run in groupby(notes, lambda note: note[:2]):
            entries = [entry for _, _, entry in run]
            if kind is Removed:
                changes.append(Removed(_hashes(entries), level))
            elif kind is Stored:
                changes.extend(_stored(chain, level) for chain in _chains(entries))
            else:
                changes.extend(_updated(entry, level) for entry in entries)
        return changes

    def snapshot(self) -> list[Change]:
        """The fewest changes that give what is cached now."""
        changes: list[Change] = [self._created]
        for level in (MEMORY, DISK):  # the parent of a block in memory is in memory
            chains = _chains(entry for entry in self if entry.level == level)
            changes.extend(_stored(chain, level) for chain in chains)
        return changes


def _chains(entries: Iterable[Entry]) -> list[list[Entry]]:
    """Cut entries, whose parents come first, into runs in which each is the next one's parent."""
    chains: list[list[Entry]] = []
    by_tail: dict[Entry | None, list[Entry]] = {}
    for entry in entries:
        chain = by_tail.pop(entry.parent, None)
        if chain is None or chain[0].adapter != entry.adapter:
            chains.append(chain := [])
        chain.append(entry)
        by_tail[entry] = chain
    return chains


def _stored(chain: list[Entry], level: int) -> Stored:
    tokens = b"".join([entry.packed_tokens for entry in chain])
    namespace, parent = chain[0].namespace, _parent_hash(chain[0])
    return Stored(namespace, parent, _hashes(chain), tokens, level, extras=_extras(chain))


def _updated(entry: Entry, level: int) -> Updated:
    old_level = DISK if level == MEMORY else MEMORY
    parent, hashes, tokens = _parent_hash(entry), _hashes([entry]), entry.packed_tokens
    return Updated(
        entry.namespace, parent, hashes, tokens, level, old_level, extras=_extras([entry])
    )


def _extras(entries: list[Entry]) -> tuple[Extras | None, ...]:
    extras = [entry.extras for entry in entries]
    return tuple(extras) if any(extras) else ()


def _hashes(entries: list[Entry]) -> tuple[int, ...]:
    return tuple([event_hash(entry.digest) for entry in entries])


def _parent_hash(entry: Entry) -> int | None:
    return None if entry.parent is None else event_hash(entry.parent.digest)
