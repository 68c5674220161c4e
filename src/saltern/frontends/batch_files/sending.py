"""Keeps the engine full with a batch's requests, which go through the server's own routes."""

import asyncio
from typing import Any

import msgspec
from starlette.types import ASGIApp, Message

from saltern.contracts.errors import EngineError
from saltern.frontends.batch_files.index import Entry, Index
from saltern.frontends.batch_files.results import Response, Results
from saltern.frontends.http import ServerContext, create_app
from saltern.frontends.served import ServedModel
from saltern.frontends.tasks import all_of

_MOST_OPEN_BYTES = 32 * 1024 * 1024  # of bodies; a larger one runs alone
_CHUNK_BYTES = 256 * 1024
_TRIES = 3
_PAUSE_S = 0.5


class Sender:
    def __init__(self, model: ServedModel, index: Index, results: Results) -> None:
        self._model, self._index, self._results = model, index, results
        self._app = create_app(ServerContext(model=model))
        self._entries = index.calls_left()
        self._taking = asyncio.Lock()  # so that requests start in their order
        self._ended = asyncio.Event()  # a request has
        self._open_bytes = 0
        self._in_app = 0

    async def run(self) -> None:
        """Record every request's reply. If it is cancelled or fails, the open ones are aborted."""
        # One in each slot, and one that waits for it.
        await all_of(self._work() for _ in range(2 * self._model.info.max_num_seqs))

    async def _work(self) -> None:
        while taken := await self._take():
            entry, body = taken
            self._results.record(entry, await self._answer(entry.route, body))
            self._open_bytes -= len(body)
            del taken, body  # or each worker might keep a large one while it waits
            self._ended.set()
            self._ended = asyncio.Event()

    async def _take(self) -> tuple[Entry, bytes] | None:
        async with self._taking:
            if (entry := next(self._entries, None)) is None:
                return None
            body = self._index.body(entry)
            while self._open_bytes and self._open_bytes + len(body) > _MOST_OPEN_BYTES:
                await self._ended.wait()
            self._open_bytes += len(body)
            return entry, body

    async def _answer(self, route: str, body: bytes) -> Response:
        """A final reply, or the last of several failures. The engine client outlasts restarts."""
        tries = 0
        while True:
            self._in_app += 1
            response = await _post(self._app, route, body)
            self._in_app -= 1
            if response.final:
                return response
            if (facts := self._model.monitor.processes()).phase == "fatal":
                raise EngineError(facts.detail)
            if not (response.crowded_out and self._in_app):
                tries += 1
            if tries == _TRIES:
                return response
            await asyncio.sleep(_PAUSE_S)


async def _post(app: ASGIApp, route: str, body: bytes) -> Response:
    sent_bytes, start, pieces = 0, dict[str, Any](), []

    async def receive() -> Message:
        nonlocal sent_bytes
        if sent_bytes >= len(body):
            await asyncio.Event().wait()  # this client never leaves
        chunk = body[sent_bytes : sent_bytes + _CHUNK_BYTES]
        sent_bytes += len(chunk)
        return {"type": "http.request", "body": chunk, "more_body": sent_bytes < len(body)}

    async def send(message: Message) -> None:
        if message["type"] == "http.response.start":
            start.update(message)
        else:
            pieces.append(message.get("body", b""))

    scope = {
        "type": "http",
        "asgi": {"version": "3.0"},
        "http_version": "1.1",
        "method": "POST",
        "path": route,
        "query_string": b"",
        "headers": [(b"content-type", b"application/json")],
    }
    await app(scope, receive, send)
    request_id = dict(start["headers"])[b"x-request-id"].decode()
    return Response(start["status"], request_id, msgspec.Raw(b"".join(pieces)))
