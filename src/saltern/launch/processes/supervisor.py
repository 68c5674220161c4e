"""Runs the processes of one server, from the first download to the last exit."""

import dataclasses
import logging
import os
import select
import signal
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from queue import SimpleQueue

from saltern.contracts.errors import SHUT_DOWN, SalternError
from saltern.contracts.options import EngineOptions, ModelOptions, ProcessOptions
from saltern.contracts.progress import Progress
from saltern.contracts.state.board import Board
from saltern.launch.processes.child import Child, describe_exit
from saltern.launch.processes.directory import Lease
from saltern.launch.processes.engine_keeper import EngineKeeper
from saltern.launch.processes.frontend_keeper import FrontendKeeper

logger = logging.getLogger(__name__)

LAST_WORDS_S = 2  # from the order to stop until whatever is left is killed
_LOOK_S = 0.25


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    model: str
    model_options: ModelOptions
    engine_options: EngineOptions
    process_options: ProcessOptions
    progress: Progress
    owns_process: bool = False  # if not, the process may have children of its user's
    listener: socket.socket | None = None  # without one, no frontend is started
    frontend_settings: Mapping[str, object] = dataclasses.field(default_factory=dict, repr=False)


class Supervisor:
    """One thread calls `run`. Other threads and signal handlers may call the other methods."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        with ExitStack() as held:
            self._lease = held.enter_context(closing(Lease()))
            self.directory = self._lease.directory
            try:
                self._board = Board.create(self.directory.board)
            except OSError as error:
                raise self.directory.unusable(error) from None
            # Every engine inherits it, so a frontend can connect while there is none.
            self._socket = held.enter_context(socket.socket(socket.AF_UNIX))
            self._socket.bind(bytes(self.directory.socket))
            self._socket.listen(socket.SOMAXCONN)
            self._bell, self._ear = map(held.enter_context, socket.socketpair())
            self._bell.setblocking(False)
            self._held = held.pop_all()
        self._calls: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._preparer: Child | None = None
        self._engine: EngineKeeper | None = None
        count = 0 if plan.listener is None else plan.process_options.frontends
        self._frontends = FrontendKeeper(self._spawn_frontend, self._board, count)
        self._serving = False
        self._stop_at_s: float | None = None  # set while draining
        self._stop_reason: str | None = None

    def run(self, on_ready: Callable[[], None]) -> None:
        """Return, or raise the first fatal error, once every process and file is gone."""
        with self._held:
            try:
                self._supervise(on_ready)
            except Exception as error:
                self._stop_reason = str(error) or repr(error)
                raise
            finally:
                self._wind_up(self._stop_reason or SHUT_DOWN)

    def drain(self, timeout_s: float) -> None:
        """Refuse new requests, and stop when the open ones have ended or the time is up."""
        self.call(lambda: self._begin_draining(timeout_s))

    def stop(self, reason: str = SHUT_DOWN) -> None:
        def record() -> None:
            self._stop_reason = self._stop_reason or reason

        self.call(record)

    def call(self, call: Callable[[], None]) -> None:
        """Have `run` do this soon, or first of all if it has not begun. An error is fatal."""
        self._calls.put(call)
        with suppress(OSError):  # it has been rung enough, or the run is over
            self._bell.send(b"!")

    def _supervise(self, on_ready: Callable[[], None]) -> None:
        self._take_calls()
        self._preparer = self._spawn("assembly.preparing", {}, self._lease.descriptor)
        looked_s = time.monotonic()
        while not self._finished():
            now_s = time.monotonic()
            self._look(min(now_s - looked_s, 2 * _LOOK_S), on_ready)
            looked_s = now_s
            deaths = self._wait(self._children(), _LOOK_S)
            self._take_calls()
            for child, status in deaths:
                if self._stop_reason is None:
                    self._bury(child, status)

    def _take_calls(self) -> None:
        while not self._calls.empty():
            self._calls.get()()

    def _finished(self) -> bool:
        if self._stop_at_s is not None and self._stop_reason is None:
            return not self._frontends.children or time.monotonic() >= self._stop_at_s
        return self._stop_reason is not None

    def _look(self, elapsed_s: float, on_ready: Callable[[], None]) -> None:
        if self._plan.owns_process:
            _reap_orphans(self._children())
        if not self.directory.socket.exists():  # no frontend could ever connect again
            raise SalternError(
                f"{self.directory.socket} has been removed. "
                "Set TMPDIR to a folder that nothing empties."
            )
        self._frontends.look()
        if self._engine is None:
            if self._preparer is None or not self._preparer.ready:
                return
            timeout_s = self._plan.process_options.hang_timeout
            self._engine = EngineKeeper(self._spawn_engine, self._board, timeout_s)
            self._frontends.order("prepared")
        self._engine.look(elapsed_s)
        if self._engine.loaded:
            self._frontends.order("loaded")
        # Health waits for every frontend, so that its first 200 holds for whichever is asked next.
        if (state := self._engine.state()) and (self._serving or self._frontends.ready):
            facts = self._board.processes()
            if state != (facts.phase, facts.detail):
                self._board.update(phase=state[0], detail=state[1])
            if not self._serving:
                self._serving = True
                on_ready()

    def _wait(self, children: Sequence[Child], timeout_s: float) -> list[tuple[Child, int]]:
        """Hear what the children say, and return those that have died."""
        poll = select.poll()
        poll.register(self._ear, select.POLLIN)
        for child in children:
            poll.register(child, select.POLLIN)
        heard = dict(poll.poll(timeout_s * 1000))
        if self._ear.fileno() in heard:
            self._ear.recv(4096)
        statuses = [(child, child.receive()) for child in children if child.fileno() in heard]
        return [(child, status) for child, status in statuses if status is not None]

    def _bury(self, child: Child, status: int) -> None:
        if child is self._preparer:
            if not child.ready:
                what = f"The process that fetches and checks the model {describe_exit(status)}."
                raise child.error or SalternError(what)
        elif self._engine is not None and child is self._engine.child:
            self._engine.bury(status)
        else:
            self._frontends.bury(child, status)

    def _begin_draining(self, timeout_s: float) -> None:
        stop_at_s = time.monotonic() + timeout_s
        if not self._serving:
            self.stop()
        elif self._stop_at_s is None:
            self._board.update(draining=True)
            self._frontends.dismiss("drain")
            if self._plan.listener is not None:
                self._plan.listener.close()  # the port is free when the last frontend has left
            logger.info("Stopping. Open requests have %g s to finish.", timeout_s)
        self._stop_at_s = min(stop_at_s, self._stop_at_s or stop_at_s)

    def _wind_up(self, reason: str) -> None:
        try:
            self._board.update(phase="fatal", detail=reason)
            self._frontends.dismiss({"stop": reason})
            for child in self._children():
                if not (child.ready and child in self._frontends.children):
                    child.signal(signal.SIGTERM)
                child.signal(signal.SIGCONT)
            kill_at_s = time.monotonic() + LAST_WORDS_S
            while (children := self._children()) and (left_s := kill_at_s - time.monotonic()) > 0:
                self._wait(children, left_s)
        finally:
            for child in self._children():
                child.end()
            self._board.set_open_requests(0)
            self._board.set_usage(0, 0, 0)

    def _children(self) -> list[Child]:
        engine = None if self._engine is None else self._engine.child
        everyone = (self._preparer, engine, *self._frontends.children)
        return [child for child in everyone if child is not None and not child.ended]

    def _spawn_engine(self) -> Child:
        listener = self._socket.fileno()
        settings = {"listener": listener, "hang_timeout_s": self._plan.process_options.hang_timeout}
        return self._spawn("processes.worker", settings, listener, self._lease.descriptor)

    def _spawn_frontend(self, orders: Sequence[object]) -> Child:
        assert self._plan.listener is not None
        listener = self._plan.listener.fileno()
        settings = {"listener": listener, "orders": orders, **self._plan.frontend_settings}
        # After a crowd, Python's own allocator keeps three times as much memory as the system's.
        return self._spawn("processes.frontend", settings, listener, PYTHONMALLOC="malloc")

    def _spawn(
        self, module: str, settings: Mapping[str, object], *descriptors: int, **variables: str
    ) -> Child:
        plan = self._plan
        shared = {
            "directory": str(self.directory.path),
            "model": plan.model,
            "model_options": dataclasses.asdict(plan.model_options),
            "engine_options": dataclasses.asdict(plan.engine_options),
        }
        try:
            return Child(
                f"saltern.launch.{module}",
                {**shared, **settings},
                descriptors,
                plan.progress,
                variables,
            )
        except OSError as error:
            raise SalternError(f"Cannot start a process: {error}") from None


def _reap_orphans(children: Sequence[Child]) -> None:
    """A container's first process inherits every orphan, such as those of a health check."""
    ours = {child.pid for child in children}
    with suppress(ChildProcessError):
        while found := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if found.si_pid in ours:
                return
            os.waitpid(found.si_pid, 0)
