"""How a choice ends: stop strings, stop tokens, lengths and failures."""

import math
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from saltern.contracts.request import Sampling, TokenScore
from saltern.engine.recording.stops import Output, StopRules
from saltern.formats.vocabulary import Vocabulary
from tests.engine.rig import EOS, make_request

PIECES = (b"", b"a", b"b", b"ab", b"aab", b"bab", b"\xc3", b"\xa9a", b"c")
LETTERS = Vocabulary(pieces=PIECES, special=frozenset())
FORCE_EOS = ((EOS, 100.0),)


def whole_text_reference(tokens, stops, include, min_tokens):
    """Return the tokens used, the text and the stop, by searching the whole text at each byte."""
    text = b""
    for count, token in enumerate(tokens, 1):
        for byte in PIECES[token]:
            text += bytes([byte])
            matches = [stop.encode() for stop in stops if text.endswith(stop.encode())]
            if matches and count > min_tokens:
                stop = max(matches, key=len)
                return count, text if include else text.removesuffix(stop), stop.decode()
    return len(tokens), text, None


@settings(derandomize=True, deadline=None, max_examples=500)
@given(
    tokens=st.lists(st.integers(0, len(PIECES) - 1), min_size=1, max_size=14),
    stops=st.lists(st.text("abé", min_size=1, max_size=6), max_size=4),
    include=st.booleans(),
    min_tokens=st.sampled_from([0, 0, 3]),
)
def test_streaming_equals_a_search_of_the_whole_text(tokens, stops, include, min_tokens):
    sampling = Sampling(
        max_tokens=len(tokens),
        min_tokens=min_tokens,
        stop=tuple(stops),
        include_stop_str_in_output=include,
        logprobs=0,
    )
    count, text, stop = whole_text_reference(tokens, stops, include, min_tokens)
    output = Output(StopRules(sampling, LETTERS, frozenset()), sampling, 0)

    pushed = [output.push(token, TokenScore(token, 0.0, 1, ())) for token in tokens[:count]]

    *earlier, last = deltas = [delta for delta in pushed if delta is not None]
    assert b"".join(delta.text for delta in deltas) == text
    assert [token for delta in deltas for token in delta.tokens] == tokens[:count]
    assert (last.finish_reason, last.stop_reason) == ("stop" if stop else "length", stop)
    assert all(tuple(score.token for score in d.scores) == d.tokens for d in deltas)
    for delta in earlier:
        assert delta.finish_reason is None
        assert delta.text == b"".join(PIECES[token] for token in delta.tokens)


def test_tokens_are_held_only_while_they_may_begin_a_stop():
    sampling = Sampling(max_tokens=9, stop=("abb",))
    output = Output(StopRules(sampling, LETTERS, frozenset({0})), sampling, 0)

    deltas = [output.push(token, None) for token in (8, 1, 4, 8, 3, 0)]

    assert [d and d.text for d in deltas] == [b"c", None, b"a", b"aabc", None, b"ab"]


def test_a_stop_string_cuts_in_the_middle_of_a_token(alone, vocabulary):
    free = alone(make_request(9, max_tokens=12, seed=1))
    start = sum(len(vocabulary.pieces[token]) for token in free.tokens()[:4]) + 1
    stop = free.text()[start : start + 12].decode()

    answer = alone(make_request(9, max_tokens=12, seed=1, stop=(stop,)))

    assert (answer.text(), answer.ending()) == (free.text()[:start], ("stop", stop))


@pytest.mark.parametrize(
    ("sampling", "count", "text", "ending"),
    [
        ({"ignore_eos": False}, 1, b"", ("stop", None)),
        ({"ignore_eos": False, "skip_special_tokens": False}, 1, b"", ("stop", None)),
        ({"ignore_eos": False, "stop_token_ids": (EOS,)}, 1, b"", ("stop", None)),
        ({"stop_token_ids": (EOS,)}, 1, b"", ("stop", EOS)),
        ({}, 2, b"", ("length", None)),
        ({"skip_special_tokens": False}, 2, b"<|im_end|>" * 2, ("length", None)),
    ],
)
def test_eos(alone, sampling, count, text, ending):
    answer = alone(make_request(5, max_tokens=2, logit_bias=FORCE_EOS, **sampling))

    assert (answer.tokens(), answer.text(), answer.ending()) == ([EOS] * count, text, ending)


@pytest.mark.parametrize("include", [False, True])
def test_a_stop_token_counts_but_is_shown_only_on_request(alone, vocabulary, include):
    forced = {"logit_bias": ((500, 100.0),), "stop_token_ids": (500,)}

    answer = alone(make_request(5, include_stop_str_in_output=include, **forced))

    assert (answer.tokens(), answer.ending()) == ([500], ("stop", 500))
    assert answer.text() == (vocabulary.pieces[500] if include else b"")


def test_min_tokens_bans_every_ending_token_and_keeps_the_bias(alone):
    bias = ((EOS, 100.0), (500, 80.0), (600, 60.0))

    answer = alone(
        make_request(5, min_tokens=3, ignore_eos=False, stop_token_ids=(500,), logit_bias=bias)
    )

    assert answer.tokens() == [600, 600, 600, EOS]


@pytest.mark.parametrize("length", [1, 70])
def test_zero_tokens_scores_the_prompt_only(alone, length):
    answer = alone(make_request(length, n=2, max_tokens=0, prompt_logprobs=1))

    assert len(answer.prompt.scores) == length - 1
    assert [answer.choice(i) for i in range(2)] == [([], b"", [], ("length", None))] * 2


def test_a_request_with_every_token_banned_fails_alone(make_rig, alone, model):
    banned = tuple((token, -math.inf) for token in range(model.vocab_size))
    good = make_request(20)

    failed, served = make_rig().run(make_request(20, n=3, logit_bias=banned), good)

    assert "every token is banned" in str(failed.error)
    assert served.exact() == alone(good).exact()


@pytest.mark.parametrize("field", ["logprobs", "prompt_logprobs"])
def test_a_row_that_cannot_be_scored_fails_its_request_alone(make_rig, alone, field):
    rig, good = make_rig(), make_request(20)
    score = rig.runner.score
    rig.runner.score = lambda asked: [None if len(s.top) == 7 else s for s in score(asked)]
    bad = replace(good, n=2, sampling=replace(good.sampling, **{field: 7}))

    failed, served = rig.run(bad, good)

    assert "not finite" in str(failed.error)
    assert served.exact() == alone(good).exact()
