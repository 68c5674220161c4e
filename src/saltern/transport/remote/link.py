"""One event loop's channel to a remote engine. It finds out when that engine is lost.

A closed connection ends its calls at once. A server that hangs leaves the connection open, so its
health is asked for whenever a stream is silent.
"""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import suppress
from copy import copy
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from saltern.contracts.client import Health
from saltern.contracts.errors import (
    EngineError,
    EngineLost,
    InvalidRequest,
    Overloaded,
    SalternError,
)
from saltern.contracts.openengine import schema
from saltern.transport.remote.target import Target

POLL_S = 1.0
ANSWER_S = 3.0  # for a call that does not stream
SILENCE_S = 5.0
"""A stream is lost once it has been silent this long, and its server unhealthy all the while.

With the two times above, that is known within 10 s. A stream that flows is left to finish, even on
a server that is draining.
"""

Headers = tuple[tuple[str, str], ...]

_OPTIONS = (
    ("grpc.enable_http_proxy", 0),
    ("grpc.service_config_disable_resolution", 1),
    ("grpc.enable_retries", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_receive_message_length", 2**30),  # a snapshot of a large cache
    # A fixed window: what a caller does not read stays with the server, which bounds it.
    ("grpc.http2.bdp_probe", 0),
    # These drop a connection whose other end has vanished, so that a new one is dialled.
    ("grpc.keepalive_time_ms", 5000),
    ("grpc.keepalive_timeout_ms", 5000),
    ("grpc.http2.ping_timeout_ms", 5000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.min_reconnect_backoff_ms", 3000),  # despite its name, the time that dialling may take
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
)
_CODE = grpc.StatusCode
_REFUSALS = (
    _CODE.INVALID_ARGUMENT,
    _CODE.FAILED_PRECONDITION,
    _CODE.OUT_OF_RANGE,
    _CODE.UNIMPLEMENTED,
    _CODE.NOT_FOUND,
)


class Link:
    def __init__(self, target: Target) -> None:
        self._name = target.authority
        self._headers: Headers = (("authorization", f"Bearer {target.key}"),) if target.key else ()
        uri = f"dns:///{target.authority}"  # or a host named "unix" would mean a socket file
        if target.tls:
            credentials = grpc.ssl_channel_credentials(target.roots)
            self._channel = grpc.aio.secure_channel(uri, credentials, _OPTIONS)
        else:
            self._channel = grpc.aio.insecure_channel(uri, _OPTIONS)
        self._silent_since_s: dict[Any, float | None] = {}  # by open call; None unless it is read
        self._ended: dict[Any, EngineError] = {}  # why we cancelled these calls
        self._watcher: asyncio.Task[None] | None = None

    async def ask(self, name: str, message: schema.Message) -> schema.Message:
        method = schema.METHODS[name]
        call: Any = self._channel.unary_unary(method.path)(
            message.SerializeToString(), timeout=ANSWER_S, metadata=self._headers
        )
        self._silent_since_s[call] = None
        try:
            return parse(method.response, await call)
        except (grpc.aio.AioRpcError, asyncio.CancelledError) as error:
            raise self._explain(call, error) from None
        finally:
            self._forget(call)

    async def stream(
        self, name: str, request: bytes, headers: Headers = ()
    ) -> AsyncGenerator[bytes, None]:
        """The serialized answers. Closing cancels the call."""
        start: Any = self._channel.unary_stream(schema.METHODS[name].path)
        call = start(request, metadata=self._headers + headers)
        if self._watcher is None or self._watcher.done():
            self._watcher = asyncio.create_task(self._watch())
        try:
            while True:
                self._silent_since_s[call] = time.monotonic()
                try:
                    data = await call.read()
                except (grpc.aio.AioRpcError, asyncio.CancelledError) as error:
                    raise self._explain(call, error) from None
                if data is grpc.aio.EOF:
                    return
                self._silent_since_s[call] = None
                yield data
        finally:
            self._forget(call)

    async def health(self) -> Health:
        try:
            answer = await self.ask("Health", schema.HealthRequest())
        except SalternError as error:
            return Health(False, str(error))
        if answer.state in (schema.HealthState.READY, schema.HealthState.DEGRADED):
            return Health(True)
        failed = (check for check in answer.checks if check.state != schema.HealthState.READY)
        detail = " ".join(dict.fromkeys(check.message for check in failed))[:500].strip()
        return Health(False, detail or f"The engine at {self._name} is not ready.")

    def end_calls(self, error: EngineError) -> None:
        """Only its loop may call this, unless that loop is closed."""
        for call in list(self._silent_since_s):
            self._end(call, error)
        if self._watcher is not None:
            with suppress(RuntimeError):  # the loop is closed
                self._watcher.cancel()

    async def aclose(self, error: EngineError) -> None:
        self.end_calls(error)
        await self._channel.close()

    async def _watch(self) -> None:
        well_s = time.monotonic()  # when there was last no reason for doubt
        while self._silent_since_s:
            await asyncio.sleep(POLL_S)
            if not self._silent(POLL_S) or (health := await self.health()).ok:
                well_s = time.monotonic()
            elif time.monotonic() - well_s >= SILENCE_S:
                error = EngineLost(f"The engine has stopped answering. {health.detail}")
                for call in self._silent(SILENCE_S):
                    self._end(call, error)

    def _silent(self, for_s: float) -> list[Any]:
        latest_s = time.monotonic() - for_s
        calls = self._silent_since_s.items()
        return [call for call, since_s in calls if since_s is not None and since_s <= latest_s]

    def _end(self, call: Any, error: EngineError) -> None:
        self._ended[call] = error
        with suppress(RuntimeError):  # the loop is closed
            call.cancel()

    def _forget(self, call: Any) -> None:
        self._silent_since_s.pop(call, None)
        self._ended.pop(call, None)
        with suppress(RuntimeError):  # the loop is closed
            call.cancel()

    def _explain(self, call: Any, error: BaseException) -> BaseException:
        task = asyncio.current_task()
        if isinstance(error, asyncio.CancelledError) and task is not None and task.cancelling():
            return error
        if call in self._ended:
            return copy(self._ended[call])  # each gets a traceback of its own
        if not isinstance(error, grpc.aio.AioRpcError):
            return EngineLost(f"The call to the engine at {self._name} was cancelled.")
        code, detail = error.code(), (error.details() or "")[:1000]
        if code in _REFUSALS:
            return InvalidRequest(detail or f"The engine refused the request ({code.name}).")
        if code is _CODE.RESOURCE_EXHAUSTED:
            return Overloaded(detail or "The engine is overloaded.")
        if code in (_CODE.UNAUTHENTICATED, _CODE.PERMISSION_DENIED):
            return EngineError(f"The engine at {self._name} needs its admin key. {detail}")
        return EngineLost(f"The engine at {self._name} does not answer ({code.name}): {detail}")


def parse(kind: Any, data: bytes) -> schema.Message:
    try:
        return kind.FromString(data)
    except DecodeError as error:
        raise EngineError(f"The engine's answer is malformed: {error}.") from None
