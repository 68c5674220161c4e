"""Keeps the board's statistics of requests.

Each is taken when a delta goes out. A resumed request sends no delta twice, so nothing about it
is counted twice.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping

from saltern.contracts.request import Delta
from saltern.contracts.state.board import Board
from saltern.engine.sequence import Group, Sequence


class Meter:
    def __init__(self, board: Board) -> None:
        self.latest_queue_time_s = 0.0
        self._board = board
        self._running: Mapping[str | None, int] = {}  # as last posted

    def post_tenants(
        self,
        running: Mapping[str | None, int],
        changed: Iterable[str | None],
        cached_for: Callable[[str | None], int],
    ) -> None:
        """Post each tenant's running requests, and the cached blocks of those in `changed`."""
        tenants = self._board.tenants
        if running != self._running:
            for tenant in {*running, *self._running}:
                tenants.set(tenant, "running_requests", running.get(tenant, 0))
            self._running = running
        for tenant in changed:
            tenants.set(tenant, "cached_blocks", cached_for(tenant))

    def sent(self, sequence: Sequence, delta: Delta) -> None:
        board, now_s = self._board, time.monotonic()
        tenant = sequence.group.namespace.tenant
        if delta.prompt is not None:
            self._first_token(sequence.group, delta.prompt.cached_tokens, now_s)
        if count := len(delta.tokens):
            board.count("output_tokens", count)
            board.tenants.count(tenant, "output_tokens", count)
            if sequence.sent_s is not None:
                board.observe("inter_token_time_s", (now_s - sequence.sent_s) / count, count)
            sequence.sent_s = now_s
        if delta.finish_reason is not None:
            board.count("stopped_choices" if delta.finish_reason == "stop" else "length_choices")
            board.observe("output_length", sequence.output.length)
            if sequence.group.finished:
                board.observe("request_time_s", _age_s(sequence.group, now_s))
                board.tenants.count(tenant, "finished_requests")

    def flushed(self, group: Group, deltas: Iterable[Delta]) -> None:
        """The last deltas of an aborted request, which say nothing about speed."""
        count = sum(len(delta.tokens) for delta in deltas)
        self._board.count("output_tokens", count)
        self._board.tenants.count(group.namespace.tenant, "output_tokens", count)

    def _first_token(self, group: Group, cached_tokens: int, now_s: float) -> None:
        board, length = self._board, len(group.request.prompt)
        self.latest_queue_time_s = _age_s(group, group.started_s)
        board.observe("queue_time_s", self.latest_queue_time_s)
        board.observe("first_token_time_s", _age_s(group, now_s))
        board.observe("prompt_length", length)
        board.tenants.observe_first_token(group.namespace.tenant, _age_s(group, now_s))
        for name, count in (("prompt_tokens", length), ("cached_prompt_tokens", cached_tokens)):
            board.count(name, count)
            board.tenants.count(group.namespace.tenant, name, count)


def _age_s(group: Group, at_s: float) -> float:
    return max(0.0, at_s - group.request.created_s)
