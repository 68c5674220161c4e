"""A request that moves to a new engine goes on with the bits it would have had."""

import random
from dataclasses import replace

import pytest

from saltern.contracts.errors import InvalidRequest
from saltern.contracts.request import Delivered, Resume
from saltern.contracts.state.board import Board
from saltern.engine.thread import EngineThread
from tests.engine.rig import EOS, Answer, make_request
from tests.engine.targets import FAMILIES
from tests.engine.variety import random_request, random_rig, repetitive_request

pytestmark = pytest.mark.parity


def stopping_request(pick, vocabulary):
    """Its stop strings span several of its few tokens, so text is often held back."""
    request = repetitive_request(pick)
    pieces = [vocabulary.pieces[token].decode() for token, _ in request.sampling.logit_bias[:3]]
    stop = tuple("".join(pick.choices(pieces, k=5))[pick.randrange(2) : -1] for _ in range(2))
    shown = pick.random() < 0.5
    sampling = replace(request.sampling, stop=stop, temperature=3, include_stop_str_in_output=shown)
    return replace(request, sampling=sampling)


@pytest.mark.always("gpt_oss_mxfp4")
@pytest.mark.parity(*FAMILIES)
@pytest.mark.parametrize("seed", range(1, 17))
def test_a_run_that_is_cut_at_random_gives_the_same_bits(make_rig, alone, vocabulary, seed):
    pick = random.Random(seed)
    makers = [random_request, repetitive_request, lambda pick: stopping_request(pick, vocabulary)]
    requests = [replace(make(pick), priority=pick.randrange(3)) for make in makers * 2]
    journals = [Answer() for _ in requests]

    for last in (False, False, False, False, True):
        speculative = pick.choice(["ngram", "none"])
        rig = random_rig(make_rig, pick, budgets=[7, 33, 256], speculative=speculative)
        open_groups = []
        for request, journal in pick.sample(list(zip(requests, journals, strict=True)), 6):
            if rest := journal.resumed(request, suspect=pick.random() < 0.3):
                open_groups.append((rig.add(rest), journal))
                rig.step(pick.choice([0, 0, 1, 2]))
        rig.drain() if last else rig.step(pick.choice([0, 3, 10, 25]))
        for group, journal in open_groups:
            deltas = rig.answers[group].deltas
            lost = 0 if last else pick.choice([0, 0, 1, 3])  # on their way when the engine died
            journal.deltas += deltas[: max(0, len(deltas) - lost)]

    assert [journal.exact() for journal in journals] == [alone(r).exact() for r in requests]


@pytest.mark.parametrize(("min_tokens", "shown"), [(0, False), (12, False), (0, True)])
def test_every_cut_within_a_stop_string_gives_the_same_deltas(alone, vocabulary, min_tokens, shown):
    """Its start is held back, unless it is to be shown: then it has been sent before the cut."""
    a, b = (vocabulary.pieces[token].decode() for token in (300, 301))
    request = make_request(
        9,
        n=3,
        max_tokens=30,
        min_tokens=min_tokens,
        temperature=20.0,
        top_k=2,
        logit_bias=((300, 100.0), (301, 100.0)),
        stop=((a + a + b + a + b)[1:],),
        include_stop_str_in_output=shown,
    )
    whole = alone(request)
    assert shown or any(len(d.tokens) > 1 and not d.finish_reason for d in whole.deltas)
    assert "stop" in {whole.ending(choice)[0] for choice in range(3)}

    for cut in range(len(whole.deltas)):
        before = Answer(whole.deltas[:cut])
        joined = Answer(before.deltas + alone(before.resumed(request)).deltas)
        assert [joined.of(i) for i in range(3)] == [whole.of(i) for i in range(3)]


def test_choices_without_tokens_are_resumed_too(alone):
    request = make_request(20, n=3, max_tokens=0, prompt_logprobs=1)
    whole = alone(request)

    assert alone(Answer(whole.deltas[:1]).resumed(request)).deltas == whole.deltas[1:]


def test_what_was_sent_is_computed_as_one_prompt_and_not_scored_again(make_rig, alone):
    request, rig = make_request(64, n=3, max_tokens=21, prompt_logprobs=2), make_rig()

    (rest,) = rig.run(Answer(alone(request).deltas[:60]).resumed(request))

    assert rig.runner.steps == [[(0, 84), (64, 84), (64, 84)]]
    assert [delta.prompt for delta in rest.deltas] == [None] * 3


def test_an_interrupted_answer_goes_before_requests_that_had_not_begun(make_rig, alone):
    request, rig = make_request(5, priority=9), make_rig(max_num_seqs=1)
    begun = Answer(alone(request).deltas[:2]).resumed(request)

    queued, running = rig.run(Answer().resumed(make_request(6)), begun)

    assert running.last_step < queued.last_step


def open_after(*tokens):
    return Resume(choices=(Delivered(tokens),), prompt_reported=True)


@pytest.mark.parametrize(
    ("fault", "resume"),
    [
        ("has 0 choices", Resume(choices=())),
        ("has 2 choices", Resume(choices=(Delivered(),) * 2)),
        ("no choice left", Resume(choices=(Delivered((5,), True),), prompt_reported=True)),
        ("prompt's report", Resume(choices=(Delivered((5,)),))),
        ("too many", open_after(5, 5, 5, 5)),
        ("token ids", open_after(49152)),
        ("token ids", open_after(-1)),
        ("token ids", open_after(1.5)),
        ("token that ends it", open_after(EOS, 5)),
        ("token that ends it", open_after(77)),
    ],
)
def test_an_impossible_resume_is_refused(make_rig, fault, resume):
    request = make_request(5, max_tokens=4, ignore_eos=False, stop_token_ids=(77,))

    with pytest.raises(InvalidRequest, match=fault) as caught:
        make_rig().add(replace(request, resume=resume))

    assert caught.value.param == "resume"


def keys_in_next_step(rig):
    """Those that a supervisor would find if the engine died in it."""
    deaths = []
    rig.runner.before_step = lambda: deaths.append(rig.engine.board.record_death("crash", ""))
    rig.step()
    return set(deaths[0].keys)


def test_suspects_run_alone_in_turn_until_they_send_something_new(make_rig, alone):
    rig = make_rig(max_num_batched_tokens=16)
    innocent, first, second = (make_request(size, max_tokens=20) for size in (5, 30, 10))
    rig.add(innocent)
    rig.step(2)
    rig.add(Answer(alone(first).deltas[:10]).resumed(first, suspect=True))
    rig.add(Answer().resumed(second, suspect=True))

    steps = [keys_in_next_step(rig) for _ in range(5)]

    assert steps == [{first.key}] * 3 + [{second.key}, {innocent.key, first.key, second.key}]
    assert rig.engine.board.record_death("killed", "").keys == ()


def test_a_suspect_with_more_choices_than_slots_holds_nobody_up_to_its_end(make_rig, alone):
    rig = make_rig(max_num_seqs=2)
    request, other = make_request(5, n=6, max_tokens=50), make_request(7)
    rig.add(other)
    group = rig.add(Answer(alone(request).deltas[:6]).resumed(request, suspect=True))

    assert [keys_in_next_step(rig) for _ in range(3)] == [{request.key}] * 3
    assert sorted(delta.choice for delta in rig.answers[group].deltas) == list(range(6))
    assert other.key in keys_in_next_step(rig)


@pytest.mark.parametrize("steps", [0, 1])
def test_a_suspect_that_leaves_lets_the_others_go_on(make_rig, steps):
    rig, other = make_rig(max_num_batched_tokens=16), make_request(5)
    suspect = rig.add(Answer().resumed(make_request(100), suspect=True))
    rig.add(other)
    rig.step(steps)

    rig.engine.abort(suspect)

    assert keys_in_next_step(rig) == {other.key}


def test_a_step_that_raises_leaves_its_requests_on_the_board(make_rig, tmp_path):
    def crash():
        raise MemoryError

    rig, request = make_rig(board=Board.create(tmp_path / "board")), make_request(5)
    rig.runner.before_step = crash
    thread = EngineThread(rig.engine)

    thread.submit(request, lambda news: None, 0)
    thread.wait()

    assert "MemoryError" in thread.why_stopped
    assert Board(tmp_path / "board").record_death("crash", "exit 1").keys == (request.key,)
