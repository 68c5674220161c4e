"""The supervisor, as its child sees it. `child.py` is the other side."""

import ctypes
import gc
import importlib
import json
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from saltern.contracts.errors import SalternError
from saltern.contracts.progress import Advance
from saltern.launch.logs import log_through, safe_traceback

logger = logging.getLogger(__name__)

_PR_SET_PDEATHSIG = 1


class Parent:
    def __init__(self) -> None:
        # The kernel's SIGKILL reaches even a process that is stopped, or stuck holding the GIL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # it logs from a background process group
        self._socket = socket.socket(fileno=0)
        self._lines = self._socket.makefile("rb")
        self._lock = threading.RLock()
        self.settings: dict[str, Any] = self.receive()
        if os.getppid() != self.settings["parent"]:  # it died before the call above
            os._exit(1)
        log_through(_Forwarder(self), self.settings["log_level"])

    def receive(self) -> Any:
        with suppress(ConnectionError, ValueError):
            return json.loads(self._lines.readline())
        os._exit(1)

    def send(self, **message: object) -> None:
        with self._lock, suppress(ConnectionError):
            self._socket.sendall(json.dumps(message).encode() + b"\n")

    @contextmanager
    def progress(self, label: str, total_bytes: int) -> Iterator[Advance]:
        self.send(bar=label, total_bytes=total_bytes)
        try:
            yield lambda done_bytes: self.send(done_bytes=int(done_bytes))
        finally:
            self.send(bar=None)

    @contextmanager
    def reporting_errors(self) -> Iterator[None]:
        """For start-up work: a failure is the supervisor's to show, and ends this process."""
        try:
            yield
        except SalternError as error:
            self.send(error=str(error), kind=type(error).__name__)
            leave(1)
        except Exception as error:
            logger.exception("Start-up failed.")
            self.send(error=f"Start-up failed with {error!r}.", kind=SalternError.__name__)
            leave(1)


def run_child() -> NoReturn:
    """Run the `main` of the module on the command line, which is slow to import."""
    gc.disable()  # imports make little garbage, and looking for it slows them
    parent = Parent()
    with parent.reporting_errors():
        module = importlib.import_module(sys.argv[1])
    gc.freeze()
    gc.enable()
    leave(module.main(parent))


def leave(status: int) -> NoReturn:
    """Exit without waiting for threads, or spending time on freeing memory."""
    logging.shutdown()
    os._exit(status)


@contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    """Let SIGTERM remove half-written files before it ends this process."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    except KeyboardInterrupt:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)


class _Forwarder(logging.Handler):
    """Hands records to the supervisor's logging, which for `LLM` is the caller's own."""

    def __init__(self, parent: Parent) -> None:
        super().__init__()
        self._parent = parent

    def emit(self, record: logging.LogRecord) -> None:
        kept = ("name", "levelno", "levelname", "created", "process", "fields")
        facts = {name: value for name, value in vars(record).items() if name in kept}
        self._parent.send(
            log=facts | {"msg": record.getMessage(), "exc_text": safe_traceback(record)}
        )
