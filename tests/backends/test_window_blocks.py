"""Layers with a sliding window keep their keys in blocks of their own, and need only the latest."""

import random
from array import array

import pytest

from saltern.backends.cpu.backend import CpuBackend
from saltern.backends.runner import NO_BLOCK, Slice
from saltern.contracts.errors import EngineError
from tests.backends.driving import POOL_TOKENS, load, logprobs, mirrored, random_tokens, run_alone
from tests.backends.motley import Motley

FIRST = POOL_TOKENS // 16  # the first window block
WINDOWS = [(300, None, 5), (1, 17, 16), (None, 600, None)]


def block_bytes(model, block):
    footprint = CpuBackend(model).footprint
    return 16 * (footprint.kv_bytes_per_token, footprint.window_bytes_per_token)[block >= FIRST]


def test_the_footprint_divides_the_layers(motley):
    footprints = [
        CpuBackend(Motley(motley.tensors, windows=windows)).footprint
        for windows in [(None, None, None), *WINDOWS]
    ]
    layer = footprints[0].kv_bytes_per_token / 3
    assert [
        (each.kv_bytes_per_token / layer, each.window_bytes_per_token / layer, each.window)
        for each in footprints
    ] == [(3, 0, None), (1, 2, 300), (0, 3, 17), (2, 1, 600)]


@pytest.mark.parametrize("windows", WINDOWS)
def test_blocks_that_the_window_has_left_may_be_reused(motley, tier, windows):
    model, widest = Motley(motley.tensors, windows=windows), max(filter(None, windows))
    tokens, generator = random_tokens(900, seed=1), random.Random(1)
    with load(model) as runner:
        expected = run_alone(runner, tokens).tobytes()
    with load(model) as runner:
        free, table, start = list(range(FIRST, 2 * FIRST)), array("i"), 0
        not_numbers = bytearray(b"\xff" * block_bytes(model, FIRST))
        while start < len(tokens):
            stop = min(len(tokens), start + generator.choice((1, 2, 15, 32, 33, 70)))
            for index in range(max(0, start + 1 - widest) // 16):
                if table[index] != NO_BLOCK:
                    runner.write_block(table[index], not_numbers)
                    free.append(table[index])
                    table[index] = NO_BLOCK
            while len(table) * 16 < stop:
                table.append(free.pop())
            runner.forward([Slice(tokens, array("i", range(FIRST)), start, stop, 1, table)])
            start = stop
        assert logprobs(runner).tobytes() == expected


@pytest.mark.parametrize("windows", WINDOWS)
def test_sequences_share_window_blocks_apart_from_the_others(motley, windows):
    """Each branch has the trunk's ordinary blocks, but only some still have its window blocks."""
    model, widest = Motley(motley.tensors, windows=windows), max(filter(None, windows))
    trunk, generator = random_tokens(1040, seed=2), random.Random(2)
    cuts = [(1024, 3), (768, 1), (1040, 1), (1024, 9), (784, 2), (768, 30), (1040, 16), (512, 1)]
    branches = [trunk[:kept] + random_tokens(rows, seed=i) for i, (kept, rows) in enumerate(cuts)]
    with load(model) as runner:
        expected = [run_alone(runner, tokens).tobytes() for tokens in branches]
        run_alone(runner, trunk)
        spare, slices = iter(range(100, FIRST)), []
        for i, ((kept, _), tokens) in enumerate(zip(cuts, branches, strict=True)):
            blocks = array("i", [*range(kept // 16), next(spare), next(spare)])
            piece = mirrored(tokens, blocks, kept, len(tokens), 1)
            for index in range(kept // 16):
                if i % 2 and index < (kept + 1 - widest) // 16:  # the others keep passed blocks
                    piece.window_blocks[index] = NO_BLOCK
                elif i % 3 == 2:
                    piece.window_blocks[index] = FIRST + next(spare)
                    runner.copy_block(FIRST + index, piece.window_blocks[index])
            slices.append(piece)
        for _ in range(20):
            order = generator.sample(range(len(cuts)), len(cuts))
            runner.forward([slices[i] for i in order])
            answers = [logprobs(runner, row).tobytes() for row in range(len(cuts))]
            assert answers == [expected[i] for i in order]


@pytest.mark.parametrize("windows", WINDOWS)
def test_both_kinds_of_block_move_between_runners(motley, windows):
    model, tokens = Motley(motley.tensors, windows=windows), random_tokens(33, seed=3)
    with load(model) as source, load(model) as target:
        expected = run_alone(source, tokens).tobytes()
        for block in (0, 1, FIRST, FIRST + 1):
            data = bytearray(block_bytes(model, block))
            source.read_block(block, data)
            target.write_block(block + FIRST - 2, data)
        target.forward([mirrored(tokens, array("i", [FIRST - 2, FIRST - 1, 0]), 32, 33, 1)])
        assert logprobs(target).tobytes() == expected


@pytest.mark.parametrize(
    "table",
    [
        None,
        [NO_BLOCK, FIRST],
        [NO_BLOCK, NO_BLOCK, FIRST],
        [NO_BLOCK, FIRST, NO_BLOCK],
        [NO_BLOCK, FIRST - 1, FIRST],
        [NO_BLOCK, FIRST, 2 * FIRST],
    ],
)
def test_a_table_that_lacks_a_seen_block_is_refused(motley, table):
    tokens, blocks = random_tokens(48, seed=4), array("i", range(3))
    with load(Motley(motley.tensors, windows=(1, 17, 16))) as runner:
        runner.forward([Slice(tokens, blocks, 47, 48, 1, array("i", [NO_BLOCK, FIRST, FIRST + 1]))])
        with pytest.raises(EngineError, match="out of range"):
            runner.forward([Slice(tokens, blocks, 47, 48, 1, table and array("i", table))])
