"""The torch backend's `Runner`."""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import torch

from saltern.backends.runner import Capacity, Draw, Score, Slice
from saltern.backends.torch.residence import Residence, Setup
from saltern.backends.torch.sampler import Sampler
from saltern.backends.torch.step import StepBuffers
from saltern.contracts.progress import Progress
from saltern.contracts.request import TokenScore


class TorchRunner:
    def __init__(self, setup: Setup, capacity: Capacity, progress: Progress) -> None:
        recorder, device = setup.recorder, setup.loader.device
        self._residence = Residence(setup, capacity, progress)
        self.fingerprint = self._residence.fingerprint
        self._buffers = StepBuffers(
            capacity, device, vocab_size=recorder.vocab_size, window=recorder.window
        )
        width = recorder.calls[-1].out.width
        self._sampler = Sampler(width, device)
        self._logits = self._no_logits = torch.empty((0, width), device=device)

    def forward(self, slices: Sequence[Slice]) -> None:
        program = self._residence.program
        self._logits = self._no_logits
        if slices:
            self._logits = program(self._buffers.fill(slices))

    def sample(self, draws: Sequence[Draw]) -> list[int]:
        self._residence.check_open()
        return self._sampler.sample(self._logits, draws)

    def score(self, scores: Sequence[Score]) -> list[TokenScore | None]:
        self._residence.check_open()
        return self._sampler.score(self._logits, scores)

    def logits(self, row: int) -> npt.NDArray[np.float32]:
        self._residence.check_open()
        assert row >= 0
        return np.array(self._logits[row].cpu().numpy(), np.float32)

    def copy_block(self, source: int, target: int) -> None:
        self._residence.check_open()
        if (pool := self._residence.pool) is not None:
            pool.copy(source, target)

    def read_block(self, block: int, into: bytearray) -> None:
        if (pool := self._residence.pool) is not None:
            pool.read(block, into)

    def write_block(self, block: int, data: bytearray) -> None:
        if (pool := self._residence.pool) is not None:
            pool.write(block, data)

    def release(self, *, thorough: bool) -> None:
        self._logits = self._no_logits
        self._residence.release(thorough=thorough)

    def restore(self) -> None:
        self._residence.restore()

    def close(self) -> None:
        self._logits = self._no_logits
        self._residence.close()
