"""An EngineClient that steps an Engine on a thread of this process."""

from __future__ import annotations

import asyncio
import logging
import os
import threading
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, replace
from functools import partial
from queue import SimpleQueue

from saltern.contracts.client import Health, Load
from saltern.contracts.errors import EngineError
from saltern.contracts.request import Delta, Request
from saltern.engine.core import Engine, Event
from saltern.engine.sequence import Group

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class _Reader:
    group: Group
    loop: asyncio.AbstractEventLoop
    queue: asyncio.Queue[Delta | EngineError]


_Mail = list[tuple[_Reader, Delta | EngineError]]


class LocalEngine:
    """Usable from any event loop, and from several at once. No call waits for a step to end."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._pid = os.getpid()
        # Calls for the engine's thread. A SimpleQueue, since the garbage collector may close a
        # generator at any moment, and its `put` is reentrant.
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._readers: dict[Group, _Reader] = {}  # only the engine's thread removes any
        self._stopped: str | None = None  # why
        self._lock = threading.Lock()  # no reader is added once `_stopped` is set
        self._thread = threading.Thread(target=self._run, name="saltern-engine", daemon=True)
        self._thread.start()

    async def generate(self, request: Request) -> AsyncGenerator[Delta, None]:
        if reason := self._why_stopped():
            raise EngineError(reason)
        group = self._engine.prepare(request)
        reader = _Reader(group, asyncio.get_running_loop(), asyncio.Queue())
        with self._lock:
            if self._stopped is not None:
                raise EngineError(self._stopped)
            self._readers[group] = reader
        unfinished = request.n
        try:
            self._inbox.put(partial(self._engine.add, group))
            while unfinished:
                item = await reader.queue.get()
                if isinstance(item, EngineError):
                    raise item
                unfinished -= item.finish_reason is not None
                yield item
        finally:
            if unfinished:
                self._inbox.put(partial(self._abort, group))

    async def health(self) -> Health:
        reason = self._why_stopped()
        return Health(reason is None, reason or "")

    async def load(self) -> Load:
        submitted = len(self._readers)  # some may not have reached the engine yet
        load = self._engine.load()
        return replace(load, queued_requests=max(0, submitted - load.running_requests))

    def close(self) -> None:
        """Fail the open requests and close the runner, once the step in progress has ended."""
        self._stop("The engine has been shut down.")
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _why_stopped(self) -> str | None:
        if os.getpid() != self._pid:  # threads do not survive a fork
            return "The engine runs in the process that this one was forked from. Load it here."
        return self._stopped

    def _stop(self, reason: str) -> None:
        with self._lock:
            self._stopped = self._stopped or reason
        self._inbox.put(lambda: None)  # wakes an idle thread

    def _run(self) -> None:
        try:
            while self._stopped is None:
                if self._engine.idle or not self._inbox.empty():
                    self._inbox.get()()
                else:
                    self._send(self._engine.step())
        except Exception as error:
            logger.exception("The engine has failed.")
            self._stop(f"The engine has failed with {type(error).__name__}; see the log.")
        finally:
            self._send([(group, EngineError(self._stopped)) for group in self._readers.copy()])
            self._readers.clear()
            self._engine.close()

    def _send(self, events: list[Event]) -> None:
        """Wake each event loop once, however many of its requests have news."""
        mail: defaultdict[asyncio.AbstractEventLoop, _Mail] = defaultdict(list)
        for group, item in events:
            reader = self._readers[group]
            mail[reader.loop].append((reader, item))
        for group, _ in events:
            if group.finished:
                self._readers.pop(group, None)
        for loop, items in mail.items():
            try:
                loop.call_soon_threadsafe(_deliver, items)
            except RuntimeError:  # the loop is closed, so nobody is listening
                for reader, _ in items:
                    self._inbox.put(partial(self._abort, reader.group))

    def _abort(self, group: Group) -> None:
        self._engine.abort(group)
        self._readers.pop(group, None)


def _deliver(items: _Mail) -> None:
    for reader, item in items:
        reader.queue.put_nowait(item)
