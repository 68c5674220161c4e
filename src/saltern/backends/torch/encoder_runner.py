"""The torch backend's `EncoderRunner`. Each input is one slice, without KV blocks."""

from array import array
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import torch

from saltern.backends.encoding import EncoderCapacity, Input
from saltern.backends.torch.device_memory import explaining_shortage
from saltern.backends.torch.residence import Residence, Setup
from saltern.backends.torch.step import Paging, Step
from saltern.contracts.errors import EngineError
from saltern.contracts.progress import Progress


class TorchEncoderRunner:
    def __init__(self, setup: Setup, capacity: EncoderCapacity, progress: Progress) -> None:
        self._recorder, self._device, self._capacity = setup.recorder, setup.loader.device, capacity
        self._residence = Residence(setup, None, progress)
        self.fingerprint = self._residence.fingerprint
        if setup.launching.warm_up:
            with explaining_shortage("warming up", self._device):
                self._warm_up()

    def encode(self, inputs: Sequence[Input]) -> npt.NDArray[np.float32]:
        program = self._residence.program
        if not inputs:
            return np.empty((0, self._recorder.calls[-1].out.width), np.float32)
        with explaining_shortage("running a step", self._device):
            return np.array(program(self._step(inputs)).cpu().numpy(), np.float32)

    def release(self, *, thorough: bool) -> None:
        self._residence.release(thorough=thorough)

    def restore(self) -> None:
        self._residence.restore()

    def close(self) -> None:
        self._residence.close()

    def _warm_up(self) -> None:
        """Compile the kernels for each size of step now, while no watchdog is waiting."""
        capacity, learned = self._capacity, self._recorder.positions
        longest = learned.table.shape[0] - learned.first if learned else capacity.max_rows
        most = min(capacity.max_rows, longest * capacity.max_inputs)
        for rows in sorted({min(16 << power, most) for power in range(most.bit_length())}):
            sizes = [min(longest, rows - start) for start in range(0, rows, longest)]
            self._residence.program(self._step([Input(array("i", [0]) * size) for size in sizes]))

    def _step(self, inputs: Sequence[Input]) -> Step:
        counts = [len(each.tokens) for each in inputs]
        if len(inputs) > self._capacity.max_inputs or sum(counts) > self._capacity.max_rows:
            raise EngineError("A step is larger than the runner's capacity.")
        tokens, positions, types = np.concatenate([self._rows(each) for each in inputs], axis=1)
        starts = np.cumsum([0, *counts])

        def send(values: npt.ArrayLike) -> torch.Tensor:
            return torch.tensor(values, dtype=torch.int32, device=self._device)

        unpaged = Paging(send([]), send([]))
        return Step(
            tokens=send(tokens),
            positions=send(positions),
            starts=send(starts),
            lengths=send(counts),
            wanted=send(starts[1:] - 1),
            full=unpaged,
            sliding=unpaged,
            longest=max(counts),
            types=send(types),
        )

    def _rows(self, each: Input) -> npt.NDArray[np.int64]:
        """An input's tokens, their rows in the table of positions, and their types."""
        recorder, tokens = self._recorder, np.array(each.tokens, np.int64)
        types = np.zeros_like(tokens) if each.types is None else np.array(each.types, np.int64)
        if len(types) != len(tokens):
            raise EngineError(f"An input has {len(tokens)} tokens but {len(types)} token types.")
        learned, positions = recorder.positions, np.arange(len(tokens))
        if learned and (padding := learned.padding_token) is not None:
            positions = np.where(tokens == padding, 0, np.cumsum(tokens != padding)) + padding
        rows = np.stack((tokens, positions, types))
        most = learned.table.shape[0] if learned else len(tokens)
        limits = np.array([[recorder.vocab_size], [most], [recorder.token_types or 1]])
        if not len(tokens) or (rows < 0).any() or (rows >= limits).any():
            raise EngineError("An input is empty, too long, or has a token or type out of range.")
        return rows
