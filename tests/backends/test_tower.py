"""A tower's operations against numpy, and its rows' way into a step."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pytest

from saltern.backends.cpu import media_encoder
from saltern.backends.ops import Attention, Gather, Matrix
from saltern.backends.runner import Embedded, Slice
from saltern.contracts.errors import EngineError
from saltern.contracts.media import MediaShape
from saltern.formats.checkpoint import open_checkpoint
from saltern.models.registry import build_model
from tests.backends.driving import encode_tile, load, logprobs, random_tokens, run_alone, within
from tests.backends.random_models import write_vlm

# 225 patches are two spans of keys, and nothing is a whole number of vectors. A pixel is left over.
VISION = {"image_size": 46, "patch_size": 3, "hidden_size": 40, "intermediate_size": 50}
TILE, OTHER = (np.random.default_rng(seed).bytes(46 * 46 * 3) for seed in range(2))
BLOCKS = array("i", range(8))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_vlm(tmp_path_factory.mktemp("vlm"), num_attention_heads=2, **VISION)


@dataclass
class OneOperation:
    """A tower around one operation. A product that nothing reads gives it weights."""

    x: np.ndarray
    run: Callable
    unread: Matrix
    shape: MediaShape
    settings = ()

    def inputs(self, tile):
        return self.x

    def __call__(self, ops):
        x = ops.input(*self.x.shape)
        ops.linear(x, self.unread)
        return self.run(ops, x)


def through(folder, x, run, rows, **options):
    model = build_model(open_checkpoint(folder))
    unread = Matrix((replace(model.head.parts[0], shape=(1, x.shape[1])),))
    shape = MediaShape(modalities=("image",), tile_bytes=0, tile_tokens=rows)
    tower = OneOperation(x.astype(np.float32), run, unread, shape)
    with load(replace(model, tower=tower), **options) as runner:
        return encode_tile(runner, b"")


def attended(folder, qkv, **options):
    rows, _, heads, head_dim = qkv.shape
    attention = Attention(heads=heads, kv_heads=heads, head_dim=head_dim, causal=False)
    flat = qkv.reshape(rows, -1)
    result = through(folder, flat, lambda ops, x: ops.attention(x, attention), rows, **options)
    return result.reshape(rows, heads, head_dim)


def attended_by_numpy(qkv):
    q, k, v = qkv.transpose(1, 2, 0, 3)
    scores = q @ k.swapaxes(1, 2) / q.shape[-1] ** 0.5
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True) @ v).swapaxes(0, 1)


@pytest.mark.parametrize(
    ("rows", "heads", "head_dim"),
    [(1, 1, 8), (17, 3, 5), (128, 1, 256), (257, 2, 72), (300, 1, 64)],
)
def test_attention_agrees_with_numpy_on_any_threads(folder, tier, rows, heads, head_dim):
    qkv = 1.5 * np.random.default_rng(rows).standard_normal((rows, 3, heads, head_dim))
    result = attended(folder, qkv, threads=3)
    assert np.abs(result - attended_by_numpy(qkv)).max() < 2e-3
    assert result.tobytes() == attended(folder, qkv, threads=1).tobytes()


@pytest.mark.parametrize("case", ["flat", "zeros", "one key", "rising", "outlier"])
def test_attention_at_the_limits_of_fixed_point(folder, tier, case):
    qkv = np.random.default_rng(0).standard_normal((260, 3, 1, 16))
    if case == "flat":  # every weight is the largest, and so is every sum
        qkv[:, 0], qkv[:, 2] = 0, np.tile([7.0, -7.0], 8)
    elif case == "zeros":
        qkv[:128, 1:] = 0
    elif case == "one key":
        qkv[:, 0], qkv[140, 1] = 1e4, 1e3
    elif case == "rising":
        qkv[:, 0], qkv[:, 1] = 1, np.arange(260)[:, None, None] / 4
    else:  # each dimension of the values has a scale of its own
        qkv[3, 2, 0, 0] = 1e6
    expected = attended_by_numpy(qkv)
    errors = np.abs(attended(folder, qkv) - expected).max(0)
    assert (errors < 2e-3 * np.maximum(np.abs(expected).max(0), 1)).all()


@pytest.mark.parametrize("interleave", [False, True])
def test_gather_and_the_zeros_that_fill_a_tile(folder, interleave):
    x, taps = np.arange(1, 36.0).reshape(7, 5), ((-1, 0, 1), (6, 6, 2), (3, -1, -1))
    attention = Attention(heads=1, kv_heads=1, head_dim=5, causal=False)

    def run(ops, rows):
        gathered = ops.gather(rows, Gather(taps, interleave))
        ops.attention(gathered, attention)  # every tower has some
        return ops.gather(gathered, Gather(((0,), (1,), (2,))))

    expected = np.vstack([x, np.zeros(5)])[np.array(taps)]
    expected = (expected.swapaxes(1, 2) if interleave else expected).reshape(3, 15)
    assert through(folder, x, run, 4).tolist() == [*expected.tolist(), [0] * 15]


@pytest.mark.parametrize("quantization", ["none", "int8", "int4"])
def test_rows_depend_on_the_tile_alone(folder, tier, quantization, monkeypatch):
    options = {"quantization": quantization, "arithmetic": "portable"}
    with monkeypatch.context() as patch:
        patch.setenv("SALTERN_CPU_TIER", "scalar")
        with load(folder, threads=1, **options) as runner:
            expected = runner.fingerprint, encode_tile(runner, TILE).tobytes()
    monkeypatch.setattr(media_encoder, "_STAGE_COST", 1000)
    with load(folder, threads=3, **options) as runner:
        encoder, tokens = runner.media_encoder, random_tokens(5, seed=0)
        assert encode_tile(runner, OTHER).tobytes() != expected[1] and encoder.stages > 5
        encoder.begin(OTHER), encoder.advance(), encoder.advance()
        encoder.begin(TILE)
        for _ in range(encoder.stages):
            run_alone(runner, tokens)
            rows = encoder.advance()
        assert (runner.fingerprint, rows.tobytes()) == expected


def test_embedded_rows_stand_for_tokens_in_any_chunks_and_company(folder):
    tokens, other = random_tokens(70, seed=1), random_tokens(9, seed=2)
    with load(folder) as runner:
        embedded = [
            Embedded(3, encode_tile(runner, TILE)),
            Embedded(30, encode_tile(runner, OTHER)),
        ]

        def answer(tokens, embedded, chunk):
            for start in range(0, 70, chunk):
                stop = min(start + chunk, 70)
                piece = Slice(tokens, BLOCKS, start, stop, 1, None, within(embedded, start, stop))
                runner.forward([Slice(other, array("i", [9]), 0, 9, 0), piece][chunk == 70 :])
            return logprobs(runner).tobytes()

        expected = answer(tokens, embedded, 70)
        assert answer(tokens, embedded, 1) == answer(tokens, embedded, 11) == expected
        assert answer(tokens, embedded[:1], 70) != expected
        tokens[3:28] = random_tokens(25, seed=3)
        assert answer(tokens, embedded, 70) == expected


@pytest.mark.parametrize(
    ("position", "rows"),
    [
        (1, np.ones((2, 72), np.float32)),
        (7, np.ones((2, 72), np.float32)),
        (2, np.ones((2, 71), np.float32)),
        (2, np.ones((2, 72), np.float64)),
        (2, np.ones((72, 2), np.float32).T),
    ],
)
def test_rows_that_the_kernels_would_misread_are_refused(folder, position, rows):
    piece = Slice(random_tokens(9, seed=0), BLOCKS, 2, 8, 1, None, [Embedded(position, rows)])
    with load(folder) as runner, pytest.raises(EngineError, match="Embedded rows"):
        runner.forward([piece])


def test_no_tile_outlives_a_refusal_a_sleep_or_the_runner(folder):
    with load(folder) as runner:
        encoder, expected = runner.media_encoder, encode_tile(runner, TILE)
        with pytest.raises(EngineError, match="6347 bytes, not 6348"):
            encoder.begin(TILE[1:])
        encoder.begin(TILE)
        runner.release(thorough=True)
        with pytest.raises(EngineError, match="no tile"):
            encoder.advance()
        runner.restore()
        assert encode_tile(runner, TILE).tobytes() == expected.tobytes()
        encoder.begin(TILE)
    for call in (encoder.advance, lambda: encoder.begin(TILE)):
        with pytest.raises(EngineError, match="unloaded"):
            call()
