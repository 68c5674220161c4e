"""Builds a request's outputs from its engine deltas."""

import codecs
from collections.abc import Callable, Sequence

from saltern.contracts.request import Delta, PromptReport, Request, SpecDecCounters, TokenScore
from saltern.frontends.outputs import CompletionOutput, Logprob, RequestOutput
from saltern.text.parsers.parser import ReplyParser


class Collector:
    def __init__(
        self,
        request: Request,
        pieces: Sequence[bytes],
        *,
        logprobs: bool,
        new_parser: Callable[[], ReplyParser] | None = None,
    ) -> None:
        """`logprobs` is whether the caller asked for them; best_of needs scores either way."""
        self._pieces = pieces
        self._decoders = [
            codecs.getincrementaldecoder("utf-8")(errors="replace") for _ in range(request.n)
        ]
        self._parsers = [new_parser() for _ in range(request.n)] if new_parser else None
        self._totals = [0.0] * request.n
        self._open = request.n
        self.output = RequestOutput(
            request_id=request.id,
            prompt_token_ids=list(request.prompt),
            outputs=[
                CompletionOutput(index=index, logprobs=[], logprobs_diff=[], cumulative_logprob=0.0)
                if logprobs
                else CompletionOutput(index=index)
                for index in range(request.n)
            ],
        )
        self._latest = self.output.outputs[0]

    def add(self, delta: Delta) -> CompletionOutput:
        """Apply one delta, and return the choice that it changed."""
        choice = self.output.outputs[delta.choice]
        if choice is not self._latest:  # a reader of every choice must not see a diff twice
            self._latest.extend("", [], None)
            self._latest = choice
        if delta.prompt is not None:
            self._add_prompt(delta.prompt)
        scores = delta.scores or ()
        for score in scores:  # one at a time, so that the sum's bits do not depend on the deltas
            self._totals[delta.choice] += score.logprob
        entries = None
        if choice.logprobs is not None:
            entries = [self._entry(score) for score in scores]
            choice.cumulative_logprob = self._totals[delta.choice]
        last = delta.finish_reason is not None
        text = self._decoders[delta.choice].decode(delta.text, final=last)
        parser = self._parsers[delta.choice] if self._parsers else None
        choice.extend(text, list(delta.tokens), entries, parser.feed(delta) if parser else None)
        choice.finish_reason, choice.stop_reason = delta.finish_reason, delta.stop_reason
        if parser is not None:
            self.output.reasoning_tokens += parser.reasoning_tokens - choice.reasoning_tokens
            choice.reasoning_tokens = parser.reasoning_tokens
            if delta.finish_reason == "stop" and parser.made_calls:
                choice.finish_reason = "tool_calls"
        if delta.spec_dec_counters is not None:
            self._count_drafts(choice, delta.spec_dec_counters)
        self._open -= last
        self.output.completion_tokens += len(delta.tokens)
        self.output.finished = self._open == 0
        return choice

    def keep_best(self, n: int) -> None:
        """Keep the `n` choices with the highest mean logprob, best first, and number them anew."""
        ranked = sorted(
            self.output.outputs,
            key=lambda choice: -self._totals[choice.index] / max(len(choice.token_ids), 1),
        )
        self.output.outputs = ranked[:n]
        for index, choice in enumerate(self.output.outputs):
            choice.index = index

    def _count_drafts(self, choice: CompletionOutput, counters: SpecDecCounters) -> None:
        before = choice.spec_dec_counters or SpecDecCounters()
        self.output.accepted_prediction_tokens += counters.accepted - before.accepted
        self.output.rejected_prediction_tokens += counters.rejected - before.rejected
        choice.spec_dec_counters = counters

    def _add_prompt(self, report: PromptReport) -> None:
        self.output.cached_tokens = report.cached_tokens
        self.output.kv_session = report.kv_session
        if report.scores is not None:
            self.output.prompt_logprobs = [None, *map(self._entry, report.scores)]

    def _entry(self, score: TokenScore) -> dict[int, Logprob]:
        entry = {score.token: Logprob(score.logprob, score.rank, self._text(score.token))}
        for rank, (token, logprob) in enumerate(score.top, start=1):
            entry.setdefault(token, Logprob(logprob, rank, self._text(token)))
        return entry

    def _text(self, token: int) -> str:
        return self._pieces[token].decode(errors="replace")
