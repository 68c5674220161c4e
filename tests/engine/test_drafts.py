"""Drafts are long where they pay, absent where they do not, and leave nothing behind."""

import random

import pytest

from tests.engine.clock import compute_bound, int4, sixteen_bit
from tests.engine.rig import EOS, make_prompt, make_request
from tests.engine.script import NEW_TEXT, plain_request, scripted_rig
from tests.engine.targets import FAMILIES

pytestmark = pytest.mark.parity

LOOP = ((500, 100.0),)


def prose(length, seed):
    """Words with Zipf's frequencies: short phrases recur, and seldom go on alike."""
    words = range(100, 2100)
    return random.Random(seed).choices(words, [1 / (word - 99) for word in words], k=length)


def edited(passage, every):
    """Replace, insert and delete a few tokens, by turns."""
    text = []
    for turn, start in enumerate(range(0, len(passage), every)):
        removed, added = [(1, 1), (0, 2), (3, 0), (1, 3)][turn % 4]
        text += [*make_prompt(added, turn), *passage[start + removed : start + every]]
    return text


PASSAGE = prose(600, seed=1)


def speedup(text, step_ms, prompt=PASSAGE, **options):
    """Return how much sooner the text is done with speculation, and the answer."""
    times_ms = []
    for speculative in ("none", "ngram"):
        rig = scripted_rig(text, step_ms=step_ms, speculative=speculative)
        (answer,) = rig.run(plain_request(prompt, max_tokens=len(text), **options))
        assert answer.tokens() == list(text)
        times_ms.append(sum(rig.clock.steps_ms[-(-len(prompt) // 256) :]))
    return times_ms[0] / times_ms[1], answer


@pytest.mark.parametrize(("step_ms", "least"), [(sixteen_bit, 3), (int4, 1.8)])
def test_a_passage_with_small_edits_comes_back_faster(step_ms, least):
    gain, answer = speedup(edited(PASSAGE, every=40), step_ms)

    assert gain > least
    assert answer.counters().accepted > answer.counters().rejected > 0


def test_text_that_never_repeats_is_never_drafted():
    gain, answer = speedup(NEW_TEXT[:500], sixteen_bit)

    assert gain == 1
    assert all(delta.spec_dec_counters is None for delta in answer.deltas)


@pytest.mark.parametrize("step_ms", [sixteen_bit, int4, compute_bound])
@pytest.mark.parametrize("kind", ["prose", "misleading"])
def test_drafting_backs_off_where_guesses_fail(step_ms, kind):
    pick = random.Random(2)
    starts = [pick.randrange(590) for _ in range(200)]
    misleading = [token for start in starts for token in PASSAGE[start : start + 3]]

    gain, _ = speedup(prose(600, seed=2) if kind == "prose" else misleading, step_ms)

    assert gain > 0.98


def test_drafting_comes_back_when_guesses_do():
    rig = scripted_rig(prose(600, seed=2) + PASSAGE, step_ms=sixteen_bit, speculative="ngram")

    (answer,) = rig.run(plain_request(PASSAGE, max_tokens=1200))

    assert answer.counters().accepted > 500


def test_a_compute_bound_batch_is_not_drafted_for():
    _, answer = speedup(PASSAGE[:100], sixteen_bit, n=24)

    assert [answer.counters(choice).drafted for choice in range(24)] == [0] * 24


def test_drafts_wait_while_a_prompt_needs_the_rows():
    rig = scripted_rig([5] * 2000, step_ms=sixteen_bit, speculative="ngram")
    stream = rig.add(plain_request(8, max_tokens=2000))
    rig.step(20)
    before = rig.answers[stream].counters()

    prompt = rig.add(plain_request(1500, max_tokens=1))
    while not prompt.finished:
        rig.step()
    during = rig.answers[stream].counters()
    rig.step()

    assert 0 < before.accepted == during.accepted < rig.answers[stream].counters().accepted


def test_drafts_fill_the_pool_without_preempting():
    rig = scripted_rig([5] * 40 + [6] * 40, blocks=6, speculative="ngram")
    ending = {"max_tokens": 80, "stop_token_ids": (6,)}  # after three blocks

    answers = rig.run(*(plain_request(make_prompt(8, seed), **ending) for seed in range(2)))

    assert all(answer.counters().accepted > 20 for answer in answers)
    assert rig.runner.rows == 2 * 48 + sum(answer.counters().rejected for answer in answers)


def test_a_draft_reaches_the_last_position_and_no_further(make_rig, alone):
    request = make_request(8, max_tokens=57, logit_bias=LOOP)

    (answer,) = make_rig(blocks=4, speculative="ngram").run(request)

    assert answer.counters().accepted > 30
    assert answer.counters().rejected == 0
    assert answer.exact() == alone(request).exact()


@pytest.mark.parametrize("ending", ["string", "token"])
def test_a_choice_may_end_in_the_middle_of_a_draft(make_rig, alone, vocabulary, ending):
    sampling = {
        "string": {"logit_bias": LOOP, "stop": (vocabulary.pieces[500].decode() * 2,)},
        "token": {"logit_bias": (*LOOP, (EOS, 200.0)), "ignore_eos": False},
    }[ending]
    request = make_request(8, min_tokens=40, max_tokens=100, **sampling)
    rig = make_rig(speculative="ngram")

    (answer,) = rig.run(request)

    counters = answer.counters()
    assert answer.exact() == alone(request).exact()
    assert (len(answer.tokens()), answer.ending()[0]) == (41, "stop")
    assert counters.accepted > 0 < counters.rejected
    assert rig.runner.rows == 8 + len(rig.runner.steps) - 1 + counters.drafted


@pytest.mark.always("llama", "gpt_oss_mxfp4")
@pytest.mark.parity(*FAMILIES)
def test_only_accepted_tokens_are_cached(make_rig, alone):
    rig = make_rig(speculative="ngram")
    bias = (*LOOP, (600, 200.0))
    first = make_request(8, min_tokens=30, max_tokens=100, logit_bias=bias, stop_token_ids=(600,))
    (answer,) = rig.run(first)
    assert max(stop for step in rig.runner.steps for _, stop in step) >= 48  # a third block
    assert answer.tokens() == [500] * 30 + [600]
    guessed = make_request([*first.prompt, *[500] * 50])

    (again,) = rig.run(guessed)

    assert again.prompt.cached_tokens == 32
    assert again.exact() == alone(guessed).exact()
