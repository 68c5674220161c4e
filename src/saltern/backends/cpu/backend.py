"""The native CPU `Backend` and `EncoderBackend`."""

import ctypes
from pathlib import Path

from saltern.backends.cpu.encoder_runner import CpuEncoderRunner, step_capacity
from saltern.backends.cpu.library import ThreadPool, choose_tier, load_kernels
from saltern.backends.cpu.media_encoder import TowerPlan
from saltern.backends.cpu.plan import Plan
from saltern.backends.cpu.precision import Precision
from saltern.backends.cpu.recorder import Recorder
from saltern.backends.cpu.runner import CpuRunner
from saltern.backends.cpu.weight_cache import MappedWeights, map_weights
from saltern.backends.encoding import EncoderCapacity
from saltern.backends.machine import usable_cpus
from saltern.backends.ops import Model, tower_of
from saltern.backends.runner import Capacity, Footprint
from saltern.contracts.progress import Progress


class _Recorded:
    """A model's plan on this CPU's kernels."""

    def __init__(
        self,
        model: Model,
        *,
        threads: int | None = None,
        quantization: str = "none",
        arithmetic: str = "auto",
    ) -> None:
        tier = choose_tier()
        self._kernels = load_kernels(tier)
        self._threads = threads or usable_cpus()
        precision = Precision(quantization, tier, portable=arithmetic == "portable")
        recorder, tower = Recorder(precision), tower_of(model)
        model(recorder)
        self._plan = Plan(recorder, self._kernels)
        self._tower = TowerPlan(tower, precision, self._kernels) if tower else None
        self._plans = [self._plan, self._tower.plan] if self._tower else [self._plan]
        shape = self._plan.shape(self._threads)
        layer_bytes: int = self._kernels.saltern_kv_bytes_per_token(ctypes.byref(shape))
        self.footprint = Footprint(
            backend="native",
            cpu_tier=tier,
            threads=self._threads,
            weight_bytes=sum(plan.weight_bytes for plan in self._plans),
            kv_bytes_per_token=layer_bytes * shape.layers,
            window_bytes_per_token=layer_bytes * shape.window_layers,
            window=shape.window or None,
            media=tower.shape if tower else None,
        )

    def _step_bytes(self, plan: Plan, capacity: Capacity) -> int:
        shape = plan.shape(self._threads, capacity)
        workspace_bytes: int = self._kernels.saltern_workspace_bytes(ctypes.byref(shape))
        return workspace_bytes + plan.buffers(capacity).size_bytes

    def _start(self, progress: Progress, folder: Path | None) -> tuple[ThreadPool, MappedWeights]:
        pool = ThreadPool(self._kernels, self._threads)
        packed = [weight for plan in self._plans for weight in plan.weights]
        weights = map_weights(packed, pool, progress, folder)
        weights.pages.touch()
        return pool, weights


class CpuBackend(_Recorded):
    def scratch_bytes(self, capacity: Capacity) -> int:
        tower = self._tower
        tower_bytes = self._step_bytes(tower.plan, tower.capacity) if tower else 0
        return self._step_bytes(self._plan, capacity) + tower_bytes

    def load(self, capacity: Capacity, progress: Progress, folder: Path | None = None) -> CpuRunner:
        return CpuRunner(self._plan, capacity, *self._start(progress, folder), self._tower)


class CpuEncoderBackend(_Recorded):
    def scratch_bytes(self, capacity: EncoderCapacity) -> int:
        return self._step_bytes(self._plan, step_capacity(capacity))

    def load(
        self, capacity: EncoderCapacity, progress: Progress, folder: Path | None = None
    ) -> CpuEncoderRunner:
        return CpuEncoderRunner(self._plan, step_capacity(capacity), *self._start(progress, folder))
