"""Turns the logits of a step that has run into tokens, scores and deltas."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from saltern.backends.runner import NO_TOKEN, Draw, Runner, Score, Slice
from saltern.contracts.errors import EngineError, InvalidRequest
from saltern.contracts.request import Delta, FinishReason, PromptReport, TokenScore
from saltern.contracts.state.board import Board
from saltern.engine.handoff.side import Side
from saltern.engine.kv.cache import KvCache
from saltern.engine.meter import Meter
from saltern.engine.recording.transcript import restrict
from saltern.engine.scheduling.roster import Event, Roster
from saltern.engine.scheduling.scheduler import Scheduler
from saltern.engine.scheduling.step import Step
from saltern.engine.sequence import Group, Sequence

_NO_ANSWER = "No token could be chosen: the logits are not finite, or every token is banned."


@dataclass(slots=True)
class _Questions:
    """What a step asks of its logits."""

    prompt_scores: list[tuple[Group, Score]] = field(default_factory=list)
    draws: list[tuple[Sequence, Draw]] = field(default_factory=list)
    endings: list[tuple[Sequence, FinishReason]] = field(default_factory=list)  # with no draw
    failures: list[tuple[Group, InvalidRequest]] = field(default_factory=list)


@dataclass(slots=True)
class Recorder:
    runner: Runner
    _cache: KvCache
    _scheduler: Scheduler
    _roster: Roster
    _side: Side
    _meter: Meter
    _board: Board

    def record(self, step: Step) -> list[Event]:
        asked, row = _Questions(), 0
        for sequence, work in zip(step.sequences, step.slices, strict=True):
            if sequence.drafted:
                self._board.count("drafts")
                self._board.count("drafted_tokens", sequence.drafted)
            if work.wanted and sequence.cursor is not None and sequence.sits_out:
                # Its mask is late. A later step computes its latest token again, to the same bits.
                self._cache.commit(sequence, work.stop - sequence.drafted - 1)
                if sequence.drafted:
                    self._drop_draft(sequence)
            else:
                self._cache.commit(sequence, work.stop - sequence.drafted)
                if work.wanted:
                    self._ask(asked, sequence, work, row)
            row += work.wanted

        events: list[Event] = []
        self._score_prompts(asked.prompt_scores, events)
        self._extend(asked.draws, events)
        for sequence, reason in asked.endings:
            if not sequence.group.finished:
                self._emit(sequence, sequence.output.finish(reason), events)
        for group, fault in asked.failures:
            self._roster.fail(group, fault, events)
        return events

    def _ask(self, asked: _Questions, sequence: Sequence, work: Slice, row: int) -> None:
        """Put a slice's logits to use, from `row` on: each scores or picks the token after it."""
        group, tokens = sequence.group, sequence.tokens
        sampling = group.request.sampling
        if sequence.output.length and work.wanted == 1 and sampling.grammar is None:
            asked.draws.append((sequence, sequence.draw(row, work.stop)))  # nearly every token
            return
        if sequence.output.length:
            self._ask_draws(asked, sequence, row, range(work.stop - work.wanted + 1, work.stop + 1))
            return
        if sampling.prompt_logprobs is not None and not group.forked:
            following = tokens[work.stop - work.wanted + 1 : work.stop + 1]
            for offset, token in enumerate(following):
                score = Score(row + offset, token, sampling.prompt_logprobs)
                asked.prompt_scores.append((group, score))
        if work.stop < len(tokens):
            return
        for choice in (sequence, *self._scheduler.fork(sequence)):
            if sampling.max_tokens == 0:
                asked.endings.append((choice, "length"))
            else:
                lengths = range(work.stop, work.stop + 1)
                self._ask_draws(asked, choice, row + work.wanted - 1, lengths)

    def _ask_draws(self, asked: _Questions, sequence: Sequence, row: int, lengths: range) -> None:
        """Draw after the latest token, then after each drafted one, as far as a grammar allows."""
        if sequence.may_draw(lengths[0]):
            for offset, length in enumerate(filter(sequence.may_draw, lengths)):
                asked.draws.append((sequence, sequence.draw(row + offset, length)))
        elif (fault := sequence.grammar_fault) is not None:
            asked.failures.append((sequence.group, fault))
        else:
            asked.endings.append((sequence, "stop"))

    def _score_prompts(self, asked: list[tuple[Group, Score]], events: list[Event]) -> None:
        scores = self.runner.score([score for _, score in asked]) if asked else []
        for (group, _), score in zip(asked, scores, strict=True):
            if score is None:
                self._roster.fail(group, EngineError(_NO_ANSWER), events)
            else:
                group.prompt_scores.append(score)

    def _extend(self, asked: list[tuple[Sequence, Draw]], events: list[Event]) -> None:
        """Draw each sequence's next tokens, and score them if its request wants that.

        Each is drawn as it would be without a draft, so a draft decides only how many are kept.
        """
        draws = [draw for _, draw in asked]
        for draw in draws:
            if draw.sampling.transcript is not None:
                restrict(draw, draw.sampling.transcript, self.runner)
        tokens = self.runner.sample(draws) if draws else []
        scores = self._score_draws(draws, tokens)
        spent = None  # a sequence whose remaining draws follow a wrong guess, or its end
        for index, ((sequence, draw), token) in enumerate(zip(asked, tokens, strict=True)):
            if sequence is spent or sequence.group.finished:  # a sibling may have failed
                continue
            score = scores.get(index)
            if token == NO_TOKEN or (score is None and draw.sampling.logprobs is not None):
                self._roster.fail(sequence.group, EngineError(_NO_ANSWER), events)
                continue
            if not (sequence.drafted and self._verify(sequence, token)):
                sequence.tokens.append(token)
                spent = sequence
            if (delta := sequence.output.push(token, score)) is not None:
                self._emit(sequence, delta, events)
                if delta.finish_reason is not None:
                    spent = sequence

    def _verify(self, sequence: Sequence, token: int) -> bool:
        """Accept the first drafted token if it is the one drawn, or else drop the whole draft."""
        position = sequence.computed
        if sequence.tokens[position] != token or not sequence.may_draw(position + 1):
            self._drop_draft(sequence)
            return False
        sequence.drafted -= 1
        sequence.output.count_drafts(accepted=1)
        self._board.count("accepted_tokens")
        self._cache.commit(sequence, sequence.computed + 1)
        return True

    def _drop_draft(self, sequence: Sequence) -> None:
        sequence.output.count_drafts(rejected=sequence.drafted)
        del sequence.tokens[len(sequence.tokens) - sequence.drafted :]
        sequence.drafted = 0
        self._cache.trim(sequence)

    def _score_draws(self, draws: list[Draw], tokens: list[int]) -> dict[int, TokenScore | None]:
        asked = {
            index: Score(draw.row, token, draw.sampling.logprobs)
            for index, (draw, token) in enumerate(zip(draws, tokens, strict=True))
            if draw.sampling.logprobs is not None and token != NO_TOKEN
        }
        scores = self.runner.score(list(asked.values())) if asked else []
        return dict(zip(asked, scores, strict=True))

    def _emit(self, sequence: Sequence, delta: Delta, events: list[Event]) -> None:
        group = sequence.group
        if not group.reported:
            group.reported = True
            scored = group.request.sampling.prompt_logprobs is not None
            scores = tuple(group.prompt_scores) if scored else None
            report = PromptReport(group.cached_tokens or 0, scores, self._side.hold(sequence))
            delta = replace(delta, prompt=report)
        if sequence.drafted and delta.finish_reason is not None:
            self._drop_draft(sequence)
            delta = replace(delta, spec_dec_counters=sequence.output.counters)
        events.append((group, delta))
        sequence.suspect = False
        if delta.finish_reason is not None:
            self._roster.remove(sequence)
        self._meter.sent(sequence, delta)
