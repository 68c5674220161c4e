"""The sampler against a plain statement of what it should do."""

from array import array
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from saltern.backends.runner import NO_TOKEN, Bias, Draw, Score
from saltern.contracts.request import Sampling
from tests.backends.driving import VOCAB, load, random_tokens, run_alone

PROMPT = random_tokens(9, seed=1)


@pytest.fixture(scope="module")
def row(awkward):
    """A runner that holds one row of logits, and that row's logprobs."""
    with load(awkward) as runner:
        yield runner, run_alone(runner, PROMPT).astype(np.float64)


def draw(sampling, choice=0, output=(), bias=None, allowed=None):
    tokens = PROMPT + array("i", output)
    mask = None if allowed is None else mask_of(allowed)
    return Draw(0, sampling, choice, tokens, len(PROMPT), len(tokens), bias, mask)


def mask_of(tokens):
    words = array("I", [0] * -(-VOCAB // 32))
    for token in tokens:
        words[token // 32] |= 1 << token % 32
    return words


def bias_of(values):
    return Bias(array("i", values), array("f", values.values()))


def probabilities(logits, sampling):
    weights = np.exp((logits - logits.max()) / sampling.temperature)
    order = np.argsort(-logits, kind="stable")[: sampling.top_k or None]
    before = np.cumsum(weights[order]) - weights[order]
    order = order[before <= sampling.top_p * weights[order].sum()]
    order = order[weights[order] >= sampling.min_p]
    kept = np.zeros(VOCAB)
    kept[order] = weights[order]
    return kept / kept.sum()


def philox(counter, seed):
    (a, b, c, d), low, high, mask = counter, seed % 2**32, seed >> 32, 2**32 - 1
    for _ in range(10):
        from_a, from_c = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = from_c >> 32 ^ b ^ low, from_c & mask, from_a >> 32 ^ d ^ high, from_a & mask
        low, high = (low + 0x9E3779B9) & mask, (high + 0xBB67AE85) & mask
    return a, b, c, d


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    sampling=st.builds(
        Sampling,
        max_tokens=st.just(1),
        seed=st.integers(0, 2**64 - 1),
        temperature=st.sampled_from([0.05, 0.7, 1.0, 5.0]),
        top_k=st.sampled_from([0, 1, 2, 17, 300, 10**6]),
        top_p=st.sampled_from([0.0, 0.3, 0.9, 1.0]),
        min_p=st.sampled_from([0.0, 0.02, 1.0]),
    ),
    choice=st.integers(0, 127),
    position=st.integers(0, 40),
)
def test_the_draw_is_gumbel_max_with_counter_noise(row, sampling, choice, position):
    runner, logits = row
    words = [
        philox((token // 64 * 16 + token % 16, position, choice, 0), sampling.seed)[token // 16 % 4]
        for token in range(VOCAB)
    ]
    times = -np.log1p(-(np.array(words) + 0.5) / 2**32)
    expected = int(np.argmax(probabilities(logits, sampling) / times))
    assert runner.sample([draw(sampling, choice, [1] * position)]) == [expected]


@pytest.mark.parametrize("filters", [{}, {"top_k": 9}, {"top_p": 0.8}, {"min_p": 0.05}])
def test_tokens_come_as_often_as_they_should(row, filters):
    runner, logits = row
    samplings = [Sampling(max_tokens=1, seed=s, temperature=2, **filters) for s in range(20_000)]
    counts = np.bincount(runner.sample([draw(each) for each in samplings]), minlength=VOCAB)
    expected = probabilities(logits, samplings[0]) * len(samplings)
    assert not counts[expected == 0].any()
    common = expected > 5
    chi_square = np.sum((counts - expected)[common] ** 2 / expected[common])
    assert chi_square < common.sum() + 5 * np.sqrt(2 * common.sum())


def test_presence_and_frequency_count_the_output_only(row):
    runner, logits = row
    sampling = Sampling(max_tokens=1, temperature=0, presence_penalty=0.7, frequency_penalty=0.3)
    output = []
    for _ in range(40):
        adjusted = logits.copy()
        for token, count in Counter(output).items():
            adjusted[token] -= 0.7 + 0.3 * count
        output += runner.sample([draw(sampling, output=output)])
        assert output[-1] == np.argmax(adjusted)
    assert 1 < len(set(output)) < 40


def test_the_repetition_penalty_counts_the_prompt_too(row):
    runner, logits = row
    first, second = np.argsort(-logits)[:2].tolist()
    sampling = Sampling(max_tokens=1, temperature=0, repetition_penalty=50)
    as_prompt, as_output = (Draw(0, sampling, 0, array("i", [first]), n, 1) for n in (1, 0))
    unseen = Draw(0, sampling, 0, array("i", [second]), 1, 1)
    assert runner.sample([as_prompt, as_output, unseen]) == [second, second, first]


def test_ties_go_to_the_lowest_id(row):
    runner, _ = row
    tied = bias_of({250: 1e30, 40: 1e30, 41: 1e30, 299: 1e30})  # swamps the logits
    assert runner.sample([draw(Sampling(max_tokens=1, temperature=0), bias=tied)]) == [40]
    for filters in ({"top_k": 2}, {"top_p": 0.5}):
        draws = [draw(Sampling(max_tokens=1, **filters), choice, bias=tied) for choice in range(60)]
        assert set(runner.sample(draws)) == {40, 41}


def test_banned_tokens_are_never_drawn(row):
    runner, _ = row
    sampling = Sampling(max_tokens=1, temperature=100)
    all_but_one = bias_of({token: -np.inf for token in range(VOCAB) if token != 7})
    assert set(runner.sample([draw(sampling, c, bias=all_but_one) for c in range(50)])) == {7}
    everything = bias_of(dict.fromkeys(range(VOCAB), -np.inf))
    assert runner.sample([draw(sampling, bias=everything)]) == [NO_TOKEN]


@pytest.mark.parametrize(
    "settings",
    [{}, {"temperature": 0}, {"top_k": 2}, {"top_p": 0.6}, {"min_p": 0.3}, {"presence_penalty": 2}],
)
@pytest.mark.parametrize(
    "allowed", [[0], [VOCAB - 1], [15, 16, 31, 32, 63, 64], range(1, VOCAB, 2), range(VOCAB)]
)
def test_a_mask_equals_banning_the_other_tokens(row, settings, allowed):
    runner, _ = row
    sampling = Sampling(max_tokens=1, **{"temperature": 3} | settings)
    others = bias_of({token: -np.inf for token in range(VOCAB) if token not in allowed})
    masked = runner.sample([draw(sampling, c, [31, 33], allowed=allowed) for c in range(40)])
    assert masked == runner.sample([draw(sampling, c, [31, 33], bias=others) for c in range(40)])
    assert set(masked) <= set(allowed)


def test_a_mask_beats_a_bias_and_binds_only_its_own_draw(row):
    runner, logits = row
    greedy, beyond = Sampling(max_tokens=1, temperature=0), range(VOCAB, 32 * -(-VOCAB // 32))
    draws = [
        draw(greedy, bias=bias_of({8: 1e30}), allowed=[7]),
        draw(greedy, allowed=[]),
        draw(greedy, allowed=beyond),
        draw(greedy),
    ]
    assert runner.sample(draws) == [7, NO_TOKEN, NO_TOKEN, np.argmax(logits)]


def test_scores_rank_the_models_own_distribution(row):
    runner, logits = row
    order = np.argsort(-logits, kind="stable").tolist()
    runner.sample([draw(Sampling(max_tokens=1, repetition_penalty=2), bias=bias_of({3: 50}))])
    scores = runner.score([Score(0, token, rank % 21) for rank, token in enumerate(order)])
    assert np.exp(logits).sum() == pytest.approx(1, abs=1e-5)
    for rank, score in enumerate(scores):
        assert (score.rank, score.logprob) == (rank + 1, logits[order[rank]])
        assert score.top == tuple((token, logits[token]) for token in order[: rank % 21])
