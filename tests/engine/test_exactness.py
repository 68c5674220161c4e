"""A request gives the same tokens and logprob bits whatever else the engine is doing."""

import random
from dataclasses import replace

import pytest

from saltern.backends.cpu.library import available_tiers
from tests.engine.clock import cheap_rows, int4, sixteen_bit
from tests.engine.rig import make_request
from tests.engine.targets import FAMILIES
from tests.engine.variety import TENANTS, random_request, random_rig, repetitive_request

pytestmark = pytest.mark.parity


def run_in_a_crowd(make_rig, alone, pick, requests, **options):
    rig = random_rig(make_rig, pick, **options)
    kept = []
    for request in requests:
        kept.append(rig.add(replace(request, priority=pick.choice([0, 0, -1, 5]))))
        rig.step(pick.choice([0, 0, 1, 3, 15]))
        if pick.random() < 0.2:
            rig.engine.abort(kept.pop(pick.randrange(len(kept))))
    rig.drain()
    for group in kept:
        assert rig.answers[group].exact() == alone(group.request).exact()
    return [rig.answers[group].counters(i) for group in kept for i in range(group.request.n)]


@pytest.mark.always("llama")
@pytest.mark.parity(*FAMILIES)
@pytest.mark.parametrize("seed", range(24))
def test_nothing_around_a_request_changes_its_bits(make_rig, alone, seed):
    pick = random.Random(seed)
    run_in_a_crowd(
        make_rig,
        alone,
        pick,
        [random_request(pick) for _ in range(8)],
        budgets=[1, 7, 33, 256],
        speculative=pick.choice(["ngram", "none"]),
        step_ms=pick.choice([cheap_rows, sixteen_bit, int4]),
    )


@pytest.mark.parametrize("seed", range(8))
def test_tenants_change_no_bit(make_rig, alone, seed):
    pick = random.Random(seed)
    requests = [replace(random_request(pick), tenant=pick.choice(TENANTS)) for _ in range(8)]
    run_in_a_crowd(make_rig, alone, pick, requests, budgets=[7, 33, 256], speculative="ngram")


@pytest.mark.parity(*FAMILIES)
@pytest.mark.parametrize("seed", range(12))
def test_drafts_change_no_bit(make_rig, alone, seed):
    pick = random.Random(seed)
    requests = [repetitive_request(pick) for _ in range(6)]

    counters = run_in_a_crowd(
        make_rig, alone, pick, requests, budgets=[7, 33, 256], speculative="ngram"
    )

    assert any(each.accepted for each in counters)
    assert any(each.rejected for each in counters)


@pytest.mark.parametrize("tier", available_tiers())
def test_each_tier_is_exact(make_rig, monkeypatch, tier):
    monkeypatch.setenv("SALTERN_CPU_TIER", tier)
    probe = make_request(45, n=2, seed=3, prompt_logprobs=1)
    crowd = make_rig(blocks=5, max_num_batched_tokens=7, threads=2)

    answers = crowd.run(make_request(2, max_tokens=20), make_request(17), probe)

    assert answers[-1].exact() == make_rig().run(probe)[0].exact()


@pytest.mark.parametrize("caching", [True, False])
def test_preemption_changes_nothing(make_rig, alone, caching):
    requests = [make_request(20 + i, max_tokens=60, seed=i, prompt_logprobs=0) for i in range(3)]
    rig = make_rig(blocks=8, enable_prefix_caching=caching)

    answers = rig.run(*requests)

    assert rig.runner.rows > sum(len(r.prompt) + 59 for r in requests)  # some were recomputed
    assert [a.exact() for a in answers] == [alone(r).exact() for r in requests]


def test_prompt_scores_survive_preemption_in_the_middle_of_the_prompt(make_rig, alone):
    scored = make_request(96, prompt_logprobs=2)
    rig = make_rig(blocks=8, max_num_batched_tokens=4, enable_prefix_caching=False)

    _, answer = rig.run(make_request(10, max_tokens=40), scored)

    assert sum(start == 0 for step in rig.runner.steps for start, _ in step) == 3
    assert [score.token for score in answer.prompt.scores] == list(scored.prompt[1:])
    assert answer.exact() == alone(scored).exact()


@pytest.mark.always("llama", "gpt_oss_mxfp4")
@pytest.mark.parity(*FAMILIES)
def test_a_choice_does_not_depend_on_n(alone):
    request = make_request(21, n=6, seed=7)

    six, two = alone(request), alone(replace(request, n=2))

    assert [two.choice(i) for i in range(2)] == [six.choice(i) for i in range(2)]
    assert len({tuple(six.tokens(i)) for i in range(6)}) == 6
