"""A choice that repeats an n-gram ends at the same token, however it is computed."""

import random
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from saltern.contracts.limits import REPETITION_WINDOW
from saltern.contracts.request import Sampling
from saltern.engine.recording.stops import Output, StopRules
from saltern.formats.vocabulary import Vocabulary
from tests.engine.rig import Answer, make_request

LETTERS = Vocabulary(pieces=(b"a", b"b", b"c"), special=frozenset())


def first_end(tokens, size, threshold, min_tokens=0):
    for length in range(max(size, min_tokens), len(tokens) + 1):
        window = tokens[:length][-REPETITION_WINDOW:]
        if sum(window[at : at + size] == window[-size:] for at in range(len(window))) >= threshold:
            return length
    return None


def pushed_end(tokens, size, threshold, min_tokens=0, sent=0):
    sampling = Sampling(
        max_tokens=len(tokens) + 1,
        min_tokens=min_tokens,
        repetition_ngram_size=size,
        repetition_ngram_threshold=threshold,
    )
    output = Output(StopRules(sampling, LETTERS, frozenset()), sampling, 0)
    output.skip(tokens[:sent])
    for token in tokens[sent:]:
        if output.push(token, None).finish_reason == "stop":
            return output.length
    return None


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    tokens=st.lists(st.integers(0, 2), min_size=5, max_size=30),
    size=st.integers(1, 4),
    threshold=st.integers(1, 4),
    min_tokens=st.sampled_from([0, 0, 9]),
)
def test_the_end_is_where_a_search_finds_it(tokens, size, threshold, min_tokens):
    end = first_end(tokens, size, threshold, min_tokens)
    for sent in (0, (end or len(tokens)) - 1):
        assert pushed_end(tokens, size, threshold, min_tokens, sent) == end


@pytest.mark.parametrize("sent", [0, REPETITION_WINDOW - 2])
def test_a_copy_counts_only_inside_the_window(sent):
    def ends(gap):
        tokens = [1, 2, *[0] * gap, 1, 2]
        return pushed_end(tokens, 2, 2, min_tokens=len(tokens), sent=sent) is not None

    assert ends(REPETITION_WINDOW - 4)
    assert not ends(REPETITION_WINDOW - 3)


@pytest.mark.parametrize(("size", "threshold"), [(0, 2), (2, 0)])
def test_zero_turns_it_off(size, threshold):
    assert pushed_end([0] * 9, size, threshold) is None


@pytest.mark.parametrize("seed", range(3))
def test_speculation_and_resume_change_nothing(make_rig, alone, seed):
    few = ((300, 42.0), (301, 40.0))
    free = make_request(9, n=2, max_tokens=120, seed=seed, temperature=3, logit_bias=few)
    rule = {"repetition_ngram_size": 4, "repetition_ngram_threshold": 6}
    request = replace(free, sampling=replace(free.sampling, **rule))
    unstopped, expected = alone(free), alone(request)
    for choice in range(2):
        tokens = unstopped.tokens(choice)
        assert expected.tokens(choice) == tokens[: first_end(tokens, 4, 6)]
        assert expected.ending(choice) == ("stop", None)

    rig, journal, pick = make_rig(speculative="ngram"), Answer(), random.Random(seed)
    while rest := journal.resumed(request):
        group = rig.add(rest)
        rig.step(pick.randrange(1, 8))
        rig.engine.abort(group)
        journal.deltas += rig.answers[group].deltas

    assert journal.exact() == expected.exact()
    assert any(delta.spec_dec_counters for delta in journal.deltas)
