"""Builds real engines on the tiny model, and gathers what they say."""

import random
import struct
from collections import defaultdict
from dataclasses import dataclass, field, replace

from saltern.contracts.errors import SalternError
from saltern.contracts.options import EngineOptions
from saltern.contracts.progress import no_progress
from saltern.contracts.request import (
    ACCEPTED,
    Delivered,
    Request,
    Resume,
    Sampling,
    SpecDecCounters,
)
from saltern.engine.core import Engine
from saltern.engine.kv.windows import span
from saltern.engine.memory import plan_memory
from saltern.launch.assembly.wiring import open_disk, open_fleet
from tests.engine.clock import Clock, cheap_rows

EOS = 2


def make_prompt(length, seed=0):
    generator = random.Random(seed)
    return tuple(generator.randrange(100, 40_000) for _ in range(length))


def make_request(prompt, *, n=1, salt=None, priority=0, max_tokens=8, **sampling):
    sampling = {"ignore_eos": True, "logprobs": 2} | sampling
    return Request(
        id="the same for all",
        prompt=make_prompt(prompt, seed=prompt) if isinstance(prompt, int) else tuple(prompt),
        sampling=Sampling(max_tokens=max_tokens, **sampling),
        n=n,
        cache_salt=salt,
        priority=priority,
    )


def bits(scores):
    return [
        (s.token, s.rank, struct.pack("d", s.logprob), [(t, struct.pack("d", p)) for t, p in s.top])
        for s in scores or ()
    ]


class Recorder:
    """Passes every call to the real runner, holding the engine to its Capacity."""

    def __init__(self, runner, capacity, clock):
        self.clock = clock
        self.runner = runner
        self.capacity = capacity
        self.fingerprint = runner.fingerprint
        self.media_encoder = runner.media_encoder
        self.sample, self.score, self.copy_block = runner.sample, runner.score, runner.copy_block
        self.read_block, self.write_block = runner.read_block, runner.write_block
        self.steps = []  # the (start, stop) of each slice
        self.before_step = lambda: None
        self.closed = 0

    @property
    def rows(self):
        return sum(stop - start for step in self.steps for start, stop in step)

    def forward(self, slices):
        self.before_step()
        capacity, size = self.capacity, self.capacity.block_size
        assert 1 <= len(slices) <= capacity.max_slices
        assert sum(s.stop - s.start for s in slices) <= capacity.max_rows
        assert sum(s.wanted for s in slices) <= capacity.max_wanted
        assert all(0 <= s.wanted <= s.stop - s.start > 0 for s in slices)
        assert all(s.stop <= capacity.max_model_len for s in slices)
        written = [
            block
            for s in slices
            for table in (s.blocks, s.window_blocks or ())
            for block in table[s.start // size : (s.stop - 1) // size + 1]
        ]
        assert len(set(written)) == len(written)
        self.steps.append([(s.start, s.stop) for s in slices])
        self.clock.run(slices)
        self.runner.forward(slices)

    def close(self):
        self.closed += 1
        self.runner.close()


@dataclass
class Answer:
    """All the deltas of one request."""

    deltas: list = field(default_factory=list)
    error: SalternError | None = None
    last_step: int = 0

    @property
    def prompt(self):
        assert all(delta.prompt is None for delta in self.deltas[1:])
        return self.deltas[0].prompt

    def of(self, choice):
        return [delta for delta in self.deltas if delta.choice == choice]

    def tokens(self, choice=0):
        return [token for delta in self.of(choice) for token in delta.tokens]

    def text(self, choice=0):
        return b"".join(delta.text for delta in self.of(choice))

    def ending(self, choice=0):
        *earlier, last = self.of(choice)
        assert all(delta.finish_reason is None for delta in earlier)
        return last.finish_reason, last.stop_reason

    def counters(self, choice=0):
        return self.of(choice)[-1].spec_dec_counters or SpecDecCounters()

    def choice(self, choice):
        """Everything about a choice that must not vary."""
        scores = [entry for delta in self.of(choice) for entry in bits(delta.scores)]
        return self.tokens(choice), self.text(choice), scores, self.ending(choice)

    def resumed(self, request, *, suspect=False):
        """The request that asks for the rest of this answer, or None if it is whole."""
        choices = tuple(
            Delivered(tuple(self.tokens(i)), any(delta.finish_reason for delta in self.of(i)))
            for i in range(request.n)
        )
        resume = Resume(choices=choices, prompt_reported=bool(self.deltas), suspect=suspect)
        return replace(request, resume=resume) if resume.open_choices else None

    def exact(self):
        choices = sorted({delta.choice for delta in self.deltas})
        return bits(self.prompt.scores), [self.choice(choice) for choice in choices]


class Rig:
    """`step_ms` gives the time that a step of so many rows takes on the engine's clock.

    With `spare_window_blocks`, the window pool has that many more than one sequence needs.
    """

    def __init__(
        self,
        backend,
        vocabulary,
        *,
        max_positions=512,
        blocks=64,
        spare_window_blocks=None,
        block_size=16,
        speculative="none",
        step_ms=cheap_rows,
        board=None,
        hang_timeout_s=600.0,
        **options,
    ):
        footprint = backend.footprint
        token_bytes = footprint.kv_bytes_per_token + footprint.window_bytes_per_token
        size_bytes = blocks * block_size * token_bytes
        if options.get("kv_disk") is not None:
            options["kv_disk"] = str(options["kv_disk"])
        options = EngineOptions(kv_cache_size=size_bytes, block_size=block_size, **options)
        plan = plan_memory(backend, options, max_positions=max_positions, usable_bytes=2**34)
        if spare_window_blocks is not None:
            least = min(blocks, span(plan.capacity))
            pools = {"blocks": blocks, "window_blocks": least + spare_window_blocks}
            length = min(plan.capacity.max_model_len, blocks * block_size)
            plan = replace(plan, capacity=replace(plan.capacity, max_model_len=length, **pools))
        self.clock = Clock(step_ms)
        self.runner = Recorder(backend.load(plan.capacity, no_progress), plan.capacity, self.clock)
        self.engine = Engine(
            self.runner,
            plan,
            vocabulary=vocabulary,
            eos_token_ids=frozenset({EOS}),
            prefix_caching=options.enable_prefix_caching,
            speculative=speculative == "ngram",
            store=open_disk(self.runner, backend.footprint, options),
            membership=open_fleet(backend.footprint, options),
            board=board,
            hang_timeout_s=hang_timeout_s,
            clock=self.clock,
        )
        self.answers = defaultdict(Answer)

    def add(self, request):
        group = self.engine.prepare(request)
        self.engine.add(group)
        return group

    def step(self, count=1):
        for _ in range(count):
            for group, item in self.engine.step():
                answer = self.answers[group]
                assert answer.error is None
                answer.last_step = len(self.runner.steps)
                if isinstance(item, SalternError):
                    answer.error = item
                elif item is not ACCEPTED:
                    answer.deltas.append(item)

    def drain(self):
        while not self.engine.idle:
            assert len(self.runner.steps) < 20_000, "the engine is not making progress"
            self.step()
        load = self.engine.load()
        assert (load.running_requests, load.queued_requests, load.used_kv_blocks) == (0, 0, 0)

    def settle(self):
        """Wait for the disk's pending work, and take in its results."""
        for _ in range(2):  # a write that failed leads to removals
            assert self.engine.flush_disk(30)
            self.engine.rest()

    def run(self, *requests):
        groups = [self.add(request) for request in requests]
        self.drain()
        return [self.answers[group] for group in groups]
