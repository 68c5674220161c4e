"""The native CPU `Backend` and `EncoderBackend`."""

import ctypes
from pathlib import Path

from saltern.backends.cpu.encoder_runner import CpuEncoderRunner, step_capacity
from saltern.backends.cpu.library import ThreadPool, choose_tier, load_kernels
from saltern.backends.cpu.plan import Plan
from saltern.backends.cpu.precision import Precision
from saltern.backends.cpu.recorder import Recorder
from saltern.backends.cpu.runner import CpuRunner
from saltern.backends.cpu.weight_cache import MappedWeights, map_weights
from saltern.backends.encoding import EncoderCapacity
from saltern.backends.machine import usable_cpus
from saltern.backends.ops import Model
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
        recorder = Recorder(Precision(quantization, tier, portable=arithmetic == "portable"))
        model(recorder)
        self._plan = Plan(recorder, self._kernels)
        shape = self._plan.shape(self._threads)
        layer_bytes: int = self._kernels.saltern_kv_bytes_per_token(ctypes.byref(shape))
        self.footprint = Footprint(
            backend="native",
            cpu_tier=tier,
            threads=self._threads,
            weight_bytes=self._plan.weight_bytes,
            kv_bytes_per_token=layer_bytes * shape.layers,
            window_bytes_per_token=layer_bytes * shape.window_layers,
            window=shape.window or None,
        )

    def _step_bytes(self, capacity: Capacity) -> int:
        shape = self._plan.shape(self._threads, capacity)
        workspace_bytes: int = self._kernels.saltern_workspace_bytes(ctypes.byref(shape))
        return workspace_bytes + self._plan.buffers(capacity).size_bytes

    def _start(self, progress: Progress, folder: Path | None) -> tuple[ThreadPool, MappedWeights]:
        pool = ThreadPool(self._kernels, self._threads)
        weights = map_weights(self._plan.weights, pool, progress, folder)
        weights.pages.touch()
        return pool, weights


class CpuBackend(_Recorded):
    def scratch_bytes(self, capacity: Capacity) -> int:
        return self._step_bytes(capacity)

    def load(self, capacity: Capacity, progress: Progress, folder: Path | None = None) -> CpuRunner:
        return CpuRunner(self._plan, capacity, *self._start(progress, folder))


class CpuEncoderBackend(_Recorded):
    def scratch_bytes(self, capacity: EncoderCapacity) -> int:
        return self._step_bytes(step_capacity(capacity))

    def load(
        self, capacity: EncoderCapacity, progress: Progress, folder: Path | None = None
    ) -> CpuEncoderRunner:
        return CpuEncoderRunner(self._plan, step_capacity(capacity), *self._start(progress, folder))
