"""An EngineClient for an engine that another process of this machine serves."""

import asyncio
import os
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from saltern.contracts.client import EngineInfo, Health, Load
from saltern.contracts.encoding import Encoded, EncodeRequest, only_rows
from saltern.contracts.errors import SHUT_DOWN, EngineLost
from saltern.contracts.host import Work
from saltern.contracts.operating.control import Answer, Command
from saltern.contracts.request import Delta, Request
from saltern.contracts.state.board import Board
from saltern.contracts.state.monitor import Processes, Statistics
from saltern.transport.unix.connection import Connection


class SocketEngine:
    """Usable from any event loop, and from several at once. It monitors and controls too.

    A request waits while the engine loads or restarts, and raises EngineLost if the engine goes
    after that. Each loop has a connection for as long as it has requests, so a loop that ends
    leaves nothing open. Every other answer comes from the board, without troubling the engine.
    """

    def __init__(self, path: Path, board: Board) -> None:
        self._path = path
        self._board = board
        self.standing, self.holds = board.standing, board.holds
        self._pid = os.getpid()
        self._connections: dict[asyncio.AbstractEventLoop, Connection] = {}
        self._fingerprint: str | None = None  # of the first engine
        self._closed: str | None = None  # why

    def generate(self, request: Request) -> AsyncGenerator[Delta, None]:
        return self._answer(request)

    def encode(self, request: EncodeRequest) -> AsyncGenerator[Encoded, None]:
        return only_rows(self._answer(request))

    async def _answer(self, request: Work) -> AsyncGenerator[Any, None]:
        async with (
            self._connected() as connection,
            aclosing(connection.answer(request)) as deltas,
        ):
            async for delta in deltas:
                yield delta

    async def call(self, command: Command[Answer]) -> Answer:
        async with self._connected() as connection:
            return await connection.call(command)

    async def health(self) -> Health:
        reason = self._why_stopped()
        return Health(False, reason) if reason else self._board.health()

    async def load(self) -> Load:
        self._drop_closed_loops()
        return self._board.load()

    def statistics(self) -> Statistics:
        return self._board.statistics()

    def processes(self) -> Processes:
        return self._board.processes()

    def close(self, reason: str = SHUT_DOWN) -> None:
        """Fail the open requests and all later ones. Any thread may call it."""
        self._closed = self._closed or reason
        if os.getpid() != self._pid:
            return  # the loops and their sockets are the parent's
        for loop, connection in self._connections.copy().items():
            with suppress(RuntimeError):  # the loop is closed
                loop.call_soon_threadsafe(connection.close, EngineLost(self._closed))
        self._drop_closed_loops()

    @asynccontextmanager
    async def _connected(self) -> AsyncIterator[Connection]:
        self._check_running()
        self._drop_closed_loops()
        loop = asyncio.get_running_loop()
        connection = self._connections.get(loop)
        if connection is None or connection.error is not None:
            self._connections[loop] = connection = Connection(self._path, self._why_stopped)
        connection.users += 1
        try:
            self._check_fingerprint(await connection.greeting())
            yield connection
        finally:
            connection.users -= 1
            if not connection.users:
                if self._connections.get(loop) is connection:
                    self._connections.pop(loop, None)
                connection.close(EngineLost("The connection has no more users."))

    def _check_fingerprint(self, info: EngineInfo) -> None:
        self._fingerprint = self._fingerprint or info.fingerprint
        # After an update, it is the engine that keeps each request to its own weights.
        if info.fingerprint != self._fingerprint and not self.standing.edition:
            self.close(
                f"The engine came back with other weights or arithmetic ({info.fingerprint}, "
                f"not {self._fingerprint}), so its answers would differ. Start the server again."
            )
            self._check_running()

    def _check_running(self) -> None:
        if reason := self._why_stopped():
            raise EngineLost(reason) from None

    def _why_stopped(self) -> str | None:
        """Why no engine will answer again, if that is so."""
        if os.getpid() != self._pid:
            return "The engine belongs to the process that this one was forked from. Load it here."
        if self._closed:
            return self._closed
        if (facts := self._board.processes()).phase == "fatal":
            return facts.detail or "The engine has failed."
        return None if self._path.parent.exists() else "The engine's supervisor has exited."

    def _drop_closed_loops(self) -> None:
        """A loop that was closed with requests open could not abort them."""
        for loop in self._connections.copy():
            if loop.is_closed() and (connection := self._connections.pop(loop, None)):
                connection.close(EngineLost("The event loop has been closed."))
