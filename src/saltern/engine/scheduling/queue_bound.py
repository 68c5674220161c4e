"""Counts the open requests, and decides whose are refused when there are too many."""

import math
from collections import Counter

from saltern.contracts.errors import Overloaded
from saltern.contracts.request import Request
from saltern.contracts.state.board import Board
from saltern.engine.stepped import Open

_LONGEST_RETRY_S = 60


class QueueBound:
    """A full queue refuses the tenants that have their share of it. The caller holds a lock.

    What was accepted is never thrown out, so the others get a reserve as large as the queue.
    """

    def __init__(self, max_queued: int, board: Board, *, max_tile_bytes: int = 0) -> None:
        self._max_tile_bytes = max_tile_bytes
        self._max_queued = max_queued
        self._board = board
        self._open: Counter[str | None] = Counter()  # no zeros
        self._total = 0
        self._tile_bytes: Counter[str | None] = Counter()  # no zeros
        board.set_open_requests(0)  # those of an earlier engine are submitted again
        board.tenants.clear("open_requests")

    def check(self, group: Open, places: int, queue_time_s: float) -> None:
        """Raises Overloaded. `places` is the number of requests that need not queue."""
        tenant, queued = group.namespace.tenant, self._total - places
        room = self._max_queued + places
        if queued >= self._max_queued and not self._may_use_reserve(tenant, room):
            cause = (
                f"the queue holds {queued} requests, and "
                f"--max-queued-requests is {self._max_queued}"
            )
        elif not self._tiles_fit(tenant, _tile_bytes(group)):
            cause = (
                f"the open requests hold {self._tile_bytes.total()} bytes of decoded media, "
                f"and the limit is {self._max_tile_bytes}"
            )
        else:
            return
        self._board.count("refused_requests")
        self._board.tenants.count(tenant, "refused_requests")
        wait_s = math.ceil(queue_time_s / 4)  # by then about a quarter of the queue has moved on
        raise Overloaded(
            f"The server is overloaded: {cause}. Try again later.",
            retry_after_s=min(max(wait_s, 1), _LONGEST_RETRY_S),
        )

    def enter(self, group: Open) -> None:
        self._change(group.namespace.tenant, 1)
        if size_bytes := _tile_bytes(group):
            self._tile_bytes += {group.namespace.tenant: size_bytes}

    def leave(self, group: Open) -> None:
        self._change(group.namespace.tenant, -1)
        if size_bytes := _tile_bytes(group):
            self._tile_bytes -= {group.namespace.tenant: size_bytes}

    def _tiles_fit(self, tenant: str | None, size_bytes: int) -> bool:
        """A tenant below its even share may take the total to twice the limit."""
        held = self._tile_bytes
        if not size_bytes or not held:  # alone, a request fits however little memory there is
            return True
        share_bytes = self._max_tile_bytes // len({tenant, *held})
        reserve = held[tenant] < share_bytes and any(other != tenant for other in held)
        return held.total() + size_bytes <= self._max_tile_bytes * (2 if reserve else 1)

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


def _tile_bytes(group: Open) -> int:
    media = group.request.media if isinstance(group.request, Request) else ()
    return sum(len(tile.data) for each in media for tile in each.tiles)
