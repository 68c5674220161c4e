"""The torch sampler against the native one, on the same logits."""

import math
import random
from array import array

import numpy as np
import pytest
import torch

from saltern.backends.runner import NO_TOKEN, Bias, Draw, Score, Slice
from saltern.backends.torch.sampler import Sampler
from saltern.contracts.errors import EngineError
from saltern.contracts.request import Sampling
from tests.backends.driving import load, random_tokens
from tests.backends.random_models import write_decoder
from tests.gpu.devices import DEVICES

VOCAB, ROWS = 1237, 12
CHOICES = {
    "temperature": [0, 0, 1e-42, 1e-60, 0.05, 0.7, 1, 1, 5],
    "top_k": [0, 0, 0, 1, 2, 17, 600, 10**6],
    "top_p": [1, 1, 1, 0, 0.3, 0.9, 1 - 1e-12],
    "min_p": [0, 0, 0, 0.02, 1],
    "presence_penalty": [0, 0, 0, 0.7, -2],
    "frequency_penalty": [0, 0, 0, 0.3, -1],
    "repetition_penalty": [1, 1, 1, 1.3, 0.5, 1e-39],
}


def widen(tensors):
    """Tokens are alike in threes, so that ranks are full of ties."""
    distinct = np.random.default_rng(1).standard_normal((VOCAB // 3, 64)).astype("<f4") / 3
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        tensors[name] = np.resize(distinct, (VOCAB, 64))


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    folder = write_decoder(tmp_path_factory.mktemp("wide"), vocab_size=VOCAB, edit=widen)
    with load(folder) as runner:
        runner.forward([Slice(random_tokens(ROWS, seed=0), array("i", [0]), 0, ROWS, ROWS)])
        yield runner


@pytest.fixture(params=DEVICES)
def device(request):
    return torch.device(request.param)


@pytest.fixture
def logits(native, device):
    return torch.from_numpy(np.stack([native.logits(row) for row in range(ROWS)])).to(device)


def random_draws(count, seed):
    pick = random.Random(seed)
    for _ in range(count):
        settings = {name: pick.choice(values) for name, values in CHOICES.items()}
        sampling = Sampling(max_tokens=1, seed=pick.getrandbits(64), **settings)
        tokens = array("i", pick.choices(range(VOCAB), k=300) * 3)
        prompt = pick.choice([0, 5, 400])
        length = prompt + pick.choice([0, 1, 499])
        draw = Draw(pick.randrange(ROWS), sampling, pick.randrange(128), tokens, prompt, length)
        if pick.random() < 0.3:
            values = pick.choices([-math.inf, 4, -3, pick.choice([1, 1e30])], k=40)
            draw.bias = Bias(array("i", pick.sample(range(VOCAB), 40)), array("f", values))
        if pick.random() < 0.3:
            words = [0, *pick.choice([[], [0] * 30 + [1 << 31], [2**32 - 1, 0x5A5A5A5A]])]
            draw.mask = array("I", pick.choices(words, k=-(-VOCAB // 32)))
        yield draw


def test_draws_equal_the_native_ones(native, logits, device):
    draws, before = list(random_draws(1200, seed=0)), logits.clone()
    expected = native.sample(draws)
    assert Sampler(VOCAB, device).draw(logits, draws).tolist() == expected
    assert NO_TOKEN in expected and len(set(expected)) > 200
    assert logits.equal(before)


def test_draws_alone_equal_them_too(native, logits, device):
    draws, sampler = list(random_draws(200, seed=1)), Sampler(VOCAB, device)
    assert [sampler.draw(logits, [draw]).item() for draw in draws] == native.sample(draws)


def test_scores_equal_the_native_ones_whatever_the_batch(native, logits, device):
    pick, sampler = random.Random(2), Sampler(VOCAB, device)
    asked = [
        Score(pick.randrange(ROWS), pick.randrange(VOCAB), pick.choice([0, 1, 5, 20, 5000]))
        for _ in range(60)
    ]
    scores = sampler.score(logits, asked)
    assert scores == [sampler.score(logits, [each])[0] for each in asked]
    for ours, theirs in zip(scores, native.score(asked), strict=True):
        assert (ours.token, ours.rank) == (theirs.token, theirs.rank)
        assert ours.logprob == pytest.approx(theirs.logprob, abs=4e-6)
        np.testing.assert_allclose(ours.top, theirs.top, rtol=0, atol=4e-6)


@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
def test_a_row_that_is_not_finite_fails_alone(native, logits, device, poison):
    logits[3, 700] = poison
    draws, sampler = list(random_draws(300, seed=3)), Sampler(VOCAB, device)
    sound = native.sample(draws)
    expected = [NO_TOKEN if d.row == 3 else token for d, token in zip(draws, sound, strict=True)]
    assert sampler.draw(logits, draws).tolist() == expected
    scores = sampler.score(logits, [Score(row, 5, 2) for row in (2, 3, 4)])
    assert [score is None for score in scores] == [False, True, False]


def test_the_two_zeros_tie(device):
    logits, sampler = torch.tensor([[-1, -0.0, 0.0, -0.0]], device=device), Sampler(4, device)
    (score,) = sampler.score(logits, [Score(0, 2, 4)])
    assert (score.rank, [token for token, _ in score.top]) == (2, [1, 2, 3, 0])
    greedy = Draw(0, Sampling(max_tokens=1, temperature=0), 0, array("i"), 0, 0)
    assert sampler.draw(logits, [greedy]).tolist() == [1]


def test_drawing_never_reads_from_the_device():
    meta = torch.device("meta")  # has shapes but no values, so any read raises
    draws = list(random_draws(40, seed=4))
    assert Sampler(VOCAB, meta).draw(torch.empty(ROWS, VOCAB, device=meta), draws).shape == (40,)


def test_indexes_out_of_range_are_refused(logits, device):
    sampler, penalized = Sampler(VOCAB, device), Sampling(max_tokens=1, presence_penalty=1)
    for row, token in ((ROWS, 0), (-1, 0), (0, VOCAB), (0, -1)):
        with pytest.raises(EngineError):
            sampler.draw(logits, [Draw(row, penalized, 0, array("i", [token]), 0, 1)])
        with pytest.raises(EngineError):
            sampler.score(logits, [Score(row, token, 0)])
