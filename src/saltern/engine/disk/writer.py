"""The thread that makes every change to the folder, in the order in which they were asked for.

So a parent is written before its child, and room is made before it is used.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from functools import partial
from queue import SimpleQueue

from saltern.contracts.errors import EngineError
from saltern.engine.disk.labels import seal
from saltern.engine.disk.ledger import Record
from saltern.engine.disk.notes import Note, pack_note
from saltern.engine.disk.store import Store
from saltern.engine.kv.index import Entry

_MOST_JOBS = 2**16  # a job holds no block's data, so this is a few megabytes


class Writer:
    """The public methods only queue a job."""

    def __init__(self, store: Store) -> None:
        self.opening = 0  # rises when the folder is made anew, which loses all that was written
        self.failed: deque[Record] = deque()
        self._store = store
        self._folder = store.folder
        self._buffer = bytearray(store.folder.layout.block_bytes)
        self._window_buffer = bytearray(store.folder.layout.window_bytes)
        self._doomed = set(store.strays)  # files that are yet to be removed
        self._unsynced = False  # whether a row has been erased since the last sync
        self._stopped = False
        self._jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._jobs.put(self._remove_doomed)
        self._thread = threading.Thread(target=self._run, name="saltern-disk", daemon=True)
        self._thread.start()

    @property
    def swamped(self) -> bool:
        return self._jobs.qsize() >= _MOST_JOBS

    def write(self, record: Record, block: int) -> None:
        self._jobs.put(partial(self._write, record, block))

    def write_window(self, record: Record, entry: Entry) -> None:
        self._jobs.put(partial(self._write_window, record, entry, entry.window, entry.windows_lost))

    def stamp(self, record: Record) -> None:
        self._jobs.put(partial(self._stamp, record))

    def remove(self, record: Record) -> None:
        self._jobs.put(partial(self._remove, record))

    def remove_others(self) -> None:
        self._jobs.put(self._folder.remove_others)

    def confirm(self, dropped: int, answer: Future[int]) -> None:
        """Answer once all that was removed is gone for good, and other models' blocks too."""
        self._jobs.put(partial(self._confirm, dropped, answer))

    def flush(self, timeout_s: float) -> bool:
        """Wait for the jobs so far. Any thread may call this."""
        done = threading.Event()
        self._jobs.put(done.set)
        return self._stopped or done.wait(timeout_s)

    def close(self, timeout_s: float) -> None:
        self.flush(timeout_s)
        self._stopped = True
        self._jobs.put(lambda: None)
        self._thread.join(1.0)

    def _run(self) -> None:
        try:
            while not self._stopped:
                try:
                    self._jobs.get()()
                except OSError as error:
                    self._store.trouble.cannot_write(error)
        finally:
            self._folder.close()

    def _write(self, record: Record, block: int) -> None:
        try:
            if not record.gone:
                self._keep_open()
                if record.parent is None or record.parent.written == self.opening:
                    self._copy_out(record, block)
        finally:
            if record.written is None and not record.gone:
                self.failed.append(record)

    def _copy_out(self, record: Record, block: int) -> None:
        self._store.runner.read_block(block, self._buffer)
        if record.gone or self._stopped:  # nothing pins the block, so the copy may be of another
            return
        namespace = record.space.namespace
        assert namespace is not None
        lead = seal(namespace, self._store.key) if record.parent is None else b""
        if record.note_bytes:
            lead += pack_note(Note(record.parent_hash, record.extras))
        self._doomed.add(record.digest)
        try:
            self._folder.write_block(record, lead, self._buffer)
            self._folder.write_row(record.slot, record.row)
        except OSError:
            self._remove_doomed()
            raise
        self._doomed.remove(record.digest)
        record.written = self.opening

    def _write_window(self, record: Record, entry: Entry, block: int, lost: int) -> None:
        if record.written != self.opening or record.gone or record.windowed:
            return
        self._store.runner.read_block(block, self._window_buffer)
        if entry.windows_lost == lost and not self._stopped:  # or the copy may be of another
            self._folder.write_window(record, self._window_buffer)
            record.windowed = True
            self._stamp(record)

    def _stamp(self, record: Record) -> None:
        if record.written == self.opening and not record.gone:
            self._folder.write_row(record.slot, record.row)

    def _remove(self, record: Record) -> None:
        if record.written == self.opening:
            self._doomed.add(record.digest)
            self._unsynced = True
            try:
                self._folder.write_row(record.slot, None)
            finally:
                self._folder.remove_block(record.digest)
                self._doomed.remove(record.digest)

    def _remove_doomed(self) -> None:
        for digest in list(self._doomed):
            self._folder.remove_block(digest)
            self._doomed.remove(digest)

    def _confirm(self, dropped: int, answer: Future[int]) -> None:
        with contextlib.suppress(InvalidStateError):  # the engine has stopped, and said so
            try:
                self._keep_open()
                self._remove_doomed()
                self._folder.remove_others()
                if self._unsynced:
                    self._folder.sync_catalog()
                    self._unsynced = False
            except OSError as error:
                message = f"The blocks are no longer used, but may be on disk: {error.strerror}."
                answer.set_exception(EngineError(message))
            else:
                answer.set_result(dropped)

    def _keep_open(self) -> None:
        """Start afresh if the folder has been removed, or could not be opened before."""
        folder = self._folder
        if folder.is_open:
            return
        self.opening += 1
        self._doomed.clear()
        folder.open()
        try:
            folder.replace_catalog(())
            folder.remove_others()
            self._doomed = folder.digests()
        except OSError:
            folder.close()
            raise
        self._store.trouble.lost("was removed or out of reach, and starts empty")
        self._remove_doomed()
