"""Holds each tenant to its `max_requests` over the whole fleet. An engine sees only its share."""

import asyncio
import threading
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from saltern.contracts.errors import Overloaded
from saltern.contracts.request import Request
from saltern.contracts.state.board import Board

MAX_WAITING = 1024  # for each tenant


@dataclass(slots=True)
class _Line:
    limit: int | None = None
    running: int = 0
    waiting: dict[Future[None], int] = field(default_factory=dict)  # to priorities, oldest first


class Turns:
    """Any event loop may use it."""

    def __init__(self, board: Board) -> None:
        self._board = board
        self._lines: dict[str, _Line] = {}
        self._lock = threading.RLock()

    @property
    def waiting(self) -> int:
        with self._lock:
            return sum(len(line.waiting) for line in self._lines.values())

    @asynccontextmanager
    async def turn(self, request: Request) -> AsyncIterator[None]:
        """Raises Overloaded."""
        if request.tenant is None:
            yield
            return
        name, turn = request.tenant.name, Future[None]()
        turn.set_running_or_notify_cancel()  # so only `_advance` settles it
        with self._lock:
            line = self._lines.setdefault(name, _Line())
            line.limit = request.tenant.max_requests
            if len(line.waiting) >= MAX_WAITING and not (request.admitted or request.resume):
                raise Overloaded(f"{MAX_WAITING} requests of this tenant are waiting already.")
            line.waiting[turn] = request.priority
            self._advance(name, line)
        try:
            if not turn.done():
                await asyncio.wrap_future(turn)
            yield
        finally:
            with self._lock:
                if line.waiting.pop(turn, None) is None:
                    line.running -= 1
                self._advance(name, line)

    def _advance(self, name: str, line: _Line) -> None:
        while line.waiting and (line.limit is None or line.running < line.limit):
            turn = min(line.waiting, key=line.waiting.__getitem__)
            del line.waiting[turn]
            line.running += 1
            turn.set_result(None)
        self._board.tenants.set(name, "running_requests", line.running)
        self._board.tenants.set(name, "open_requests", line.running + len(line.waiting))
        if not line.running and not line.waiting:
            del self._lines[name]
