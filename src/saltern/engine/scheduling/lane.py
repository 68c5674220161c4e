"""One tenant's open requests, and the order in which they take that tenant's slots."""

from __future__ import annotations

import math
from collections import OrderedDict
from itertools import chain

from saltern.backends.runner import Capacity
from saltern.engine.kv.blocks import blocks_for
from saltern.engine.kv.windows import held_by, span, weigh
from saltern.engine.scheduling.line import Line
from saltern.engine.sequence import Group, Sequence


class Lane:
    """Requests wait in line, then take turns to move their sequences into running slots."""

    def __init__(self, tenant: str | None, line: Line, capacity: Capacity, led_at: float) -> None:
        self.tenant = tenant
        self.max_requests: float = math.inf
        self.open_requests = 0
        self.started: set[Group] = set()  # open requests that have had a slot
        self.running: list[Sequence] = []  # oldest first
        self.turns: OrderedDict[Group, None] = OrderedDict()  # those with waiting sequences
        self.led_at = led_at  # when its prompts last came first in a step
        self.overtook = False  # whether a short prompt went before a long one then
        self._line = line
        self._capacity = capacity
        self._newcomer: Group | None = None  # the first in line, once it has joined the turns

    @property
    def running_requests(self) -> int:
        return len({sequence.group for sequence in self.running})

    @property
    def prompts(self) -> list[Sequence]:
        """Those that are behind, and do not wait for a prefill engine's blocks."""
        return [each for each in self.running if not each.streaming and each.landing is None]

    def blocks_held(self) -> int:
        """By the measure of the pool of which it has the larger share."""
        sequences = list(chain(self.running, *(group.waiting for group in self.turns)))
        blocks = set().union(*(sequence.blocks for sequence in sequences))
        return weigh(self._capacity, len(blocks), len(set().union(*map(held_by, sequences))))

    def add(self, group: Group) -> None:
        self.open_requests += 1
        if not group.waiting[0].suspect:  # suspects skip the line
            self._line.add(group)

    def next_turn(self) -> Group | None:
        """Pick the request with the fewest running sequences, in rotation among equals."""
        first = self._line.first() if len(self.started) < self.max_requests else None
        if first is not self._newcomer:
            if self._newcomer is not None:  # it has lost its place before it could start
                del self.turns[self._newcomer]
                self._newcomer = None
            if first is not None and self._may_join(first):
                self._newcomer, self.turns[first] = first, None
        # More can have started than may run, after suspects or a lowered limit.
        full = len(self.started) > self.max_requests and self.running_requests >= self.max_requests
        able = (group for group in self.turns if group.running or not full)
        return min(able, key=lambda group: len(group.running), default=None)

    def start(self, group: Group) -> Sequence:
        """Give a slot to a request's first waiting sequence."""
        if group is self._newcomer:
            self._line.start(group)
            self._newcomer = None
        self.started.add(group)
        sequence = group.waiting.popleft()
        group.running.append(sequence)
        self.running.append(sequence)
        if group.waiting:
            self.turns.move_to_end(group)
        else:
            del self.turns[group]
        return sequence

    def pause(self, sequence: Sequence) -> None:
        """Give up a slot, but not the blocks, and have the next turn."""
        group = sequence.group
        self.running.remove(sequence)
        group.running.remove(sequence)
        group.waiting.appendleft(sequence)
        self.turns[group] = None
        self.turns.move_to_end(group, last=False)

    def remove(self, sequence: Sequence) -> None:
        group = sequence.group
        if sequence in group.running:
            group.running.remove(sequence)
            self.running.remove(sequence)
        else:
            group.waiting.remove(sequence)
        if not group.waiting:
            self.turns.pop(group, None)
        if group.finished:
            self.open_requests -= 1
            self.started.discard(group)
            self._line.discard(group)
            if group is self._newcomer:
                self._newcomer = None

    def _may_join(self, newcomer: Group) -> bool:
        """Keep the rotation small, or its prompts would push each other out of the pool."""
        capacity = self._capacity
        if len(self.turns) > slots_of(capacity):
            return False
        unforked = [s.group for s in self.running if s.group.request.n > 1 and not s.group.forked]
        prompts = (len(group.request.prompt) for group in (*self.turns, *unforked, newcomer))
        counts, most = [blocks_for(n, capacity.block_size) for n in prompts], span(capacity)
        return weigh(capacity, sum(counts), sum(min(n, most) for n in counts)) <= capacity.blocks


def slots_of(capacity: Capacity) -> int:
    """Each stream is sure of a row and its logits in every step."""
    return min(capacity.max_slices, capacity.max_rows, capacity.max_wanted)
