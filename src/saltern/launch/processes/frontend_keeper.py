"""Keeps a number of HTTP processes alive, and passes orders on to them."""

import logging
import time
from collections.abc import Callable, Sequence

from saltern.contracts.errors import SalternError
from saltern.contracts.state.board import Board
from saltern.launch.processes.child import Child, describe_exit
from saltern.launch.processes.restarts import Streak, came_from_outside

logger = logging.getLogger(__name__)


class FrontendKeeper:
    """`bury` raises a SalternError when a frontend cannot be had."""

    def __init__(
        self, spawn: Callable[[Sequence[object]], Child], board: Board, count: int
    ) -> None:
        """`spawn` takes the orders that have been given so far."""
        self._spawn = spawn
        self._board = board
        self._count = count
        self._orders: list[object] = []
        self._streak = Streak()
        self._died_s = 0.0
        self._served = False  # whether all have been ready
        self.children: list[Child] = []

    @property
    def ready(self) -> bool:
        return sum(child.ready for child in self.children) == self._count

    def order(self, order: object) -> None:
        if order not in self._orders:
            self._orders.append(order)
            for child in self.children:
                child.send(order)

    def dismiss(self, order: object) -> None:
        """Give an order to leave, and replace none from now on."""
        self._count = 0
        self.order(order)

    def look(self) -> None:
        if self.ready:
            self._served, self._streak = True, Streak()
        if time.monotonic() >= self._died_s + self._streak.pause_s:
            while len(self.children) < self._count:
                self.children.append(self._spawn(self._orders))
                self._publish()

    def bury(self, child: Child, status: int) -> None:
        self.children.remove(child)
        self._publish()
        if not self._count:
            return
        killed = came_from_outside(status) or status == 0  # it leaves by itself on SIGTERM
        if not (self._served or killed):
            raise child.error or SalternError(f"A frontend {describe_exit(status)} while loading.")
        reason = str(child.error or f"it {describe_exit(status)}.")
        self._died_s = time.monotonic()
        if child.ready:
            self._streak = Streak()
        else:
            self._streak.add(reason, killed=killed)
        if self._streak.hopeless:
            raise SalternError(f"A frontend cannot be replaced: {self._streak.first_reason}")
        fields = {"frontend_pid": child.pid}
        logger.warning("Replacing a frontend: %s", reason, extra={"fields": fields})

    def _publish(self) -> None:
        self._board.update(frontend_pids=tuple(child.pid for child in self.children))
