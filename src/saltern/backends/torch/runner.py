"""The torch backend's `Runner`."""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import torch

from saltern.backends.lora import Lora
from saltern.backends.runner import Capacity, Draw, Score, Slice
from saltern.backends.torch.device_memory import explaining_shortage
from saltern.backends.torch.residence import Residence, Setup
from saltern.backends.torch.sampler import Sampler
from saltern.backends.torch.staging import send
from saltern.backends.torch.step import StepBuffers
from saltern.backends.torch.stepper import Stepper
from saltern.contracts.errors import InvalidOption
from saltern.contracts.progress import Progress
from saltern.contracts.request import TokenScore


class TorchRunner:
    """On a GPU, `forward` only queues a step that has logits: `sample` or `score` waits for it."""

    media_encoder = None

    def __init__(self, setup: Setup, capacity: Capacity, progress: Progress) -> None:
        recorder, device = setup.recorder, setup.loader.device
        self._capacity, self._device, self._launching = capacity, device, setup.launching
        width = recorder.calls[-1].out.width
        self._sampler = Sampler(width, device)
        with explaining_shortage("loading the weights", device):
            self._logits = self._no_logits = torch.empty((0, width), device=device)
            self._buffers = StepBuffers(
                capacity,
                device,
                vocab_size=recorder.vocab_size,
                window=recorder.window,
                spare_blocks=setup.launching.spare_blocks(capacity),
            )
        self._residence = Residence(setup, capacity, progress)
        self.fingerprint = self._residence.fingerprint
        self._stepper: Stepper | None = None
        self._scored: dict[tuple[int, int, int], TokenScore] = {}  # by row, token and `top`
        self._ready()

    def forward(self, slices: Sequence[Slice]) -> None:
        stepper = self._ready()
        self._logits, self._scored = self._no_logits, {}
        with explaining_shortage("running a step", self._device):
            self._logits = stepper.run(slices)
        if self._logits.is_cuda and not len(self._logits):  # or the engine would time nothing
            torch.cuda.current_stream(self._device).synchronize()

    def sample(self, draws: Sequence[Draw]) -> list[int]:
        """Scores that the draws' requests want are taken now, so as not to wait behind a guess."""
        stepper = self._ready()
        places, asked = [], []
        for place, draw in enumerate(draws):
            if self._launching.run_ahead and draw.sampling.logprobs is not None:
                places.append(place)
                asked.append(Score(draw.row, 0, draw.sampling.logprobs))
        with explaining_shortage("running a step", self._device):
            tokens = self._sampler.draw(self._logits, draws)
            if not asked:
                return stepper.follow(draws, tokens)
            chosen = tokens[send(np.array(places, np.int64), self._device)].clamp_(min=0)
            scores = self._sampler.queue_scores(self._logits, asked, chosen)
            drawn = stepper.follow(draws, tokens)
        for each, score in zip(asked, scores(), strict=True):
            if score is not None:
                self._scored[each.row, score.token, each.top] = score
        return drawn

    def score(self, scores: Sequence[Score]) -> list[TokenScore | None]:
        self._residence.check_open()
        known = [self._scored.get((each.row, each.token, each.top)) for each in scores]
        if None not in known:
            return known
        with explaining_shortage("running a step", self._device):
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

    def load_adapter(self, slot: int, lora: Lora) -> None:
        raise InvalidOption("LoRA adapters need the native backend. Start with --backend native.")

    def unload_adapter(self, slot: int) -> None:
        """No slot is ever filled."""

    def release(self, *, thorough: bool) -> None:
        self._logits, self._stepper = self._no_logits, None
        self._residence.release(thorough=thorough)

    def restore(self) -> None:
        if self._residence.restore():
            self._ready()

    def close(self) -> None:
        self._logits, self._stepper = self._no_logits, None
        self._residence.close()

    def _ready(self) -> Stepper:
        """Graphs hold the addresses of the weights and the pool, so they come and go with them."""
        program, pool = self._residence.program, self._residence.pool
        if self._stepper is None:
            assert pool is not None
            with explaining_shortage("warming up", self._device):
                self._stepper = Stepper(
                    program, pool, self._buffers, self._capacity, self._launching, self._no_logits
                )
        return self._stepper
