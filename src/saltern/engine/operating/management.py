"""Carries out the commands that every kind of engine has: abort, sleep, wake and update.

Each is noted on the board before it takes effect, so a restarted engine carries on from it. The
slow ones run in turn on threads of their own, and come to the engine's only to change something.
"""

from __future__ import annotations

import ctypes
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any, Literal, Protocol, cast

from saltern.contracts.adapters import AdapterCommand, LoadAdapter
from saltern.contracts.errors import (
    SHUT_DOWN,
    AdaptersOff,
    EngineError,
    InvalidRequest,
    SalternError,
)
from saltern.contracts.operating.management import (
    PARTS,
    AbortRequests,
    GetUploadLimit,
    ManagementCommand,
    Sleep,
    UpdateWeights,
    Wake,
)
from saltern.contracts.state.holds import any_tenant_key, session_key
from saltern.contracts.tenancy import Namespace
from saltern.engine.operating.adapters import Adapters, Slots
from saltern.engine.operating.editions import Editions, Loaded
from saltern.engine.stepped import Managed

logger = logging.getLogger(__name__)

Fate = Literal["run", "wait", "abort"]

_FLUSH_S = 10.0
_SWAP_S = 60.0  # for the watchdog; it is the disk tier that can be slow to close and open
_LOOK_S = 0.005


class Admissible(Protocol):
    """A request of any kind."""

    @property
    def namespace(self) -> Namespace: ...

    @property
    def session_id(self) -> int | None: ...

    @property
    def fingerprint(self) -> str | None: ...

    @property
    def created_s(self) -> float: ...


class Management:
    def __init__(
        self,
        engine: Managed,
        editions: Editions | None,
        *,
        between_steps: Callable[[Callable[[], None]], None],
        review: Callable[[], None],
        end_running: Callable[[], None],
        free_adapters: Callable[[], None],
    ) -> None:
        """`between_steps` makes a call on the engine's thread and waits, or raises EngineLost.

        On that thread, `review` gives each open request its `fate`, and `end_running` aborts all
        that do not wait. `free_adapters` frees those that are unloaded, and no longer in use.
        """
        self._engine = engine
        self._editions = editions
        self._between_steps = between_steps
        self._review = review
        self._end_running = end_running
        self._free_adapters = free_adapters
        self._standing = standing = engine.board.standing
        self._aborted_sessions = standing.aborted_sessions()
        self._latest: threading.Thread | None = None
        self._closed = False
        standing.set_weights(standing.edition, engine.runner.fingerprint)
        self._release_if_asleep()

    def check_awake(self, request: Admissible) -> None:
        """Refuse a request that was made during a sleep. Any thread may call this."""
        if self._standing.asleep and not self._aborted(request):
            self._standing.check_awake()

    def fate(self, request: Admissible) -> Fate:
        """A request waits if its weights are about to replace those that run."""
        if self._standing.asleep or self._aborted(request):
            return "abort"
        newest = self._standing.fingerprint
        wanted = request.fingerprint or newest
        if wanted == self._engine.runner.fingerprint:
            return "run"
        return "wait" if wanted == newest else "abort"

    def obey(self, command: ManagementCommand | AdapterCommand, answer: Future[Any]) -> None:
        """On the engine's thread. Set the answer, now or later. Raises InvalidRequest."""
        match command:
            case AbortRequests():
                self._abort(command)
                answer.set_result(None)
            case GetUploadLimit():
                answer.set_result(self._updatable().upload_limit_bytes())
            case Sleep():
                self._in_turn(lambda: self._sleep(command), answer)
            case Wake():
                self._in_turn(lambda: self._wake(command), answer)
            case UpdateWeights():
                self._in_turn(lambda: self._update(command), answer)
            case _:
                self._in_turn(lambda: self._change_adapters(command), answer)

    def require_adapters(self) -> Adapters:
        if self._editions is None or self._editions.adapters is None:
            raise AdaptersOff("This engine takes no LoRA adapters.", param="model")
        return self._editions.adapters

    def tidy(self) -> None:
        """On the engine's thread, between any two steps."""
        adapters = self._editions and self._editions.adapters
        if adapters and adapters.unlisted and not (self._latest and self._latest.is_alive()):
            self._free_adapters()

    def close(self) -> None:
        """Cut an update short, and wait until it has cleaned up."""
        self._closed = True
        if self._latest is not None:
            self._latest.join()

    def _aborted(self, request: Admissible) -> bool:
        until_s = self._standing.all_aborted_until_s
        if (session_id := request.session_id) is not None and self._aborted_sessions:
            for key in (
                session_key(session_id, request.namespace.tenant),
                any_tenant_key(session_id),
            ):
                until_s = max(until_s, self._aborted_sessions.get(key, 0.0))
        return request.created_s < until_s

    def _abort(self, command: AbortRequests) -> None:
        if command.session is None:
            self._standing.abort_all(command.until_s)
        else:
            self._standing.abort_session(command.session, command.until_s)
            self._aborted_sessions = self._standing.aborted_sessions()
        self._review()

    def _in_turn(self, work: Callable[[], object], answer: Future[Any]) -> None:
        def run(earlier: list[threading.Thread]) -> None:
            while earlier:
                earlier.pop().join()
            with suppress(InvalidStateError):  # the engine has stopped, and said so
                try:
                    self._check_open()
                    answer.set_result(work())
                except SalternError as error:
                    answer.set_exception(error.with_traceback(None))
                except InvalidStateError:
                    raise
                except Exception as error:
                    logger.exception("An operator's command has failed.")
                    name = type(error).__name__
                    answer.set_exception(EngineError(f"It failed with {name}; see the log."))

        earlier = [] if self._latest is None else [self._latest]
        self._latest = threading.Thread(
            target=run, args=(earlier,), name="saltern-management", daemon=True
        )
        self._latest.start()

    def _sleep(self, command: Sleep) -> None:
        def stop_work() -> None:
            self._standing.abort_all(time.monotonic())
            self._standing.set_asleep(PARTS, command.level)
            self._review()

        self._between_steps(stop_work)
        self._engine.flush_disk(_FLUSH_S)  # what is on disk by then stays cached
        self._between_steps(self._engine.vacate)
        self._release_if_asleep()
        logger.info("The engine is asleep, at level %d.", command.level)

    def _wake(self, command: Wake) -> None:
        before = self._standing.asleep
        after = tuple(part for part in before if part not in command.parts)
        if "weights" in before and "weights" not in after:
            self._engine.runner.restore()
        self._between_steps(lambda: self._standing.set_asleep(after, self._standing.sleep_level))
        if before and not after:
            logger.info("The engine is awake.")

    def _change_adapters(self, command: AdapterCommand) -> object:
        adapters, runner = self.require_adapters(), cast(Slots, self._engine.runner)
        self._between_steps(self._free_adapters)
        try:
            if isinstance(command, LoadAdapter):
                return adapters.load(command, self._updatable().current, runner)
            adapters.unload(command.name)
            return None
        finally:
            self._between_steps(self._free_adapters)
            _trim_heap()

    def _update(self, command: UpdateWeights) -> str:
        editions, old = self._updatable(), self._engine.runner
        edition = self._standing.edition + 1
        new: Loaded | None = None
        try:
            new = editions.load(command, edition, self._check_open)
            if editions.adapters is not None:
                editions.adapters.fill(cast(Slots, new))
            self._replace(old, new, edition, command.drain_timeout_s)
        finally:
            for runner in (old, new):
                if runner is not None and runner is not self._engine.runner:
                    runner.close()
            editions.keep_only(self._standing.edition)
            self._release_if_asleep()
            _trim_heap()
        logger.info("The weights have been updated. The fingerprint is %s.", new.fingerprint)
        return new.fingerprint

    def _replace(self, old: Loaded, new: Loaded, edition: int, timeout_s: float) -> None:
        def swap() -> None:
            self._end_running()
            self._engine.rest(_SWAP_S)
            self._engine.adopt(new)
            self._engine.rest()
            self._review()

        # From here on, new calls wait for the new weights, and a restart would load them.
        self._between_steps(lambda: self._standing.set_weights(edition, new.fingerprint))
        if new.fingerprint == old.fingerprint:
            self._between_steps(self._engine.clear_cache)
            return
        holds, until_s = self._engine.board.holds, time.monotonic() + timeout_s
        while holds.weights_are_held(old.fingerprint) or not self._engine.idle:
            if self._closed or time.monotonic() >= until_s:
                break
            time.sleep(_LOOK_S)
        self._between_steps(swap)

    def _release_if_asleep(self) -> None:
        """No step runs during a sleep, so any thread may."""
        if "weights" in self._standing.asleep:
            self._engine.runner.release(thorough=self._standing.sleep_level == 2)
            _trim_heap()

    def _updatable(self) -> Editions:
        if self._editions is None:
            raise InvalidRequest("This engine was not started from a model's files.")
        return self._editions

    def _check_open(self) -> None:
        if self._closed:
            raise EngineError(SHUT_DOWN)


def _trim_heap() -> None:
    with suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)
