"""Counts the open requests, and decides whose are refused when there are too many."""

import math
from collections import Counter

from saltern.contracts.board import Board
from saltern.contracts.errors import Overloaded
from saltern.engine.stepped import Open

_LONGEST_RETRY_S = 60


class QueueBound:
    """A full queue refuses the tenants that have their share of it. The caller holds a lock.

    What was accepted is never thrown out, so the others get a reserve as large as the queue.
    """

    def __init__(self, max_queued: int, board: Board) -> None:
        self._max_queued = max_queued
        self._board = board
        self._open: Counter[str | None] = Counter()  # no zeros
        self._total = 0
        board.set_open_requests(0)  # those of an earlier engine are submitted again
        board.tenants.clear("open_requests")

    def check(self, group: Open, places: int, queue_time_s: float) -> None:
        """Raises Overloaded. `places` is the number of requests that need not queue."""
        tenant, queued = group.namespace.tenant, self._total - places
        if queued < self._max_queued or self._may_use_reserve(tenant, self._max_queued + places):
            return
        self._board.count("refused_requests")
        self._board.tenants.count(tenant, "refused_requests")
        wait_s = math.ceil(queue_time_s / 4)  # by then about a quarter of the queue has moved on
        raise Overloaded(
            f"The server is overloaded: the queue holds {queued} requests, and "
            f"--max-queued-requests is {self._max_queued}. Try again later.",
            retry_after_s=min(max(wait_s, 1), _LONGEST_RETRY_S),
        )

    def enter(self, group: Open) -> None:
        self._change(group.namespace.tenant, 1)

    def leave(self, group: Open) -> None:
        self._change(group.namespace.tenant, -1)

    def _may_use_reserve(self, tenant: str | None, room: int) -> bool:
        if tenant not in self._open:
            return True
        if self._open[tenant] * len(self._open) >= room:
            return False
        # Requests that cannot be refused may take a tenant past the room, but not at others' cost.
        return sum(min(count, room) for count in self._open.values()) < 2 * room

    def _change(self, tenant: str | None, amount: int) -> None:
        self._total += amount
        self._open[tenant] += amount
        self._board.set_open_requests(self._total)
        self._board.tenants.set(tenant, "open_requests", self._open[tenant])
        if not self._open[tenant]:
            del self._open[tenant]
