"""Steps that use the last row, slice and block that a runner has, where an overrun would be."""

from array import array
from contextlib import closing

import pytest

from saltern.backends.cpu.backend import CpuBackend
from saltern.backends.runner import Capacity, Draw
from saltern.contracts.progress import no_progress
from saltern.contracts.request import Sampling
from saltern.formats.checkpoint import open_checkpoint
from saltern.models.registry import build_model
from tests.backends.driving import load, logprobs, mirrored, random_tokens, run_alone


@pytest.mark.parametrize("quantization", ["none", "int8", "int4"])
def test_a_runner_with_no_room_to_spare_gives_the_same_bits(awkward, tier, quantization):
    backend = CpuBackend(
        build_model(open_checkpoint(awkward)), threads=2, quantization=quantization
    )
    sampling = Sampling(max_tokens=1, top_p=0.9, repetition_penalty=1.1)
    for slices, length in [(1, 1), (3, 1), (1, 7), (13, 1), (1, 16), (5, 13), (1, 33)]:
        tokens, rows, blocks = random_tokens(length, seed=length), slices * length, -(-length // 16)
        with load(awkward, quantization=quantization) as roomy:
            expected = run_alone(roomy, tokens).tobytes()
            drawn = roomy.sample([Draw(0, sampling, 0, tokens, length, length)])
        capacity = Capacity(
            max_model_len=length,
            max_slices=slices,
            max_rows=rows,
            max_wanted=rows,
            block_size=16,
            blocks=slices * blocks,
            window_blocks=slices * blocks,
        )
        tables = [array("i", range(i * blocks, (i + 1) * blocks)) for i in range(slices)]
        with closing(backend.load(capacity, no_progress)) as tight:
            tight.forward(
                [
                    mirrored(tokens, table, 0, length, length, pool=capacity.blocks)
                    for table in tables
                ]
            )
            assert logprobs(tight, rows - 1).tobytes() == expected
            assert tight.sample([Draw(rows - 1, sampling, 0, tokens, length, length)]) == drawn
