"""Cross-attention reads a window from the KV blocks, with the same bits however it runs."""

import random
from array import array
from dataclasses import dataclass

import numpy as np
import pytest

from saltern.backends.runner import Embedded, Slice
from saltern.contracts.errors import EngineError
from tests.backends.driving import POOL_TOKENS, encode_tile, load, random_tokens
from tests.backends.random_models import write_whisper

# The window's rows end inside a page of their second span, and the text runs into a second too.
ROWS, PLACEHOLDERS, POSITIONS, MELS = 275, 512, 270, 5


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    return write_whisper(
        tmp_path_factory.mktemp("whisper"),
        d_model=40,
        num_mel_bins=MELS,
        encoder_layers=1,
        decoder_layers=2,
        encoder_attention_heads=1,
        decoder_attention_heads=2,
        encoder_ffn_dim=24,
        decoder_ffn_dim=50,
        max_source_positions=ROWS,
        max_target_positions=POSITIONS,
    )


def heard(runner, seed):
    mel = np.random.default_rng(seed).standard_normal((2 * ROWS, MELS), np.float32)
    return encode_tile(runner, mel.tobytes())


@dataclass
class Stream:
    rows: np.ndarray
    tokens: array
    blocks: array
    computed: int = 0

    @classmethod
    def of(cls, rows, length, blocks, seed=0):
        tokens = array("i", [0] * PLACEHOLDERS) + random_tokens(length, seed)
        return cls(rows, tokens, array("i", blocks))

    def next(self, count):
        start = self.computed
        stop = self.computed = min(start + count, len(self.tokens))
        embedded = [Embedded(start, self.rows[start:stop])] if start < PLACEHOLDERS else []
        wanted = int(stop == len(self.tokens))
        return Slice(self.tokens, self.blocks, start, stop, wanted, embedded=embedded)


def alone(runner, rows, length, seed=0):
    runner.forward([Stream.of(rows, length, range(64), seed).next(1024)])
    logits = runner.logits(0)
    assert np.isfinite(logits).all()
    return logits.tobytes()


@pytest.mark.parametrize(
    ("quantization", "block_size", "threads"), [("none", 16, 2), ("int4", 80, 3)]
)
def test_batches_chunks_and_stale_blocks_change_no_bit(whisper, quantization, block_size, threads):
    lengths, draw = (1, 20, 45, POSITIONS), random.Random(block_size)
    with load(whisper, threads=1, quantization=quantization) as runner:
        windows = [heard(runner, seed) for seed in range(len(lengths))]
        expected = [alone(runner, *each) for each in zip(windows, lengths, strict=True)]
    with load(whisper, threads=threads, quantization=quantization, block_size=block_size) as runner:
        blocks = draw.sample(range(POOL_TOKENS // block_size), POOL_TOKENS // block_size)
        stale = bytearray(b"\xff" * (2 * 2 * (4 * 32 + 8) * block_size))  # NaN in every scale
        for block in blocks:
            runner.write_block(block, stale)
        streams = [Stream.of(heard(runner, n), lengths[n], blocks[n::4]) for n in range(4)]
        found = {}
        while left := [number for number in range(4) if number not in found]:
            slices = [streams[number].next(draw.choice((1, 7, 40, 200))) for number in left]
            runner.forward(slices)
            done = [number for number, piece in zip(left, slices, strict=True) if piece.wanted]
            found |= {number: runner.logits(row).tobytes() for row, number in enumerate(done)}

    assert [found[number] for number in range(4)] == expected


def test_sequences_share_a_window_that_the_same_step_stores(whisper):
    with load(whisper) as runner:
        rows = heard(runner, 0)
        expected = [alone(runner, rows, 3, seed) for seed in range(3)]
        shared = range(100, 100 + PLACEHOLDERS // 16)
        streams = [Stream.of(rows, 3, [*shared, 200 + seed], seed) for seed in range(3)]
        streams[0].computed = streams[2].computed = PLACEHOLDERS
        runner.forward([stream.next(1024) for stream in streams])

        assert [runner.logits(row).tobytes() for row in range(3)] == expected


@pytest.mark.parametrize(("row", "seen"), [(0, True), (ROWS - 1, True), (ROWS, False)])
def test_it_sees_the_rows_of_the_window_and_not_their_padding(whisper, row, seen):
    with load(whisper) as runner:
        rows = heard(runner, 0)
        before = alone(runner, rows, 9)
        rows[row] += 1

        assert (alone(runner, rows, 9) != before) == seen


def test_each_tier_gives_the_scalar_bits(whisper, tier, monkeypatch):
    def answer():
        with load(whisper, arithmetic="portable") as runner:
            return runner.fingerprint, alone(runner, heard(runner, 0), 20)

    on_this_tier = answer()
    monkeypatch.setenv("SALTERN_CPU_TIER", "scalar")
    assert on_this_tier == answer()


@pytest.mark.parametrize(
    ("stop", "wanted", "first_block"),
    [
        (PLACEHOLDERS, 1, 0),  # a placeholder has no logits
        (PLACEHOLDERS + 1, 2, 0),
        (PLACEHOLDERS + POSITIONS + 1, 1, 0),
        (PLACEHOLDERS + 1, 1, POOL_TOKENS),  # the window's block, long before the slice
    ],
)
def test_a_slice_out_of_range_is_refused(whisper, stop, wanted, first_block):
    tokens, blocks = array("i", [1] * stop), array("i", [first_block, *range(1, 64)])
    with load(whisper) as runner, pytest.raises(EngineError, match="out of range"):
        runner.forward([Slice(tokens, blocks, PLACEHOLDERS - 1, stop, wanted)])
