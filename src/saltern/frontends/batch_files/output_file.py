"""A file of lines that one process appends to, and that a kill at any moment leaves usable."""

import fcntl
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from saltern.contracts.errors import SalternError

_HEAD_BYTES = 4096


class OutputFile:
    def __init__(self, name: str) -> None:
        self.name = name
        self._failure: OSError | None = None
        with self._reporting("open"):
            if name == "-" or (Path(name).exists() and not Path(name).is_file()):
                raise SalternError(
                    f"OUTPUT must be a regular file, since a rerun reads it, and {name} is not."
                )
            self._path = Path(os.path.realpath(name))
            self._descriptor = self._locked(self._path)

    def close(self) -> None:
        os.close(self._descriptor)

    def lines(self) -> Iterator[bytes]:
        """Each with its line end. One that cannot be a JSON object may come in pieces."""
        with self._reporting("read"), os.fdopen(self._descriptor, "rb", closefd=False) as file:
            file.seek(0)
            while line := file.readline(_HEAD_BYTES):
                if not line.endswith(b"\n") and b"{" in line[:4]:
                    line += file.readline()
                yield line

    def append(self, line: bytes) -> None:
        with self._reporting("write"):
            if self._failure is not None:  # a later line would bury the torn one
                raise self._failure
            try:
                _write(self._descriptor, line)
            except OSError as error:
                self._failure = error
                raise

    def truncate(self, size_bytes: int) -> None:
        with self._reporting("write"):
            os.ftruncate(self._descriptor, size_bytes)

    def sync(self) -> None:
        with self._reporting("write"):
            os.fsync(self._descriptor)

    def replace(self, lines: Iterable[bytes]) -> None:
        """All at once, and without a moment in which another run could take the lock."""
        draft = self._path.with_name(f".{self._path.name[:60]}.saltern-draft")
        with self._reporting("rewrite"):
            descriptor = self._locked(draft, os.O_NOFOLLOW)
            try:
                os.ftruncate(descriptor, 0)
                os.fchmod(descriptor, stat.S_IMODE(os.fstat(self._descriptor).st_mode))
                for line in lines:
                    _write(descriptor, line)
                os.fsync(descriptor)
                draft.replace(self._path)
            except BaseException:
                draft.unlink(missing_ok=True)
                os.close(descriptor)
                raise
        self.close()
        self._descriptor = descriptor

    def _locked(self, path: Path, flags: int = 0) -> int:
        descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT | flags, 0o666)
        with suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(descriptor), path.stat()):  # or it has just been replaced
                return descriptor
        os.close(descriptor)
        raise SalternError(f"Another `saltern batch` is writing to {self.name}.")

    @contextmanager
    def _reporting(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SalternError(f"Cannot {verb} {self.name}: {error.strerror}.") from None


def _write(descriptor: int, data: bytes) -> None:
    left = memoryview(data)
    while left:
        left = left[os.write(descriptor, left) :]
