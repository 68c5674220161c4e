"""What the open calls of every frontend hold: a session id, their weights, and their adapter.

A call lasts longer than its requests in the engine, and outlives a killed engine, so the engine
cannot keep this. Between processes a hold is a lock on one byte of the board's file, far past its
end, which the system lets go when a frontend dies.
"""

import fcntl
import hashlib
import os
import struct
import threading
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from saltern.contracts.adapters import Adapter
from saltern.contracts.errors import SessionInUse
from saltern.contracts.state.standing import Standing

_FLOCK = struct.Struct("hhqqi4x")  # the type, whence, start, length and pid


def session_key(session_id: int, tenant: str | None) -> int:
    return _key("session", session_id, tenant)


def any_tenant_key(session_id: int) -> int:
    """Stands for the sessions of this id, whoever has them."""
    return _key("sessions", session_id)


def _key(*name: object) -> int:
    digest = hashlib.sha256(ascii(name).encode()).digest()
    return 2**61 + (int.from_bytes(digest[:8]) >> 3)


class Holds:
    """Any thread may call it, and no call waits."""

    def __init__(self, standing: Standing, path: Path | None) -> None:
        self._standing = standing
        self._counts = Counter[int]()  # this object's own, which its locks do not keep out
        self._lock = threading.RLock()  # the garbage collector may end a call at any moment
        self._file = None if path is None else os.open(path, os.O_RDWR)
        if self._file is not None:
            weakref.finalize(self, os.close, self._file).atexit = False

    @contextmanager
    def session(self, session_id: int, tenant: str | None) -> Iterator[None]:
        """Raises SessionInUse. Each tenant has ids of its own."""
        key = session_key(session_id, tenant)
        with self._lock:
            if key in self._counts or not self._set(key, fcntl.F_WRLCK):
                raise SessionInUse(
                    f"session_id {session_id} belongs to a request that is still open",
                    param="session_id",
                )
            self._counts[key] = 1
        try:
            with self._shared(any_tenant_key(session_id)):
                yield
        finally:
            self._release(key)

    @contextmanager
    def weights(self) -> Iterator[str]:
        """Yield the fingerprint in force. An update waits a while for those who hold the old."""
        while True:
            fingerprint = self._standing.fingerprint
            with self._shared(_key("weights", fingerprint)):
                if fingerprint == self._standing.fingerprint:  # or the update may have missed us
                    yield fingerprint
                    return

    def weights_are_held(self, fingerprint: str) -> bool:
        return self.is_held(_key("weights", fingerprint))

    def adapter(self, adapter: Adapter | None) -> AbstractContextManager[None]:
        """An engine that has this adapter keeps it meanwhile, even if it is unloaded."""
        return nullcontext() if adapter is None else self._shared(_key("adapter", adapter.digest))

    def adapter_is_held(self, digest: str) -> bool:
        return self.is_held(_key("adapter", digest))

    def is_held(self, key: int) -> bool:
        if key in self._counts:
            return True
        if self._file is None:
            return False
        found = fcntl.fcntl(self._file, fcntl.F_OFD_GETLK, _byte(key, fcntl.F_WRLCK))
        return bool(_FLOCK.unpack(found)[0] != fcntl.F_UNLCK)

    @contextmanager
    def _shared(self, key: int) -> Iterator[None]:
        with self._lock:
            self._counts[key] += 1
            if self._counts[key] == 1:
                self._set(key, fcntl.F_RDLCK)
        try:
            yield
        finally:
            self._release(key)

    def _release(self, key: int) -> None:
        with self._lock:
            self._counts[key] -= 1
            if not self._counts[key]:
                del self._counts[key]
                self._set(key, fcntl.F_UNLCK)

    def _set(self, key: int, kind: int) -> bool:
        try:
            if self._file is not None:
                fcntl.fcntl(self._file, fcntl.F_OFD_SETLK, _byte(key, kind))
        except (BlockingIOError, PermissionError):
            return False
        return True


def _byte(key: int, kind: int) -> bytes:
    return _FLOCK.pack(kind, os.SEEK_SET, key, 1, 0)
