"""Shares the event loop, so that neither a crowd nor one huge request holds up /health.

The loop runs everything that is ready before it looks at its sockets again. A thousand requests
that arrive together would all be parsed and tokenized ahead of the probe that came just after.
So all but probes wait in a line, of which each pass of the loop serves one.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TypeVar
from weakref import WeakValueDictionary

from starlette.types import ASGIApp, Receive, Scope, Send

T = TypeVar("T")

PROBES = ("/health", "/health_generate", "/load", "/metrics", "/nodes/status")

VALUE_BYTES = 48
"""What a token id or other parsed value takes in memory, with the lists that point to it."""

_SMALL_BYTES = 8 * 1024  # up to here, the work costs less than handing it to a thread
_LARGE_BYTES = 1024 * 1024
_PLACES = 2  # of one tenant in a thread's queue: with one, the thread would idle between jobs
_MOST_SKIPPED = 2048  # passes, so that endless arrivals cannot stop all work


@dataclass(slots=True)
class _Line:
    waiting: deque[Callable[[], None]] = field(default_factory=deque)
    holder: asyncio.Task[object] | None = None
    arrived: bool = False  # since the last pass
    skipped: int = 0  # passes in a row with an arrival


# A line belongs to a loop, whatever servers run on it, and exists only while a turn is taken.
_lines: dict[asyncio.AbstractEventLoop, _Line] = {}


def in_turn(loop: asyncio.AbstractEventLoop, work: Callable[[], None]) -> None:
    """Call `work` now if this pass is still free, and else after those who came first."""
    if (line := _lines.get(loop)) is None:
        _lines[loop] = _Line()
        loop.call_soon(_advance, loop)
        work()
    else:
        line.waiting.append(work)
        line.arrived = True


def note_arrival(loop: asyncio.AbstractEventLoop) -> None:
    """uvloop accepts one connection per pass. While they keep coming, passes must stay short.

    Otherwise a probe would sit in the listener's backlog for as long as the whole crowd takes.
    """
    if line := _lines.get(loop):
        line.arrived = True


async def turn() -> None:
    """Wait in line. The turn lasts until the caller next gives way to the loop."""
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    if (line := _lines.get(loop)) and line.holder is task:
        return
    granted = asyncio.Event()
    in_turn(loop, granted.set)
    await granted.wait()
    if line := _lines.get(loop):
        line.holder = task


def _advance(loop: asyncio.AbstractEventLoop) -> None:
    line = _lines[loop]
    if not line.waiting:
        del _lines[loop]
        return
    try:
        arrived, line.arrived, line.holder = line.arrived, False, None
        line.skipped = line.skipped + 1 if arrived else 0
        if not arrived or line.skipped > _MOST_SKIPPED:
            line.waiting.popleft()()
    finally:
        loop.call_soon(_advance, loop)


class Paced:
    """Middleware: a request waits for its turn even before it is routed."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"] not in PROBES:
            await turn()
        await self._app(scope, receive, send)


class Workers:
    """The threads of one server, at which tenants take turns."""

    def __init__(self) -> None:
        # One thread each, since more would only compete with the loop for the GIL. They are apart
        # so that an ordinary prompt never waits for a huge one.
        self._medium = ThreadPoolExecutor(1, "saltern-medium")
        self._large = ThreadPoolExecutor(1, "saltern-large")
        self._places: WeakValueDictionary[object, asyncio.Semaphore] = WeakValueDictionary()

    async def run(self, tenant: str | None, size_bytes: int, work: Callable[[], T]) -> T:
        loop = asyncio.get_running_loop()
        thread = self._medium if size_bytes <= _LARGE_BYTES else self._large
        places = self._places.setdefault((loop, thread, tenant), asyncio.Semaphore(_PLACES))
        async with places:
            return await loop.run_in_executor(thread, work)


@dataclass(frozen=True, slots=True)
class TenantWorkers:
    """Does one tenant's work whose cost grows with a size, where it delays others least."""

    workers: Workers
    tenant: str | None

    async def run(self, size_bytes: int, work: Callable[[], T]) -> T:
        if size_bytes <= _SMALL_BYTES:
            await turn()
            return work()
        return await self.workers.run(self.tenant, size_bytes, work)
