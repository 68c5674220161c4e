"""The lanes of the tenants that have open requests, filed so that a step looks at few of them."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable

from saltern.backends.runner import Capacity
from saltern.contracts.tenancy import Tenant
from saltern.engine.scheduling.lane import Lane
from saltern.engine.scheduling.line import Line
from saltern.engine.sequence import Group, Sequence

LINGER_S = 10.0
"""For this long after its last request, a tenant is expected back."""


class Lanes:
    """Each is busy (it has a slot) or hungry. Requests without a tenant have a lane too."""

    def __init__(self, capacity: Capacity, clock: Callable[[], float]) -> None:
        self.busy: dict[Lane, None] = {}
        self.holding: dict[Lane, None] = {}  # those that have started, and so may hold blocks
        self._hungry: OrderedDict[Lane, None] = OrderedDict()
        self._by_tenant: dict[str | None, Lane] = {}
        self._newest: dict[str | None, tuple[float, Tenant]] = {}  # it outlasts the lane
        self._left_s: dict[str, float] = {}  # when the last two tenants to leave did
        self._leads = 0
        self._capacity = capacity
        self._clock = clock

    @property
    def contested(self) -> bool:
        return len(self._by_tenant) > 1

    @property
    def hungriest(self) -> Lane | None:
        return next(iter(self._hungry), None)

    def of(self, group: Group) -> Lane:
        return self._by_tenant[group.namespace.tenant]

    def expects_other(self, lane: Lane) -> bool:
        """Tell whether another tenant has just been here. A health probe has none."""
        left_s = (at_s for tenant, at_s in self._left_s.items() if tenant != lane.tenant)
        return any(self._clock() - at_s < LINGER_S for at_s in left_s)

    def limits(self, group: Group) -> Tenant | None:
        newest = self._newest.get(group.namespace.tenant)
        return None if newest is None else newest[1]

    def add(self, group: Group) -> None:
        name, request = group.namespace.tenant, group.request
        if name not in self._by_tenant:
            # Ahead of the last to lead, and of no other: new lanes cannot starve an old one.
            self._by_tenant[name] = Lane(name, Line(self._clock), self._capacity, self._leads - 0.5)
        lane = self._by_tenant[name]
        if request.tenant is not None:
            if name not in self._newest or request.created_s >= self._newest[name][0]:
                self._newest[name] = request.created_s, request.tenant
            lane.max_requests = self._newest[name][1].max_requests or math.inf
        lane.add(group)
        self._file(lane)

    def start(self, group: Group) -> Sequence:
        lane = self.of(group)
        sequence = lane.start(group)
        self.holding[lane] = None
        self._file(lane)
        return sequence

    def pause(self, sequence: Sequence) -> None:
        lane = self.of(sequence.group)
        lane.pause(sequence)
        self._file(lane)
        if not lane.running:
            self._hungry.move_to_end(lane, last=False)

    def remove(self, sequence: Sequence) -> None:
        lane = self.of(sequence.group)
        lane.remove(sequence)
        if not lane.started:
            self.holding.pop(lane, None)
        self._file(lane)

    def note_lead(self, lane: Lane) -> None:
        self._leads += 1
        lane.led_at = self._leads

    def _file(self, lane: Lane) -> None:
        if lane.running:
            self.busy[lane] = None
            self._hungry.pop(lane, None)
            return
        self.busy.pop(lane, None)
        if lane.open_requests:
            self._hungry[lane] = None
        else:
            self._hungry.pop(lane, None)
            del self._by_tenant[lane.tenant]
            if lane.tenant is not None:
                others = [left for left in self._left_s.items() if left[0] != lane.tenant]
                self._left_s = dict([*others[-1:], (lane.tenant, self._clock())])
