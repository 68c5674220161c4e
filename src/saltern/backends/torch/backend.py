"""The torch `Backend` and `EncoderBackend`."""

import math
from collections import Counter
from pathlib import Path

import torch

from saltern.backends.encoding import EncoderCapacity
from saltern.backends.machine import usable_cpus
from saltern.backends.ops import Model
from saltern.backends.runner import Capacity, Footprint
from saltern.backends.torch import packed
from saltern.backends.torch.encoder_runner import TorchEncoderRunner
from saltern.backends.torch.kernels import Kernels
from saltern.backends.torch.plain_attention import BAG_KEYS, GROUP_ITEMS
from saltern.backends.torch.pool import bytes_per_token
from saltern.backends.torch.program import peak_bytes
from saltern.backends.torch.recorder import Recorder
from saltern.backends.torch.residence import Setup
from saltern.backends.torch.runner import TorchRunner
from saltern.backends.torch.sampler import sampler_bytes
from saltern.backends.torch.stepper import Launching
from saltern.backends.torch.weights import DTYPES, Loader, Product
from saltern.contracts.progress import Progress
from saltern.formats.mxfp4 import MXFP4

_TEMPORARIES = 4  # a kernel's, for each result that is held


class _Recorded:
    def __init__(
        self,
        model: Model,
        *,
        device: str = "cpu",
        threads: int | None = None,
        kernels: Kernels | None = None,
        launching: Launching | None = None,
    ) -> None:
        """`kernels` and `launching` take the place of the device's own."""
        recorder = self._recorder = Recorder()
        model(recorder)
        packed_bytes, exact = None, False
        if kernels is None and device == "cpu":
            kernels, exact = packed.PackedKernels(), packed.is_exact()
            packed_bytes = 2 if packed.can_pack() else 4
        elif kernels is None:
            from saltern.backends.torch.triton.kernels import TritonKernels

            kernels = TritonKernels(_main_dtype(recorder))
        loader = Loader(kernels, torch.device(device), packed_bytes)
        launching = launching or Launching.on(device)
        self._setup = Setup(recorder, loader, threads or usable_cpus(), launching)
        self.footprint = Footprint(
            backend="torch",
            device=device,
            exact=exact,
            cpu_tier=torch.backends.cpu.get_cpu_capability().lower(),
            threads=self._setup.threads,
            weight_bytes=loader.size_bytes(recorder.weights()),
            kv_bytes_per_token=bytes_per_token(recorder, kernels.kv_dtype, sliding=False),
            window_bytes_per_token=bytes_per_token(recorder, kernels.kv_dtype, sliding=True),
            window=recorder.window,
        )

    def _step_bytes(self, rows: int, wanted: int) -> int:
        return _TEMPORARIES * peak_bytes(self._recorder.calls, rows, wanted)


class TorchBackend(_Recorded):
    def scratch_bytes(self, capacity: Capacity) -> int:
        tables = 8 * capacity.max_slices * -(-capacity.max_model_len // capacity.block_size)
        step = self._step_bytes(capacity.max_rows, capacity.max_wanted)
        step += self._runner_bytes(capacity)
        return tables + step + self._expert_bytes(capacity) + self._gathered_bytes(capacity)

    def load(
        self, capacity: Capacity, progress: Progress, folder: Path | None = None
    ) -> TorchRunner:
        """Nothing is kept on disk, so `folder` stays empty."""
        return TorchRunner(self._setup, capacity, progress)

    def _runner_bytes(self, capacity: Capacity) -> int:
        """The sampler's temporaries, the spare blocks, and the graphs' own pool and logits."""
        footprint, launching, slices = self.footprint, self._setup.launching, capacity.max_slices
        width = self._recorder.vocab_size
        token_bytes = footprint.kv_bytes_per_token + footprint.window_bytes_per_token
        size_bytes = launching.spare_blocks(capacity) * capacity.block_size * token_bytes
        if launching.capture is not None:
            size_bytes += self._step_bytes(slices, slices) + 3 * 4 * slices * width
        return size_bytes + sampler_bytes(width, self._setup.loader.device)

    def _expert_bytes(self, capacity: Capacity) -> int:
        """Every chosen expert's results for each row, and on the CPU one expert out of MXFP4."""
        size_bytes = 0
        for bank in self._recorder.banks:
            gate = bank.experts[0].gate
            items = capacity.max_rows * bank.chosen * (2 * gate.outputs + gate.inputs)
            if self.footprint.device == "cpu" and gate.parts[0].dtype == MXFP4:
                items += 3 * gate.outputs * gate.inputs
            size_bytes = max(size_bytes, 4 * items)
        return size_bytes

    def _gathered_bytes(self, capacity: Capacity) -> int:
        """Plain attention copies the keys that it reads, and keeps an index of them all."""
        if self.footprint.device != "cpu":
            return 0
        layer, length = self._recorder.layers[0], capacity.max_model_len
        indexed = length * layer.kv_heads + 2 * min(length, BAG_KEYS) * layer.heads
        keys = min(capacity.max_slices, capacity.max_rows) * indexed
        items = min(4 * GROUP_ITEMS, capacity.max_rows * layer.heads * length)
        return 8 * keys + 4 * _TEMPORARIES * max(items, length * layer.kv_heads * layer.head_dim)


class TorchEncoderBackend(_Recorded):
    def scratch_bytes(self, capacity: EncoderCapacity) -> int:
        return self._step_bytes(capacity.max_rows, min(capacity.max_inputs, capacity.max_rows))

    def load(
        self, capacity: EncoderCapacity, progress: Progress, folder: Path | None = None
    ) -> TorchEncoderRunner:
        return TorchEncoderRunner(self._setup, capacity, progress)


def _main_dtype(recorder: Recorder) -> torch.dtype:
    """That of most weights. Those in GGUF's blocks become float16, which their scales are."""
    items: Counter[torch.dtype] = Counter()
    for weight in recorder.weights():
        for part in weight.parts if isinstance(weight, Product) else ():
            if part.dtype != MXFP4:
                items[DTYPES.get(part.dtype, torch.float16)] += math.prod(part.shape)
    return items.most_common(1)[0][0]
