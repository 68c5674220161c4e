"""A model's weights and KV cache on the device, which a sleep gives back and a wake loads again."""

import contextlib
import hashlib
import os
from dataclasses import dataclass

import torch

from saltern.backends.runner import Capacity
from saltern.backends.torch.device_memory import explaining_shortage
from saltern.backends.torch.pool import Pool
from saltern.backends.torch.program import Program
from saltern.backends.torch.recorder import Recorder
from saltern.backends.torch.stepper import Launching
from saltern.backends.torch.weights import Loaded, Loader, tensors_of
from saltern.contracts.errors import EngineError, ModelError
from saltern.contracts.progress import Progress, no_progress


@dataclass(frozen=True, slots=True)
class Setup:
    """All that is known before a weight is read."""

    recorder: Recorder
    loader: Loader
    threads: int
    launching: Launching


class Residence:
    def __init__(self, setup: Setup, capacity: Capacity | None, progress: Progress) -> None:
        """An encoder has no KV cache, and so no `capacity`."""
        self._setup, self._capacity = setup, capacity
        self._weights = setup.recorder.weights()
        self._closed = False
        self._program: Program | None = None
        self.pool: Pool | None = None  # a reference to it keeps its memory
        loaded, self._digest = self._load(progress)
        self._bind(loaded)
        kernels, device = setup.loader.kernels, setup.loader.device
        facts = (
            ("torch", str(torch.__version__), kernels.version),
            (str(kernels.dtype), str(kernels.kv_dtype)),
            torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
            (setup.recorder.digest(), self._digest),
        )
        self.fingerprint = "fp_" + hashlib.sha256(repr(facts).encode()).hexdigest()[:20]

    @property
    def program(self) -> Program:
        """Loads the weights if they are away."""
        self.check_open()
        if self._program is None:
            self._bind(self._reload())
        if torch.get_num_threads() != self._setup.threads:  # each thread has its own setting
            torch.set_num_threads(self._setup.threads)
        assert self._program is not None
        return self._program

    def check_open(self) -> None:
        if self._closed:
            raise EngineError("The model has been unloaded.")

    def release(self, *, thorough: bool) -> None:
        self._program = self.pool = None
        if self._setup.loader.device.type == "cuda":
            torch.cuda.empty_cache()
        if thorough:
            tensors = (tensor for weight in self._weights for tensor in tensors_of(weight))
            for path in {path for tensor in tensors for path in tensor.paths}:
                with contextlib.suppress(OSError), path.open("rb") as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def restore(self) -> bool:
        """Return whether the weights are there, as they are unless it is closed."""
        if self._program is None and not self._closed:
            self._bind(self._reload())
        return not self._closed

    def close(self) -> None:
        self._closed = True
        self.release(thorough=False)

    def _load(self, progress: Progress) -> tuple[Loaded, bytes]:
        torch.set_num_threads(self._setup.threads)
        with explaining_shortage("loading the weights", self._setup.loader.device):
            return self._setup.loader.load(self._weights, self._setup.threads, progress)

    def _reload(self) -> Loaded:
        with contextlib.suppress(OSError, ModelError):
            loaded, digest = self._load(no_progress)
            if digest == self._digest:
                return loaded
        raise EngineError(
            "The torch backend wakes from the model's files, and they have changed or gone since "
            "they were loaded. Put them back, or call /update_weights, and then wake it again."
        )

    def _bind(self, loaded: Loaded) -> None:
        recorder, loader = self._setup.recorder, self._setup.loader
        pool = None
        if capacity := self._capacity:
            spares = self._setup.launching.spare_blocks(capacity)
            with explaining_shortage("allocating the KV cache", loader.device):
                pool = Pool(recorder, capacity, loader.kernels.kv_dtype, loader.device, spares)
        self._program = Program(recorder.calls, loader.kernels, loaded, pool, loader.device)
        self.pool = pool
