"""Keeps one engine worker alive: starts it, watches it for hangs, and starts the next."""

import logging
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass

from saltern.contracts.errors import EngineError
from saltern.contracts.state.board import Board
from saltern.contracts.state.monitor import DeathCause, Phase
from saltern.launch.processes.child import Child, describe_exit
from saltern.launch.processes.restarts import Streak, came_from_outside, out_of_memory_kills

logger = logging.getLogger(__name__)

_SETTLED_S = 10  # an engine that has served this long did start
_SILENT_RELOAD_S = 300


@dataclass(slots=True)
class _Life:
    """What is known of one engine."""

    memory_kills: int  # the machine's count when it started
    ready_s: float | None = None
    symptom: str = ""  # how it is stuck
    stuck_s: float = 0.0
    verdict: tuple[DeathCause, str] | None = None  # set if it is killed for being stuck


class EngineKeeper:
    """Its methods raise a SalternError when there will be no engine."""

    def __init__(self, spawn: Callable[[], Child], board: Board, hang_timeout_s: float) -> None:
        self._spawn = spawn
        self._board = board
        self._hang_timeout_s = hang_timeout_s
        self._streak = Streak()
        self._died_s = 0.0
        self.loaded = False  # whether any engine has been ready
        self.child: Child | None = None
        self._start()

    def look(self, elapsed_s: float) -> None:
        """Call this often. `elapsed_s` must leave out any pause of the whole server."""
        if self.child is None:
            if time.monotonic() >= self._died_s + self._streak.pause_s:
                self._board.update(engine_restarts=self._board.processes().engine_restarts + 1)
                self._start()
            return
        if self.child.ready and self._life.ready_s is None:
            self._life.ready_s = time.monotonic()
            if self.loaded:
                logger.info("The engine is back after %.2f s.", self._life.ready_s - self._died_s)
            self.loaded = True
        if self.loaded and self._life.verdict is None:
            self._watch(self.child, elapsed_s)

    def state(self) -> tuple[Phase, str] | None:
        """The phase and its detail, or None while there is no engine that has loaded."""
        if self.child is None or not self.child.ready:
            return None
        if symptom := self._life.symptom:
            return "stuck", f"The engine is stuck: it {symptom}."
        return "ready", ""

    def bury(self, status: int) -> None:
        child, self.child = self.child, None
        assert child is not None
        cause, what = self._life.verdict or self._diagnose(status)
        if not self.loaded:
            raise child.error or EngineError(f"The engine {what} while loading.")
        reason = str(child.error or f"it {what}.")
        death = self._board.record_death(cause, reason)
        self._died_s = time.monotonic()
        if self._life.ready_s is None:
            self._streak.add(reason, killed=cause == "killed")
        elif cause == "killed" or death.keys or self._died_s - self._life.ready_s > _SETTLED_S:
            self._streak = Streak()  # a request that crashes engines fails, and the server does not
        else:
            self._streak.add(reason, killed=False)
        if self._streak.hopeless:
            raise EngineError(f"The engine cannot be restarted: {self._streak.first_reason}")
        fields = {"engine_pid": child.pid, "cause": cause}
        logger.warning("Restarting the engine: %s", reason, extra={"fields": fields})

    def _start(self) -> None:
        self._life = _Life(out_of_memory_kills())
        self.child = self._spawn()
        self._board.update(engine_pid=self.child.pid)

    def _watch(self, child: Child, elapsed_s: float) -> None:
        beat = self._board.heartbeat()
        cause: DeathCause = "hang"
        if child.is_stopped():
            cause, symptom = "killed", "was stopped by a signal"
        elif child.ready and beat is not None and beat.overdue:
            symptom = "showed no sign of life"
        elif not child.ready and time.monotonic() - child.heard_s > _SILENT_RELOAD_S:
            symptom = "did not load"
        else:
            symptom = ""
        life = self._life
        life.stuck_s = life.stuck_s + elapsed_s if symptom and symptom == life.symptom else 0.0
        life.symptom = symptom
        if life.stuck_s >= self._hang_timeout_s:
            life.verdict = cause, symptom
            child.signal(signal.SIGKILL)

    def _diagnose(self, status: int) -> tuple[DeathCause, str]:
        if status == -signal.SIGKILL and out_of_memory_kills() > self._life.memory_kills:
            return "crash", "was killed, as memory ran out"
        return "killed" if came_from_outside(status) else "crash", describe_exit(status)
