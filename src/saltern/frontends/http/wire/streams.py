"""Ties work to its client: when the client leaves, the work is cancelled."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, TypeVar

from fastapi import Response
from starlette.types import Receive, Scope, Send

from saltern.contracts.errors import SalternError
from saltern.frontends.http.wire.errors import HttpError, error_body, error_response, forget_frames
from saltern.frontends.http.wire.replies import DONE, KEEP_ALIVE, event
from saltern.frontends.http.wire.request_log import note
from saltern.frontends.tasks import running

T = TypeVar("T")
Events = AsyncGenerator[bytes, None]

_MOST_PENDING_BYTES = 1024 * 1024


@dataclass(frozen=True, slots=True, kw_only=True)
class Framing:
    """What a stream says besides its own events."""

    failure: Callable[[SalternError], bytes]  # once the status has been sent
    keep_alive: Callable[[], bytes] = lambda: KEEP_ALIVE
    ending: bytes = b""


UNTIL_DONE = Framing(failure=lambda error: event(error_body(error)), ending=DONE)


class ClientLeft(HttpError):
    """Nobody reads this reply, but middleware expects every request to get one."""

    def __init__(self) -> None:
        super().__init__(499, "the client closed the connection")


async def while_connected(receive: Receive, work: Coroutine[Any, Any, T]) -> T:
    """Await `work`, or cancel it and raise `ClientLeft`. The body must have been read."""

    async def watch() -> Any:
        while (await receive())["type"] != "http.disconnect":
            pass

    async with running([watch(), work]) as (watcher, worker):
        await asyncio.wait([watcher, worker], return_when=asyncio.FIRST_COMPLETED)
        if not worker.done():
            raise ClientLeft
        return worker.result()


async def interleave(
    sources: Sequence[Events],
    *,
    keep_alive_s: float,
    ping: Callable[[], bytes] = UNTIL_DONE.keep_alive,
) -> Events:
    """Merge event streams. Events that are ready together are joined, to share one write.

    After the first item, no silence lasts over `keep_alive_s`. Sources wait for a slow reader.
    """
    pending = bytearray()
    failures: list[Exception] = []
    changed, taken = asyncio.Event(), asyncio.Event()
    open_sources, begun, silent = len(sources), False, True

    async def pump(source: Events) -> None:
        nonlocal open_sources, begun
        try:
            async with aclosing(source):
                async for data in source:
                    if data or not begun:  # else a held-back token would count as no silence
                        changed.set()
                    begun = True
                    pending.extend(data)
                    while len(pending) > _MOST_PENDING_BYTES:
                        taken.clear()
                        await taken.wait()
        except Exception as error:
            failures.append(error)
        open_sources -= 1
        changed.set()

    async def keep_alive() -> None:  # cheaper than a timeout around every wait
        nonlocal silent
        while True:
            silent = True
            await asyncio.sleep(keep_alive_s / 2)
            if begun and silent and not pending:
                pending.extend(ping())
                changed.set()

    async with running([*map(pump, sources), keep_alive()]):
        while pending or (open_sources and not failures):
            await changed.wait()
            changed.clear()
            if pending or (begun and not failures):
                joined, silent = bytes(pending), False
                pending.clear()
                taken.set()
                yield joined
    if failures:
        raise failures[0]


class EventStream(Response):
    """Server-sent events. The status waits for the first item, which may be empty.

    A failure before that is an HTTP error.
    """

    media_type = "text/event-stream"

    def __init__(self, events: Events, framing: Framing = UNTIL_DONE) -> None:
        self._events = events
        self._framing = framing
        self._started = False
        self.status_code = 200
        self.background = None
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await while_connected(receive, self._send_events(send))
            ending = self._framing.ending
        except SalternError as error:
            ending = self._framing.failure(forget_frames(error)) + self._framing.ending
            if self._started:
                note(scope, ending="client_left" if isinstance(error, ClientLeft) else "error")
            else:
                await error_response(error, scope)(scope, receive, send)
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
                if data:
                    await send({"type": "http.response.body", "body": data, "more_body": True})
