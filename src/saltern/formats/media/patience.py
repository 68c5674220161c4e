"""Ends a thread's wait, when its time is up or its caller has left."""

import math
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from saltern.contracts.errors import EngineError

_LOOK_S = 0.05


class Abandoned(EngineError):
    """Nobody waits for this work any more."""


class Caller:
    """Whoever waits for a thread's work."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._left = False
        self._sockets: set[socket.socket] = set()

    def leave(self) -> None:
        with self._lock:
            self._left = True
            for each in self._sockets:
                hang_up(each)

    def check(self) -> None:
        if self._left:
            raise Abandoned("The reading of the media was stopped.")

    def wait(self, attempt: Callable[[float], object], deadline: float = math.inf) -> None:
        """Repeat an attempt, which may block for the seconds that it is given, until it is true."""
        while not attempt(_LOOK_S):
            self.check()
            if time.monotonic() >= deadline:
                raise TimeoutError

    @contextmanager
    def holding(self, place: threading.Semaphore) -> Iterator[None]:
        self.wait(lambda wait_s: place.acquire(timeout=wait_s))
        try:
            self.check()
            yield
        finally:
            place.release()

    @contextmanager
    def watching(self, connection: socket.socket, timeout_s: float) -> Iterator[None]:
        """Raises TimeoutError or Abandoned in place of whatever comes of the cut connection.

        A socket's own timeout would start anew with every byte.
        """
        late = threading.Event()

        def expire() -> None:
            late.set()
            with self._lock:
                hang_up(twin)

        twin = connection.dup()  # TLS takes the original's descriptor
        timer = threading.Timer(timeout_s, expire)
        timer.daemon = True
        try:
            with self._lock:
                self._sockets.add(twin)
            self.check()
            timer.start()
            yield
        finally:
            timer.cancel()
            with self._lock:
                self._sockets.remove(twin)
                twin.close()
            self.check()
            if late.is_set():
                raise TimeoutError


CALLER: ContextVar[Caller] = ContextVar("caller")


def current_caller() -> Caller:
    return CALLER.get(None) or Caller()


def hang_up(connection: socket.socket) -> None:
    """Unlike closing, this reaches other threads, and the copies that forks hold."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
