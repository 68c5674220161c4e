"""Marks for tests that need a GPU, and sequences to drive a runner with."""

import random
from array import array

import pytest
import torch

from saltern.backends.runner import Capacity, Draw, Slice
from saltern.contracts.request import Sampling

needs_gpu = pytest.mark.skipif(
    not torch.cuda.is_available(), reason="needs --gpu, an NVIDIA GPU and a CUDA build of torch"
)
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]
VOCAB = 320
CAPACITY = Capacity(
    max_model_len=64,
    max_slices=4,
    max_rows=64,
    max_wanted=4,
    block_size=16,
    blocks=16,
    window_blocks=16,
)


class Stream:
    """A sequence with a quarter of CAPACITY's blocks."""

    def __init__(self, number, length, **sampling):
        self.tokens = array("i", random.Random(length).choices(range(VOCAB), k=length))
        self.blocks = array("i", range(4 * number, 4 * number + 4))
        self.windows = array("i", [CAPACITY.blocks + block for block in self.blocks])
        self.sampling = Sampling(**{"max_tokens": 99, "seed": number} | sampling)
        self.prompt_length, self.computed = length, 0

    def slice(self):
        start, self.computed = self.computed, len(self.tokens)
        return Slice(self.tokens, self.blocks, start, self.computed, 1, self.windows)

    def draw(self, row):
        return Draw(row, self.sampling, 0, self.tokens, self.prompt_length, len(self.tokens))


def advance(runner, streams):
    """Give each stream a token, and return the bytes of their logits."""
    runner.forward([each.slice() for each in streams])
    drawn = runner.sample([each.draw(row) for row, each in enumerate(streams)])
    for each, token in zip(streams, drawn, strict=True):
        each.tokens.append(token)
    return [runner.logits(row).tobytes() for row in range(len(streams))]
