"""A prompt takes as much of each step as the running streams can wait for."""

from statistics import median

import pytest

from tests.engine.clock import compute_bound, int4, sharp_knee, sixteen_bit
from tests.engine.rig import make_prompt
from tests.engine.script import plain_request, scripted_rig

MACHINES = [sixteen_bit, int4, sharp_knee, compute_bound]


def pauses(rig, streams=1):
    """The steps during which a long prompt arrives, in units of the step before it."""
    rig.add(plain_request(32, n=streams, max_tokens=4000))
    rig.step(40)
    usual_ms, arrived = median(rig.clock.steps_ms[-30:]), len(rig.clock.steps_ms)
    prompt = rig.add(plain_request(4000, max_tokens=1))
    while not prompt.finished:
        rig.step()
    return [step_ms / usual_ms for step_ms in rig.clock.steps_ms[arrived:]]


@pytest.mark.parametrize("step_ms", MACHINES)
@pytest.mark.parametrize("streams", [1, 4])
def test_a_long_prompt_slows_streams_about_five_times(step_ms, streams):
    gaps = pauses(scripted_rig(step_ms=step_ms), streams)

    assert max(gaps) < 10
    assert 3.5 < median(gaps) < 6


def test_cheap_draft_rows_do_not_make_prompt_rows_look_cheap():
    rig = scripted_rig(
        [5, 6, 7] * 100 + [*make_prompt(3700)], step_ms=sharp_knee, speculative="ngram"
    )
    (answer,) = rig.run(plain_request(8, max_tokens=300))
    assert answer.counters().accepted > 250
    rig.runner.runner.tokens = make_prompt(4000)

    assert max(pauses(rig)) < 10


@pytest.mark.parametrize("factor", [0.01, 0.3, 3, 100])
def test_a_change_in_the_machines_speed_changes_little(factor):
    rig = scripted_rig(step_ms=sixteen_bit)
    rig.run(plain_request(100, max_tokens=100))
    rig.clock.step_ms = lambda rows, keys: factor * sixteen_bit(rows, keys)
    rig.run(plain_request(101, max_tokens=200))

    gaps = pauses(rig)

    assert max(gaps) < 10
    assert median(gaps) > 3.5


def test_a_prompt_moves_in_every_step_however_dear_its_rows():
    rig = scripted_rig(step_ms=lambda rows, keys: rows + keys)
    rig.add(plain_request(2, max_tokens=500))
    rig.step(5)

    (answer,) = rig.run(plain_request(400, max_tokens=1))

    assert all(len(step) == 2 for step in rig.runner.steps[5 : answer.last_step])


def test_short_prompts_are_paced_too_once_a_stream_is_steady():
    rig = scripted_rig(step_ms=sixteen_bit)
    rig.add(plain_request(32, max_tokens=100))
    rig.step(10)

    rig.run(plain_request(250, max_tokens=1))

    assert max(rig.clock.steps_ms[10:]) < 10 * sixteen_bit(1, 0)


def test_with_no_stream_a_prompt_takes_whole_steps():
    rig = scripted_rig(step_ms=sixteen_bit)
    rig.run(plain_request(5, max_tokens=20))

    rig.run(plain_request(1024, max_tokens=1))

    assert rig.runner.steps[20:] == [[(start, start + 256)] for start in range(0, 1024, 256)]


@pytest.mark.parametrize(("count", "shared", "own"), [(16, 0, 128), (8, 1024, 16)])
def test_pacing_costs_a_burst_of_requests_next_to_nothing(count, shared, own):
    rig = scripted_rig(step_ms=sixteen_bit)
    rig.clock.jitter = 0
    prompts = [make_prompt(shared, seed=99) + make_prompt(own, seed) for seed in range(count)]

    rig.run(*(plain_request(prompt, max_tokens=128) for prompt in prompts))

    keys = sum(sum(range(start, stop)) for step in rig.runner.steps for start, stop in step)
    prompt_rows = shared + count * own
    unpaced_ms = prompt_rows / 256 * sixteen_bit(256, 0) + 127 * sixteen_bit(count, 0)
    assert rig.runner.rows == prompt_rows + 127 * count
    assert sum(rig.clock.steps_ms) < 1.01 * (unpaced_ms + 0.0003 * keys)
