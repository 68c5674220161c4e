"""The open requests. Every way into the engine and out of it passes through here."""

from __future__ import annotations

from saltern.contracts.errors import EngineError, InvalidRequest
from saltern.contracts.request import ACCEPTED, Delta
from saltern.contracts.state.board import Board
from saltern.engine.grammar.guide import Guide
from saltern.engine.handoff.side import Side
from saltern.engine.kv.blocks import BlockPool
from saltern.engine.scheduling.scheduler import Scheduler
from saltern.engine.sequence import Group, Sequence

Event = tuple[Group, Delta | EngineError | InvalidRequest]
"""News for one request. An error is its last. With a grammar, the first is ACCEPTED or an error."""


class Roster:
    def __init__(
        self, scheduler: Scheduler, pool: BlockPool, guide: Guide, side: Side, board: Board
    ) -> None:
        self.open: set[Group] = set()
        self._scheduler = scheduler
        self._pool = pool
        self._guide = guide
        self._side = side
        self._board = board

    def add(self, group: Group) -> None:
        self.open.add(group)
        if (grammar := group.request.sampling.grammar) is None:
            self._enqueue(group)
        else:
            self._guide.add(group, grammar.lark)
        if group.request.resume is not None:
            self._board.count("resumed_requests")

    def abort(self, group: Group) -> None:
        """Free all that a request holds. It may have finished already."""
        if self._guide.withdraw(group):
            self._discard(group)
        for sequence in (*group.running, *group.waiting):
            self.remove(sequence)

    def fail(self, group: Group, error: EngineError | InvalidRequest, events: list[Event]) -> None:
        if not group.finished:
            self.abort(group)
            self._board.count("failed_requests")
            events.append((group, error))

    def remove(self, sequence: Sequence) -> None:
        self._scheduler.remove(sequence)
        self._guide.release(sequence)
        if sequence.group.finished:
            self._close(sequence.group)

    def follow(self) -> list[Event]:
        """Take in the blocks that were pulled and the grammars that compiled, or failed to."""
        events: list[Event] = []
        for group, error in self._side.follow_pulls():
            self.abort(group)
            events.append((group, error))
        for group, refusal in self._guide.verdicts() if self._guide.active else ():
            if refusal is None:
                self._enqueue(group)
            else:
                self._discard(group)
            events.append((group, refusal or ACCEPTED))
        return events

    def _enqueue(self, group: Group) -> None:
        self._pool.wake(group.namespace)
        self._scheduler.add(group)
        if (tenant := self._scheduler.limits(group)) is not None:
            self._pool.limit(tenant)

    def _discard(self, group: Group) -> None:
        """End a request that the scheduler has never seen."""
        group.waiting.clear()
        self._close(group)

    def _close(self, group: Group) -> None:
        self.open.remove(group)
        self._side.forget(group)
