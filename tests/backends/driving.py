"""Drives a runner directly, without an engine."""

import random
from array import array
from contextlib import closing

import numpy as np

from saltern.backends.cpu.backend import CpuBackend, CpuEncoderBackend
from saltern.backends.encoding import EncoderCapacity, Input
from saltern.backends.runner import Capacity, Embedded, Score, Slice
from saltern.contracts.progress import no_progress
from saltern.formats.checkpoint import open_checkpoint
from saltern.models.registry import build_encoder, build_model

VOCAB = 301
POOL_TOKENS = 6144


def load(source, *, threads=2, block_size=16, progress=no_progress, **options):
    """Load a model, or the one at a path."""
    model = source if callable(source) else build_model(open_checkpoint(source))
    backend = CpuBackend(model, threads=threads, **options)
    capacity = Capacity(
        max_model_len=2048,
        max_slices=64,
        max_rows=1024,
        max_wanted=64,
        block_size=block_size,
        blocks=POOL_TOKENS // block_size,
        window_blocks=POOL_TOKENS // block_size,
    )
    return closing(backend.load(capacity, progress))


def load_encoder(folder, *, threads=2, max_inputs=64, max_rows=1024, **options):
    backend = CpuEncoderBackend(build_encoder(open_checkpoint(folder)), threads=threads, **options)
    capacity = EncoderCapacity(max_inputs=max_inputs, max_rows=max_rows)
    return closing(backend.load(capacity, no_progress))


def random_input(count):
    types = array("i", random.Random(-count).choices((0, 1), k=count))
    return Input(random_tokens(count, seed=count), types)


def random_tokens(count, seed):
    """Token 0 is left out, for tests that give it a meaning."""
    return array("i", random.Random(seed).choices(range(1, VOCAB), k=count))


def logprobs(runner, row=0):
    """The whole distribution of a row, by token id."""
    (score,) = runner.score([Score(row, 0, VOCAB)])
    return np.array([logprob for _, logprob in sorted(score.top)], np.float32)


def mirrored(tokens, blocks, start, stop, wanted, *, pool=POOL_TOKENS // 16):
    """A slice whose window blocks lie in their pool as its `blocks` do in theirs."""
    return Slice(tokens, blocks, start, stop, wanted, array("i", [pool + each for each in blocks]))


def run_alone(runner, tokens, *, chunk=1024, block_size=16):
    pool = POOL_TOKENS // block_size
    piece = mirrored(tokens, array("i", range(pool)), 0, 0, 1, pool=pool)
    for start in range(0, len(tokens), chunk):
        piece.start, piece.stop = start, min(start + chunk, len(tokens))
        runner.forward([piece])
    return logprobs(runner)


def encode_tile(runner, tile):
    encoder = runner.media_encoder
    encoder.begin(tile)
    *early, rows = (encoder.advance() for _ in range(encoder.stages))
    assert all(each is None for each in early)
    return rows


def within(embedded, start, stop):
    return [
        Embedded(max(position, start), rows[max(start - position, 0) : stop - position])
        for position, rows in embedded
        if position < stop and start < position + len(rows)
    ]
