"""The totals on the board agree with what callers received."""

import math
import time
from dataclasses import replace

import pytest

from saltern.contracts.state.board import Board
from tests.engine.rig import Answer, make_request
from tests.engine.script import NEW_TEXT, plain_request, scripted_rig


def count_and_total(histogram):
    return sum(histogram.counts), histogram.total


def test_tokens_endings_and_cache_hits_are_counted():
    rig = scripted_rig()
    rig.run(plain_request(40, n=3, max_tokens=5))
    rig.run(plain_request(40, stop_token_ids=(NEW_TEXT[1],)))

    totals = rig.engine.board.statistics()

    assert (totals.prompt_tokens, totals.cached_prompt_tokens, totals.output_tokens) == (80, 32, 17)
    assert (totals.length_choices, totals.stopped_choices) == (3, 1)
    assert count_and_total(totals.prompt_length) == (2, 80)
    assert count_and_total(totals.output_length) == (4, 17)
    assert count_and_total(totals.step_tokens) == (len(rig.runner.steps), rig.runner.rows)
    assert (totals.preemptions, totals.drafts, totals.failed_requests) == (0, 0, 0)


def test_latencies_count_from_the_creation_of_a_request(monkeypatch):
    rig = scripted_rig(max_num_seqs=1, step_ms=lambda rows, keys: 1000)
    rig.clock.jitter = 0
    monkeypatch.setattr(time, "monotonic", rig.clock)

    rig.run(*(replace(plain_request(5, max_tokens=3), created_s=0.0) for _ in range(2)))

    totals = rig.engine.board.statistics()
    assert count_and_total(totals.queue_time_s) == (2, 0 + 3)
    assert count_and_total(totals.first_token_time_s) == (2, 1 + 4)
    assert count_and_total(totals.inter_token_time_s) == (4, 4)
    assert count_and_total(totals.request_time_s) == (2, 3 + 6)


def test_speculation_totals_equal_those_of_the_answers():
    rig = scripted_rig([*[7, 8, 9] * 10, *NEW_TEXT], speculative="ngram")

    (answer,) = rig.run(plain_request(5, max_tokens=50))

    totals, counters = rig.engine.board.statistics(), answer.counters()
    assert (totals.drafted_tokens, totals.accepted_tokens) == (counters.drafted, counters.accepted)
    assert counters.accepted and counters.rejected
    assert totals.drafts == sum(stop - start > 1 for ((start, stop),) in rig.runner.steps[1:])
    assert sum(totals.inter_token_time_s.counts) == 49


def test_a_request_without_a_possible_token_counts_as_failed(make_rig):
    rig = make_rig()

    rig.run(make_request(5, n=2, logit_bias=tuple((t, -math.inf) for t in range(49152))))

    assert rig.engine.board.statistics().failed_requests == 1


@pytest.mark.parametrize("steps", [0, 1, 3, 5])
def test_a_restart_counts_nothing_twice(steps):
    board, request = Board(), plain_request(40, n=2, max_tokens=6)
    first = scripted_rig(board=board, max_num_batched_tokens=16)
    group = first.add(request)
    first.step(steps)
    board.record_death("killed", "SIGKILL")

    scripted_rig(board=board).run(Answer(first.answers[group].deltas).resumed(request))

    totals = board.statistics()
    assert (totals.prompt_tokens, totals.output_tokens, totals.length_choices) == (40, 12, 2)
    assert count_and_total(totals.output_length) == (2, 12)
    once = (totals.queue_time_s, totals.first_token_time_s, totals.request_time_s)
    assert [sum(histogram.counts) for histogram in once] == [1, 1, 1]
    assert totals.resumed_requests == 1


def test_a_step_is_allowed_time_in_proportion_to_its_work():
    rig = scripted_rig(hang_timeout_s=10, step_ms=lambda rows, keys: 1000 + 250 * rows)
    beats = []
    rig.runner.before_step = lambda: beats.append(rig.engine.board.heartbeat())

    rig.run(plain_request(3, max_tokens=5))
    rig.run(plain_request(256, max_tokens=2))

    allowed_s = [beat.due_s - beat.began_s for beat in beats]
    assert all(1000 * s > 5 * ms for s, ms in zip(allowed_s, rig.clock.steps_ms, strict=True))
    assert allowed_s[-1] < 60
