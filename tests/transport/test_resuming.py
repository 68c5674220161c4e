"""Requests outlive their engine, and one that keeps ending it is given up alone."""

import asyncio
import itertools
import random
import shutil
import threading
from dataclasses import replace

import pytest

from saltern.contracts.errors import EngineError, EngineLost
from saltern.transport.blame import MAX_KILLS
from saltern.transport.resuming import ResumingEngine
from saltern.transport.unix.client import SocketEngine
from tests.engine.rig import Answer, make_prompt, make_request
from tests.transport.hosting import (
    DEADLINE_S,
    Dies,
    collect,
    collect_all,
    make_info,
    run,
    until,
    wait_for,
)

MARK = 77  # no other prompt begins with it
INNOCENTS = [make_request(4 + 3 * i, n=1 + i % 2, max_tokens=40, seed=i) for i in range(4)]


def resuming(site):
    return ResumingEngine(site.path, site.board)


def die_at_steps(site, numbers, cause="killed"):
    steps = itertools.count(1)

    def before_step(slices):
        if next(steps) in numbers:
            raise Dies(cause)

    site.before_step = before_step


def die_on_mark(site, position, cause):
    def before_step(slices):
        if any(s.tokens[0] == MARK and s.start <= position < s.stop for s in slices):
            raise Dies(cause)

    site.before_step = before_step


@pytest.mark.parametrize("seed", range(3))
def test_answers_keep_their_bits_through_kills_at_random_steps(make_site, alone, seed):
    site = make_site(max_num_seqs=4, blocks=32, speculative="ngram")
    greedy = make_request(11, max_tokens=40, temperature=0)
    text = alone(greedy).text().decode(errors="ignore")
    requests = [
        make_request(11, max_tokens=40, temperature=0, stop=(text[20:70] + "@@", text[90:120])),
        make_request(50, n=3, max_tokens=20, prompt_logprobs=2, frequency_penalty=0.8),
        make_request(7, n=6, max_tokens=25, logit_bias=((2, 14.0),), ignore_eos=False, seed=seed),
        make_request(19, max_tokens=40, repetition_penalty=1.4, min_tokens=30, logprobs=None),
        make_request(40, n=2, max_tokens=0, prompt_logprobs=1),
        make_request(make_prompt(5) * 4, max_tokens=40, logit_bias=((9, 30.0), (10, 27.0))),
    ]
    die_at_steps(site, random.Random(seed).sample(range(1, 70), 20))

    answers = run(collect_all(resuming(site), requests))

    assert [answer.exact() for answer in answers] == [alone(each).exact() for each in requests]
    assert site.deaths == 20


def test_draft_counters_carry_on_from_where_they_were(make_site):
    site = make_site(speculative="ngram")
    die_at_steps(site, {6, 12})

    answer = run(collect(resuming(site), make_request(5, max_tokens=300, logit_bias=((9, 99.0),))))

    accepted = [d.spec_dec_counters.accepted for d in answer.deltas if d.spec_dec_counters]
    assert site.deaths == 2 and accepted == sorted(accepted) and accepted[-1] > 200


def test_the_plain_client_says_what_was_lost_and_serves_the_next_request(site, alone):
    client, received = SocketEngine(site.path, site.board), []
    die_at_steps(site, {4})

    async def main():
        with pytest.raises(EngineLost):
            async for delta in client.generate(make_request(5)):
                received.extend(delta.tokens)
        return await collect(client, make_request(5))

    assert run(main()).exact() == alone(make_request(5)).exact()
    assert received == alone(make_request(5)).tokens()[:3]


@pytest.mark.parametrize("cause", ["crash", "hang"])
@pytest.mark.parametrize("position", [0, 30], ids=["in its prompt", "in its answer"])
def test_a_request_that_ends_the_engine_twice_fails_alone(site, alone, cause, position, caplog):
    culprit = replace(make_request([MARK] * 20, max_tokens=40), id="the\nculprit")
    die_on_mark(site, position, cause)

    *answers, error = run(collect_all(resuming(site), [*INNOCENTS, culprit]))

    assert type(error) is EngineError and f"a test's {cause}" in str(error)
    assert [answer.exact() for answer in answers] == [alone(each).exact() for each in INNOCENTS]
    assert site.deaths == 2
    assert r"Request 'the\nculprit' has been given up" in caplog.text
    wait_for(lambda: site.board.statistics().failed_requests == 1)


def test_several_culprits_behind_several_frontends_take_no_innocent_with_them(site, alone):
    culprits = [make_request([MARK] * length, max_tokens=40) for length in (3, 9, 9)]
    die_on_mark(site, 20, "crash")

    async def main():
        halves = [*INNOCENTS[:2], *culprits[:1]], [*culprits[1:], *INNOCENTS[2:]]
        return await asyncio.gather(*(collect_all(resuming(site), half) for half in halves))

    first, second = run(main())

    assert [type(error) for error in (first[2], *second[:2])] == [EngineError] * 3
    assert [a.exact() for a in (*first[:2], *second[2:])] == [alone(r).exact() for r in INNOCENTS]
    assert site.deaths <= 6


def test_a_request_that_is_given_up_is_counted_though_its_client_then_hangs_up(site):
    die_on_mark(site, 0, "crash")

    with pytest.raises(EngineError, match="failed 2 times"):
        run(collect(resuming(site), make_request([MARK])))

    wait_for(lambda: site.board.statistics().failed_requests == 1)


def test_one_crash_is_forgiven_even_alone(site, alone):
    die_at_steps(site, {3}, "crash")

    assert run(collect(resuming(site), INNOCENTS[0])).exact() == alone(INNOCENTS[0]).exact()
    assert site.deaths == 1


def test_kills_fail_nobody_who_makes_progress_now_and_then(site, alone):
    die_at_steps(site, {*range(2, 22), *range(24, 44)})

    assert run(collect(resuming(site), INNOCENTS[0])).exact() == alone(INNOCENTS[0]).exact()
    assert site.deaths == 40 > MAX_KILLS


def test_a_request_that_has_the_engine_killed_at_every_try_fails_in_the_end(site, alone):
    die_on_mark(site, 0, "killed")

    error, *answers = run(collect_all(resuming(site), [make_request([MARK]), *INNOCENTS]))

    assert type(error) is EngineError and "more memory" in str(error)
    assert [answer.exact() for answer in answers] == [alone(each).exact() for each in INNOCENTS]
    assert site.deaths == MAX_KILLS


def test_requests_may_come_and_go_while_there_is_no_engine(site, alone):
    client, may_start = resuming(site), threading.Event()
    site.before_restart = lambda: may_start.wait(DEADLINE_S)
    die_at_steps(site, {3})

    async def main():
        leaver, stayer = (asyncio.create_task(collect(client, each)) for each in INNOCENTS[:2])
        while (health := await client.health()).ok:
            await asyncio.sleep(0.002)
        assert "restarting" in health.detail
        await until(client, running=0, queued=2, blocks=0)
        newcomer = asyncio.create_task(collect(client, INNOCENTS[2]))
        leaver.cancel()
        await asyncio.sleep(0.05)
        assert not newcomer.done()
        may_start.set()
        return await stayer, await newcomer

    assert [a.exact() for a in run(main())] == [alone(each).exact() for each in INNOCENTS[1:3]]
    assert client.statistics().length_choices == 3


def test_requests_that_left_during_a_restart_are_not_counted_after_it(site):
    client = SocketEngine(site.path, site.board)
    die_at_steps(site, {3})

    with pytest.raises(EngineLost):
        run(collect(client, INNOCENTS[0]))

    run(until(client, running=0, queued=0))


def test_a_socket_server_that_fails_takes_its_engine_with_it(site, alone, monkeypatch):
    def fail_once(payload):
        monkeypatch.undo()
        raise MemoryError

    monkeypatch.setattr("saltern.transport.unix.messages.decode_from_client", fail_once)

    assert run(collect(resuming(site), INNOCENTS[0])).exact() == alone(INNOCENTS[0]).exact()
    assert site.deaths == 1


def fatal(site):
    site.restarts = False
    site.board.update(phase="fatal", detail="The engine cannot be restarted.")


def other_weights(site):
    site.info = make_info("fp_second")


def supervisor_gone(site):
    site.restarts = False
    shutil.rmtree(site.path.parent)


@pytest.mark.parametrize(
    ("event", "message"),
    [(fatal, "cannot be restarted"), (other_weights, "fp_second"), (supervisor_gone, "has exited")],
)
def test_when_no_equal_engine_can_come_every_request_is_told_why(site, event, message):
    client = resuming(site)
    site.before_restart = lambda: site.deaths == 1 and event(site)
    die_at_steps(site, {3})

    errors = run(collect_all(client, INNOCENTS)) + run(collect_all(client, INNOCENTS[:1]))

    assert [(type(e), message in str(e)) for e in errors] == [(EngineLost, True)] * 5
    assert message in run(client.health()).detail


def test_a_request_that_no_longer_fits_is_not_called_invalid(site):
    site.options["max_model_len"] = 16
    die_at_steps(site, {3})

    with pytest.raises(EngineError, match="cannot be resumed"):
        run(collect(resuming(site), INNOCENTS[0]))


def test_a_request_that_was_resumed_by_its_caller_can_be_resumed_again(site, alone):
    request = make_request(9, n=3, max_tokens=4)
    whole = alone(request)
    before = Answer(whole.of(0) + whole.of(1)[:1])
    die_at_steps(site, {3})

    after = run(collect(resuming(site), before.resumed(request)))

    assert Answer(before.deltas + after.deltas).exact() == whole.exact()
    assert site.deaths == 1
