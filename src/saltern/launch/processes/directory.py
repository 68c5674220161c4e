"""The private directory through which a server's processes find each other."""

import fcntl
import os
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from saltern.contracts.errors import SalternError

_SOCKET_PATH_BYTES = 107
# Its input ends when the last process that was given the other end has died, in whatever way.
_JANITOR = 'trap "" HUP INT TERM; read -r _; command -p rm -rf -- "$1"'


@dataclass(frozen=True, slots=True)
class Directory:
    path: Path

    @property
    def socket(self) -> Path:
        return self.path / "engine.sock"

    @property
    def board(self) -> Path:
        return self.path / "board"

    @property
    def manifest(self) -> Path:
        return self.path / "model.json"

    @property
    def engine_info(self) -> Path:
        return self.path / "engine.json"

    @property
    def batch_count(self) -> Path:
        return self.path / "kv-batches"

    @property
    def vocabulary(self) -> Path:
        return self.path / "vocabulary.msgpack"

    @property
    def tenants(self) -> Path:
        return self.path / "tenants.json"

    @property
    def request_ids(self) -> Path:
        return self.path / "request-ids"

    def unusable(self, error: OSError) -> SalternError:
        return SalternError(
            f"Cannot make {self.path}: {error.strerror}. Set TMPDIR to a writable folder with room."
        )


class Lease:
    """Makes a directory that only this user can enter, and that cannot outlive this process."""

    def __init__(self) -> None:
        name = f"saltern-{os.urandom(8).hex()}"
        self.directory = Directory(Path(tempfile.gettempdir(), name))
        if len(bytes(self.directory.socket)) > _SOCKET_PATH_BYTES:
            self.directory = Directory(Path("/tmp", name))
        path = self.directory.path
        # The janitor comes first, so that there is no moment when a kill would leave anything.
        self._janitor = subprocess.Popen(
            ["/bin/sh", "-c", _JANITOR, "saltern-janitor", path],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        assert self._janitor.stdin is not None
        self.descriptor = self._janitor.stdin.fileno()  # for children that write in the directory
        try:
            path.mkdir(0o700)
        except OSError as error:
            self._dismiss_janitor()
            raise self.directory.unusable(error) from None
        self._lock = os.open(path, os.O_RDONLY)
        fcntl.flock(self._lock, fcntl.LOCK_SH)  # systemd-tmpfiles spares a locked directory

    def close(self) -> None:
        shutil.rmtree(self.directory.path, ignore_errors=True)
        os.close(self._lock)
        self._dismiss_janitor()

    def _dismiss_janitor(self) -> None:
        self._janitor.kill()  # a forked copy of this process could keep its input open
        self._janitor.communicate()
