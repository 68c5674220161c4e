"""The engine proper. A step is schedule, run, record."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any

from saltern.backends.runner import NO_TOKEN, Draw, Runner, Score, Slice
from saltern.contracts.board import Board
from saltern.contracts.cache_commands import CacheCommand
from saltern.contracts.client import Load
from saltern.contracts.errors import EngineError, InvalidRequest
from saltern.contracts.request import (
    ACCEPTED,
    Delta,
    FinishReason,
    PromptReport,
    Request,
    TokenScore,
)
from saltern.engine.aborting import last_deltas
from saltern.engine.cache import KvCache
from saltern.engine.checks import check_lists, check_request, check_resume
from saltern.engine.disk.store import Store
from saltern.engine.drafts import add_drafts
from saltern.engine.governor import Governor
from saltern.engine.grammar.guide import Guide
from saltern.engine.memory import MemoryPlan
from saltern.engine.meter import Meter
from saltern.engine.rules import Rules
from saltern.engine.scheduler import Scheduler
from saltern.engine.sequence import Group, Sequence
from saltern.engine.step import Step
from saltern.engine.timing import StepCost
from saltern.formats.vocabulary import Vocabulary

Event = tuple[Group, Delta | EngineError | InvalidRequest]
"""News for one request. An error is its last. With a grammar, the first is ACCEPTED or an error."""

_NO_ANSWER = "No token could be chosen: the logits are not finite, or every token is banned."
_SLOWEST_STEP = 20  # times what it was expected to take
_SLOWEST_DISK_BYTES_PER_S = 50e6
_LOAD_WAIT_S = 0.01  # then new requests and commands get a look


@dataclass(slots=True)
class _Questions:
    """What a step asks of its logits."""

    prompt_scores: list[tuple[Group, Score]] = field(default_factory=list)
    draws: list[tuple[Sequence, Draw]] = field(default_factory=list)
    endings: list[tuple[Sequence, FinishReason]] = field(default_factory=list)  # with no draw
    failures: list[tuple[Group, InvalidRequest]] = field(default_factory=list)


class Engine:
    """Synchronous, and owned by one thread. Others may call `prepare`, and read properties."""

    def __init__(
        self,
        runner: Runner,
        plan: MemoryPlan,
        *,
        vocabulary: Vocabulary,
        eos_token_ids: frozenset[int],
        prefix_caching: bool,
        speculative: bool = False,
        store: Store | None = None,
        board: Board | None = None,
        hang_timeout_s: float = 10.0,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.board = board or Board()
        self.board.set_capacity(plan.capacity.blocks, plan.capacity.block_size)
        self._meter = Meter(self.board)
        self._hang_timeout_s = hang_timeout_s
        # The first step may have to read the weights from disk, and has no earlier one to go by.
        self._cold_start_s = plan.weight_bytes / _SLOWEST_DISK_BYTES_PER_S
        self._runner = runner
        self._max_model_len = plan.capacity.max_model_len
        self._vocabulary = vocabulary
        self._eos_token_ids = frozenset(t for t in eos_token_ids if 0 <= t < len(vocabulary.pieces))
        self._cache = KvCache(
            plan.capacity, runner.copy_block, prefix_caching=prefix_caching, store=store
        )
        self.governor = Governor(
            self._cache.pool, plan.capacity.block_size, self.board, self.post_usage
        )
        self._speculative = speculative
        self._clock = clock
        self._cost = StepCost()
        self._scheduler = Scheduler(self._cache, plan.capacity, self._cost, clock, self.board)
        self._guide = Guide(vocabulary, self._eos_token_ids)
        self._open: set[Group] = set()
        self._last_rules: Rules | None = None
        self._places = self._scheduler.free_slots

    @property
    def idle(self) -> bool:
        return not self._open

    @property
    def runner(self) -> Runner:
        return self._runner

    @property
    def places(self) -> int:
        """Running requests plus free slots, which stays the same when a request takes a slot."""
        return self._places

    @property
    def latest_queue_time_s(self) -> float:
        return self._meter.latest_queue_time_s

    def prepare(self, request: Request) -> Group:
        """Check a request and build its state, for `add`. Raises InvalidRequest."""
        vocab_size = len(self._vocabulary.pieces)
        check_request(request, vocab_size=vocab_size, max_model_len=self._max_model_len)
        rules = self._last_rules
        if rules is None or not rules.serve(request.sampling):
            check_lists(request.sampling, vocab_size=vocab_size)
            self._last_rules = rules = Rules(
                request.sampling, self._vocabulary, self._eos_token_ids
            )
        if rules.every_token_ends and request.sampling.min_tokens:
            param = "allowed_token_ids" if request.sampling.allowed_token_ids else "stop_token_ids"
            message = f"{param} leaves no token with which to reach min_tokens."
            raise InvalidRequest(message, param=param)
        if request.resume is not None:
            endings = rules.stops.tokens
            check_resume(request.resume, request, vocab_size=vocab_size, ending_tokens=endings)
        return Group(request, rules)

    def add(self, group: Group) -> None:
        self._open.add(group)
        if (grammar := group.request.sampling.grammar) is None:
            self._enqueue(group)
        else:
            self._guide.add(group, grammar.lark)
        if group.request.resume is not None:
            self.board.count("resumed_requests")

    def abort(self, group: Group) -> None:
        """Free all that a request holds. It may have finished already."""
        if self._guide.withdraw(group):
            self._discard(group)
        for sequence in (*group.running, *group.waiting):
            self._remove(sequence)

    def end(self, group: Group) -> list[Event]:
        """Abort an open request for an operator, and return its normal ending."""
        deltas = last_deltas(group)
        self.abort(group)
        self._meter.flushed(group, deltas)
        return [(group, delta) for delta in deltas]

    def obey(self, command: CacheCommand, answer: Future[Any]) -> None:
        self.governor.obey(command, answer)

    def vacate(self) -> None:
        self._guide.close()
        self._cache.pool.vacate()
        self.governor.announce()

    def clear_cache(self) -> None:
        self._cache.pool.reset()
        self.governor.announce()

    def adopt(self, runner: Runner) -> None:
        self._runner = runner
        self._cache.adopt(runner)
        self.governor.announce()

    def step(self) -> list[Event]:
        """Run one forward pass, and return what there is to tell."""
        if self.idle:
            return []
        self._cache.follow_disk()
        if self._guide.active and (verdicts := self._judge_grammars()):
            return verdicts
        started_s = self._clock()
        step = self._plan()
        if not step.slices:
            self._await_work()
            return []
        self._announce(step)
        events = self._compute(step)
        self.rest()  # not after an exception, so that the board names who was there
        work = step.work
        self._cost.observe(work, self._clock() - started_s)
        self.board.observe("step_tokens", work.stream_rows + work.prompt_rows)
        return events

    def rest(self, seconds: float = 0.0) -> None:
        """Show that the engine is alive and computes nothing for about this long. Send events."""
        self.board.beat(self._hang_timeout_s + seconds)
        self._cache.follow_disk()
        self.governor.flush()

    def flush_disk(self, timeout_s: float) -> bool:
        """Wait until the blocks computed so far are on disk. Any thread may call this."""
        disk = self._cache.pool.disk
        return disk is None or disk.flush(timeout_s)

    def post_usage(self) -> None:
        pool, running = self._cache.pool, self._scheduler.running_requests
        self._places = running + self._scheduler.free_slots
        self.board.set_usage(running, pool.used, pool.cached)
        by_tenant = self._scheduler.running_by_tenant
        self._meter.post_tenants(by_tenant, pool.take_changed_tenants(), pool.cached_for)

    def load(self) -> Load:
        pool, running = self._cache.pool, self._scheduler.running_requests
        return Load(
            running_requests=running,
            queued_requests=max(0, len(self._open) - running),
            used_kv_blocks=pool.used,
            cached_kv_blocks=pool.cached,
            total_kv_blocks=pool.total,
            kv_block_size=self._cache.block_size,
        )

    def close(self) -> None:
        for group in tuple(self._open):
            self.abort(group)
        if (disk := self._cache.pool.disk) is not None:
            disk.close()
        self._guide.close()
        self._runner.close()

    def _enqueue(self, group: Group) -> None:
        self._cache.pool.wake(group.namespace)
        self._scheduler.add(group)
        if (tenant := self._scheduler.limits(group)) is not None:
            self._cache.pool.limit(tenant)

    def _discard(self, group: Group) -> None:
        """End a request that the scheduler has never seen."""
        group.waiting.clear()
        self._open.remove(group)

    def _judge_grammars(self) -> list[Event]:
        events: list[Event] = []
        for group, refusal in self._guide.verdicts():
            if refusal is None:
                self._enqueue(group)
            else:
                self._discard(group)
            events.append((group, refusal or ACCEPTED))
        return events

    def _await_work(self) -> None:
        """All that could run is waiting for its grammar, or is being read from disk."""
        self.post_usage()
        if self._guide.busy:
            self._guide.wait(_LOAD_WAIT_S)
        else:
            self._cache.follow_disk(_LOAD_WAIT_S)
        self.rest()

    def _compute(self, step: Step) -> list[Event]:
        if not self._guide.active:
            self._runner.forward(step.slices)
            return self._record(step)
        self._guide.follow(step.sequences)
        self._runner.forward(step.slices)
        self._guide.gather(step.sequences)
        events = self._record(step)
        # Asked for now, the next masks are computed between steps, while cores are free.
        self._guide.follow([each for each in step.sequences if each in each.group.running])
        return events

    def _plan(self) -> Step:
        try:
            step = self._scheduler.schedule()
            if self._speculative:
                add_drafts(step, self._cache, self._cost)
        except Exception:  # with nobody to blame, one request could end engine after engine
            keys = {group.request.key for group in self._scheduler.contenders}
            self.board.beat(self._hang_timeout_s, keys)
            raise
        return step

    def _announce(self, step: Step) -> None:
        slack_s = _SLOWEST_STEP * self._cost.seconds(step.work) + self._cold_start_s
        self._cold_start_s = 0.0
        keys = {sequence.group.request.key for sequence in step.sequences}
        self.board.beat(self._hang_timeout_s + slack_s, keys)
        self.post_usage()

    def _record(self, step: Step) -> list[Event]:
        asked, row = _Questions(), 0
        for sequence, work in zip(step.sequences, step.slices, strict=True):
            if sequence.drafted:
                self.board.count("drafts")
                self.board.count("drafted_tokens", sequence.drafted)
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
            self._fail(group, events, fault)
        return events

    def _ask(self, asked: _Questions, sequence: Sequence, work: Slice, row: int) -> None:
        """Put a slice's logits to use, from `row` on: each scores or picks the token after it."""
        group, tokens = sequence.group, sequence.tokens
        sampling = group.request.sampling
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
        scores = self._runner.score([score for _, score in asked]) if asked else []
        for (group, _), score in zip(asked, scores, strict=True):
            if score is None:
                self._fail(group, events)
            else:
                group.prompt_scores.append(score)

    def _extend(self, asked: list[tuple[Sequence, Draw]], events: list[Event]) -> None:
        """Draw each sequence's next tokens, and score them if its request wants that.

        Each is drawn as it would be without a draft, so a draft decides only how many are kept.
        """
        draws = [draw for _, draw in asked]
        tokens = self._runner.sample(draws) if draws else []
        scores = self._score_draws(draws, tokens)
        spent = None  # a sequence whose remaining draws follow a wrong guess, or its end
        for index, ((sequence, draw), token) in enumerate(zip(asked, tokens, strict=True)):
            if sequence is spent or sequence.group.finished:  # a sibling may have failed
                continue
            score = scores.get(index)
            if token == NO_TOKEN or (score is None and draw.sampling.logprobs is not None):
                self._fail(sequence.group, events)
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
        self.board.count("accepted_tokens")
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
        scores = self._runner.score(list(asked.values())) if asked else []
        return dict(zip(asked, scores, strict=True))

    def _emit(self, sequence: Sequence, delta: Delta, events: list[Event]) -> None:
        group = sequence.group
        if not group.reported:
            group.reported = True
            scored = group.request.sampling.prompt_logprobs is not None
            scores = tuple(group.prompt_scores) if scored else None
            delta = replace(delta, prompt=PromptReport(group.cached_tokens or 0, scores))
        if sequence.drafted and delta.finish_reason is not None:
            self._drop_draft(sequence)
            delta = replace(delta, spec_dec_counters=sequence.output.counters)
        events.append((group, delta))
        sequence.suspect = False
        if delta.finish_reason is not None:
            self._remove(sequence)
        self._meter.sent(sequence, delta)

    def _fail(self, group: Group, events: list[Event], fault: InvalidRequest | None = None) -> None:
        if not group.finished:
            self.abort(group)
            self.board.count("failed_requests")
            events.append((group, fault or EngineError(_NO_ANSWER)))

    def _remove(self, sequence: Sequence) -> None:
        self._scheduler.remove(sequence)
        self._guide.release(sequence)
        if sequence.group.finished:
            self._open.remove(sequence.group)
