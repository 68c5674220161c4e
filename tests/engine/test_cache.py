"""What is shared, with whom, and what is evicted first."""

import pytest

from saltern.contracts.tenancy import Namespace
from saltern.engine.kv.blocks import BlockPool
from saltern.engine.kv.index import Entry
from tests.engine.rig import make_prompt, make_request
from tests.engine.targets import FAMILIES

pytestmark = pytest.mark.parity

STEM = make_prompt(96, seed=1000)


def branch(seed, **sampling):
    return make_request(STEM + make_prompt(5, seed), max_tokens=1, **sampling)


def cached(rig, request):
    return rig.run(request)[0].prompt.cached_tokens


@pytest.mark.always("llama", "gpt_oss_mxfp4")
@pytest.mark.parity(*FAMILIES)
@pytest.mark.parametrize("budget", [7, 40, 256])
def test_requests_that_arrive_together_compute_their_prefix_once(make_rig, alone, budget):
    rig, requests = make_rig(max_num_batched_tokens=budget), [branch(seed) for seed in range(4)]

    answers = rig.run(*requests)

    assert rig.runner.rows == 96 + 4 * 5
    assert [answer.prompt.cached_tokens for answer in answers] == [0, 96, 96, 96]
    assert [a.exact() for a in answers] == [alone(r).exact() for r in requests]


def test_followers_wait_for_a_leader_that_is_scoring_its_prompt(make_rig):
    rig = make_rig()

    rig.run(branch(0, prompt_logprobs=0), branch(1))

    assert rig.runner.rows == 96 + 2 * 5


def test_a_follower_may_arrive_midway_and_delays_nobody(make_rig):
    rig = make_rig(max_num_batched_tokens=40)
    leader = rig.add(branch(0))
    rig.step()

    follower, unrelated = rig.run(branch(1), make_request(9, max_tokens=1))

    assert rig.runner.rows == 96 + 2 * 5 + 9
    assert follower.prompt.cached_tokens == 96
    assert unrelated.last_step == rig.answers[leader].last_step


def test_a_follower_carries_on_from_an_aborted_leader(make_rig, alone):
    rig = make_rig(max_num_batched_tokens=40)
    leader, follower = rig.add(branch(0)), rig.add(branch(1))
    rig.step()

    rig.engine.abort(leader)
    rig.drain()

    assert rig.answers[follower].prompt.cached_tokens == 32
    assert rig.answers[follower].exact() == alone(branch(1)).exact()


def test_only_an_equal_salt_shares(make_rig):
    rig = make_rig()

    hits = [cached(rig, branch(0, salt=salt)) for salt in ("a", "b", None, "\0", "None", "a", None)]

    assert hits == [0, 0, 0, 0, 0, 96, 96]


def test_a_full_hit_computes_its_last_token_and_keeps_one_copy(make_rig):
    rig, request = make_rig(), make_request(STEM, max_tokens=1)

    cold, warm = rig.run(request)[0], rig.run(request)[0]

    assert warm.prompt.cached_tokens == 80
    assert warm.exact() == cold.exact()
    assert rig.engine.load().cached_kv_blocks == 6


@pytest.mark.always("llama", "gpt_oss_mxfp4")
@pytest.mark.parity(*FAMILIES)
def test_a_cached_prompt_is_still_scored_whole(make_rig, alone):
    rig, request = make_rig(), branch(0, prompt_logprobs=2)
    rig.run(branch(0))

    (answer,) = rig.run(request)

    assert len(answer.prompt.scores) == 100
    assert answer.exact() == alone(request).exact()


def test_generated_tokens_are_cached(make_rig):
    rig, first = make_rig(), make_request(10, max_tokens=40)
    (answer,) = rig.run(first)

    assert cached(rig, make_request([*first.prompt, *answer.tokens()])) == 48


def test_nothing_is_kept_with_caching_off(make_rig):
    rig = make_rig(enable_prefix_caching=False)

    assert [cached(rig, branch(0)) for _ in range(2)] == [0, 0]
    assert rig.engine.load().cached_kv_blocks == 0


def test_eviction_takes_the_tail_of_the_least_recently_used(make_rig):
    rig = make_rig(blocks=8)
    old, new = make_request(49, max_tokens=1), make_request(50, max_tokens=1)
    rig.run(new)
    rig.run(old)
    rig.run(new)

    rig.run(make_request(40, max_tokens=1))  # three blocks, and two are free

    assert (cached(rig, new), cached(rig, old)) == (48, 32)


def test_freed_blocks_go_before_untouched_ones_and_those_before_cached_ones():
    pool = BlockPool(3)
    hashed, plain = pool.allocate(), pool.allocate()
    pool.publish(Entry(b"hash", None, Namespace(), b"", hashed))
    pool.release([hashed, plain])

    assert [pool.allocate(), pool.allocate()] == [plain, 2]
    assert pool.find(b"hash") == hashed
    assert pool.allocate() == hashed
    assert pool.find(b"hash") is None
