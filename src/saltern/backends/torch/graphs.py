"""Captures a decode step once for each of a few batch sizes, and replays it."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import torch

from saltern.backends.torch.step import Step, StepBuffers

Replay = Callable[[], None]

Capture = Callable[[Callable[[], None]], Replay]
"""Records the device's share of some work. A replay repeats it, on the same addresses."""


class CudaCapture:
    """All its graphs share one pool of memory, so none may leave a result there."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, work: Callable[[], None]) -> Replay:
        graph = torch.cuda.CUDAGraph()
        # Other threads may be using the GPU, as the old weights do during an update.
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            work()
        replay: Replay = graph.replay
        return replay


def bucket_sizes(most: int) -> list[int]:
    """Padding is nearly free up to 16 rows. Above that it is less than one tile of a product."""
    sizes = [1, 2, 4, 8, *range(16, 128, 16), *range(128, most, 64)]
    return [*(size for size in sizes if size < most), most]


class Graphs:
    """`logits` is [most slices, vocabulary], and every replay writes to it."""

    def __init__(
        self,
        program: Callable[[Step], torch.Tensor],
        buffers: StepBuffers,
        logits: torch.Tensor,
        capture: Capture,
    ) -> None:
        self._logits, self._sizes = logits, bucket_sizes(len(logits))
        self._replays: dict[int, Replay] = {}
        for size in reversed(self._sizes):  # the smaller ones fit in the memory of the largest
            work = partial(_run, program, buffers.fill([], padded=size), logits[:size])
            work()  # compiles and loads the kernels, which a capture may not
            self._replays[size] = capture(work)

    def bucket(self, slices: int) -> int:
        return self._sizes[bisect_left(self._sizes, slices)]

    def replay(self, slices: int) -> torch.Tensor:
        """Run the step that the buffers hold, padded to its bucket. The result is the caller's."""
        self._replays[self.bucket(slices)]()
        return self._logits[:slices].clone()


def _run(program: Callable[[Step], torch.Tensor], step: Step, logits: torch.Tensor) -> None:
    logits.copy_(program(step))
