"""An encoder's engine. A step is take, run, record."""

from __future__ import annotations

import math
import time
from concurrent.futures import Future
from typing import Any

import numpy as np
import numpy.typing as npt

from saltern.backends.encoding import EncoderRunner
from saltern.contracts.client import ModelKind, wrong_kind
from saltern.contracts.encoding import Encoded, EncodeRequest
from saltern.contracts.errors import EngineError
from saltern.contracts.operating.cache_commands import CacheCommand
from saltern.contracts.request import Request
from saltern.contracts.state.board import Board
from saltern.engine.encoder.checks import check_encoding
from saltern.engine.encoder.plan import EncoderPlan
from saltern.engine.encoder.queue import InputQueue, Step, Task
from saltern.engine.meter import Meter
from saltern.models.encoder import Encoder

Event = tuple[Task, Encoded | EngineError]

_NOT_FINITE = "The model's output is not finite. Its weights may be damaged."
_SLOWEST_STEP = 20  # times what it was expected to take
_SLOWEST_DISK_BYTES_PER_S = 50e6
_FIRST_GUESS_BYTES_PER_S = 80e9  # of weights, for each token
_LEAST_NORM = 1e-12  # as in sentence-transformers


def kind_of(model: Encoder) -> ModelKind:
    return "cross_encoder" if model.labels else "embedder"


class EncoderEngine:
    """Synchronous, and owned by one thread. Others may call `prepare`, and read properties."""

    def __init__(
        self,
        runner: EncoderRunner,
        model: Encoder,
        plan: EncoderPlan,
        *,
        board: Board | None = None,
        hang_timeout_s: float = 10.0,
    ) -> None:
        self.board = board or Board()
        self.board.set_capacity(0, 0)
        self.places = plan.limits.max_batch_size  # so many requests could share the next step
        self.latest_queue_time_s = 0.0
        self.max_tile_bytes = 0  # it takes no media
        self._model = model
        self._plan = plan
        self._queue = InputQueue(plan.limits)
        self._meter = Meter(self.board)
        self._hang_timeout_s = hang_timeout_s
        self._token_s = plan.weight_bytes / _FIRST_GUESS_BYTES_PER_S
        # The first step may have to read the weights from disk.
        self._cold_start_s = plan.weight_bytes / _SLOWEST_DISK_BYTES_PER_S
        self.runner = runner

    @property
    def idle(self) -> bool:
        return self._queue.empty

    def prepare(self, request: Request | EncodeRequest) -> Task:
        """Check a request and build its state, for `add`. Raises InvalidRequest."""
        if isinstance(request, Request):
            raise wrong_kind(kind_of(self._model), "generator")
        check_encoding(request, self._model, self._plan.limits)
        return Task(request, typed=self._model.token_types > 1)

    def add(self, task: Task) -> None:
        self._queue.add(task)
        if task.request.resume is not None:
            self.board.count("resumed_requests")

    def abort(self, task: Task) -> None:
        """Free a request. It may have finished already."""
        if not task.finished:
            task.finished = True
            self._queue.remove(task)

    def end(self, task: Task) -> list[Event]:
        """Abort a request whose caller still listens."""
        self.abort(task)
        return [(task, Encoded(0, b"", "abort"))]

    def step(self) -> list[Event]:
        """Run one forward pass, and return what there is to tell."""
        if self.idle:
            return []
        step, started_s = self._queue.next_step(), time.monotonic()
        inputs = [each for taken in step.values() for each in taken]
        tokens = sum(len(each.tokens) for each in inputs)
        slack_s = _SLOWEST_STEP * self._token_s * tokens + self._cold_start_s
        self.board.beat(self._hang_timeout_s + slack_s, [task.request.key for task in step])
        self.post_usage()
        events = self._record(step, self.runner.encode(inputs), started_s)
        self.rest()  # not after an exception, so that the board names who was there
        self._token_s, self._cold_start_s = (time.monotonic() - started_s) / tokens, 0.0
        self.board.observe("step_tokens", tokens)
        return events

    def rest(self, seconds: float = 0.0) -> None:
        """Show that the engine is alive and computes nothing for about this long."""
        self.board.beat(self._hang_timeout_s + seconds)

    def post_usage(self) -> None:
        running = self._queue.running_by_tenant
        self.board.set_usage(sum(running.values()), 0, 0)
        self._meter.post_tenants(running, (), lambda tenant: 0)

    def adopt(self, runner: EncoderRunner) -> None:
        self.runner = runner

    def obey(self, command: CacheCommand, answer: Future[Any]) -> None:
        raise wrong_kind(kind_of(self._model), "generator")

    def flush_disk(self, timeout_s: float) -> bool:
        """An encoder keeps nothing between steps: not on disk, in its runner, or in a cache."""
        return True

    def vacate(self) -> None:
        pass

    def clear_cache(self) -> None:
        pass

    def close(self) -> None:
        self.runner.close()

    def _record(self, step: Step, rows: npt.NDArray[np.float32], started_s: float) -> list[Event]:
        events: list[Event] = []
        start = 0
        for task, inputs in step.items():
            own, start = rows[start : start + len(inputs)], start + len(inputs)
            if not np.isfinite(own).all():
                self.abort(task)
                self.board.count("failed_requests")
                events.append((task, EngineError(_NOT_FINITE)))
                continue
            task.suspect = False
            if task.all_taken:
                self.abort(task)
            values = self._finish_rows(own, task.request).astype(np.float32).tobytes()
            events.append((task, Encoded(len(inputs), values, "stop" if task.finished else None)))
            self._count(task, [len(each.tokens) for each in inputs], started_s)
        return events

    def _finish_rows(
        self, rows: npt.NDArray[np.float32], request: EncodeRequest
    ) -> npt.NDArray[np.floating]:
        """The model's closing step. No row's bits depend on the others, or on the CPU."""
        model, asked = self._model, request.activation
        if model.labels:
            if asked is False or model.score_activation == "identity":
                return rows
            return np.array([list(map(_sigmoid, row)) for row in rows.tolist()])
        rows = rows[:, : request.dimensions]
        if not (model.normalize or request.dimensions is not None if asked is None else asked):
            return rows
        wide = rows.astype(np.float64)
        squares = np.cumsum(wide * wide, axis=1)[:, -1:]  # unlike `sum`, it adds in one order
        return wide / np.maximum(np.sqrt(squares), _LEAST_NORM)

    def _count(self, task: Task, lengths: list[int], started_s: float) -> None:
        """As rows go out. A resumed request sends none twice, so nothing is counted twice."""
        board, tenant, created_s = self.board, task.namespace.tenant, task.request.created_s
        board.count("prompt_tokens", sum(lengths))
        board.tenants.count(tenant, "prompt_tokens", sum(lengths))
        if task.taken == len(lengths):
            self.latest_queue_time_s = max(0.0, started_s - created_s)
            board.observe("queue_time_s", self.latest_queue_time_s)
            board.observe("prompt_length", sum(task.request.lengths))
        if task.finished:
            board.count("stopped_choices")
            board.observe("request_time_s", max(0.0, time.monotonic() - created_s))
            board.tenants.count(tenant, "finished_requests")


def _sigmoid(value: float) -> float:
    small = math.exp(-abs(value))
    return (1.0 if value >= 0 else small) / (1.0 + small)
