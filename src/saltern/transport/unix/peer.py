"""The engine's end of one client's connection. `connection.py` is the other end."""

import logging
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

from saltern.contracts.errors import EngineLost, InvalidRequest, SalternError
from saltern.contracts.host import EngineHost, News, awaits_verdict
from saltern.contracts.request import ACCEPTED
from saltern.transport.unix import messages
from saltern.transport.unix.frames import FrameReader, ProtocolError
from saltern.transport.unix.messages import (
    Abort,
    Call,
    Failure,
    FromClient,
    GivenUp,
    Goodbye,
    Item,
    Submit,
)

logger = logging.getLogger(__name__)

MAX_UNSENT_BYTES = 64 * 2**20
"""A client that falls further behind is cut off. It can resume when it reads again."""

READ_BYTES = 2**16


class Peer:
    """It is the sink of its client's requests. The server's thread and the engine's share it."""

    def __init__(
        self, connection: socket.socket, engine: EngineHost, wake_server: Callable[[], None]
    ) -> None:
        connection.setblocking(False)
        self.engine_lost = False
        self._socket = connection
        self._engine = engine
        self._wake_server = wake_server
        self._frames = FrameReader()
        self._requests = messages.RequestReader()
        self._last_stream = -1
        self._lock = threading.Lock()  # for the fields below, which both threads use
        self._open_choices: dict[int, int] = {}  # by stream
        self._unsent = bytearray()
        self._cut_off = False

    @property
    def behind(self) -> bool:
        return bool(self._unsent)

    def __call__(self, news: News) -> None:
        items: list[Item] = []
        for stream, item in news:
            if isinstance(item, EngineLost):
                self.engine_lost = True
            elif isinstance(item, SalternError):
                self._forget(stream)
                items.append((stream, Failure.of(item)))
            elif item is ACCEPTED:
                items.append((stream, None))
            else:
                if item.finish_reason is not None:
                    self._end_choice(stream)
                items.append((stream, item))
        if items:
            self.write(messages.pack_update(items))
        if self.engine_lost:
            self._wake_server()

    def write(self, frames: bytes) -> None:
        with self._lock:
            if self._cut_off:
                return
            if len(self._unsent) > MAX_UNSENT_BYTES:
                logger.warning("A client of the engine has stopped reading, and was cut off.")
                self._hang_up()
                return
            was_behind = self.behind
            self._unsent += frames
            self._flush()
            if self.behind and not was_behind:
                self._wake_server()

    def serve(self) -> bool:
        """Write and read what can be, and tell whether the connection is still of use."""
        with self._lock:
            self._flush()
        try:
            data = self._socket.recv(READ_BYTES)
            if not data or self._cut_off:
                return False
            self._handle([messages.decode_from_client(each) for each in self._frames.feed(data)])
        except BlockingIOError:
            pass
        except OSError:
            return False
        except ProtocolError as error:
            logger.error("A client of the engine was cut off. %s", error)
            self.write(messages.pack(Goodbye(str(error))))
            return False
        return True

    def close(self) -> None:
        with self._lock:
            self._hang_up()
            self._socket.close()
            streams = list(self._open_choices)
        for stream in streams:
            self._engine.abort(self, stream)

    def _handle(self, received: list[FromClient]) -> None:
        verdicts: list[Item] = []
        for message in received:
            if isinstance(message, Abort):
                self._forget(message.stream)
                self._engine.abort(self, message.stream)
                continue
            if isinstance(message, GivenUp):
                self._engine.count_failure()
                continue
            if isinstance(message, Call):
                self._call(message)
                continue
            if message.stream <= self._last_stream:
                raise ProtocolError(f"Stream {message.stream} is not new.")
            self._last_stream = message.stream
            try:
                verdicts += self._submit(message)
            except EngineLost:
                self.engine_lost = True
                return
        if verdicts:
            self.write(messages.pack_update(verdicts))

    def _submit(self, message: Submit) -> list[Item]:
        """Return the verdict on a request, unless the engine will give that."""
        try:
            request = self._requests.unpack(message)
            with self._lock:
                self._open_choices[message.stream] = request.open_choices
            self._engine.submit(request, self, message.stream)
            return [] if awaits_verdict(request) else [(message.stream, None)]
        except EngineLost:
            raise
        except SalternError as error:
            failure = Failure.of(error)
        except Exception as error:  # it came before any step, so it has harmed nobody else
            logger.exception("The engine could not admit a request.")
            failure = Failure("failed", f"The request failed with {type(error).__name__}.")
        self._forget(message.stream)
        return [(message.stream, failure)]

    def _call(self, message: Call) -> None:
        try:
            answer = self._engine.call(messages.unpack_call(message))
        except InvalidRequest as error:
            self.write(messages.pack_reply(message.number, error))
        else:
            answer.add_done_callback(partial(self._reply, message.number))

    def _reply(self, number: int, answer: Future[Any]) -> None:
        error = answer.exception()
        if isinstance(error, EngineLost):
            self.engine_lost = True
            self._wake_server()
        else:
            self.write(messages.pack_reply(number, error or answer.result()))

    def _end_choice(self, stream: int) -> None:
        with self._lock:
            if (left := self._open_choices.pop(stream, 0) - 1) > 0:
                self._open_choices[stream] = left

    def _forget(self, stream: int) -> None:
        with self._lock:
            self._open_choices.pop(stream, None)

    def _flush(self) -> None:
        if not self._unsent:
            return
        try:
            del self._unsent[: self._socket.send(self._unsent, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except OSError:
            self._hang_up()

    def _hang_up(self) -> None:
        """The server's thread then reads the end of the stream, and closes this peer."""
        self._cut_off = True
        self._unsent.clear()
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
