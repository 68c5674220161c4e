"""Decides which tokens each step computes.

There are no phases: a sequence has tokens known and tokens computed, and a step narrows the gap.
Streams, which are one token behind, come first. Prompts get what they leave, and one is admitted
only when all the others catch up within the step, or else to overtake a long one. So:

- At most two running sequences are more than a token behind.
- Every prefix that is under way is in the cache by the time a sequence that shares it looks, so
  requests that arrive together compute it once.
- The oldest is never preempted and the pool holds one full context, so work always completes.

While a request is suspected of a crash, it is the only one that runs, so a second crash names it.
"""

from __future__ import annotations

import time
from collections import OrderedDict

from saltern.backends.runner import Capacity
from saltern.contracts.board import Board
from saltern.engine.blocks import blocks_for
from saltern.engine.cache import KvCache
from saltern.engine.line import Line
from saltern.engine.sequence import Group, Sequence
from saltern.engine.step import Step
from saltern.engine.timing import StepCost


class Scheduler:
    """Requests wait in line, then take turns to move their sequences into the running slots."""

    def __init__(
        self, cache: KvCache, capacity: Capacity, cost: StepCost, line: Line, board: Board
    ) -> None:
        self._board = board
        self._cache = cache
        self._capacity = capacity
        self._cost = cost
        # Each stream is sure of a row and its logits in every step.
        self._slots = min(capacity.max_slices, capacity.max_rows, capacity.max_wanted)
        self._line = line
        self._newcomer: Group | None = None  # the first in line, once it has joined the turns
        self._suspects: OrderedDict[Group, None] = OrderedDict()  # they skip the line
        self._turns: OrderedDict[Group, None] = OrderedDict()  # those with waiting sequences
        self._running: list[Sequence] = []  # oldest first
        self._too_big: Sequence | None = None  # not worth another try until blocks are released
        self._overtook = False  # whether a short prompt went before a long one in the last step

    @property
    def running_requests(self) -> int:
        return len({sequence.group for sequence in self._running})

    @property
    def free_slots(self) -> int:
        return self._slots - len(self._running)

    @property
    def contenders(self) -> set[Group]:
        """The requests that are considered for a step."""
        if self._suspects:
            return {next(iter(self._suspects))}
        return {*self._turns, *(sequence.group for sequence in self._running)}

    def add(self, group: Group) -> None:
        if group.waiting[0].suspect:
            self._suspects[group] = None
        else:
            self._line.add(group)

    def fork(self, sequence: Sequence) -> list[Sequence]:
        """Return a request's other choices. They keep the prompt's blocks while they wait."""
        group = sequence.group
        if group.forked:
            return []
        group.forked = True
        twins = [self._cache.fork(sequence, choice) for choice in range(1, group.request.n)]
        if twins:
            group.waiting.extend(twins)
            self._turns[group] = None
        return twins

    def remove(self, sequence: Sequence) -> None:
        group = sequence.group
        if sequence in group.running:
            group.running.remove(sequence)
            self._running.remove(sequence)
        else:
            group.waiting.remove(sequence)
        if not group.waiting:
            self._turns.pop(group, None)
        if group.finished:
            self._line.discard(group)
            self._suspects.pop(group, None)
            if group is self._newcomer:
                self._newcomer = None
        self._release(sequence)

    def schedule(self) -> Step:
        self._isolate()
        self._share_slots()
        self._grow()
        prompts = [sequence for sequence in self._running if not sequence.streaming]
        while len(prompts) == 1 and self._overtake(prompts[0]):
            if not self._running[-1].streaming:
                prompts.append(self._running[-1])
        streams = [sequence for sequence in self._running if sequence not in prompts]
        self._overtook = len(prompts) > 1 and not self._overtook  # by turns, so neither starves
        step = Step(self._capacity, self._cost)
        for sequence in streams:
            self._cache.publish(sequence, step.add(sequence))
        for sequence in reversed(prompts) if self._overtook else prompts:
            if step.has_room:
                self._cache.publish(sequence, step.add(sequence))
        while step.has_room and len(self._running) < self._slots:
            group = self._next_turn()
            if group is None or not self._admit(group):
                break  # skipping ahead would let small requests starve a large one
            self._cache.publish(self._running[-1], step.add(self._running[-1]))
        if not step.work.prompt_rows:
            for sequence in step.sequences:
                sequence.steady = True
        return step

    def _isolate(self) -> None:
        """Pause all but the choices of the first suspect that have yet to send anything new."""
        while self._suspects:
            group = next(iter(self._suspects))
            if any(sequence.suspect for sequence in (*group.running, *group.waiting)):
                for sequence in self._running[::-1]:
                    if not sequence.suspect:
                        self._pause(sequence)
                return
            del self._suspects[group]

    def _overtake(self, long: Sequence) -> bool:
        """Admit the next in line beside a long prompt, if it is short and needs none of that."""
        max_rows = self._capacity.max_rows
        if len(long.tokens) - long.computed <= max_rows or len(self._running) == self._slots:
            return False
        group = self._next_turn()
        return (
            group is not None
            and not self._cache.will_share(group.waiting[0], long)
            and self._cache.uncomputed(group.waiting[0]) <= max_rows
            and self._admit(group)
        )

    def _next_turn(self) -> Group | None:
        """Pick the request with the fewest running sequences, in rotation among equals."""
        if self._suspects:
            return self._suspect_turn(next(iter(self._suspects)))
        first = self._line.first()
        if first is not self._newcomer:
            if self._newcomer is not None:  # it has lost its place before it could start
                del self._turns[self._newcomer]
                self._newcomer = None
            if first is not None and self._may_join(first):
                self._newcomer, self._turns[first] = first, None
        return min(self._turns, key=lambda group: len(group.running), default=None)

    def _suspect_turn(self, group: Group) -> Group | None:
        for index, sequence in enumerate(group.waiting):
            if sequence.suspect:
                group.waiting.rotate(-index)
                self._turns[group] = None
                return group
        return None

    def _may_join(self, newcomer: Group) -> bool:
        """Keep the rotation small, or its prompts would push each other out of the pool."""
        if len(self._turns) > self._slots:
            return False
        unforked = [s.group for s in self._running if s.group.request.n > 1 and not s.group.forked]
        prompts = (len(group.request.prompt) for group in (*self._turns, *unforked, newcomer))
        return sum(blocks_for(n, self._cache.block_size) for n in prompts) <= self._capacity.blocks

    def _share_slots(self) -> None:
        """When no slot is free, take one from a request that has more than its share."""
        if len(self._running) == self._slots and (group := self._next_turn()) is not None:
            richest = max((s.group for s in self._running), key=lambda g: len(g.running))
            if len(richest.running) > len(group.running) + 1:
                self._pause(richest.running[-1])

    def _grow(self) -> None:
        """Find room for each running sequence's new token, at the cost of the least urgent."""
        index = 0
        while index < len(self._running):
            if self._cache.reserve(self._running[index]):
                index += 1
            elif len(self._running) > 1:
                youngest_first = reversed(self._running[1:])
                victim = max(youngest_first, key=lambda s: s.group.request.priority)
                index = min(index, self._running.index(victim))
                self._pause(victim)
                self._preempt(victim)
            else:
                self._reserve_alone(self._running[0])

    def _admit(self, group: Group) -> bool:
        sequence = group.waiting[0]
        if not self._running:
            self._reserve_alone(sequence)
        elif sequence is self._too_big:
            return False
        # A spare block for each running sequence, or the newcomer would be preempted at once.
        elif not self._cache.reserve(sequence, spare=len(self._running)):
            self._too_big = sequence
            return False
        if group is self._newcomer:
            self._line.start(group)
            self._newcomer = None
        if group.cached_tokens is None:
            group.cached_tokens, group.started_s = sequence.computed, time.monotonic()
        group.running.append(group.waiting.popleft())
        self._running.append(sequence)
        if group.waiting:
            self._turns.move_to_end(group)
        else:
            del self._turns[group]
        return True

    def _reserve_alone(self, sequence: Sequence) -> None:
        """Make room for the only sequence that can run, by taking blocks from waiting ones."""
        victims = sorted(self._turns, key=lambda group: group is not sequence.group)
        while not self._cache.reserve(sequence):
            for other in victims.pop().waiting:
                if other is not sequence and other.blocks:
                    self._preempt(other)

    def _pause(self, sequence: Sequence) -> None:
        """Give up a slot, but not the blocks, and be first in line."""
        group = sequence.group
        self._running.remove(sequence)
        group.running.remove(sequence)
        group.waiting.appendleft(sequence)
        self._turns[group] = None
        self._turns.move_to_end(group, last=False)

    def _preempt(self, sequence: Sequence) -> None:
        self._board.count("preemptions")
        self._release(sequence)

    def _release(self, sequence: Sequence) -> None:
        self._cache.release(sequence)
        self._too_big = None
