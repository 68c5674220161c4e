"""A lower priority starts first, and nobody waits for ever."""

from tests.engine.rig import make_request
from tests.engine.script import plain_request, scripted_rig


def one_second(rows, keys):
    return 1000


def test_requests_start_by_priority_and_then_by_arrival():
    rig = scripted_rig(max_num_seqs=1)
    running = rig.add(plain_request(5, priority=7))
    groups = []
    for priority in (3, 0, 2**63 - 1, -(2**63), 0):
        rig.step()  # so that the one before is next in line by the time this one arrives
        groups.append(rig.add(plain_request(5, priority=priority)))

    rig.drain()

    ended = sorted(groups, key=lambda group: rig.answers[group].last_step)
    assert [groups.index(group) for group in ended] == [3, 1, 4, 0, 2]
    assert rig.answers[running].last_step == 8


def test_a_flood_of_urgent_requests_delays_another_by_ten_seconds_and_no_more():
    rig = scripted_rig(max_num_seqs=1, step_ms=one_second)
    rig.clock.jitter = 0
    patient = rig.add(plain_request(5, max_tokens=1, priority=2**62))

    for step in range(30):
        rig.add(plain_request(5, max_tokens=1, priority=-step))
        rig.step()

    assert rig.answers[patient].last_step == 11


def test_priority_still_counts_when_everyone_is_overdue():
    rig = scripted_rig(max_num_seqs=1, step_ms=one_second)
    for _ in range(50):
        rig.add(plain_request(5, max_tokens=1))
    rig.step(20)

    urgent = rig.run(*(plain_request(5, max_tokens=1, priority=-1) for _ in range(3)))

    assert [answer.last_step for answer in urgent] == [21, 23, 25]


def test_aborting_the_next_in_line_passes_its_turn_on():
    rig = scripted_rig(max_num_seqs=1)
    rig.add(plain_request(5))
    rig.step()
    leaver, stayer = (rig.add(plain_request(5, priority=priority)) for priority in (-1, 0))
    rig.step()

    rig.engine.abort(leaver)
    rig.drain()

    assert rig.answers[stayer].last_step == 16


def test_the_least_urgent_gives_up_its_blocks_first(make_rig, alone):
    rig = make_rig(blocks=8, enable_prefix_caching=False)
    requests = [make_request(10 + i, max_tokens=35, priority=p) for i, p in enumerate((0, 5, 0))]
    groups = []
    for request in requests:
        groups.append(rig.add(request))
        rig.step()

    rig.drain()

    oldest, patient, youngest = answers = [rig.answers[group] for group in groups]
    assert (oldest.last_step, youngest.last_step) == (35, 37)
    assert patient.last_step > 37
    assert rig.engine.board.statistics().preemptions == 1
    assert [a.exact() for a in answers] == [alone(r).exact() for r in requests]
