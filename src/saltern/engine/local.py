"""An EngineClient that steps an Engine on a thread of this process."""

from __future__ import annotations

import asyncio
import itertools
import os
from collections import defaultdict
from collections.abc import AsyncGenerator
from dataclasses import replace
from typing import Any

from saltern.contracts.backlog import Backlog
from saltern.contracts.client import Health, Load
from saltern.contracts.encoding import Encoded, EncodeRequest, only_rows
from saltern.contracts.errors import SHUT_DOWN, EngineLost, ReaderTooSlow
from saltern.contracts.host import Item, News, Work, awaits_verdict
from saltern.contracts.operating.control import Answer, Command
from saltern.contracts.request import ACCEPTED, Delta, Request
from saltern.contracts.state.monitor import Processes, Statistics
from saltern.engine.operating.editions import Editions
from saltern.engine.stepped import Stepped
from saltern.engine.thread import EngineThread

_Mail = list[tuple[int, Backlog, Item, int]]  # a stream, its reader, an item and its size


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
        self._readers: dict[int, Backlog] = {}
        self.host = EngineThread(engine, max_queued_requests=max_queued_requests, editions=editions)

    def generate(self, request: Request) -> AsyncGenerator[Delta, None]:
        return self._answer(request)

    def encode(self, request: EncodeRequest) -> AsyncGenerator[Encoded, None]:
        return only_rows(self._answer(request))

    async def _answer(self, request: Work) -> AsyncGenerator[Any, None]:
        stream = next(self._streams)
        backlog = self._readers[stream] = Backlog()
        unfinished = 0
        try:
            self.host.submit(request, self._send, stream)
            unfinished = request.open_choices
            if accepted := not awaits_verdict(request):
                yield ACCEPTED
            while unfinished:
                item = await backlog.take()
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
            if (backlog := self._readers.get(stream)) is None:
                continue
            try:  # here, and not on its loop, which may be the very thing that is blocked
                size_bytes = backlog.weigh(item) if isinstance(item, Delta) else 0
            except ReaderTooSlow as error:
                self._drop(stream)
                item, size_bytes = error.with_traceback(None), 0
            mail[backlog.loop].append((stream, backlog, item, size_bytes))
        for loop, items in mail.items():
            try:
                loop.call_soon_threadsafe(_deliver, items)
            except RuntimeError:  # the loop is closed, so nobody is listening
                for stream, *_ in items:
                    self._drop(stream)

    def _drop(self, stream: int) -> None:
        self._readers.pop(stream, None)
        self.host.abort(self._send, stream)


def _deliver(items: _Mail) -> None:
    for _, backlog, item, size_bytes in items:
        backlog.put(item, size_bytes)
