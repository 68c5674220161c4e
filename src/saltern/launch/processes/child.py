"""A child process, as its supervisor holds it.

They talk in JSON lines over a socket, which is the child's standard input. The first line holds
the child's settings, so that no key is on a command line. `parent.py` is the other side.
"""

import json
import logging
import os
import signal
import socket
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress

from saltern.contracts.errors import EngineError, InvalidOption, ModelError, SalternError
from saltern.contracts.progress import Progress
from saltern.contracts.spawning import spawn

_ERRORS = {kind.__name__: kind for kind in (EngineError, InvalidOption, ModelError, SalternError)}


class Child:
    """It is killed when the thread that made it ends."""

    def __init__(
        self,
        module: str,
        settings: Mapping[str, object],
        descriptors: Sequence[int],
        progress: Progress,
        variables: Mapping[str, str],
    ) -> None:
        self.ready = False
        self.error: SalternError | None = None  # why it gave up
        self.heard_s = time.monotonic()  # when it last wrote
        self._progress = progress
        self._bar = ExitStack()
        self._unread = b""
        self._socket, theirs = socket.socketpair()
        with theirs, ExitStack() as undo:
            undo.callback(self._socket.close)
            self._process = spawn(
                "saltern.launch.processes.bootstrap",
                module,
                stdin=theirs.fileno(),
                descriptors=descriptors,
                defaults=variables,
            )
            undo.pop_all()
        self.pid = self._process.pid
        level = logging.getLogger("saltern").getEffectiveLevel()
        self.send({"parent": os.getpid(), "log_level": level, **settings})

    @property
    def ended(self) -> bool:
        return self._socket.fileno() < 0

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: object) -> None:
        with suppress(OSError):  # `receive` reports the death
            self._socket.sendall(json.dumps(message).encode() + b"\n", socket.MSG_NOSIGNAL)

    def receive(self) -> int | None:
        """Act on what it has written. Once it has died, return its status as `Popen` gives it."""
        try:
            data = self._socket.recv(1 << 16)
        except ConnectionError:
            data = b""
        if not data:
            return self.end()
        self.heard_s = time.monotonic()
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in lines:
            self._act_on(json.loads(line))
        return None

    def signal(self, number: int) -> None:
        self._process.send_signal(number)

    def is_stopped(self) -> bool:
        """Whether a signal such as SIGSTOP holds it."""
        with suppress(ChildProcessError):
            return os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
        return False

    def end(self) -> int:
        """One that is already exiting keeps its own status."""
        self._process.kill()
        self._socket.close()
        self._bar.close()
        return self._process.wait()

    def _act_on(self, message: object) -> None:
        match message:
            case {"ready": True}:
                self.ready = True
            case {"error": str(text), "kind": str(kind)}:
                self.error = _ERRORS.get(kind, SalternError)(text)
            case {"log": dict(record)}:
                logging.getLogger(record["name"]).handle(logging.makeLogRecord(record))
            case {"bar": str(label), "total_bytes": int(total_bytes)}:
                self._advance = self._bar.enter_context(self._progress(label, total_bytes))
            case {"done_bytes": int(done_bytes)}:
                self._advance(done_bytes)
            case {"bar": None}:
                self._bar.close()


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    with suppress(ValueError):
        return f"was killed by {signal.Signals(-status).name}"
    return f"was killed by signal {-status}"
