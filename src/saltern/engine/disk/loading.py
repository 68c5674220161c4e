"""Reads a run of blocks from disk into memory, on threads of its own."""

import threading
import time
from collections import deque

from saltern.backends.runner import NO_BLOCK
from saltern.engine.disk.ledger import Record
from saltern.engine.disk.store import Store
from saltern.engine.kv.landing import Landing

_THREADS = 4  # checksums take a core each, and a disk is faster with several reads under way
_STALLED_S = 10.0


class Loading:
    """It starts at once. The engine's thread takes the results, in order."""

    def __init__(self, store: Store, records: list[Record], blocks: list[tuple[int, int]]) -> None:
        self._store = store
        self._untaken = deque(records)
        self._unread = deque(zip(records, blocks, strict=True))
        self._faults: dict[Record, str] = {}  # of those that were read; empty if there was none
        self._news_s = time.monotonic()
        self._landings = [Landing(store.runner) for _ in records[:_THREADS]]
        self._threads = [
            threading.Thread(target=self._run, args=(each,), name="saltern-load", daemon=True)
            for each in self._landings
        ]
        for thread in self._threads:
            thread.start()

    @property
    def finished(self) -> bool:
        return not self._untaken

    def take(self) -> tuple[Record, str] | None:
        """Return the next block and what was wrong with it, if that is known by now."""
        if self.finished:
            return None
        if (fault := self._faults.get(self._untaken[0])) is not None:
            return self._untaken.popleft(), fault
        if time.monotonic() - self._news_s > _STALLED_S:
            return self._untaken.popleft(), f"gave no block for {_STALLED_S:g} s"
        return None

    def wait(self, timeout_s: float) -> None:
        until_s = time.monotonic() + timeout_s
        for thread in self._threads:
            thread.join(max(0.0, until_s - time.monotonic()))

    def cancel(self) -> None:
        """Once this returns, no block is written to. It never waits for the disk."""
        self._untaken.clear()
        for landing in self._landings:
            landing.close()

    def _run(self, landing: Landing) -> None:
        layout = self._store.folder.layout
        buffers = bytearray(layout.block_bytes), bytearray(layout.window_bytes)
        while not landing.closed:
            try:
                record, blocks = self._unread.popleft()
            except IndexError:
                return
            fault = self._read(record, blocks, buffers, landing)
            self._faults[record], self._news_s = fault, time.monotonic()

    def _read(
        self,
        record: Record,
        blocks: tuple[int, int],
        buffers: tuple[bytearray, bytearray],
        landing: Landing,
    ) -> str:
        readers = self._store.folder.read_block, self._store.folder.read_window
        for read, block, buffer in zip(readers, blocks, buffers, strict=True):
            if block == NO_BLOCK:
                continue
            try:
                if not read(record, buffer):
                    return "has a file that is damaged or another model's"
            except OSError as error:
                return f"has a file that cannot be read ({error.strerror})"
            landing.write(block, buffer)
        return ""
