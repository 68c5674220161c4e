"""Shares the event loop, so that neither a crowd nor one huge request holds up /health.

The loop runs everything that is ready before it looks at its sockets again. A thousand requests
that arrive together would all be parsed and tokenized ahead of the probe that came just after.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TypeVar

from starlette.types import ASGIApp, Receive, Scope, Send

T = TypeVar("T")

_SMALL_BYTES = 8 * 1024  # up to here, the work costs less than handing it to a thread
_LARGE_BYTES = 1024 * 1024
_MOST_GATHERED = 2048  # beyond this many in line, work goes on whatever arrives

VALUE_BYTES = 48
"""What a token id or other parsed value takes in memory, with the lists that point to it."""


@dataclass(slots=True)
class _Line:
    holder: asyncio.Task[object] | None = None
    waiting: deque[asyncio.Future[None]] = field(default_factory=deque)
    grew: bool = False  # since the last pass


class Pacer:
    """Lets requests work one per pass of the loop, and moves the long work to threads."""

    def __init__(self) -> None:
        self._lines: dict[asyncio.AbstractEventLoop, _Line] = {}  # only while a turn is taken
        # One thread each, since more would only compete with the loop for the GIL. They are apart
        # so that an ordinary prompt never waits for a huge one.
        self._medium = ThreadPoolExecutor(1, "saltern-medium")
        self._large = ThreadPoolExecutor(1, "saltern-large")

    async def turn(self) -> None:
        """Wait in line. The turn lasts until the caller next gives way to the loop."""
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        line = self._lines.get(loop)
        if line is None:
            line = self._lines[loop] = _Line()
            loop.call_soon(self._advance, loop)
        elif task is not line.holder:
            line.grew = True
            line.waiting.append(waiter := loop.create_future())
            await waiter
        line.holder = task

    async def run(self, size_bytes: int, work: Callable[[], T]) -> T:
        """Do `work`, whose cost grows with `size_bytes`, where it delays others least."""
        if size_bytes <= _SMALL_BYTES:
            await self.turn()
            return work()
        thread = self._medium if size_bytes <= _LARGE_BYTES else self._large
        return await asyncio.get_running_loop().run_in_executor(thread, work)

    def _advance(self, loop: asyncio.AbstractEventLoop) -> None:
        line = self._lines[loop]
        line.holder = None
        while line.waiting and line.waiting[0].cancelled():
            line.waiting.popleft()
        if not line.waiting:
            del self._lines[loop]
            return
        # uvloop accepts one connection per pass. While they keep coming, passes must stay short,
        # or a probe would sit in the listener's backlog for as long as the whole crowd takes.
        if not line.grew or len(line.waiting) > _MOST_GATHERED:
            line.waiting.popleft().set_result(None)
        line.grew = False
        loop.call_soon(self._advance, loop)


class Paced:
    """Middleware: a POST waits for its turn even before it is routed."""

    def __init__(self, app: ASGIApp, pacer: Pacer) -> None:
        self._app = app
        self._pacer = pacer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") == "POST":
            await self._pacer.turn()
        await self._app(scope, receive, send)
