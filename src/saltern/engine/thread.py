"""An EngineHost: admits requests on its callers' threads, and steps an engine on its own."""

from __future__ import annotations

import logging
import os
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, cast

from saltern.contracts.adapters import AdapterCommand
from saltern.contracts.errors import (
    SHUT_DOWN,
    EngineLost,
    InvalidRequest,
    OutOfMemory,
    SalternError,
)
from saltern.contracts.handoff import AbandonSession, FreeSession
from saltern.contracts.host import News, Sink, Work
from saltern.contracts.operating.cache_commands import CacheCommand
from saltern.contracts.operating.control import Answer, Command
from saltern.contracts.operating.management import ManagementCommand
from saltern.contracts.request import Delta, Request
from saltern.engine.operating.adapters import Slots
from saltern.engine.operating.editions import Editions
from saltern.engine.operating.management import Management
from saltern.engine.scheduling.queue_bound import QueueBound
from saltern.engine.sequence import Group
from saltern.engine.stepped import Events, Open, Stepped

logger = logging.getLogger(__name__)

_IDLE_BEAT_S = 1.0
_HOLDING_BEAT_S = 0.01  # other threads end KV sessions, and only this one can free their blocks
_SESSIONS_RECALLED = 1024

_Address = tuple[Sink, int]


class EngineThread:
    def __init__(
        self, engine: Stepped, *, max_queued_requests: int = 1024, editions: Editions | None = None
    ) -> None:
        self._engine = engine
        self._board = engine.board
        self._bound = QueueBound(
            max_queued_requests, engine.board, max_tile_bytes=engine.max_tile_bytes
        )
        self._pid = os.getpid()
        # Calls for the engine's thread. A SimpleQueue, since the garbage collector may close a
        # generator at any moment, and its `put` is reentrant.
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        # The open requests, both ways. Only the engine's thread removes any.
        self._groups: dict[_Address, Open] = {}
        self._addresses: dict[Open, _Address] = {}
        # Those that have left the inbox, in order: in the engine, or waiting for new weights.
        self._started: dict[Open, None] = {}
        self._parked: dict[Open, None] = {}
        # The latest KV sessions that were sent. An abort may cross one on its way.
        self._sent_sessions: OrderedDict[_Address, int] = OrderedDict()
        self._unanswered: set[Future[Any]] = set()
        self._stopped: str | None = None  # why
        self._lock = threading.Lock()  # for the open requests, `_stopped` and the load on the board
        self._management = Management(
            engine,
            editions,
            between_steps=self._between_steps,
            review=self._review,
            end_running=lambda: self._end(list(self._started)),
            free_adapters=self._free_adapters,
        )
        engine.rest(_IDLE_BEAT_S)
        self._thread = threading.Thread(target=self._run, name="saltern-engine", daemon=True)
        self._thread.start()

    @property
    def why_stopped(self) -> str | None:
        if os.getpid() != self._pid:  # threads do not survive a fork
            return "The engine runs in the process that this one was forked from. Load it here."
        return self._stopped

    def submit(self, request: Work, sink: Sink, stream: int) -> None:
        try:
            self._submit(request, sink, stream)
        except SalternError:
            if isinstance(request, Request) and request.kv_session and not self.why_stopped:
                self.call(AbandonSession(request.kv_session))
            raise

    def _submit(self, request: Work, sink: Sink, stream: int) -> None:
        if reason := self.why_stopped:
            raise EngineLost(reason)
        self._management.check_awake(request)
        group = self._engine.prepare(request)
        with self._lock:
            if self._stopped is not None:
                raise EngineLost(self._stopped)
            if (sink, stream) in self._groups:
                raise InvalidRequest(f"Stream {stream} is open already.")
            if isinstance(group, Group) and (adapter := group.request.adapter) is not None:
                group.adapter_slot = self._management.require_adapters().slot(adapter)
            if not request.admitted and request.resume is None:
                self._bound.check(group, self._engine.places, self._engine.latest_queue_time_s)
            self._groups[sink, stream] = group
            self._addresses[group] = sink, stream
            self._bound.enter(group)
            self._inbox.put(partial(self._admit, group))

    def abort(self, sink: Sink, stream: int) -> None:
        self._inbox.put(partial(self._abort, (sink, stream)))

    def call(self, command: Command[Answer]) -> Future[Answer]:
        return self._ask(partial(self._obey, command))

    def count_failure(self) -> None:
        self._inbox.put(partial(self._board.count, "failed_requests"))

    def stop(self, reason: str = SHUT_DOWN) -> None:
        """Refuse new requests, and end after the step in progress. The first reason stays."""
        with self._lock:
            self._stopped = self._stopped or reason
        self._inbox.put(lambda: None)  # wakes an idle thread

    def wait(self) -> None:
        """Block until the open requests have been failed and the runner is closed.

        If an exception was the cause, its step's keys are still on the board.
        """
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        try:
            while self._stopped is None:
                self._management.tidy()
                if self._engine.idle or not self._inbox.empty():
                    self._take_call()
                else:
                    self._send(self._engine.step())
        except Exception as error:
            logger.exception("The engine has failed.")
            known = f"The engine has failed. {error}" if isinstance(error, OutOfMemory) else None
            self.stop(known or f"The engine has failed with {type(error).__name__}; see the log.")
        finally:
            lost = self._mail([(group, EngineLost(self._stopped)) for group in self._addresses])
            self._groups.clear()
            self._addresses.clear()
            self._started.clear()
            self._parked.clear()
            self._board.clear_usage()  # the requests stay counted, as they may be resumed
            for sink, news in lost.items():
                sink(news)
            for answer in self._unanswered.copy():
                with suppress(InvalidStateError):  # the disk's thread has just answered
                    answer.set_exception(EngineLost(self._stopped))
            self._management.close()
            self._engine.close()

    def _take_call(self) -> None:
        self._engine.rest(_IDLE_BEAT_S)
        holding = self._board.load().kv_sessions
        try:
            call = self._inbox.get(timeout=_HOLDING_BEAT_S if holding else _IDLE_BEAT_S)
        except Empty:
            return
        call()

    def _ask(self, work: Callable[[Future[Answer]], None]) -> Future[Answer]:
        answer: Future[Answer] = Future()
        answer.set_running_or_notify_cancel()  # from now on, only the engine can end it
        with self._lock:
            if reason := self.why_stopped:
                answer.set_exception(EngineLost(reason))
            else:
                self._unanswered.add(answer)
                answer.add_done_callback(self._unanswered.discard)
                self._inbox.put(partial(work, answer))
        return answer

    def _between_steps(self, call: Callable[[], None]) -> None:
        def work(answer: Future[None]) -> None:
            call()
            answer.set_result(None)

        self._ask(work).result()

    def _obey(self, command: Command[Any], answer: Future[Any]) -> None:
        try:
            if isinstance(command, ManagementCommand | AdapterCommand):
                self._management.obey(command, answer)
            elif isinstance(command, CacheCommand):
                self._engine.obey(command, answer)
            else:
                raise InvalidRequest(f"This engine has no command {type(command).__name__}.")
        except InvalidRequest as error:
            answer.set_exception(error)

    def _free_adapters(self) -> None:
        with self._lock:
            used = (each.request.adapter for each in self._addresses if isinstance(each, Group))
            self._management.require_adapters().free_unused(
                {each.digest for each in used if each}, cast(Slots, self._engine.runner)
            )

    def _admit(self, group: Open) -> None:
        fate = self._management.fate(group.request)
        if fate == "wait":
            self._parked[group] = None
            return
        self._start(group)
        if fate == "abort":
            self._end([group])

    def _start(self, group: Open) -> None:
        self._parked.pop(group, None)
        self._started[group] = None
        self._engine.add(group)

    def _review(self) -> None:
        self._end(
            [each for each in self._started if self._management.fate(each.request) == "abort"]
        )
        for group in list(self._parked):
            self._admit(group)

    def _end(self, groups: list[Open]) -> None:
        self._board.count("aborted_requests", len(groups))
        self._send([event for group in groups for event in self._engine.end(group)])

    def _send(self, events: Events) -> None:
        mail = self._mail(events)
        self._settle({group for group, _ in events if group.finished})
        for sink, news in mail.items():
            sink(news)

    def _mail(self, events: Events) -> dict[Sink, News]:
        mail: defaultdict[Sink, News] = defaultdict(list)
        for group, item in events:
            sink, stream = self._addresses[group]
            mail[sink].append((stream, item))
            if isinstance(item, Delta) and item.prompt and item.prompt.kv_session:
                self._sent_sessions[sink, stream] = item.prompt.kv_session.id
                if len(self._sent_sessions) > _SESSIONS_RECALLED:
                    self._sent_sessions.popitem(last=False)
        return mail

    def _abort(self, address: _Address) -> None:
        if (group := self._groups.get(address)) is not None:
            if group in self._parked:
                self._start(group)
            self._engine.abort(group)
            self._board.count("aborted_requests")
            self._settle({group})
        if (session_id := self._sent_sessions.pop(address, None)) is not None:
            self._engine.obey(FreeSession(session_id), Future())

    def _settle(self, ended: set[Open]) -> None:
        """Post the load, before any caller can learn that its request has ended."""
        with self._lock:  # or `submit` could take an ended request for a queued one
            for group in ended:
                del self._groups[self._addresses.pop(group)], self._started[group]
                self._bound.leave(group)
            self._engine.post_usage()
