"""The files of one model in the user's folder, and the lock on that folder.

Only names that this module makes are ever written or removed. A block's file is written before
its row in the catalog, so a kill leaves at worst a stray file, which the next start removes.
"""

import contextlib
import fcntl
import os
import re
import time
from collections.abc import Iterable
from pathlib import Path

from saltern.engine.disk.labels import LABEL_BYTES
from saltern.engine.disk.layout import HEADER_BYTES, Layout, Row
from saltern.engine.disk.ledger import Record

_CATALOG = "catalog"
_BLOCK = re.compile(r"[0-9a-f]{64}\.kv")
_MODEL = re.compile(r"saltern-kv-[0-9a-f]{16}")
_WINDOW = b"window"  # the checksum of a window block starts from it
_LOCK_POLL_S = 0.02
_CLOSED = -1


class Folder:
    """Its methods raise OSError. One thread may write, while any number call `read_block`."""

    def __init__(self, path: Path, layout: Layout) -> None:
        self.path = path
        self.layout = layout
        self._name = f"saltern-kv-{layout.identity.hex()[:16]}"
        # Everything goes through these, so nothing is written to a folder that we have not locked.
        self._top = self._own = self._catalog = _CLOSED

    @property
    def is_open(self) -> bool:
        """Whether it was opened, and has not been removed since."""
        return self._catalog != _CLOSED and os.fstat(self._catalog).st_nlink > 0

    def open(self, patience_s: float = 0.0) -> None:
        """Raises BlockingIOError if another engine has it."""
        self.close()
        with contextlib.ExitStack() as undo:
            undo.callback(self.close)
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            self._top = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
            _lock(self._top, patience_s)
            with contextlib.suppress(FileExistsError):
                os.mkdir(self._name, 0o700, dir_fd=self._top)
            self._own = _open_folder(self._name, self._top)
            os.fchmod(self._own, 0o700)
            self._catalog = self._open(_CATALOG, os.O_RDWR | os.O_CREAT)
            undo.pop_all()

    def close(self) -> None:
        descriptors = self._catalog, self._own, self._top
        self._top = self._own = self._catalog = _CLOSED
        for descriptor in descriptors:
            if descriptor != _CLOSED:
                with contextlib.suppress(OSError):
                    fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked process may have a copy
                os.close(descriptor)

    def read_catalog(self) -> list[bytes]:
        """Return the packed rows, by slot."""
        with open(_CATALOG, "rb", opener=self._open) as file:
            data, size = file.read(), self.layout.row_bytes
        return [data[start : start + size] for start in range(0, len(data), size)]

    def replace_catalog(self, rows: Iterable[Row]) -> None:
        with open(_CATALOG, "r+b", opener=self._open) as file:
            file.writelines(map(self.layout.pack_row, rows))
            file.truncate()

    def write_row(self, slot: int, row: Row | None) -> None:
        size = self.layout.row_bytes
        packed = bytes(size) if row is None else self.layout.pack_row(row)
        while packed:  # the write that follows a short one gives the reason
            packed = packed[os.pwrite(self._catalog, packed, (slot + 1) * size - len(packed)) :]

    def sync_catalog(self) -> None:
        os.fdatasync(self._catalog)

    def digests(self) -> set[bytes]:
        return {bytes.fromhex(name[:64]) for name in filter(_BLOCK.fullmatch, _names(self._own))}

    def write_block(self, record: Record, lead: bytes, data: bytearray) -> None:
        with open(_file(record.digest), "wb", opener=self._open) as file:
            file.write(self._header(record, lead, data) + lead)
            file.write(data)

    def read_block(self, record: Record, data: bytearray) -> bool:
        """Fill `data`, and tell whether it is what was written."""
        head = bytearray(HEADER_BYTES + record.lead_bytes)
        with open(_file(record.digest), "rb", 0, opener=self._open) as file:
            size_bytes = os.readv(file.fileno(), [head, data, bytearray(1)])
        header, lead = head[:HEADER_BYTES], bytes(head[HEADER_BYTES:])
        extra_bytes = size_bytes - len(head) - len(data)
        whole = extra_bytes == 0 or (extra_bytes > 0 and self.layout.window_bytes > 0)
        return whole and header == self._header(record, lead, data)

    def write_window(self, record: Record, data: bytearray) -> None:
        """Add the window block to a block's file."""
        with open(_file(record.digest), "r+b", opener=self._open) as file:
            file.seek(self._window_offset(record))
            file.write(self.layout.header(record.digest, _WINDOW, data))
            file.write(data)

    def read_window(self, record: Record, data: bytearray) -> bool:
        header = bytearray(HEADER_BYTES)
        with open(_file(record.digest), "rb", 0, opener=self._open) as file:
            size_bytes = os.preadv(file.fileno(), [header, data], self._window_offset(record))
        whole = size_bytes == len(header) + len(data)
        return whole and header == self.layout.header(record.digest, _WINDOW, data)

    def read_label(self, digest: bytes) -> bytes:
        with open(_file(digest), "rb", 0, opener=self._open) as file:
            return os.pread(file.fileno(), LABEL_BYTES, HEADER_BYTES)

    def read_note(self, digest: bytes, *, first: bool) -> bytes:
        """Return bytes that begin with a block's note."""
        offset = HEADER_BYTES + first * LABEL_BYTES
        with open(_file(digest), "rb", 0, opener=self._open) as file:
            return os.pread(file.fileno(), self.layout.most_lead_bytes, offset)

    def remove_block(self, digest: bytes) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(_file(digest), dir_fd=self._own)

    def others_bytes(self) -> int:
        """The room that other models' blocks take."""
        size_bytes = 0
        for name in self._others():
            folder = _open_folder(name, self._top)
            try:
                stats = [os.lstat(file, dir_fd=folder) for file in _files(folder)]
                stats.append(os.fstat(folder))
            finally:
                os.close(folder)
            size_bytes += sum(max(stat.st_size, 512 * stat.st_blocks) for stat in stats)
        return size_bytes

    def remove_others(self) -> None:
        for name in self._others():
            folder = _open_folder(name, self._top)
            try:
                for file in _files(folder):
                    os.unlink(file, dir_fd=folder)
            finally:
                os.close(folder)
            with contextlib.suppress(OSError):  # it holds something that is not ours
                os.rmdir(name, dir_fd=self._top)

    def _header(self, record: Record, lead: bytes, data: bytearray) -> bytes:
        return self.layout.header(record.digest, lead, data, noted=record.note_bytes > 0)

    def _window_offset(self, record: Record) -> int:
        return HEADER_BYTES + record.lead_bytes + self.layout.block_bytes

    def _others(self) -> list[str]:
        with os.scandir(self._top) as entries:
            return [
                entry.name
                for entry in entries
                if _MODEL.fullmatch(entry.name)
                and entry.name != self._name
                and entry.is_dir(follow_symlinks=False)
                and entry.stat().st_uid == os.geteuid()
            ]

    def _open(self, name: str, flags: int) -> int:
        return os.open(name, flags | os.O_NOFOLLOW, 0o600, dir_fd=self._own)


def _file(digest: bytes) -> str:
    return f"{digest.hex()}.kv"


def _names(folder: int) -> list[str]:
    return os.listdir(folder)


def _files(folder: int) -> list[str]:
    """The catalog comes first: without it, the rest can never be used."""
    names = _names(folder)
    return [_CATALOG] * (_CATALOG in names) + list(filter(_BLOCK.fullmatch, names))


def _open_folder(name: str, parent: int) -> int:
    folder = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    if os.fstat(folder).st_uid != os.geteuid():  # its owner could plant blocks
        os.close(folder)
        raise PermissionError(0, f"{name} belongs to another user")
    return folder


def _lock(descriptor: int, patience_s: float) -> None:
    until_s = time.monotonic() + patience_s
    while True:
        try:
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() >= until_s:
                raise
            time.sleep(_LOCK_POLL_S)
