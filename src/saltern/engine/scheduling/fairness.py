"""Who gives way when slots, blocks or a step's time run short: the tenant that has the most.

These functions only decide. None looks at a request that is still in line.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

from saltern.engine.scheduling.lane import Lane
from saltern.engine.sequence import Group, Sequence


def slot_for_tenant(lane: Lane, busy: Iterable[Lane]) -> Sequence | None:
    """The sequence whose slot `lane` may have. Its owner must not end up the poorer."""
    richest = max(busy, key=lambda other: len(other.running))
    return richest.running[-1] if len(richest.running) > len(lane.running) + 1 else None


def slot_for_request(group: Group, lane: Lane) -> Sequence | None:
    """The same, among the requests of one tenant."""
    richest = max((s.group for s in lane.running), key=lambda other: len(other.running))
    return richest.running[-1] if len(richest.running) > len(group.running) + 1 else None


def victims_for_growth(holding: Collection[Lane], oldest: Sequence) -> list[Sequence]:
    """Who loses its blocks so that running sequences can go on. There are two or more of them."""
    if len(holding) == 1:
        return _least_urgent(next(iter(holding)), oldest)
    richest_first = sorted(holding, key=Lane.blocks_held, reverse=True)
    return next(filter(None, (_dispensable(lane, oldest) for lane in richest_first)))


def victims_for_admission(lane: Lane, needed: int, holding: Iterable[Lane]) -> list[Sequence]:
    """Who loses its blocks so that `lane` gets `needed` more, if anyone.

    Only a tenant that holds more than `lane` then would, so it cannot take them straight back.
    It keeps its oldest sequence, or a large request could be set back for ever.
    """
    held = {other: other.blocks_held() for other in holding}
    least = held.get(lane, 0) + needed
    for other in sorted(held, key=held.__getitem__, reverse=True):
        oldest = other.running[0] if other.running else None
        if held[other] > least and (victims := _dispensable(other, oldest)):
            return victims
    return []


def waiting_behind(lane: Lane, busy: Iterable[Lane]) -> set[Lane]:
    """Who starts nothing while `lane` waits for blocks, or small requests would starve it."""
    held = lane.blocks_held() if lane.running else 0
    return {other for other in busy if other.blocks_held() >= held}


def yielding(busy: Collection[Lane], max_rows: int) -> set[Lane]:
    """Whose prompts keep a step short, because a tenant that asks for less is waiting on it."""
    if len(busy) < 2:
        return set()
    demand = {lane: lane.open_requests + len(lane.running) for lane in busy}
    waiting = (
        lane for lane in busy if any(len(s.tokens) - s.computed <= max_rows for s in lane.running)
    )
    least = min(map(demand.__getitem__, waiting), default=max(demand.values()))
    return {lane for lane in busy if demand[lane] > least}


def _dispensable(lane: Lane, kept: Sequence | None) -> list[Sequence]:
    """Waiting sequences go first, a request's all together, since they may share every block."""
    for group in reversed(lane.turns):
        if holders := [sequence for sequence in group.waiting if sequence.blocks]:
            return holders
    return _least_urgent(lane, kept)


def _least_urgent(lane: Lane, kept: Sequence | None) -> list[Sequence]:
    youngest_first = [sequence for sequence in reversed(lane.running) if sequence is not kept]
    if not youngest_first:
        return []
    return [max(youngest_first, key=lambda sequence: sequence.group.request.priority)]
