"""An EngineClient that steps an Engine on a thread of this process."""

from __future__ import annotations

import asyncio
import itertools
import os
from collections import defaultdict
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field, replace
from typing import Any

from saltern.contracts.backlog import Backlog
from saltern.contracts.client import Health, Load
from saltern.contracts.encoding import Encoded, EncodeRequest, only_rows
from saltern.contracts.errors import SHUT_DOWN, EngineLost, ReaderTooSlow, SalternError
from saltern.contracts.host import News, Work, awaits_verdict
from saltern.contracts.operating.control import Answer, Command
from saltern.contracts.request import ACCEPTED, Delta, Request
from saltern.contracts.state.monitor import Processes, Statistics
from saltern.engine.operating.editions import Editions
from saltern.engine.stepped import Stepped
from saltern.engine.thread import EngineThread

_Item = Delta | Encoded | SalternError


@dataclass(frozen=True, slots=True)
class _Reader:
    stream: int
    loop: asyncio.AbstractEventLoop
    queue: asyncio.Queue[_Item] = field(default_factory=asyncio.Queue)
    backlog: Backlog = field(default_factory=Backlog)


_Mail = list[tuple[_Reader, _Item]]


class LocalEngine:
    """Usable from any event loop, and from several at once. Only `call` waits for a step to end.

    It is its own EngineMonitor, EngineControl and EncoderClient.
    """

    def __init__(
        self, engine: Stepped, *, max_queued_requests: int = 1024, editions: Editions | None = None
    ) -> None:
        self.board = engine.board
        self.standing, self.holds = self.board.standing, self.board.holds
        self.board.update(phase="ready", engine_pid=os.getpid(), frontend_pids=(os.getpid(),))
        self._streams = itertools.count()
        self._readers: dict[int, _Reader] = {}
        self.host = EngineThread(engine, max_queued_requests=max_queued_requests, editions=editions)

    def generate(self, request: Request) -> AsyncGenerator[Delta, None]:
        return self._answer(request)

    def encode(self, request: EncodeRequest) -> AsyncGenerator[Encoded, None]:
        return only_rows(self._answer(request))

    async def _answer(self, request: Work) -> AsyncGenerator[Any, None]:
        stream = next(self._streams)
        reader = self._readers[stream] = _Reader(stream, asyncio.get_running_loop())
        unfinished = 0
        try:
            self.host.submit(request, self._send, stream)
            unfinished = request.open_choices
            if accepted := not awaits_verdict(request):
                yield ACCEPTED
            while unfinished:
                item = await reader.queue.get()
                if isinstance(item, SalternError):
                    raise item
                reader.backlog.remove(item)
                unfinished -= item.finish_reason is not None
                if not accepted:
                    accepted = True
                    yield ACCEPTED
                if item is not ACCEPTED:
                    yield item
        finally:
            self._readers.pop(stream, None)
            if unfinished:
                self.host.abort(self._send, stream)

    async def call(self, command: Command[Answer]) -> Answer:
        return await asyncio.wrap_future(self.host.call(command))

    async def health(self) -> Health:
        reason = self.host.why_stopped
        return self.board.health() if reason is None else Health(False, reason)

    async def load(self) -> Load:
        return self.board.load()

    def statistics(self) -> Statistics:
        return self.board.statistics()

    def processes(self) -> Processes:
        facts, reason = self.board.processes(), self.host.why_stopped
        if reason is not None:
            return replace(facts, phase="fatal", detail=reason)
        health = self.board.health()  # there is no supervisor to notice a stuck step
        return facts if health.ok else replace(facts, phase="stuck", detail=health.detail)

    def stop(self, reason: str = SHUT_DOWN) -> None:
        """Fail open and later requests at once, even if a step is stuck. The first reason stays."""
        if self.host.why_stopped is None:
            self.host.stop(reason)
            self._send([(s, EngineLost(self.host.why_stopped)) for s in self._readers.copy()])

    def close(self) -> None:
        """Stop, and close the runner once the step in progress has ended."""
        self.stop()
        self.host.wait()

    def _send(self, news: News) -> None:
        """Wake each event loop once, however many of its requests have news."""
        if news and isinstance(news[0][1], EngineLost):  # nothing resumes them here
            self.board.set_open_requests(0)
        mail: defaultdict[asyncio.AbstractEventLoop, _Mail] = defaultdict(list)
        for stream, item in news:
            if (reader := self._readers.get(stream)) is not None:
                mail[reader.loop].append((reader, self._counted(reader, item)))
        for loop, items in mail.items():
            try:
                loop.call_soon_threadsafe(_deliver, items)
            except RuntimeError:  # the loop is closed, so nobody is listening
                for reader, _ in items:
                    self._drop(reader)

    def _counted(self, reader: _Reader, item: _Item) -> _Item:
        """Count a delta here and not on its loop, which may be the very thing that is blocked."""
        try:
            if isinstance(item, Delta):
                reader.backlog.add(item)
        except ReaderTooSlow as error:
            self._drop(reader)
            return error.with_traceback(None)
        return item

    def _drop(self, reader: _Reader) -> None:
        self._readers.pop(reader.stream, None)
        self.host.abort(self._send, reader.stream)


def _deliver(items: _Mail) -> None:
    for reader, item in items:
        reader.queue.put_nowait(item)
