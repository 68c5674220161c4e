"""A tenant that floods the engine takes no more than its share of anything."""

import cProfile
import random
from collections import Counter
from dataclasses import replace

import pytest

from saltern.contracts.errors import Overloaded
from saltern.contracts.state.board import Board
from saltern.contracts.tenancy import Tenant
from saltern.engine.scheduling.queue_bound import QueueBound
from tests.engine.clock import sixteen_bit
from tests.engine.rig import Answer, make_prompt
from tests.engine.script import plain_request, scripted_rig


def ask(name, prompt=5, *, limit=None, **options):
    tenant = None if name is None else Tenant(name, max_requests=limit)
    return replace(plain_request(prompt, **options), tenant=tenant)


def flood(rig, count, length, name="flood", **options):
    return [rig.add(ask(name, make_prompt(length, seed), **options)) for seed in range(count)]


def steps_to_answer(rig, request):
    group, before = rig.add(request), len(rig.runner.steps)
    while not group.finished:
        rig.step()
    return len(rig.runner.steps) - before


def most_at_once(rig, groups):
    counts = []
    rig.runner.before_step = lambda: counts.append(sum(bool(g.running) for g in groups))
    rig.drain()
    return max(counts)


@pytest.mark.parametrize("n", [1, 3])
def test_requests_past_the_limit_wait_and_hold_nobody_up(n):
    rig = scripted_rig(max_num_seqs=16)
    groups = flood(rig, 9, 5, limit=2, n=n, max_tokens=20)
    rig.step(3)

    assert len(rig.runner.steps[-1]) == 2 * n
    assert steps_to_answer(rig, ask("light", max_tokens=3)) == 3
    assert most_at_once(rig, groups) == 2


@pytest.mark.parametrize(("created_s", "expected"), [(2.0, 4), (0.0, 2)])
def test_the_limit_is_that_of_the_newest_request(created_s, expected):
    rig = scripted_rig()
    groups = [rig.add(replace(ask("a", limit=2), created_s=1.0)) for _ in range(8)]
    rig.step()

    groups.append(rig.add(replace(ask("a", limit=4), created_s=created_s)))

    assert most_at_once(rig, groups) == expected


def test_the_limit_holds_when_suspects_skip_the_line():
    rig = scripted_rig()
    groups = flood(rig, 2, 5, limit=2)
    rig.step()
    groups += [rig.add(Answer().resumed(ask("flood", limit=2), suspect=True)) for _ in range(2)]

    assert most_at_once(rig, groups) == 2


def test_tenants_that_outnumber_the_slots_take_turns_whatever_their_priority():
    rig = scripted_rig(max_num_seqs=1)
    asked = [("a", -9)] * 3 + [("b", 0)] * 3 + [(None, 9)] * 3

    answers = rig.run(*(ask(name, priority=p, max_tokens=1) for name, p in asked))

    assert [answer.last_step for answer in answers] == [1, 4, 7, 2, 5, 8, 3, 6, 9]


@pytest.mark.parametrize("light", ["light", None])
@pytest.mark.parametrize(("count", "n"), [(200, 1), (3, 128)])
def test_a_flood_gives_up_a_slot_and_computes_nothing_twice(count, n, light):
    rig = scripted_rig(max_num_seqs=8)
    flood(rig, count, 5, n=n, max_tokens=500, priority=-9)
    rig.step(10)

    assert steps_to_answer(rig, ask(light, max_tokens=4)) == 4
    assert rig.engine.board.statistics().preemptions == 0


def test_slots_end_up_evenly_shared():
    rig = scripted_rig(max_num_seqs=12)
    groups = []
    for name, count, n in (("a", 50, 1), ("b", 1, 128), ("c", 2, 1)):
        groups += flood(rig, count, 5, name, n=n, max_tokens=500)
        rig.step(10)

    slots = Counter(group.namespace.tenant for group in groups for _ in group.running)

    assert slots == {"a": 5, "b": 5, "c": 2}


@pytest.mark.parametrize(("length", "max_tokens"), [(8, 900), (2000, 1), (200, 1), (200, 900)])
def test_a_flood_at_most_doubles_the_latency_of_a_full_batch(length, max_tokens):
    def latency_ms(count, length, max_tokens):
        rig = scripted_rig(step_ms=sixteen_bit, max_num_seqs=32)
        flood(rig, count, length, max_tokens=max_tokens)
        rig.step(15)
        return sum(rig.clock.steps_ms[-steps_to_answer(rig, ask("light", 32, max_tokens=16)) :])

    assert latency_ms(100, length, max_tokens) < 2 * latency_ms(31, 8, 900)


@pytest.mark.parametrize(("visitor", "short"), [("light", True), ("flood", False), (None, False)])
def test_a_flood_keeps_its_steps_short_while_another_tenant_is_expected_back(visitor, short):
    rig = scripted_rig(step_ms=sixteen_bit, max_num_seqs=32)
    rig.run(ask(visitor))
    flood(rig, 9, 1024, max_tokens=1)

    rig.step()
    assert (rig.clock.steps_ms[-1] < sixteen_bit(100, 0)) == short

    rig.drain()
    assert any(stop - start == 256 for step in rig.runner.steps for start, stop in step)


def test_long_prompts_of_two_tenants_advance_by_turns():
    rig = scripted_rig()
    flood(rig, 20, 1024, max_tokens=1)
    rig.step()

    assert steps_to_answer(rig, ask("light", 1024, max_tokens=1)) == 7


def test_newcomers_do_not_starve_a_long_prompt():
    rig = scripted_rig(max_num_batched_tokens=32)
    long = rig.add(ask("long", 320, max_tokens=1))
    for number in range(90):  # each takes a whole step
        rig.add(ask(str(number), 32, max_tokens=1))
        rig.step()

    assert long.finished


@pytest.mark.parametrize("n", [1, 9])
def test_blocks_come_from_the_tenant_that_holds_most(n):
    rig = scripted_rig(blocks=64, max_num_seqs=8)
    flood(rig, 9, 120, n=n, max_tokens=100, priority=-9)
    rig.step(40)

    assert steps_to_answer(rig, ask("light", 100, max_tokens=100, priority=9)) <= 100 + 8
    rig.drain()


def test_small_requests_of_others_do_not_starve_a_large_one():
    rig = scripted_rig(blocks=8)
    rig.add(ask("a"))
    large = rig.add(ask("large", 120, max_tokens=3))
    for number in range(16):
        rig.add(ask("ab"[number % 2]))
        rig.step()

    assert large.finished


def test_tenants_do_not_cut_short_each_others_reads_from_disk(make_rig, tmp_path):
    requests = [ask(name, 200, max_tokens=2) for name in "abc"]
    rig = make_rig(kv_disk=tmp_path)
    cold = rig.run(*requests)
    rig.settle()
    rig.engine.close()

    warm = make_rig(kv_disk=tmp_path).run(*requests)

    assert [answer.prompt.cached_tokens for answer in warm] == [192] * 3
    assert [answer.exact() for answer in warm] == [answer.exact() for answer in cold]


def test_a_step_does_no_more_for_a_longer_queue_or_more_tenants():
    def calls(size):
        rig = scripted_rig(max_num_seqs=4)
        rig.run(*(ask(f"idle {i}", max_tokens=1) for i in range(size)))
        flood(rig, size, 5)
        for number in range(size):
            rig.add(ask(f"waiting {number}"))
        rig.step()
        with cProfile.Profile() as profile:
            rig.step(20)
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(400) < 1.05 * calls(20)


@pytest.mark.parametrize("seed", range(40))
def test_under_any_pressure_limits_hold_and_work_completes(seed):
    pick = random.Random(seed)
    rig = scripted_rig(
        blocks=pick.choice([8, 12, 40]),
        max_num_seqs=pick.choice([1, 2, 5, 16]),
        max_num_batched_tokens=pick.choice([7, 64]),
        enable_prefix_caching=pick.random() < 0.5,
    )
    limits, groups = {"a": 1, "b": 3, "c": None, None: None}, []

    def check():
        running = Counter(group.namespace.tenant for group in groups if group.running)
        assert running["a"] <= 1 and running["b"] <= 3

    rig.runner.before_step = check
    for name in pick.choices(list(limits), k=20):
        length, n = pick.choice([1, 20, 60, 110]), pick.choice([1, 1, 4])
        request = ask(name, length, limit=limits[name], n=n, max_tokens=pick.choice([1, 18]))
        groups.append(rig.add(Answer().resumed(request, suspect=pick.random() < 0.1)))
        rig.step(pick.choice([0, 0, 1, 6]))
        if pick.random() < 0.1:
            rig.engine.abort(groups.pop(pick.randrange(len(groups))))
    rig.drain()

    for group in groups:
        lengths = {len(rig.answers[group].tokens(i)) for i in range(group.request.n)}
        assert lengths == {group.request.sampling.max_tokens}


def test_a_full_queue_refuses_those_that_filled_it():
    board, prepare = Board(), scripted_rig().engine.prepare
    bound = QueueBound(36, board)

    def accepted(name):
        group = prepare(ask(name))
        for count in range(100):
            try:
                bound.check(group, 4, 0.0)
            except Overloaded:
                return count
            bound.enter(group)
        return None

    assert accepted("flood") == 40
    for _ in range(500):  # the later prompts of its calls, which are never refused
        bound.enter(prepare(ask("flood")))

    assert [accepted(name) for name in ("a", "flood", "b", "c", "d")] == [20, 0, 14, 6, 1]
    assert board.statistics().tenants["flood"].refused_requests == 2
