"""The engine on its thread. What every client promises is in tests/transport/test_clients.py."""

import asyncio
import threading
import time

import pytest

from saltern.contracts.errors import EngineLost, Overloaded, ReaderTooSlow
from saltern.engine.local import LocalEngine
from saltern.engine.thread import EngineThread
from saltern.frontends.probe import probe
from tests.engine.rig import Answer, make_request
from tests.transport.hosting import collect, until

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
    asyncio.run(until(client, running=0, queued=0, blocks=0))
    assert [record.levelname for record in caplog.records] == ["ERROR"]


def test_the_runner_is_closed_once(rig, client):
    client.close()
    client.close()

    assert rig.runner.closed == 1


@pytest.mark.parametrize(("waited_s", "retry_after_s"), [(30, 8), (1000, 60)])
def test_the_wait_after_a_refusal_follows_the_time_in_the_queue(
    make_rig, monkeypatch, waited_s, retry_after_s
):
    rig, request, gate = make_rig(max_num_seqs=1), make_request(5), threading.Event()
    monkeypatch.setattr(time, "monotonic", lambda: request.created_s + waited_s)
    rig.run(request)
    monkeypatch.undo()
    rig.runner.before_step = lambda: gate.wait(30)
    thread = EngineThread(rig.engine, max_queued_requests=1)

    with pytest.raises(Overloaded) as caught:
        for stream in range(3):
            thread.submit(request, lambda news: None, stream)

    thread.stop()
    gate.set()
    thread.wait()
    assert caught.value.retry_after_s == retry_after_s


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
        assert client.processes().phase == "stuck"
        permits.release(100)
        await task
        return busy, stuck, await client.health()

    busy, stuck, recovered = asyncio.run(main())
    client.close()

    assert (busy.ok, stuck.ok, recovered.ok) == (True, False, True)
    assert "stuck" in stuck.detail


def test_a_probe_whose_own_step_never_ends_does_not_pass_for_busy(client, gate, monkeypatch):
    monkeypatch.setattr("saltern.frontends.probe._GIVE_UP_S", 1)

    health = asyncio.run(probe(client, client))

    assert not health.ok and "computed nothing" in health.detail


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


def test_a_request_that_leaves_is_counted_and_gets_no_further_step(rig, client, gate):
    async def main():
        stream = client.generate(LONG)
        await anext(stream)
        await until(client, running=1)
        await stream.aclose()
        gate.release(100)
        await until(client, running=0, queued=0, blocks=0)

    asyncio.run(main())
    assert (len(rig.runner.steps), client.statistics().aborted_requests) == (1, 1)


def test_a_reader_whose_event_loop_is_blocked_is_cut_off_alone(client, alone, monkeypatch):
    monkeypatch.setattr("saltern.contracts.backlog.MAX_UNREAD_BYTES", 20_000)

    async def main():
        stream, read = client.generate(LONG), []
        await anext(stream)
        deadline = time.monotonic() + 30
        while not client.statistics().aborted_requests:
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
