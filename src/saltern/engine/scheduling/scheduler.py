"""Decides which tokens each step computes.

There are no phases: a sequence has tokens known and tokens computed, and a step narrows the gap.
Streams, which are one token behind, come first. Prompts get what they leave, tenant by tenant. One
is admitted only when its tenant's others catch up within the step, or to overtake a long one. So:

- At most two running sequences of a tenant are more than a token behind.
- Every prefix that is under way is in the cache by the time a sequence that shares it looks, so
  requests that arrive together compute it once.
- The oldest is never preempted and the pool holds one full context, so work always completes.

A prompt that waits for the media encoder keeps its place, and is overtaken as a long one is.

A sequence whose blocks come from a prefill engine keeps its slot, and is in no step until they have
arrived. On a prefill engine, a prompt may wait for the blocks of sessions, which come free in time.

While a request is suspected of a crash, it is the only one that runs, so a second crash names it.
"""

from __future__ import annotations

import time
from collections import OrderedDict
from collections.abc import Callable

from saltern.backends.runner import Capacity
from saltern.contracts.state.board import Board
from saltern.contracts.tenancy import Tenant
from saltern.engine.handoff.side import Side
from saltern.engine.kv.blocks import blocks_for
from saltern.engine.kv.cache import KvCache
from saltern.engine.kv.windows import span, weigh
from saltern.engine.media.feed import Feed
from saltern.engine.scheduling import fairness
from saltern.engine.scheduling.lane import Lane, slots_of
from saltern.engine.scheduling.lanes import Lanes
from saltern.engine.scheduling.step import Step
from saltern.engine.scheduling.timing import StepCost
from saltern.engine.sequence import Group, Sequence


class Scheduler:
    """Moves sequences between their tenants' lanes and the running slots."""

    def __init__(
        self,
        cache: KvCache,
        capacity: Capacity,
        cost: StepCost,
        clock: Callable[[], float],
        board: Board,
        side: Side,
        feed: Feed,
    ) -> None:
        self._feed = feed
        self._side = side
        self._board = board
        self._cache = cache
        self._capacity = capacity
        self._cost = cost
        self._slots = slots_of(capacity)
        self._lanes = Lanes(capacity, clock)
        self._suspects: OrderedDict[Group, None] = OrderedDict()
        self._running: list[Sequence] = []  # oldest first
        self._too_big: set[Sequence] = set()  # not worth another try until blocks are released
        self._held_back: set[Lane] = set()  # they start nothing in this step

    @property
    def running_requests(self) -> int:
        return len({sequence.group for sequence in self._running})

    @property
    def running_by_tenant(self) -> dict[str | None, int]:
        return {lane.tenant: lane.running_requests for lane in self._lanes.busy}

    @property
    def free_slots(self) -> int:
        return self._slots - len(self._running)

    @property
    def contenders(self) -> set[Group]:
        """The requests that are considered for a step."""
        if self._suspects:
            return {next(iter(self._suspects))}
        lanes = filter(None, (*self._lanes.busy, self._lanes.hungriest))
        return {*(g for lane in lanes for g in lane.turns), *(s.group for s in self._running)}

    def limits(self, group: Group) -> Tenant | None:
        """Those of the newest request of a request's tenant."""
        return self._lanes.limits(group)

    def add(self, group: Group) -> None:
        self._lanes.add(group)
        if group.waiting[0].suspect:
            self._suspects[group] = None

    def fork(self, sequence: Sequence) -> list[Sequence]:
        """Return a request's other choices. They keep the prompt's blocks while they wait."""
        group = sequence.group
        if group.forked:
            return []
        group.forked = True
        twins = [self._cache.fork(sequence, choice) for choice in range(1, group.request.n)]
        if twins:
            group.waiting.extend(twins)
            self._lanes.of(group).turns[group] = None
        return twins

    def remove(self, sequence: Sequence) -> None:
        if sequence in sequence.group.running:
            self._running.remove(sequence)
        self._lanes.remove(sequence)
        if sequence.group.finished:
            self._suspects.pop(sequence.group, None)
        self._release(sequence)

    def schedule(self) -> Step:
        self._held_back.clear()
        self._preempt(self._side.take_stranded())
        self._isolate()
        self._share_slots()
        self._grow()
        if self._lanes.contested and not self._suspects:
            self._seat_tenants()
        lanes = self._lanes_by_turn()
        for lane in lanes:
            while len(prompts := lane.prompts) == 1 and self._overtake(lane, prompts[0]):
                pass
        step = Step(self._capacity, self._cost)
        for sequence in self._running:
            if sequence.streaming and not sequence.sits_out:
                self._cache.publish(sequence, step.add(sequence))
        yielding = fairness.yielding(lanes, self._capacity.max_rows)
        for lane in lanes:
            # A newcomer waits for the step that is under way, so a backlog yields in advance too.
            early = lane.open_requests > 1 and self._lanes.expects_other(lane)
            step.begin_turn(yielding=early or lane in yielding)
            self._add_prompts(step, lane)
        if not step.work.prompt_rows:
            for sequence in step.sequences:
                sequence.steady = True
        return step

    def _lanes_by_turn(self) -> list[Lane]:
        if self._suspects:
            return [self._lanes.of(next(iter(self._suspects)))]
        if not self._running and (lane := self._lanes.hungriest) is not None:
            return [lane]
        return sorted(self._lanes.busy, key=lambda lane: lane.led_at)

    def _add_prompts(self, step: Step, lane: Lane) -> None:
        prompts, leads = lane.prompts, not step.work.prompt_rows
        if leads:
            lane.overtook = len(prompts) > 1 and not lane.overtook  # by turns, so neither starves
        blocked = [each for each in prompts if self._feed.awaited(each) is not None]
        for sequence in reversed(prompts) if lane.overtook else prompts:
            if step.has_room and sequence not in blocked:
                self._cache.publish(sequence, step.add(sequence))
        for sequence in blocked:
            step.block(sequence)
        while step.has_room and self.free_slots:
            group = self._next_turn(lane)
            if group is None or not self._admit(group):
                break  # skipping ahead would let small requests starve a large one
            if (sequence := self._running[-1]).landing is not None:
                continue
            if self._feed.awaited(sequence) is None:
                self._cache.publish(sequence, step.add(sequence))
            else:
                step.block(sequence)
        if leads and step.work.prompt_rows:
            self._lanes.note_lead(lane)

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

    def _overtake(self, lane: Lane, long: Sequence) -> bool:
        """Admit the next in line beside a long prompt, if it is short and needs none of that."""
        max_rows, awaited = self._capacity.max_rows, self._feed.awaited(long)
        short = awaited is None and len(long.tokens) - long.computed <= max_rows
        if short or not self.free_slots:
            return False
        position = max(long.computed, awaited or 0)  # text before a tile is not worth the wait
        group = self._next_turn(lane)
        return (
            group is not None
            and not self._cache.will_share(group.waiting[0], long, position)
            and self._cache.uncomputed(group.waiting[0]) <= max_rows
            and self._admit(group)
        )

    def _next_turn(self, lane: Lane) -> Group | None:
        if not self._suspects:
            return None if lane in self._held_back else lane.next_turn()
        group = next(iter(self._suspects))
        for index, sequence in enumerate(group.waiting):
            if sequence.suspect:
                group.waiting.rotate(-index)
                lane.turns[group] = None
                return group
        return None

    def _share_slots(self) -> None:
        """When no slot is free, take one from a request that has more than its share."""
        for lane in () if self.free_slots else tuple(self._lanes.busy):
            group = self._next_turn(lane)
            if group is not None and (spare := fairness.slot_for_request(group, lane)):
                self._pause(spare)

    def _seat_tenants(self) -> None:
        """Start what each tenant has next, poorest first. Once a step has begun, none gives way."""
        while (lane := self._lanes.hungriest) is not None:
            if not self._seat(lane):
                return
        for lane in sorted(self._lanes.busy, key=lambda lane: len(lane.running)):
            while not lane.prompts and self._seat(lane):
                pass

    def _seat(self, lane: Lane) -> bool:
        if (group := self._next_turn(lane)) is None:
            return False
        if not self.free_slots:
            if (spare := fairness.slot_for_tenant(lane, self._lanes.busy)) is None:
                return False
            self._pause(spare)
        sequence = group.waiting[0]
        needed = blocks_for(len(sequence.tokens), self._cache.block_size) - len(sequence.blocks)
        needed = weigh(self._capacity, needed, min(needed, span(self._capacity)))
        while not self._admit(group):
            if sequence not in self._too_big:  # it waits only for the disk, or for sessions
                return False
            if not (victims := fairness.victims_for_admission(lane, needed, self._lanes.holding)):
                self._held_back |= fairness.waiting_behind(lane, self._lanes.busy)
                return False
            self._preempt(victims)
        return True

    def _grow(self) -> None:
        """Find room for each running sequence's new token."""
        while not all(map(self._cache.reserve, self._running)):
            if len(self._running) > 1:
                self._preempt(fairness.victims_for_growth(self._lanes.holding, self._running[0]))
            elif not self._reserve_alone(self._running[0]):
                self._preempt(self._running[:])

    def _admit(self, group: Group) -> bool:
        sequence = group.waiting[0]
        if self._cache.must_wait(sequence):  # for another tenant's read from disk
            return False
        if not self._running:
            if not self._reserve_alone(sequence):
                return False
        elif sequence in self._too_big:
            return False
        # A spare block for each running sequence, or the newcomer would be preempted at once.
        elif not self._cache.reserve(sequence, spare=len(self._running)):
            self._too_big.add(sequence)
            return False
        if not self._cache.may_start(sequence):  # its prefix is being read from disk
            return False
        if group.cached_tokens is None:
            group.cached_tokens, group.started_s = sequence.computed, time.monotonic()
        self._running.append(self._lanes.start(group))
        self._side.begin(sequence)
        return True

    def _reserve_alone(self, sequence: Sequence) -> bool:
        """Make room for the only sequence that can run, by taking blocks from waiting ones."""
        if self._cache.reserve(sequence):
            return True
        lanes = sorted(self._lanes.holding, key=Lane.blocks_held)
        groups = (group for lane in lanes for group in lane.turns)
        victims = sorted(groups, key=lambda group: group is not sequence.group)
        while not self._cache.reserve(sequence):
            if victims:
                self._preempt([s for s in victims.pop().waiting if s is not sequence and s.blocks])
            elif not self._side.give_way():
                return False
        return True

    def _pause(self, sequence: Sequence) -> None:
        self._running.remove(sequence)
        self._lanes.pause(sequence)

    def _preempt(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            if sequence in sequence.group.running:
                self._pause(sequence)
            self._board.count("preemptions")
            self._release(sequence)

    def _release(self, sequence: Sequence) -> None:
        self._cache.release(sequence)
        self._too_big.clear()
