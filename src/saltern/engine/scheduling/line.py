"""The order in which one tenant's new requests start."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from saltern.engine.sequence import Group

OVERDUE_S = 10.0


class _Place(NamedTuple):
    unanswered: bool  # an answer that a restart interrupted goes on before any other begins
    priority: int
    number: int
    arrived_s: float
    group: Group


class Line:
    """By priority, then by arrival. But every second turn goes to the oldest, if it is overdue.

    So nobody starves, and priority still counts in a queue where everyone is overdue.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._by_arrival: OrderedDict[Group, _Place] = OrderedDict()
        self._by_rank: list[_Place] = []
        self._arrivals = 0
        self._oldest_passed = False  # whether the last to start went before the oldest

    def add(self, group: Group) -> None:
        self._arrivals += 1
        priority = group.request.priority
        place = _Place(not group.reported, priority, self._arrivals, self._clock(), group)
        self._by_arrival[group] = place
        insort(self._by_rank, place)

    def first(self) -> Group | None:
        if not self._by_rank:
            return None
        oldest = next(iter(self._by_arrival.values()))
        if self._oldest_passed and self._clock() - oldest.arrived_s >= OVERDUE_S:
            return oldest.group
        return self._by_rank[0].group

    def start(self, group: Group) -> None:
        """Take out a request that has had its turn."""
        self._oldest_passed = group is not next(iter(self._by_arrival))
        self.discard(group)

    def discard(self, group: Group) -> None:
        if (place := self._by_arrival.pop(group, None)) is not None:
            del self._by_rank[bisect_left(self._by_rank, place)]
