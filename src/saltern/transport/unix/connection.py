"""One event loop's connection to an engine's socket. It carries any number of requests."""

import asyncio
import itertools
import socket
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from saltern.contracts.backlog import Backlog
from saltern.contracts.client import EngineInfo
from saltern.contracts.errors import EngineError, EngineLost, ReaderTooSlow
from saltern.contracts.host import Work
from saltern.contracts.operating.control import Answer, Command
from saltern.contracts.request import ACCEPTED
from saltern.transport.unix import messages
from saltern.transport.unix.frames import FrameReader, ProtocolError
from saltern.transport.unix.messages import (
    Abort,
    Failure,
    FromEngine,
    GivenUp,
    Hello,
    Item,
    Reply,
    Update,
)

_READ_BYTES = 2**16
_LARGE_ANSWER_BYTES = 2**18
_REDIAL_S = 0.02


@dataclass(slots=True)
class _Stream:
    open_choices: int
    accepted: bool = False
    backlog: Backlog = field(default_factory=Backlog)


class Connection:
    """Dials until an engine greets it, or `why_stopped` gives a reason. It ends with that engine.

    The loop reads the socket itself, so a step's news wakes one thread, once.
    """

    def __init__(self, path: Path, why_stopped: Callable[[], str | None]) -> None:
        self.loop = asyncio.get_running_loop()
        self.users = 0  # counted by its owner
        self.error: EngineError | None = None  # why it has ended
        self._path = path
        self._why_stopped = why_stopped
        self._info: EngineInfo | None = None
        self._settled = asyncio.Event()  # greeted, or ended
        self._socket: socket.socket | None = None
        self._frames = FrameReader()
        self._unsent = bytearray()
        self._requests = messages.RequestWriter()
        self._numbers = itertools.count()
        self._streams: dict[int, _Stream] = {}  # those that the engine still works on
        self._calls: dict[int, asyncio.Queue[Reply | EngineError]] = {}
        self._timer = self.loop.call_soon(self._await_greeting)

    async def greeting(self) -> EngineInfo:
        await self._settled.wait()
        self._check_open()
        assert self._info is not None
        return self._info

    async def answer(self, request: Work) -> AsyncGenerator[Any, None]:
        """Call it after `greeting`. If the engine goes, EngineLost follows all that it had sent."""
        self._check_open()
        number, unfinished = next(self._numbers), request.open_choices
        frame = self._requests.pack(number, request)
        self._streams[number] = stream = _Stream(unfinished)
        try:
            self._write(frame)
            while True:
                item = await stream.backlog.take()
                unfinished -= item.finish_reason is not None
                yield item
                if not unfinished:
                    return
        finally:
            self._abort(number)

    async def call(self, command: Command[Answer]) -> Answer:
        """Call it after `greeting`."""
        self._check_open()
        number = next(self._numbers)
        self._write(messages.pack_call(number, command))
        outcome: asyncio.Queue[Reply | EngineError] = asyncio.Queue()
        self._calls[number] = outcome
        try:
            reply = await outcome.get()
        finally:
            del self._calls[number]
        if isinstance(reply, EngineError):
            raise reply
        if len(reply.answer) > _LARGE_ANSWER_BYTES:  # a snapshot could hold up the loop
            return await asyncio.to_thread(messages.unpack_reply, reply, command)
        return messages.unpack_reply(reply, command)

    def report_given_up(self) -> None:
        """Call it after `greeting`."""
        self._write(messages.pack(GivenUp()))

    def close(self, error: EngineError) -> None:
        """Fail what is open. Only its loop may call this, unless that loop is closed."""
        if self.error is not None:
            return
        self.error = error
        self._timer.cancel()
        self._drop_socket()
        streams, self._streams = self._streams, {}
        if not self.loop.is_closed():
            self._settled.set()
            for stream in streams.values():
                stream.backlog.put(copy(error))
            for outcome in self._calls.values():
                outcome.put_nowait(copy(error))

    def _check_open(self) -> None:
        if self.error is not None:
            raise copy(self.error)  # each gets a traceback of its own

    def _await_greeting(self) -> None:
        if reason := self._why_stopped():
            self.close(EngineLost(reason))
            return
        self._timer = self.loop.call_later(_REDIAL_S, self._await_greeting)
        if self._socket is not None:
            return  # it waits in the listener's backlog for the next engine
        try:
            self._socket = socket.socket(socket.AF_UNIX)
            self._socket.setblocking(False)
            self._socket.connect(str(self._path))  # on a Unix socket this never has to wait
        except (BlockingIOError, ConnectionError, FileNotFoundError):
            self._drop_socket()
        except OSError as error:
            self.close(EngineError(f"Cannot connect to the engine at {self._path}: {error}."))
        else:
            self.loop.add_reader(self._socket.fileno(), self._read)

    def _drop_socket(self) -> None:
        if self._socket is None:
            return
        if not self.loop.is_closed():
            self.loop.remove_reader(self._socket.fileno())
            self.loop.remove_writer(self._socket.fileno())
        self._socket.close()
        self._socket, self._frames, self._unsent = None, FrameReader(), bytearray()

    def _read(self) -> None:
        assert self._socket is not None
        try:
            data = self._socket.recv(_READ_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        try:
            for payload in self._frames.feed(data):
                self._handle(messages.decode_from_engine(payload))
        except ProtocolError as error:
            self.close(error.with_traceback(None))
        if not data and self._info is None:
            self._drop_socket()
        elif not data:
            self.close(EngineLost(self._why_stopped() or "The engine's process has ended."))

    def _handle(self, message: FromEngine) -> None:
        if isinstance(message, Update):
            for item in message.items:
                self._deliver(item)
        elif isinstance(message, Reply):
            if (outcome := self._calls.get(message.number)) is not None:
                outcome.put_nowait(message)
        elif isinstance(message, Hello):
            self._info = message.info
            self._timer.cancel()
            self._settled.set()
        else:
            raise ProtocolError(f"The engine has cut this client off. {message.reason}")

    def _deliver(self, item: Item) -> None:
        number, news = item
        if (stream := self._streams.get(number)) is None:
            return  # it was aborted while this was on its way
        if isinstance(news, Failure):
            if news.kind == "failed":  # it may be the sending that failed, and not the request
                self._abort(number)
            self._streams.pop(number, None)
            stream.backlog.put(news.error())
            return
        if not stream.accepted:
            stream.accepted = True
            stream.backlog.put(ACCEPTED)
        if news is None:
            return
        try:
            stream.backlog.put(news, stream.backlog.weigh(news))
        except ReaderTooSlow as error:
            self._abort(number)
            stream.backlog.put(error)
            return
        stream.open_choices -= news.finish_reason is not None
        if not stream.open_choices:
            del self._streams[number]

    def _abort(self, number: int) -> None:
        if self._streams.pop(number, None) is not None and not self.loop.is_closed():
            self._write(messages.pack(Abort(number)))

    def _write(self, frame: bytes) -> None:
        assert self._socket is not None
        was_behind = bool(self._unsent)
        self._unsent += frame
        if not was_behind and not self._flush():
            self.loop.add_writer(self._socket.fileno(), self._catch_up)

    def _catch_up(self) -> None:
        assert self._socket is not None
        if self._flush():
            self.loop.remove_writer(self._socket.fileno())

    def _flush(self) -> bool:
        """Tell whether nothing is left to write."""
        assert self._socket is not None
        try:
            del self._unsent[: self._socket.send(self._unsent, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except OSError:  # `_read` finds the end, after the last that the engine sent
            self._unsent.clear()
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RD)
        return not self._unsent
