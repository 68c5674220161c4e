"""The engine proper. A step is schedule, run, record."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from typing import Any

from saltern.backends.runner import Runner
from saltern.contracts.client import Load
from saltern.contracts.errors import InvalidRequest
from saltern.contracts.handoff import HandoffCommand
from saltern.contracts.operating.cache_commands import CacheCommand, Evict, Reset
from saltern.contracts.request import (
    Request,
)
from saltern.contracts.state.board import Board
from saltern.engine.checks import check_lists, check_request, check_resume
from saltern.engine.disk.store import Store
from saltern.engine.grammar.guide import Guide
from saltern.engine.handoff.decode import Decode
from saltern.engine.handoff.prefill import Prefill
from saltern.engine.handoff.side import Membership, Side
from saltern.engine.kv.cache import KvCache
from saltern.engine.kv.governor import Governor
from saltern.engine.media.feed import Feed
from saltern.engine.media.tiles import tiles_of
from saltern.engine.memory import MemoryPlan
from saltern.engine.meter import Meter
from saltern.engine.operating.aborting import last_deltas
from saltern.engine.recording.recorder import Recorder
from saltern.engine.recording.rules import Rules
from saltern.engine.scheduling.drafts import add_drafts
from saltern.engine.scheduling.roster import Event, Roster
from saltern.engine.scheduling.scheduler import Scheduler
from saltern.engine.scheduling.step import Step
from saltern.engine.scheduling.timing import StepCost
from saltern.engine.sequence import Group, Sequence
from saltern.formats.vocabulary import Vocabulary

_SLOWEST_STEP = 20  # times what it was expected to take
_SLOWEST_DISK_BYTES_PER_S = 50e6
_LOAD_WAIT_S = 0.01  # then new requests and commands get a look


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
        membership: Membership | None = None,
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
        self.max_tile_bytes = plan.max_tile_bytes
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
        self._side = _side_of(runner, membership, self._cache, self.board)
        encoder = runner.media_encoder
        self._media_shape = None if encoder is None else encoder.shape
        self._feed = Feed(encoder, plan.capacity, clock, caching=prefix_caching)
        self._scheduler = Scheduler(
            self._cache, plan.capacity, self._cost, clock, self.board, self._side, self._feed
        )
        self._guide = Guide(vocabulary, self._eos_token_ids)
        self._roster = Roster(
            self._scheduler, self._cache.pool, self._guide, self._side, self.board
        )
        self._recorder = Recorder(
            runner, self._cache, self._scheduler, self._roster, self._side, self._meter, self.board
        )
        self._last_rules: Rules | None = None
        self._places = self._scheduler.free_slots

    @property
    def idle(self) -> bool:
        return not self._roster.open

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
        tiles = tiles_of(request, self._media_shape)
        self._side.check(request, () if tiles is None else tiles.marks)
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
        return Group(request, rules, tiles)

    def add(self, group: Group) -> None:
        self._roster.add(group)

    def abort(self, group: Group) -> None:
        """Free all that a request holds. It may have finished already."""
        self._roster.abort(group)

    def end(self, group: Group) -> list[Event]:
        """Abort an open request for an operator, and return its normal ending."""
        deltas = last_deltas(group)
        self.abort(group)
        self._meter.flushed(group, deltas)
        return [(group, delta) for delta in deltas]

    def obey(self, command: CacheCommand, answer: Future[Any]) -> None:
        if isinstance(command, HandoffCommand):
            result = self._side.obey(command)
            self.governor.announce()
            answer.set_result(result)
            return
        if isinstance(command, Reset | Evict):
            namespace = command.namespace if isinstance(command, Evict) else None
            self._side.drop(namespace)
            self._feed.drop(namespace)
        self.governor.obey(command, answer)

    def vacate(self) -> None:
        self._guide.close()
        self._side.drop()
        self._feed.start_afresh(self._feed.encoder)
        self._cache.pool.vacate()
        self.governor.announce()

    def clear_cache(self) -> None:
        self._side.drop()
        self._feed.drop()
        self._cache.pool.reset()
        self.governor.announce()

    def adopt(self, runner: Runner) -> None:
        self._side.drop()
        self._runner = self._recorder.runner = self._side.runner = runner
        self._feed.start_afresh(runner.media_encoder)
        self._cache.adopt(runner)
        self.governor.announce()

    def step(self) -> list[Event]:
        """Run one forward pass, and return what there is to tell."""
        if self.idle:
            return []
        self._cache.follow_disk()
        self._side.news.clear()
        if news := self._roster.follow():
            return news
        self._feed.advance(self._announce)
        started_s = self._clock()
        step = self._plan()
        if not step.slices:
            self._feed.expect(step.blocked, None)
            self._await_work(0.0 if step.blocked else _LOAD_WAIT_S)
            return []
        self._announce(step.sequences, self._cost.seconds(step.work))
        self._cold_start_s = 0.0
        events = self._compute(step)
        self.rest()  # not after an exception, so that the board names who was there
        work, took_s = step.work, self._clock() - started_s
        if step.typical:
            self._cost.observe(work, took_s)
        self._feed.expect(step.blocked, step.spare_s(took_s) if step.blocked else None)
        self.board.observe("step_tokens", work.stream_rows + work.prompt_rows)
        return events

    def rest(self, seconds: float = 0.0) -> None:
        """Show that the engine is alive and computes nothing for about this long. Send events."""
        self.board.beat(self._hang_timeout_s + seconds)
        self._cache.follow_disk()
        if self.idle:
            self._feed.expect([], None)
        if self._side.tidy():
            self.post_usage()
        self.governor.flush()

    def flush_disk(self, timeout_s: float) -> bool:
        """Wait until the blocks computed so far are on disk. Any thread may call this."""
        disk = self._cache.pool.disk
        return disk is None or disk.flush(timeout_s)

    def post_usage(self) -> None:
        pool, running = self._cache.pool, self._scheduler.running_requests
        self._places = running + self._scheduler.free_slots
        self.board.set_usage(running, *self._cache.usage)
        by_tenant = self._scheduler.running_by_tenant
        self._meter.post_tenants(by_tenant, pool.take_changed_tenants(), pool.cached_for)

    def load(self) -> Load:
        pool, running = self._cache.pool, self._scheduler.running_requests
        used, cached = self._cache.usage
        return Load(
            running_requests=running,
            queued_requests=max(0, len(self._roster.open) - running),
            used_kv_blocks=used,
            cached_kv_blocks=cached,
            total_kv_blocks=pool.total,
            kv_block_size=self._cache.block_size,
            kv_sessions=self.board.load().kv_sessions,
        )

    def close(self) -> None:
        for group in tuple(self._roster.open):
            self.abort(group)
        self._side.close()
        if (disk := self._cache.pool.disk) is not None:
            disk.close()
        self._guide.close()
        self._runner.close()

    def _await_work(self, wait_s: float) -> None:
        """All that could run is waiting for its grammar or media, the disk or another engine."""
        self.post_usage()
        if self._guide.busy:
            self._guide.wait(wait_s)
        elif self._cache.reading:
            self._cache.follow_disk(wait_s)
        else:
            self._side.news.wait(wait_s)
        self.rest()

    def _compute(self, step: Step) -> list[Event]:
        if not self._guide.active:
            self._runner.forward(step.slices)
            return self._recorder.record(step)
        self._guide.follow(step.sequences)
        self._runner.forward(step.slices)
        self._guide.gather(step.sequences)
        events = self._recorder.record(step)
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

    def _announce(self, sequences: Collection[Sequence], expected_s: float) -> None:
        slack_s = _SLOWEST_STEP * expected_s + self._cold_start_s
        keys = {sequence.group.request.key for sequence in sequences}
        self.board.beat(self._hang_timeout_s + slack_s, keys)
        self.post_usage()


def _side_of(runner: Runner, terms: Membership | None, cache: KvCache, board: Board) -> Side:
    if terms is None:
        return Side(runner)
    return (Decode if terms.listener is None else Prefill)(runner, terms, cache, board)
