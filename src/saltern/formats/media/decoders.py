"""Starts a decoder's process for each file, a few at a time, and talks to it."""

import math
import os
import signal
import socket
import subprocess
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import IO, TypeVar

from msgspec import DecodeError
from msgspec.json import Decoder

from saltern.contracts.errors import SHUT_DOWN, EngineError
from saltern.contracts.media import Modality
from saltern.contracts.spawning import spawn
from saltern.formats.media import wire
from saltern.formats.media.patience import current_caller, hang_up

_A = TypeVar("_A", bound=wire.Answer)
_ANSWER: Decoder[wire.Answer] = Decoder(wire.Answer)
_START_S = 60.0


@dataclass(frozen=True, slots=True)
class Allowance:
    """For the files of one size. Small ones have their own, so they never wait for large ones."""

    at_once: int
    memory_bytes: int
    timeout_s: float


SMALL = Allowance(at_once=4, memory_bytes=768 * 2**20, timeout_s=30)
LARGE = Allowance(at_once=2, memory_bytes=2**31, timeout_s=600)


class Decoding:
    """The connection to the process that decodes one file."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._stream = connection.makefile("rb")

    def expect(self, kind: type[_A]) -> _A:
        answer = _ANSWER.decode(wire.receive(self._stream))
        if isinstance(answer, wire.Refusal):
            raise wire.Refused(answer.reason)
        if isinstance(answer, wire.Large):
            raise wire.NeedsRoom
        if not isinstance(answer, kind):
            raise ConnectionResetError
        return answer

    def pictures(self, wanted: wire.Wanted) -> Iterator[tuple[float, bytes]]:
        wire.send(self._connection, wanted)
        size_bytes = 3 * wanted.width * wanted.height
        for _ in wanted.indices:
            time_s = self.expect(wire.Picture).time_s
            if len(rows := self._stream.read(size_bytes)) < size_bytes:
                raise ConnectionResetError
            yield time_s, rows

    def close(self) -> None:
        self._stream.close()


class Decoders:
    """Runs `worker.py` from the first file on, and again if it has ended."""

    def __init__(self, small: Allowance, large: Allowance) -> None:
        self._allowances = {False: small, True: large}
        self._places = {
            False: threading.Semaphore(small.at_once),
            True: threading.Semaphore(large.at_once),
        }
        self._lock = threading.Lock()
        self._worker: _Worker | None = None
        self._closed = False

    def warm(self) -> "_Worker":
        with self._lock:
            if self._closed:
                raise EngineError(SHUT_DOWN)
            if self._worker is None or not self._worker.alive:
                self._worker = _Worker()
            return self._worker

    @contextmanager
    def decoding(
        self, modality: Modality, files: Sequence[IO[bytes]], *, large: bool, size_only: bool
    ) -> Iterator[Decoding]:
        """Leaving the block ends the process. If it crashes or hangs, that raises Refused."""
        allowance, caller = self._allowances[large], current_caller()
        cpu_s = math.ceil(allowance.timeout_s) + 1  # in case nobody is left to end it
        job = wire.Job(modality, large, allowance.memory_bytes, cpu_s, size_only)
        with caller.holding(self._places[large]), self._forked(files) as connection:
            decoding = Decoding(connection)
            try:
                with caller.watching(connection, allowance.timeout_s):
                    wire.send(connection, job)
                    yield decoding
            except TimeoutError:
                limit = f"the limit of {allowance.timeout_s:g} s"
                raise wire.Refused(f"decoding the {modality} took more than {limit}") from None
            except (ConnectionError, DecodeError):
                raise wire.Refused(f"the {modality} made its decoder stop") from None
            finally:
                decoding.close()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._worker is not None:
                self._worker.close()

    @contextmanager
    def _forked(self, files: Sequence[IO[bytes]]) -> Iterator[socket.socket]:
        for _ in range(2):  # the worker may have died since the last file
            worker = self.warm()
            with ExitStack() as stack:
                lifeline, their_lifeline = map(stack.enter_context, socket.socketpair())
                connection, theirs = map(stack.enter_context, socket.socketpair())
                stack.callback(hang_up, lifeline)
                with their_lifeline, theirs:
                    given = [file.fileno() for file in files]
                    worker.hand([their_lifeline.fileno(), theirs.fileno(), *given])
                forked = b""
                with suppress(TimeoutError), current_caller().watching(lifeline, _START_S):
                    forked = lifeline.recv(1)
                if forked:
                    yield connection
                    return
            worker.close()
        raise EngineError("The media decoder does not start. The server's log has the cause.")


class _Worker:
    def __init__(self) -> None:
        self._control, theirs = socket.socketpair()
        with theirs:
            self._process = spawn(
                "saltern.formats.media.worker",
                str(theirs.fileno()),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                descriptors=[theirs.fileno()],
            )
        self._lock = threading.Lock()

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def hand(self, descriptors: list[int]) -> None:
        with self._lock, suppress(OSError):  # the lifeline then shows that nobody took it
            socket.send_fds(self._control, [b"!"], descriptors, socket.MSG_NOSIGNAL)

    def close(self) -> None:
        with self._lock:
            self._control.close()
            if self.alive:
                os.killpg(self._process.pid, signal.SIGKILL)  # with its decoders
            self._process.wait()
