"""Decides what is on disk, and keeps the index true to that.

A block on disk has its parent on disk, and a block in memory has its parent in memory. So all
that follows a block that is only on disk is only on disk too, and can go without the pool's help.
"""

from __future__ import annotations

from concurrent.futures import Future

from saltern.backends.runner import NO_BLOCK, Runner
from saltern.contracts.tenancy import Namespace, Tenant
from saltern.engine.disk.labels import LABEL_BYTES
from saltern.engine.disk.ledger import Record, Space, descendants
from saltern.engine.disk.loading import Loading
from saltern.engine.disk.notes import Note, inherited, pack_note
from saltern.engine.disk.store import Store, read_name, reopen_store
from saltern.engine.disk.writer import Writer
from saltern.engine.kv.hashing import root_hash
from saltern.engine.kv.index import Entry, PrefixIndex

_CLOSE_S = 10.0


class DiskTier:
    """The engine's thread calls it, and only `flush`, `close` and `hand_over` wait for the disk."""

    def __init__(self, store: Store, index: PrefixIndex) -> None:
        self._store = store
        self._index = index
        self._ledger = store.ledger
        self._most_kept: dict[str | None, int] = {}
        self._beside_others = store.blocks_beside_others
        self._opening = 0
        self._writer = Writer(store)
        self._displace_others(self._ledger.everyone.blocks)
        for space in self._ledger.spaces.values():
            if (namespace := read_name(store, space)) is not None:
                self.wake(namespace)
            else:
                store.trouble.lost("has labels that are damaged, or sealed under another key")

    def wake(self, namespace: Namespace) -> None:
        """Announce a namespace's blocks, if they were found without its name."""
        space = self._ledger.spaces.get(root_hash(namespace))
        if space is not None and space.namespace is None:
            index = self._index
            for record in self._ledger.name(space, namespace):
                parent = None if record.parent is None else index.find(record.parent.digest)
                tokens, extras = record.packed_tokens, record.extras
                index.add(Entry(record.digest, parent, namespace, tokens, None, extras))

    def limit(self, tenant: Tenant) -> None:
        self._most_kept[tenant.name] = most = share_of(self._store.blocks, tenant)
        account = self._ledger.tenants[tenant.name]
        while account.blocks > most:
            self._drop(account.oldest())

    def holds(self, entry: Entry) -> bool:
        record = self._ledger.find(entry.digest)
        return record is not None and record.written is not None

    def holds_window(self, entry: Entry) -> bool:
        record = self._ledger.find(entry.digest)
        return record is not None and record.windowed

    def keep(self, entry: Entry, fresh: int) -> None:
        """Note the use of a prefix that is computed and in memory, and write what is new of it.

        Its last `fresh` blocks were just computed, and may have window blocks that the disk lacks.
        """
        if self._writer.swamped:
            return
        new, known, record = [], entry, None
        while (record := self._ledger.find(known.digest)) is None:
            new.append(known)
            if known.parent is None:
                break
            known = known.parent
        if record is not None:
            self._touch(record)
            self._keep_windows(known, fresh - len(new))
        for each in reversed(new):
            note_bytes = _note_bytes(each, record)
            lead_bytes = note_bytes + (record is None) * LABEL_BYTES
            if lead_bytes > self._store.folder.layout.most_lead_bytes:  # it would pass the size
                return
            if not self._make_room(each.namespace.tenant, record):
                return
            space = self._space(each.namespace) if record is None else record.space
            record = self._ledger.add(each.digest, record, space, each.packed_tokens)
            record.extras, record.note_bytes = each.extras, note_bytes
            assert each.block is not None
            self._writer.write(record, each.block)
            self._keep_windows(each, 1)

    def load(self, entries: list[Entry], blocks: list[tuple[int, int]]) -> Loading:
        """Start to read each entry into a block and a window block. Either may be NO_BLOCK."""
        records = [record for entry in entries if (record := self._ledger.find(entry.digest))]
        self._touch(records[-1])
        return Loading(self._store, records, blocks)

    def discard(self, record: Record, fault: str) -> None:
        """Give up a block that could not be read, and all that follow it."""
        self._store.trouble.lost(fault)
        self._drop(record)

    def forget(self, entries: list[Entry]) -> None:
        """Remove entries that have left the index. Children must come first."""
        for entry in entries:
            if (record := self._ledger.find(entry.digest)) is not None:
                self._remove(record)

    def forget_dormant(self) -> int:
        dormant = [record for record in self._ledger if record.space.namespace is None]
        for record in reversed(dormant):
            self._remove(record)
        return len(dormant)

    def confirm(self, dropped: int, answer: Future[int]) -> None:
        """Answer once nothing that was forgotten can come back, even under another model."""
        self._writer.confirm(dropped, answer)

    def collect(self) -> None:
        """Take note of the writes that failed, and of a folder that was removed."""
        lost = []
        while self._writer.failed:
            lost.append(self._writer.failed.popleft())
        if self._opening != (opening := self._writer.opening):
            self._opening = opening
            lost += [r for r in self._ledger if r.written is not None and r.written < opening]
        for record in lost:
            if not record.gone:
                self._drop(record)

    def flush(self, timeout_s: float) -> bool:
        """Wait for the writes so far, and tell whether they ended. Any thread may call this."""
        return self._writer.flush(timeout_s)

    def close(self) -> None:
        self._writer.close(_CLOSE_S)

    def hand_over(self, runner: Runner) -> DiskTier:
        """Close, and return the same folder's tier for other weights. It removes these blocks."""
        self.close()
        return DiskTier(reopen_store(self._store, runner), self._index)

    def _keep_windows(self, entry: Entry | None, count: int) -> None:
        """Write those of a prefix's last blocks."""
        while entry is not None and count > 0:
            record = None if entry.window == NO_BLOCK else self._ledger.find(entry.digest)
            if record is not None and not record.windowed:
                self._writer.write_window(record, entry)
            entry, count = entry.parent, count - 1

    def _space(self, namespace: Namespace) -> Space:
        root = root_hash(namespace)
        return self._ledger.spaces.get(root) or Space(root, namespace)

    def _touch(self, record: Record) -> None:
        self._ledger.touch(record)
        if not self._writer.swamped:
            self._writer.stamp(record)

    def _make_room(self, tenant: str | None, parent: Record | None) -> bool:
        """For one block. A prefix that is too long to fit keeps its start."""
        ledger, total = self._ledger, self._store.blocks
        own = ledger.tenants[tenant], self._most_kept.get(tenant, total)
        for account, most in (own, (ledger.everyone, total)):
            if account.blocks >= most:
                if not most or (oldest := account.oldest()) is parent:
                    return False
                self._drop(oldest)
        self._displace_others(ledger.everyone.blocks + 1)
        return True

    def _displace_others(self, blocks: int) -> None:
        if self._beside_others is not None and max(blocks, 1) > self._beside_others:
            self._beside_others = None
            self._writer.remove_others()

    def _drop(self, top: Record) -> None:
        """Take a prefix and all that continue it off the disk. What is in memory stays there."""
        for record in reversed([top, *descendants(top)]):
            self._remove(record)
            if (entry := self._index.find(record.digest)) is not None and entry.block is None:
                self._index.remove(entry)

    def _remove(self, leaf: Record) -> None:
        self._ledger.remove(leaf)
        self._writer.remove(leaf)


def _note_bytes(entry: Entry, parent: Record | None) -> int:
    if entry.extras == inherited(None if parent is None else parent.extras, entry.packed_tokens):
        return 0
    return len(pack_note(Note(entry.digest, entry.extras)))  # any hash has a parent's size


def share_of(blocks: int, tenant: Tenant) -> int:
    share = 1 if tenant.max_cache_share is None else tenant.max_cache_share
    return int(share * blocks + 1e-9)
