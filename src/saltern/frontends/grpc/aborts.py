"""Finds a request or a KV session by its id, whichever frontend has it, and ends it.

A request's id stands for a session id on the board, which gives it a hold while it is open.
"""

import asyncio
import hashlib
import mmap
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from grpc import StatusCode

from saltern.contracts.errors import (
    InvalidRequest,
    SalternError,
    SessionInUse,
    SessionNotFound,
    SessionRefused,
)
from saltern.contracts.handoff import AbandonSession, FreeSession, KvSession
from saltern.contracts.openengine import schema
from saltern.contracts.openengine.sessions import read_session
from saltern.contracts.operating.control import Command
from saltern.contracts.operating.management import AbortRequests
from saltern.contracts.state.holds import any_tenant_key, session_key
from saltern.frontends.context import ServerContext
from saltern.frontends.grpc.call import Call
from saltern.frontends.grpc.errors import Refusal

REMEMBERED = 65536

_SIZE_BYTES = 8 * (1 + 2 * REMEMBERED)
_LET_GO_S = 2.0


class Recent:
    """The latest pairs of keys, in a ring that a server's frontends share.

    It takes no lock, since a stopped frontend could keep one. At worst an id is forgotten early.
    """

    def __init__(self, path: Path | None) -> None:
        if path is None:
            self._memory = mmap.mmap(-1, _SIZE_BYTES)
        else:
            with path.open("a+b") as file:
                os.posix_fallocate(file.fileno(), 0, _SIZE_BYTES)
                self._memory = mmap.mmap(file.fileno(), _SIZE_BYTES)
        self._words = memoryview(self._memory).cast("q")  # a count, and then the pairs

    def add(self, first: int, second: int) -> None:
        at = 1 + self._words[0] % REMEMBERED * 2
        self._words[0] += 1
        self._words[at], self._words[at + 1] = first, second

    def __contains__(self, key: int) -> bool:
        return self._memory.find(key.to_bytes(8, "little"), 8) >= 0

    def latest_after(self, first: int) -> int | None:
        at = self._memory.rfind(first.to_bytes(8, "little"), 8, _SIZE_BYTES - 8)
        return None if at < 0 else self._words[at // 8 + 1]


class Aborts:
    def __init__(self, context: ServerContext, recent: Recent) -> None:
        self._context = context
        self._model = context.model
        self._holds = context.model.monitor.holds
        self._recent = recent

    @contextmanager
    def opened(self, request_id: str, tenant: str | None) -> Iterator[int]:
        """Yield the session id by which the request is aborted. Raises SessionInUse."""
        handle = _handle("request", request_id)
        with ExitStack() as held:
            try:
                held.enter_context(self._holds.session(handle, tenant))
            except SessionInUse:
                message = f"request_id {request_id!r} belongs to a request that is still open"
                raise SessionInUse(message, param="request_id") from None
            held.callback(self._recent.add, session_key(handle, tenant), any_tenant_key(handle))
            yield handle

    @contextmanager
    def pulling(self, session: KvSession, handle: int, tenant: str | None) -> Iterator[None]:
        """Let the open request of this handle be found by its KV session too."""
        with ExitStack() as held:
            try:
                held.enter_context(self._holds.session(_handle("kv", session.token), None))
            except SessionInUse:
                raise SessionNotFound("Another request is using this KV session.") from None
            self._recent.add(_key_of(session), session_key(handle, tenant))
            yield

    def note_given(self, session: KvSession) -> None:
        self._recent.add(_key_of(session), 0)

    async def let_go(self, command: Command[Any]) -> None:
        """Free a session that nobody will use. If that fails, the session still expires."""
        with suppress(SalternError, TimeoutError):
            async with asyncio.timeout(_LET_GO_S):
                await self._model.control.call(command)

    async def abort(self, call: Call) -> None:
        message = await call.read(schema.AbortRequest)
        match message.WhichOneof("target"):
            case "request_id":
                ended = await self._abort_request(message.request_id, call)
            case "kv_session":
                ended = await self._abort_session(message.kv_session)
            case "all_requests":
                call.require_operator(self._context)
                ended = await self._end(None)
            case _:
                raise InvalidRequest("give one of request_id, kv_session and all_requests")
        status = schema.AbortStatus.ABORTED if ended else schema.AbortStatus.ALREADY_FINISHED
        await call.reply(schema.AbortResponse(status=status))

    async def _abort_request(self, request_id: str, call: Call) -> bool:
        """Each tenant has ids of its own. An operator reaches everyone's."""
        handle = _handle("request", request_id)
        keys = [session_key(handle, call.tenant_name)]
        if call.operator:
            keys.append(any_tenant_key(handle))
        for key in keys:
            if self._holds.is_held(key):
                return await self._end(key)
        if any(key in self._recent for key in keys):
            return False
        raise Refusal(StatusCode.NOT_FOUND, f"no recent request has the id {request_id[:128]!r}")

    async def _abort_session(self, reference: schema.Message) -> bool:
        role, control = self._model.info.role, self._model.control
        try:
            session = read_session(reference)
            key = _key_of(session)
            if role == "prefill" and await control.call(FreeSession(session.id)):
                return True
            if self._holds.is_held(key) and (request := self._recent.latest_after(key)):
                return await self._end(request)
            if key in self._recent:
                return False
            if role == "decode":
                await control.call(AbandonSession(session))
                return True
        except SessionRefused as error:
            raise Refusal(StatusCode.NOT_FOUND, str(error)) from None
        raise Refusal(StatusCode.NOT_FOUND, "This engine knows no such KV session.")

    async def _end(self, key: int | None) -> bool:
        await self._model.control.call(AbortRequests(time.monotonic(), key))
        return True


def _handle(kind: str, name: str) -> int:
    return int.from_bytes(hashlib.sha256(f"{kind} {name}".encode()).digest()[:8], signed=True)


def _key_of(session: KvSession) -> int:
    return session_key(_handle("kv", session.token), None)
