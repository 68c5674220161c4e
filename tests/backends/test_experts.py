"""Grouped experts give the right sums, and the same bits on any schedule.

checksums.c compares the tiers, and makes the experts that no row chooses unreadable.
"""

from array import array
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from saltern.backends.cpu.abi import Format
from saltern.backends.cpu.backend import CpuBackend
from saltern.backends.cpu.library import load_kernels
from saltern.backends.ops import Attention, Clamped, Expert, Experts, Matrix
from saltern.backends.runner import Capacity, Score, Slice
from saltern.contracts.errors import ModelError
from saltern.contracts.progress import no_progress
from saltern.formats.mxfp4 import MXFP4
from saltern.formats.tensor import Tensor
from tests.backends.driving import VOCAB, logprobs, random_tokens

ROWS = 600  # so that a popular expert has more rows than one band holds
CAPACITY = Capacity(
    max_model_len=ROWS, max_slices=1, max_rows=ROWS, max_wanted=ROWS, block_size=16, blocks=38
)
GPT_OSS = {"gating": Clamped(1.702, 1.5), "biases": True, "coded": True}


class Mixture:
    """A model that is little but its experts, so a token's logits depend on nothing else."""

    vocab_size, max_positions = VOCAB, ROWS

    def __init__(self, folder, *, count=19, biases=False, coded=False, edit=None, **routing):
        self._folder, self._random, self._edit = folder, np.random.default_rng(0), edit
        hidden, inner = (96, 288) if coded else (72, 300)  # neither fills its last record
        self.table = Matrix((self._floats("table", VOCAB, hidden, scale=1),))
        self.qkv = Matrix((self._floats("qkv", 48, hidden),))
        self.head = Matrix((self._floats("head", VOCAB, hidden),))

        def matrix(name, outputs, inputs, make=self._codes if coded else self._floats):
            bias = (self._floats(f"{name}.bias", outputs, scale=0.5),) if biases else ()
            return Matrix((make(name, outputs, inputs),), bias)

        self.experts = Experts(
            router=matrix("router", count, hidden, self._floats),
            experts=tuple(
                Expert(
                    gate=matrix(f"{index}.gate", inner, hidden),
                    up=matrix(f"{index}.up", inner, hidden),
                    down=matrix(f"{index}.down", hidden, inner),
                )
                for index in range(count)
            ),
            **{"chosen": 3, "renormalize": True} | routing,
        )

    def __call__(self, ops):
        x = ops.embed(self.table)
        ops.attention(ops.linear(x, self.qkv), Attention(heads=1, kv_heads=1, head_dim=16))
        x = ops.wanted(x)
        return ops.linear(ops.experts(x, self.experts, add=x), self.head)

    def _store(self, name, dtype, values):
        if self._edit:
            self._edit(name, values)
        values.tofile(path := self._folder / name)
        return Tensor(name=name, dtype=dtype, shape=values.shape, path=path, offset_bytes=0)

    def _floats(self, name, *shape, scale=None):
        values = self._random.standard_normal(shape, np.float32)
        return self._store(name, "F32", values * (scale or shape[-1] ** -0.5))

    def _codes(self, name, outputs, inputs):
        codes = self._random.integers(0, 256, (outputs, inputs // 2), np.uint8)
        powers = self._random.integers(120, 123, (outputs, inputs // 32), np.uint8)
        powers[::7, 1] = 0  # as a block of zeros is written
        exponents = self._store(f"{name}.scales", "U8", powers)
        tensor = self._store(name, MXFP4, codes)
        return replace(tensor, shape=(outputs, inputs), exponents=exponents)


def load(model, threads=2, **options):
    return closing(CpuBackend(model, threads=threads, **options).load(CAPACITY, no_progress))


def run(runner, tokens, chunk=ROWS, every=1):
    """The logprobs after every so many tokens."""
    rows = []
    for start in range(0, len(tokens), chunk):
        stop = min(start + chunk, len(tokens))
        runner.forward([Slice(tokens, array("i", range(38)), start, stop, stop - start)])
        rows += [logprobs(runner, at - start) for at in range(start, stop) if at % every == 0]
    return np.array(rows)


def reference(model, tokens):
    def linear(x, matrix):
        product = np.einsum("ri,oi->ro", x, matrix.parts[0].read())  # BLAS crawls on a busy machine
        return product + sum(bias.read() for bias in matrix.biases)

    def gated(g, u):
        if isinstance(gating := model.experts.gating, Clamped):
            g, u = np.minimum(g, gating.limit), np.clip(u, -gating.limit, gating.limit)
            return g / (1 + np.exp(-gating.alpha * g)) * (u + 1)
        return g / (1 + np.exp(-g)) * u

    x = model.table.parts[0].read()[tokens].astype(np.float64)
    scores = np.exp(linear(x, model.experts.router))
    ranks = np.argsort(np.argsort(-scores, kind="stable"))
    weights = scores * (ranks < model.experts.chosen)
    weights /= (weights if model.experts.renormalize else scores).sum(1, keepdims=True)
    y = x + sum(
        weight[:, None] * linear(gated(linear(x, one.gate), linear(x, one.up)), one.down)
        for weight, one in zip(weights.T, model.experts.experts, strict=True)
    )
    logits = linear(y, model.head)
    return logits - np.log(np.exp(logits).sum(1, keepdims=True))


def error(model, **options):
    tokens = random_tokens(40, seed=1)
    with load(model, **options) as runner:
        return np.median(np.abs(run(runner, tokens) - reference(model, tokens)).max(1))


@pytest.mark.parametrize(
    "settings",
    [{}, {"renormalize": False, "biases": True}, {"chosen": 1}, {"count": 2, "chosen": 2}],
    ids=str,
)
def test_a_row_gets_the_weighted_sum_of_its_experts(tmp_path, settings):
    model, tokens = Mixture(tmp_path, **settings), random_tokens(40, seed=1)
    with load(model) as runner:
        np.testing.assert_allclose(run(runner, tokens), reference(model, tokens), atol=0.002)


@pytest.mark.parametrize(("quantization", "limit"), [("int8", 0.06), ("int4", 0.7)])
def test_quantized_experts_stay_close(tmp_path, quantization, limit):
    assert error(Mixture(tmp_path, biases=True), quantization=quantization) < limit


def test_mxfp4_keeps_its_values_and_its_size(tmp_path, tier):
    model = Mixture(tmp_path, count=4, **GPT_OSS)
    assert error(model) < 0.001
    assert 0.001 < error(model, quantization="int8") < 0.06
    size_bytes = load_kernels(tier).saltern_packed_bytes(Format.MXFP4_A16, 2880, 2880)
    assert 8 * size_bytes / 2880**2 < 4.26


def test_ties_go_to_the_lowest_index(tmp_path):
    def level(name, values):
        if name == "router":
            values.fill(0)

    assert error(Mixture(tmp_path, edit=level)) < 0.002


@pytest.mark.parametrize("kind", ["none", "int8", "int4", "mxfp4"])
def test_batches_and_threads_change_nothing(tmp_path, kind):
    def favour(name, values):
        if name == "router.bias":
            values[5] = 3

    settings = GPT_OSS if kind == "mxfp4" else {"biases": True}
    model, answers = Mixture(tmp_path, count=9, edit=favour, **settings), set()
    for chunk, threads in [(ROWS, 1), (1, 2), (2, 2), (7, 3), (65, 7)]:
        with load(model, threads, quantization=kind.replace("mxfp4", "none")) as runner:
            answer = run(runner, random_tokens(ROWS, seed=2), chunk, every=23)
            answers.add((runner.fingerprint, answer.tobytes()))
    assert len(answers) == 1


def test_the_routing_is_part_of_the_fingerprint(tmp_path):
    model, fingerprints = Mixture(tmp_path, count=4), set()
    plain = model.experts
    for change in [{}, {"chosen": 2}, {"renormalize": False}, {"gating": "gelu_tanh"}]:
        model.experts = replace(plain, **change)
        with load(model) as runner:
            fingerprints.add(runner.fingerprint)
    assert len(fingerprints) == 4


@pytest.mark.parametrize("renormalize", [True, False])
def test_router_logits_that_overflow_fail_their_own_row(tmp_path, tier, renormalize):
    def overflow(name, values):
        if name == "table":
            values[:, :2] = 0
            values[0, :2], values[1, :2] = (5, 0), (5, 5)
        elif name == "router":  # token 0 gets both infinities, and token 1 gets NaN too
            values[:, 0], values[::2, 0], values[::3, 1] = 3e38, -3e38, -3e38

    model = Mixture(tmp_path, count=6, edit=overflow, renormalize=renormalize)
    good = array("i", range(2, 12))
    with load(model) as runner:
        expected = run(runner, good).tobytes()
        runner.forward([Slice(good + array("i", [0, 1]), array("i", [0]), 0, 12, 12)])
        assert runner.score([Score(10, 1, 2), Score(11, 1, 2)]) == [None, None]
        assert np.array([logprobs(runner, row) for row in range(10)]).tobytes() == expected


def test_experts_of_different_types_are_refused(tmp_path):
    model = Mixture(tmp_path, count=3, coded=True)
    first, *others = model.experts.experts
    floats = Matrix((replace(first.up.parts[0], dtype="BF16", exponents=None),))
    model.experts = replace(model.experts, experts=(replace(first, up=floats), *others))
    with pytest.raises(ModelError, match=r"0\.gate is MXFP4, but 0\.up is BF16"):
        CpuBackend(model)
