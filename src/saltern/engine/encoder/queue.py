"""Decides which inputs make up an encoder's next step.

Tenants take turns, each worth the same number of tokens. Within a tenant, the requests of the
lowest priority number take turns, an input each. So a small request never waits for a large one.
"""

from __future__ import annotations

import heapq
import itertools
import math
from array import array
from collections import OrderedDict
from dataclasses import dataclass, field

from saltern.backends.encoding import Input
from saltern.contracts.encoding import EncodeLimits, EncodeRequest


class Task:
    """A request in the engine. It is known by identity."""

    def __init__(self, request: EncodeRequest, *, typed: bool) -> None:
        self.request = request
        self.namespace = request.namespace
        self.taken = request.resume or 0  # the inputs that are answered, or in the step
        self.suspect = request.suspect
        self.finished = False
        self._offset = sum(request.lengths[: self.taken])  # in tokens
        self._types = request.types if typed else b""

    @property
    def next_length(self) -> int:
        return self.request.lengths[self.taken]

    @property
    def all_taken(self) -> bool:
        return self.taken == len(self.request.lengths)

    def take(self) -> Input:
        start, stop = self._offset, self._offset + self.next_length
        self._offset, self.taken = stop, self.taken + 1
        tokens = array("i", self.request.tokens[4 * start : 4 * stop])
        return Input(tokens, array("i", iter(self._types[start:stop])) if self._types else None)


_Place = tuple[int, int, Task]  # its priority, and its ticket


@dataclass(slots=True)
class _Lane:
    """One tenant's requests."""

    waiting: list[_Place] = field(default_factory=list)  # a heap of those that have not begun
    begun: list[_Place] = field(default_factory=list)  # a heap of those with inputs left
    running: set[Task] = field(default_factory=set)  # begun, and not finished
    max_requests: float = math.inf
    credit: int = 0  # tokens left of its turn

    @property
    def next_line(self) -> list[_Place]:
        """The heap whose head goes next. It is empty if nothing may."""
        may_begin = self.waiting and len(self.running) < self.max_requests
        if may_begin and (not self.begun or self.waiting[0] < self.begun[0]):
            return self.waiting
        return self.begun


Step = dict[Task, list[Input]]


class InputQueue:
    def __init__(self, limits: EncodeLimits) -> None:
        self._limits = limits
        self._lanes: OrderedDict[str | None, _Lane] = OrderedDict()  # it is the first one's turn
        self._tickets = itertools.count()

    @property
    def empty(self) -> bool:
        return not self._lanes

    @property
    def running_by_tenant(self) -> dict[str | None, int]:
        return {tenant: len(lane.running) for tenant, lane in self._lanes.items()}

    def add(self, task: Task) -> None:
        lane = self._lanes.setdefault(task.namespace.tenant, _Lane(credit=self._limits.max_seq_len))
        if (tenant := task.request.tenant) is not None:
            lane.max_requests = tenant.max_requests or math.inf
        self._line_up(lane.waiting, task)

    def remove(self, task: Task) -> None:
        lane = self._lanes[task.namespace.tenant]
        if not task.all_taken:
            line = lane.begun if task in lane.running else lane.waiting
            line[:] = (place for place in line if place[2] is not task)
            heapq.heapify(line)
        lane.running.discard(task)
        if not lane.running and not lane.waiting:
            del self._lanes[task.namespace.tenant]

    def next_step(self) -> Step:
        """The input that does not fit ends the step, and so is the first of the next."""
        step: Step = {}
        inputs = tokens = passed = 0
        while passed < len(self._lanes):
            tenant, lane = next(iter(self._lanes.items()))
            line = lane.next_line
            if not line or line[0][2].next_length > lane.credit:
                passed = 0 if line else passed + 1
                lane.credit = self._limits.max_seq_len + (lane.credit if line else 0)
                self._lanes.move_to_end(tenant)
                continue
            task = line[0][2]
            inputs, tokens, passed = inputs + 1, tokens + task.next_length, 0
            if not self._limits.fits(inputs, tokens) or (task.suspect and step):
                break
            heapq.heappop(line)
            lane.credit -= task.next_length
            lane.running.add(task)
            step.setdefault(task, []).append(task.take())
            if not task.all_taken:
                self._line_up(lane.begun, task)
            if task.suspect:
                break
        return step

    def _line_up(self, line: list[_Place], task: Task) -> None:
        heapq.heappush(line, (task.request.priority, next(self._tickets), task))
