"""Ties work to its client: when the client leaves, the work is cancelled."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine, Iterable, Sequence
from contextlib import aclosing, asynccontextmanager
from typing import Any, TypeVar

from fastapi import Response
from starlette.types import Receive, Scope, Send

from saltern.contracts.errors import SalternError
from saltern.frontends.http.errors import HttpError, error_body, error_response
from saltern.frontends.http.replies import DONE, event

T = TypeVar("T")
Events = AsyncGenerator[bytes, None]


class ClientLeft(HttpError):
    """Nobody reads this reply, but middleware expects every request to get one."""

    def __init__(self) -> None:
        super().__init__(499, "the client closed the connection")


async def while_connected(receive: Receive, work: Coroutine[Any, Any, T]) -> T:
    """Await `work`, or cancel it and raise `ClientLeft`. The body must have been read."""

    async def watch() -> Any:
        while (await receive())["type"] != "http.disconnect":
            pass

    async with _running([watch(), work]) as (watcher, worker):
        await asyncio.wait([watcher, worker], return_when=asyncio.FIRST_COMPLETED)
        if not worker.done():
            raise ClientLeft
        return worker.result()


async def all_of(work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """The results in order. The first failure cancels the rest."""
    async with _running(work) as tasks:
        return await asyncio.gather(*tasks)


async def interleave(sources: Sequence[Events]) -> Events:
    """Merge event streams. Events that are ready together are joined, to share one write."""
    pending: list[bytes] = []
    failures: list[Exception] = []
    changed = asyncio.Event()
    open_sources = len(sources)

    async def pump(source: Events) -> None:
        nonlocal open_sources
        try:
            async with aclosing(source):
                async for data in source:
                    pending.append(data)
                    changed.set()
        except Exception as error:
            failures.append(error)
        open_sources -= 1
        changed.set()

    async with _running(map(pump, sources)):
        while pending or (open_sources and not failures):
            await changed.wait()
            changed.clear()
            if pending:
                joined = b"".join(pending)
                pending.clear()
                yield joined
    if failures:
        raise failures[0]


class EventStream(Response):
    """Server-sent events. The status waits for the first, so an early failure is an HTTP error."""

    media_type = "text/event-stream"

    def __init__(self, events: Events) -> None:
        self._events = events
        self._started = False
        self.status_code = 200
        self.background = None
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await while_connected(receive, self._send_events(send))
            ending = DONE
        except SalternError as error:
            ending = event(error_body(error)) + DONE
            if not self._started:
                await error_response(error)(scope, receive, send)
        if self._started:
            await send({"type": "http.response.body", "body": ending})
        if self.background is not None:
            await self.background()

    async def _send_events(self, send: Send) -> None:
        async with aclosing(self._events):
            async for data in self._events:
                if not self._started:
                    self._started = True
                    start = {"status": self.status_code, "headers": self.raw_headers}
                    await send({"type": "http.response.start", **start})
                await send({"type": "http.response.body", "body": data, "more_body": True})


@asynccontextmanager
async def _running(work: Iterable[Coroutine[Any, Any, T]]) -> AsyncIterator[list[asyncio.Task[T]]]:
    """Tasks that end with the block. Unlike a TaskGroup's, their errors are not wrapped."""
    tasks = [asyncio.create_task(coroutine) for coroutine in work]
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
