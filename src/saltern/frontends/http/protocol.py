"""Limits on a connection, for what happens outside any route: request heads, and reading replies.

uvicorn has none of these. It waits for ever for a head, of any size, and for a reader.
"""

import asyncio
from collections import deque
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, cast

from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from saltern.contracts.limits import MAX_HEAD_BYTES
from saltern.frontends.http.wire.errors import HttpError, error_response
from saltern.frontends.pacing import PROBES, in_turn, note_arrival

MAX_PIPELINED_REQUESTS = 64

_CHECKS_PER_TIMEOUT = 4
_PROBE_STARTS = tuple(f"GET {path} ".encode() for path in PROBES)
_LINK = "saltern.link"


@dataclass(slots=True)
class Link:
    """A request's connection, for a reply that would never end by itself."""

    transport: asyncio.Transport
    closing: bool = False  # the server waits for this connection, to stop

    def drop_if_stalled(self) -> None:
        if self.transport.get_write_buffer_size():
            self.transport.abort()


def link_of(scope: Scope) -> Link | None:
    """None under a server that does not use `guarded_protocol`."""
    return scope.get(_LINK)


def guarded_protocol(client_timeout_s: float = 30.0) -> type[asyncio.Protocol]:
    """The `http` setting of a uvicorn server that slow or careless clients cannot tie up."""

    class Protocol(_Newcomer):
        timeout_s = client_timeout_s

    return Protocol


class _Newcomer(asyncio.Protocol):
    """Holds a connection until its first bytes have come, and had their turn.

    That costs a fifth of what uvicorn's protocol does, which a probe behind a crowd would wait for.
    """

    timeout_s: float

    def __init__(self, **settings: Any) -> None:
        self._settings = settings
        self._loop = asyncio.get_running_loop()
        self._first = b""
        self._paused = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._timer = self._loop.call_later(self.timeout_s, transport.close)
        note_arrival(self._loop)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()

    def data_received(self, data: bytes) -> None:
        in_line, self._first = bool(self._first), self._first + data
        if in_line:
            self._paused = True
            self._transport.pause_reading()
        elif data.startswith(_PROBE_STARTS):
            self._hand_over()
        else:
            in_turn(self._loop, self._hand_over)

    def _hand_over(self) -> None:
        self._timer.cancel()
        if self._transport.is_closing():
            return
        if self._paused:
            self._transport.resume_reading()
        protocol = _Connection(self.timeout_s, **self._settings)
        self._transport.set_protocol(protocol)
        protocol.connection_made(self._transport)
        protocol.data_received(self._first)


class _Connection(HttpToolsProtocol):
    """One timer does all the timing, so that a write costs nothing extra."""

    def __init__(self, timeout_s: float, **settings: Any) -> None:
        super().__init__(**settings)
        self._timeout_s = timeout_s

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._link = Link(transport)
        self._unanswered: deque[RequestResponseCycle] = deque()
        self.url, self.headers = b"", []  # as far as they have come; uvicorn fills them
        self._in_head = False
        self._framing_bytes = 0  # received in a row that were not body: a head, or trailers
        self._idle_checks = 0  # in a row, at which there was no request to answer
        self._unsent_bytes = 0  # at the last check
        self._stalled_checks = 0
        self._check_later()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        for cycle in self._unanswered:  # uvicorn tells only the newest of pipelined requests
            cycle.disconnected = True
            cycle.message_event.set()
        self._unanswered.clear()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._framing_bytes += len(data)
        super().data_received(data)
        if self._framing_bytes > MAX_HEAD_BYTES:
            self._refuse_head(self._framing_bytes)

    def on_message_begin(self) -> None:
        self._in_head = True
        super().on_message_begin()
        cast(Scope, self.scope)[_LINK] = self._link

    def on_headers_complete(self) -> None:
        self._framing_bytes = 0
        size_bytes = len(self.url) + sum(len(name) + len(value) for name, value in self.headers)
        if size_bytes > MAX_HEAD_BYTES:
            self._refuse_head(size_bytes)
        elif len(self._unanswered) >= MAX_PIPELINED_REQUESTS:
            self.transport.abort()
        if self.transport.is_closing():
            return
        self._in_head = False
        super().on_headers_complete()
        self._unanswered.append(self.cycle)

    def on_body(self, body: bytes) -> None:
        self._framing_bytes = 0
        if not self._in_head:  # else the head was refused
            super().on_body(body)

    def on_message_complete(self) -> None:
        self._framing_bytes = 0
        if not self._in_head:
            super().on_message_complete()

    def on_response_complete(self) -> None:
        if self._unanswered:
            self._unanswered.popleft()
        self._idle_checks = 0
        super().on_response_complete()

    def shutdown(self) -> None:
        self._link.closing = True
        super().shutdown()

    def resume_writing(self) -> None:
        self._unsent_bytes = 0  # the client has read, though the buffer may soon be as full
        super().resume_writing()

    def _check_later(self) -> None:
        self._timer = self.loop.call_later(self._timeout_s / _CHECKS_PER_TIMEOUT, self._check)

    def _check(self) -> None:
        self._check_later()
        before, self._unsent_bytes = self._unsent_bytes, self.transport.get_write_buffer_size()
        self._stalled_checks = self._stalled_checks + 1 if 0 < before <= self._unsent_bytes else 0
        self._idle_checks = 0 if self._unanswered else self._idle_checks + 1
        if self._stalled_checks >= _CHECKS_PER_TIMEOUT:
            self.transport.abort()  # closing would wait for the client to read
        elif self._idle_checks > _CHECKS_PER_TIMEOUT and self._in_head:
            self._refuse(408, f"the request's headers must arrive within {self._timeout_s:g} s")
        elif self._idle_checks > _CHECKS_PER_TIMEOUT:
            self.transport.close()  # it sends blank lines, or a body that has been refused

    def _refuse_head(self, size_bytes: int) -> None:
        limit = f"at most {MAX_HEAD_BYTES} bytes, got at least {size_bytes}"
        self._refuse(431, f"the URL and headers may be {limit}")

    def _refuse(self, status: int, message: str) -> None:
        if self._unanswered:
            self.transport.abort()  # a reply here would be taken for an earlier request's
        elif not self.transport.is_closing():
            error = HttpError(status, message, headers={"Connection": "close"})
            path = self.url.partition(b"?")[0].decode("latin-1")
            reply = error_response(error, {"path": path, "headers": self.headers})
            lines = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}".encode()]
            lines += [name + b": " + value for name, value in reply.raw_headers]
            self.transport.write(b"\r\n".join([*lines, b"", reply.body]))
            self.transport.close()
