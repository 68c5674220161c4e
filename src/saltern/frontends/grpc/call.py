"""One call: who makes it, its messages, and its line in the log."""

import asyncio
import logging
import re
import time
import urllib.parse
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from grpc import StatusCode

from saltern.contracts.errors import InvalidRequest, Overloaded, SalternError
from saltern.contracts.openengine import schema
from saltern.frontends.callers.keys import Caller
from saltern.frontends.callers.loopback import is_loopback
from saltern.frontends.context import ServerContext
from saltern.frontends.grpc.errors import Refusal, sendable, status_of
from saltern.frontends.grpc.uploads import Uploads
from saltern.frontends.log_lines import Fields, log_fault, log_line

MAX_CONTROL_BYTES = 64 * 1024  # of any request but Generate's

_TRACEPARENT = re.compile(r"[0-9a-f]{2}-([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}")


class CallerLeft(Exception):
    """Nothing more can be sent."""


class Call:
    """Every method is served as a two-way stream, which on the wire is no different.

    So a key is checked before any of a request is read, and a slow request has a deadline.
    """

    def __init__(self, path: str, rpc: Any, timeout_s: float, uploads: Uploads) -> None:
        self.uploads = uploads
        self._path = path
        self._rpc = rpc
        self._timeout_s = timeout_s
        self.headers: list[tuple[str, str]] = [
            (name, value) for name, value in rpc.invocation_metadata() if isinstance(value, str)
        ]
        self.caller = Caller()
        self.operator = False
        self.fields: Fields = {}  # for the log, which never holds a prompt or a key
        if traced := _TRACEPARENT.match(self.header("traceparent")):
            self.fields["trace_id"] = traced[1]

    def header(self, name: str) -> str:
        return next((value for each, value in self.headers if each == name), "")

    @property
    def tenant_name(self) -> str | None:
        return None if self.caller.tenant is None else self.caller.tenant.name

    def require_key(self, context: ServerContext) -> None:
        self._identify(context)
        if context.keyring.key_needed and not self.caller.known:
            raise _unauthenticated("API key")

    def require_operator(self, context: ServerContext) -> None:
        self._identify(context)
        if self.operator:
            return
        if context.keyring.empty:
            message = "this call needs --admin-key on a server that others can reach"
        elif self.caller.known:
            message = "this call needs the admin key (--admin-key), not an API key"
        else:
            raise _unauthenticated("admin key (--admin-key)")
        raise Refusal(StatusCode.PERMISSION_DENIED, message)

    async def receive(self) -> bytes | None:
        """The next message, or None after the last."""
        async with self._patience("sent no whole request"), self.uploads.arriving(self.tenant_name):
            data = await self._rpc.read()
        return None if data is grpc.aio.EOF else bytes(data)

    async def request(self) -> bytes:
        if (data := await self.receive()) is None:
            raise InvalidRequest("the call has no request message")
        return data

    async def read(self, kind: Any) -> schema.Message:
        return parse_small(kind, await self.request())

    async def accept(self) -> None:
        """Send the headers. A caller that waits for them learns that it will not be refused."""
        await self._rpc.send_initial_metadata(())

    async def send(self, data: bytes) -> None:
        async with self._patience("read nothing"):
            await self._rpc.write(data)

    async def reply(self, message: schema.Message) -> None:
        await self.send(message.SerializeToString())

    async def run(self, answer: Callable[["Call"], Awaitable[None]], level: int) -> None:
        started, status = time.monotonic(), StatusCode.CANCELLED
        try:
            await answer(self)
            status = StatusCode.OK
        except SalternError as error:
            status = self._fail(error)
        except (CallerLeft, grpc.aio.BaseError):
            self._rpc.set_code(status)
        except Exception as error:
            status = self._fail(Refusal(StatusCode.INTERNAL, str(self.fault(error))))
        finally:
            peer = urllib.parse.unquote(self._rpc.peer() or "").partition(":")[2]
            self.fields["client"] = peer.rpartition(":")[0].strip("[]")
            level = level if status is StatusCode.OK else max(level, logging.INFO)
            duration_s = time.monotonic() - started
            log_line(level, "gRPC", self._path, status.name, duration_s, self.fields)

    def fault(self, error: Exception) -> SalternError:
        """Log a fault of ours, and return what its caller may know."""
        log_fault(error, str(self.fields.get("request_id", self._path)))
        return SalternError("the server failed; its log has the cause")

    def _fail(self, error: SalternError) -> StatusCode:
        status = status_of(error)
        self._rpc.set_code(status)
        self._rpc.set_details(sendable(error))
        if isinstance(error, Overloaded):
            pause = ("grpc-retry-pushback-ms", str(error.retry_after_s * 1000))
            self._rpc.set_trailing_metadata((pause,))
        return status

    def _identify(self, context: ServerContext) -> None:
        scheme, _, token = self.header("authorization").partition(" ")
        offers = (token if scheme.lower() == "bearer" else "", self.header("x-api-key"))
        keyring = context.keyring
        self.caller = keyring.identify(each.strip().encode(errors="replace") for each in offers)
        self.operator = is_loopback(context.host) if keyring.empty else self.caller.admin
        if self.tenant_name is not None:
            self.fields["tenant"] = self.tenant_name

    @asynccontextmanager
    async def _patience(self, fault: str) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self._timeout_s):
                yield
        except TimeoutError:
            with suppress(grpc.aio.BaseError):
                self._rpc.set_details(f"the client {fault} for {self._timeout_s:g} s")
            raise CallerLeft from None
        except grpc.aio.BaseError:
            raise CallerLeft from None


def parse(kind: Any, data: bytes) -> schema.Message:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise InvalidRequest(f"the message is not a valid {kind.DESCRIPTOR.name}") from None


def parse_small(kind: Any, data: bytes) -> schema.Message:
    if len(data) > MAX_CONTROL_BYTES:
        limit = f"at most {MAX_CONTROL_BYTES} bytes, got {len(data)}"
        raise InvalidRequest(f"a {kind.DESCRIPTOR.name} may have {limit}")
    return parse(kind, data)


def _unauthenticated(kind: str) -> Refusal:
    message = f"missing or wrong {kind}: send 'authorization: Bearer KEY' or 'x-api-key: KEY'"
    return Refusal(StatusCode.UNAUTHENTICATED, message)
