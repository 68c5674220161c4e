"""The engine on its thread, through the EngineClient protocol."""

import asyncio
import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from saltern.contracts.errors import EngineLost, InvalidRequest, Overloaded, ReaderTooSlow
from saltern.contracts.request import ACCEPTED
from saltern.engine.local import LocalEngine
from tests.engine.rig import Answer, make_request

LONG = make_request(40, n=4, max_tokens=400)


@pytest.fixture
def rig(make_rig):
    return make_rig(blocks=256, max_num_batched_tokens=16)


@pytest.fixture
def client(rig):
    client = LocalEngine(rig.engine)
    yield client
    client.close()


@pytest.fixture
def gate(rig, client):
    """Each step waits for a permit."""
    permits = threading.Semaphore(0)
    rig.runner.before_step = lambda: permits.acquire(timeout=30)
    yield permits
    permits.release(10_000)


async def collect(client, request):
    accepted, *deltas = [delta async for delta in client.generate(request)]
    assert accepted == ACCEPTED not in deltas
    return Answer(deltas)


async def until(client, **wanted):
    deadline = time.monotonic() + 30
    while True:
        load = await client.load()
        now = {"running": load.running_requests, "queued": load.queued_requests}
        if wanted.items() <= (now | {"blocks": load.used_kv_blocks}).items():
            return
        assert time.monotonic() < deadline, load
        await asyncio.sleep(0.002)


def test_several_event_loops_and_equal_ids_do_not_mix(client, alone):
    batches = [[make_request(3 + 5 * i + j, n=2, seed=j) for j in range(3)] for i in range(3)]

    async def serve(requests):
        return await asyncio.gather(*(collect(client, request) for request in requests))

    with ThreadPoolExecutor(3) as threads:
        results = list(threads.map(lambda batch: asyncio.run(serve(batch)), batches))

    for requests, answers in zip(batches, results, strict=True):
        assert [a.exact() for a in answers] == [alone(r).exact() for r in requests]
    load = asyncio.run(client.load())
    assert (load.running_requests, load.queued_requests, load.used_kv_blocks) == (0, 0, 0)


def test_closing_a_stream_frees_its_work(rig, client, gate):
    async def main():
        gate.release(4)
        stream = client.generate(LONG)
        await anext(stream)
        await anext(stream)
        await stream.aclose()
        gate.release(1)
        await until(client, running=0, queued=0, blocks=0)

    asyncio.run(main())
    assert len(rig.runner.steps) <= 5


def test_status_answers_during_a_step_and_cancelling_frees_prefill_and_queue(rig, client, gate):
    async def main():
        tasks = [asyncio.create_task(collect(client, LONG))]
        await until(client, running=1)
        tasks += [asyncio.create_task(collect(client, LONG)) for _ in range(5)]
        await until(client, running=1, queued=5)
        assert (await client.health()).ok
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        gate.release(1)
        await until(client, running=0, queued=0, blocks=0)

    asyncio.run(main())
    assert len(rig.runner.steps) == 1


def test_a_closed_event_loop_loses_only_its_own_work(rig, client, gate):
    loop, stream = asyncio.new_event_loop(), client.generate(LONG)
    gate.release(3)
    loop.run_until_complete(anext(stream))
    loop.run_until_complete(anext(stream))
    loop.close()
    gate.release(1)

    asyncio.run(until(client, running=0, queued=0, blocks=0))

    gate.release(100)
    assert len(asyncio.run(collect(client, make_request(5))).tokens()) == 8


@pytest.mark.parametrize(
    ("param", "bad"),
    [
        ("prompt", make_request([])),
        ("prompt", make_request(513, max_tokens=0)),
        ("prompt", make_request([49152])),
        ("prompt", make_request([-3])),
        ("prompt", make_request([1.5])),
        ("max_tokens", make_request(512, max_tokens=2)),
        ("max_tokens", make_request(5, max_tokens=-1)),
        ("min_tokens", make_request(5, min_tokens=9)),
        ("n", make_request(5, n=0)),
        ("n", make_request(5, n=129)),
        ("logprobs", make_request(5, logprobs=21)),
        ("prompt_logprobs", make_request(5, prompt_logprobs=-1)),
        ("priority", make_request(5, priority=2**63)),
        ("priority", make_request(5, priority=0.5)),
        ("key", replace(make_request(5), key=2**63)),
        ("created_s", replace(make_request(5), created_s=math.nan)),
        ("seed", make_request(5, seed=2**64)),
        ("temperature", make_request(5, temperature=math.nan)),
        ("logit_bias", make_request(5, logit_bias=((49152, 1.0),))),
        ("logit_bias", make_request(5, logit_bias=((1, math.inf),))),
        ("stop_token_ids", make_request(5, stop_token_ids=(-3,))),
        ("stop", make_request(5, stop=("",))),
        ("stop", make_request(5, stop=("\ud83e",))),
        ("stop", make_request(5, stop=("a",) * 65)),
    ],
)
def test_a_request_that_does_not_fit_is_refused_by_name(client, param, bad):
    with pytest.raises(InvalidRequest) as caught:
        asyncio.run(collect(client, bad))

    assert caught.value.param == param
    assert asyncio.run(collect(client, make_request(5, max_tokens=1))).ending()[0] == "length"


def test_extreme_settings_within_range_are_served(client):
    extremes = [{"top_k": 10**30}, {"seed": 2**64 - 1}, {"temperature": 1e-300}, {"top_p": 0.0}]

    for sampling in extremes:
        assert len(asyncio.run(collect(client, make_request(5, **sampling))).tokens()) == 8


def test_a_crash_is_logged_once_and_fails_every_request(rig, client, caplog):
    def crash():
        raise MemoryError

    async def main():
        requests = [collect(client, LONG) for _ in range(3)]
        return await asyncio.gather(*requests, return_exceptions=True), await client.health()

    rig.runner.before_step = crash
    errors, health = asyncio.run(main())

    assert [type(error) for error in errors] == [EngineLost] * 3
    assert not health.ok and "MemoryError" in health.detail
    assert [record.levelname for record in caplog.records] == ["ERROR"]


def test_close_fails_open_and_later_requests_and_closes_the_runner_once(rig, client):
    async def main():
        stream = client.generate(make_request(5, n=64, max_tokens=500))
        await anext(stream)
        client.close()
        client.close()
        with pytest.raises(EngineLost, match="shut down"):
            async for _ in stream:
                pass
        with pytest.raises(EngineLost, match="shut down"):
            await collect(client, LONG)
        assert not (await client.health()).ok

    asyncio.run(main())
    assert rig.runner.closed == 1


def test_a_full_queue_refuses_at_once_all_but_what_was_accepted_before(make_rig, alone):
    rig, permits = make_rig(max_num_seqs=1), threading.Semaphore(0)
    rig.runner.before_step = lambda: permits.acquire(timeout=30)
    client, request = LocalEngine(rig.engine, max_queued_requests=2), make_request(5)

    async def main():
        tasks = [asyncio.create_task(collect(client, request))]
        await until(client, running=1)
        leaver = client.generate(request)
        assert await anext(leaver) == ACCEPTED  # while the first step is still held
        tasks.append(asyncio.create_task(collect(client, request)))
        await until(client, queued=2)
        with pytest.raises(Overloaded, match="max-queued-requests is 2") as caught:
            await anext(client.generate(replace(request, priority=-9)))
        assert caught.value.retry_after_s == 1
        assert (await client.health()).ok
        for exempt in (replace(request, admitted=True), Answer().resumed(request)):
            tasks.append(asyncio.create_task(collect(client, exempt)))
        await until(client, queued=4)
        await leaver.aclose()
        permits.release(1000)
        return [*await asyncio.gather(*tasks), await collect(client, request)]

    answers = asyncio.run(main())
    client.close()

    assert [answer.exact() for answer in answers] == [alone(request).exact()] * 5
    totals = client.statistics()
    assert (totals.refused_requests, totals.aborted_requests, totals.resumed_requests) == (1, 1, 1)


@pytest.mark.parametrize(("waited_s", "retry_after_s"), [(30, 8), (1000, 60)])
def test_the_wait_after_a_refusal_follows_the_time_in_the_queue(
    rig, monkeypatch, waited_s, retry_after_s
):
    request = make_request(5)
    monkeypatch.setattr(time, "monotonic", lambda: request.created_s + waited_s)
    rig.run(request)
    monkeypatch.undo()
    client = LocalEngine(rig.engine, max_queued_requests=0)

    with pytest.raises(Overloaded) as caught:
        asyncio.run(collect(client, request))

    client.close()
    assert caught.value.retry_after_s == retry_after_s


def test_a_resumed_stream_ends_with_its_open_choices(client, alone):
    request = make_request(9, n=3, max_tokens=2)
    whole = alone(request)
    before = Answer(whole.deltas[:4])  # one choice has finished

    after = asyncio.run(collect(client, before.resumed(request)))

    assert Answer(before.deltas + after.deltas).exact() == whole.exact()


def test_a_reader_that_does_not_read_is_cut_off_alone(client, alone, monkeypatch):
    monkeypatch.setattr("saltern.contracts.backlog.MAX_UNREAD_BYTES", 20_000)

    async def main():
        stream, read = client.generate(LONG), []
        await anext(stream)
        deadline = time.monotonic() + 30
        while not client.statistics().aborted_requests:  # the whole event loop is blocked
            assert time.monotonic() < deadline
            time.sleep(0.002)
        await until(client, running=0, queued=0, blocks=0)
        with pytest.raises(ReaderTooSlow, match="waiting to be read"):
            async for delta in stream:
                read.append(delta)
        return Answer(read), await collect(client, make_request(5))

    cut, other = asyncio.run(main())

    assert 0 < len(cut.deltas) < 40
    assert cut.tokens() == alone(LONG).tokens()[: len(cut.tokens())]
    assert other.ending() == ("length", None)


def test_a_reader_that_keeps_up_has_no_limit(client, gate, monkeypatch):
    monkeypatch.setattr("saltern.contracts.backlog.MAX_UNREAD_BYTES", 1)

    async def main():
        async for delta in client.generate(make_request(5, max_tokens=30, prompt_logprobs=20)):
            gate.release()
            last = delta
        return last

    assert asyncio.run(main()).finish_reason == "length"


def test_health_fails_while_a_step_is_overdue_and_then_recovers(make_rig, monkeypatch):
    rig, permits = make_rig(hang_timeout_s=100), threading.Semaphore(0)
    rig.runner.before_step = lambda: permits.acquire(timeout=30)
    client, monotonic = LocalEngine(rig.engine), time.monotonic

    async def main():
        task = asyncio.create_task(collect(client, make_request(5)))
        await until(client, running=1)
        monkeypatch.setattr(time, "monotonic", lambda: monotonic() + 50)
        busy = await client.health()
        monkeypatch.setattr(time, "monotonic", lambda: monotonic() + 1000)
        stuck = await client.health()
        permits.release(100)
        await task
        return busy, stuck, await client.health()

    busy, stuck, recovered = asyncio.run(main())
    client.close()

    assert (busy.ok, stuck.ok, recovered.ok) == (True, False, True)
    assert "stuck" in stuck.detail


def test_an_idle_engine_keeps_beating(client):
    first, deadline = client.board.heartbeat(), time.monotonic() + 30

    while client.board.heartbeat().began_s < first.began_s + 0.5:
        assert time.monotonic() < deadline
        time.sleep(0.05)

    assert asyncio.run(client.health()).ok


def test_stopping_fails_requests_without_waiting_for_a_stuck_step(client, gate):
    async def main():
        task = asyncio.create_task(collect(client, LONG))
        await until(client, running=1)
        client.stop("The first reason.")
        client.stop("The second reason.")
        with pytest.raises(EngineLost, match="first reason"):
            await task

    asyncio.run(main())
    facts = client.processes()
    assert (facts.phase, facts.detail) == ("fatal", "The first reason.")
