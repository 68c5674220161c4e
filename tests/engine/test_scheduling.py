"""Everyone gets a turn, and no work is done twice without need."""

import pytest

from tests.engine.rig import make_prompt, make_request
from tests.engine.targets import FAMILIES

pytestmark = pytest.mark.parity


def test_running_streams_get_a_token_in_every_step_of_a_long_prompt(make_rig):
    rig = make_rig(max_num_batched_tokens=16)
    stream = rig.add(make_request(4, max_tokens=50))
    rig.step()
    rig.add(make_request(300))

    rig.step(10)

    assert len(rig.answers[stream].tokens()) == 11
    (latest, (start, stop)) = rig.runner.steps[-1]
    assert (latest, stop - start) == ((13, 14), 15)


@pytest.mark.parametrize("cached", [0, 96])
def test_a_short_prompt_overtakes_a_long_one(make_rig, alone, cached):
    rig, history = make_rig(max_num_batched_tokens=32), make_prompt(cached, seed=1)
    rig.run(make_request((*history, 7), max_tokens=1))
    long, short = make_request(400), make_request(history + make_prompt(20), max_tokens=1)
    group = rig.add(long)
    rig.step()
    arrived = len(rig.runner.steps)

    (answer,) = rig.run(short)

    assert answer.last_step == arrived + 1
    assert [answer.exact(), rig.answers[group].exact()] == [alone(r).exact() for r in (short, long)]


def test_short_prompts_do_not_starve_a_long_one(make_rig):
    rig = make_rig(max_num_batched_tokens=32)
    long = rig.add(make_request(320, max_tokens=1))

    rig.run(*(make_request(make_prompt(32, seed), max_tokens=1) for seed in range(30)))

    assert rig.answers[long].last_step <= 2 * 10


def test_a_short_prompt_waits_for_the_part_of_a_long_one_that_it_shares(make_rig):
    rig, long = make_rig(max_num_batched_tokens=64), make_request(400, max_tokens=1)

    first, second = rig.run(long, make_request((*long.prompt[:96], 7), max_tokens=1))

    assert rig.runner.rows == 400 + 1
    assert second.last_step == 3 < first.last_step


@pytest.mark.always("llama", "gpt_oss_mxfp4")
@pytest.mark.parity(*FAMILIES)
@pytest.mark.parametrize("caching", [True, False])
@pytest.mark.parametrize("length", [32, 37])
def test_choices_share_one_prefill_even_in_waves(make_rig, alone, caching, length):
    rig = make_rig(max_num_seqs=3, enable_prefix_caching=caching)
    request = make_request(length, n=8, max_tokens=5)

    (answer,) = rig.run(request)

    assert rig.runner.rows == length + 8 * 4
    assert answer.exact() == alone(request).exact()


def test_the_most_choices_draw_from_one_row(make_rig):
    rig = make_rig(max_num_seqs=2)

    (answer,) = rig.run(make_request(5, n=128, max_tokens=1))

    assert rig.runner.steps == [[(0, 5)]]
    assert [len(answer.tokens(i)) for i in range(128)] == [1] * 128


@pytest.mark.parametrize(("slots", "n", "max_tokens"), [(1, 40, 5), (4, 40, 5), (4, 4, 60)])
def test_many_choices_do_not_shut_out_a_later_request(make_rig, slots, n, max_tokens):
    rig = make_rig(max_num_seqs=slots)
    large = rig.add(make_request(20, n=n, max_tokens=max_tokens))
    rig.step(3)

    (short,) = rig.run(make_request(5, max_tokens=3))

    assert short.last_step <= 12 < rig.answers[large].last_step
    assert rig.runner.rows == 20 + n * (max_tokens - 1) + 5 + 2


@pytest.mark.parametrize("caching", [True, False])
def test_a_pool_of_one_context_serves_everyone_to_the_last_position(make_rig, alone, caching):
    rig = make_rig(blocks=4, enable_prefix_caching=caching)
    requests = [make_request(size, n=3, max_tokens=65 - size) for size in (64, 50, 33, 63)]

    answers = rig.run(*requests)

    assert [a.exact() for a in answers] == [alone(r).exact() for r in requests]


def test_prompts_that_cannot_fit_yet_are_not_started(make_rig):
    rig = make_rig(blocks=8, max_num_batched_tokens=16, enable_prefix_caching=False)
    sizes = (70, 71, 72, 73)

    rig.run(*(make_request(size, max_tokens=5) for size in sizes))

    assert rig.runner.rows == sum(sizes) + 4 * 4


def test_waiting_choices_do_not_push_each_others_prompts_out(make_rig):
    rig = make_rig(blocks=20, max_num_seqs=4, enable_prefix_caching=False)
    sizes = range(81, 89)

    rig.run(*(make_request(size, n=6, max_tokens=4) for size in sizes))

    assert sum(start == 0 for step in rig.runner.steps for start, _ in step) == len(sizes)


def test_small_requests_do_not_starve_a_large_one(make_rig):
    rig = make_rig(blocks=8)
    rig.add(make_request(5))
    large = rig.add(make_request(120, max_tokens=1))
    for _ in range(12):
        rig.add(make_request(5))
        rig.step()

    assert rig.answers[large].ending() == ("length", None)


@pytest.mark.parametrize("steps", range(6))
def test_an_abort_at_any_stage_frees_everything(make_rig, steps):
    rig = make_rig(max_num_seqs=2, max_num_batched_tokens=16)
    group = rig.add(make_request(40, n=5, max_tokens=50))
    rig.step(steps)

    rig.engine.abort(group)
    rig.engine.abort(group)

    assert rig.engine.idle
    assert rig.engine.load().used_kv_blocks == 0


def test_a_long_queue_is_served_in_order(make_rig):
    rig = make_rig(max_num_seqs=16)

    answers = rig.run(*(make_request([100 + i], max_tokens=0) for i in range(2000)))

    assert [answer.last_step for answer in answers] == [1 + i // 16 for i in range(2000)]
