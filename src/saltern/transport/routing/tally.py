"""Keeps a router's statistics of one request, from the deltas that its caller gets."""

import time

from saltern.contracts.request import Delta, PromptReport, Request
from saltern.contracts.state.board import Board


class Tally:
    def __init__(self, board: Board, request: Request) -> None:
        self._board = board
        self._request = request
        self._tenant = None if request.tenant is None else request.tenant.name
        resume = request.resume
        self._reported = resume is not None and resume.prompt_reported
        earlier = enumerate(resume.choices if resume else ())
        self._finished = {choice for choice, each in earlier if each.finished}
        self._lengths: dict[int, int] = {}  # by choice, like the next
        self._sent_s: dict[int, float] = {}
        self._ended = False

    def record(self, delta: Delta) -> None:
        board, now_s, choice = self._board, time.monotonic(), delta.choice
        if delta.finish_reason == "abort":
            self.end("aborted_requests")
        elif delta.prompt is not None:
            self._first_token(delta.prompt.cached_tokens, now_s)
        self._reported |= delta.prompt is not None
        if count := len(delta.tokens):
            self._count("output_tokens", count)
            if choice in self._sent_s:
                board.observe("inter_token_time_s", (now_s - self._sent_s[choice]) / count, count)
            self._sent_s[choice] = now_s
            self._lengths[choice] = self._lengths.get(choice, 0) + count
        if delta.finish_reason is not None:
            self._finish(delta, now_s)

    def end(self, counter: str) -> None:
        """Count it under this name, unless it has ended already."""
        if not self._ended:
            self._ended = True
            self._board.count(counter)
            if counter == "refused_requests":
                self._board.tenants.count(self._tenant, counter)

    def aborts(self) -> list[Delta]:
        """The deltas that end every open choice."""
        deltas: list[Delta] = []
        for choice in range(self._request.n):
            if choice not in self._finished:
                report = None if self._reported or deltas else PromptReport(0)
                deltas.append(Delta(choice=choice, finish_reason="abort", prompt=report))
        return deltas

    def _first_token(self, cached_tokens: int, now_s: float) -> None:
        length, age_s = len(self._request.prompt), max(0.0, now_s - self._request.created_s)
        self._board.observe("first_token_time_s", age_s)
        self._board.tenants.observe_first_token(self._tenant, age_s)
        self._board.observe("prompt_length", length)
        self._count("prompt_tokens", length)
        self._count("cached_prompt_tokens", cached_tokens)

    def _finish(self, delta: Delta, now_s: float) -> None:
        board = self._board
        self._finished.add(delta.choice)
        if drafts := delta.spec_dec_counters:
            board.count("drafted_tokens", drafts.drafted)
            board.count("accepted_tokens", drafts.accepted)
        if delta.finish_reason != "abort":
            board.count("stopped_choices" if delta.finish_reason == "stop" else "length_choices")
            board.observe("output_length", self._lengths.get(delta.choice, 0))
        if len(self._finished) == self._request.n and not self._ended:
            self._ended = True
            board.observe("request_time_s", max(0.0, now_s - self._request.created_s))
            board.tenants.count(self._tenant, "finished_requests")

    def _count(self, name: str, amount: int) -> None:
        self._board.count(name, amount)
        self._board.tenants.count(self._tenant, name, amount)
