"""What every EngineClient promises: in process, over a socket, resuming, remote and routed."""

import asyncio
import math
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

import pytest
import uvloop

from saltern.contracts.errors import (
    EngineError,
    EngineLost,
    InvalidRequest,
    Overloaded,
    ReaderTooSlow,
)
from saltern.contracts.operating.cache_commands import (
    Evict,
    GetUsage,
    ReadEvents,
    Reset,
    Truncate,
    Usage,
)
from saltern.contracts.operating.control import Command
from saltern.contracts.request import ACCEPTED
from saltern.contracts.tenancy import Namespace
from saltern.engine.local import LocalEngine
from saltern.transport.remote.client import RemoteEngine
from saltern.transport.resuming import ResumingEngine
from saltern.transport.routing.client import RoutingEngine
from saltern.transport.unix.client import SocketEngine
from tests.engine.rig import Answer, make_request
from tests.transport.hosting import DEADLINE_S, ROOMY, collect, collect_all, run, until, wait_for
from tests.transport.remotes import remote_client

LONG = make_request(40, n=4, max_tokens=400)
IDLE = {"running": 0, "queued": 0, "blocks": 0}


NEAR = [LocalEngine, SocketEngine, ResumingEngine]
FAR = [RemoteEngine, RoutingEngine]
takes_commands = pytest.mark.parametrize("kind", NEAR)


@pytest.fixture(params=NEAR + FAR)
def kind(request):
    return request.param


@pytest.fixture
def monitors():
    """By client: what tells the statistics of its engine."""
    return {}


@pytest.fixture
def start(kind, monitors, make_rig, make_site):
    """Return a client, and a semaphore. If `gated`, each step waits for a permit from it."""
    with ExitStack() as stack:

        def start(*, gated=False, max_queued_requests=1024, **options):
            limit, permits = {"max_queued_requests": max_queued_requests}, threading.Semaphore(0)
            if kind is LocalEngine:
                rig = make_rig(**ROOMY | options)
                client = LocalEngine(rig.engine, **limit)
            else:
                site = make_site(**limit, **options)
                rig = site.rig
                if kind in FAR:
                    client = stack.enter_context(remote_client(site, kind))
                else:
                    client = kind(site.path, site.board)
            monitors[client] = site.board if kind in FAR else client
            if gated:
                rig.runner.before_step = lambda: permits.acquire(timeout=DEADLINE_S)
            stack.callback(client.close)
            stack.callback(permits.release, 10_000)
            return client, permits

        yield start


@pytest.fixture
def client(start):
    return start()[0]


def test_every_part_of_an_answer_arrives_unchanged(client, alone):
    plain = alone(make_request(21, max_tokens=30))
    biased = {"logit_bias": ((7, 9.5), (8, -math.inf)), "stop_token_ids": (plain.tokens()[9],)}
    requests = [
        make_request(21, max_tokens=30, **biased),
        make_request(21, max_tokens=30, seed=1, **biased),
        make_request(21, max_tokens=30),  # after lists, none
        make_request(21, max_tokens=30, stop=(plain.text()[40:49].decode(errors="ignore"), "🦩")),
        make_request(33, n=5, logprobs=20, prompt_logprobs=3, repetition_penalty=1.3, salt="é"),
        make_request(9, max_tokens=0, prompt_logprobs=0),
        make_request(5, logprobs=None, top_k=2**63 - 1, seed=2**64 - 1, temperature=1e-300),
        make_request(5, logit_bias=tuple((token, token / 9999) for token in range(49152))),
    ]

    answers = run(collect_all(client, requests))

    assert [answer.exact() for answer in answers] == [alone(each).exact() for each in requests]
    assert isinstance(answers[3].ending()[1], str)


def test_several_event_loops_and_equal_ids_do_not_mix(client, alone):
    batches = [[make_request(3 + 5 * i + j, n=2, seed=j) for j in range(3)] for i in range(4)]

    def serve(requests, runner):
        return runner(collect_all(client, requests))

    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(serve, batches, [asyncio.run, uvloop.run] * 2))

    for requests, answers in zip(batches, results, strict=True):
        assert [a.exact() for a in answers] == [alone(r).exact() for r in requests]
    load = run(client.load())
    assert (load.running_requests, load.queued_requests, load.used_kv_blocks) == (0, 0, 0)


def test_closing_a_stream_frees_its_work_and_nobody_elses(start, alone, monitors):
    client, permits = start(gated=True)
    other = make_request(7, max_tokens=60)

    async def main():
        task, stream = asyncio.create_task(collect(client, other)), client.generate(LONG)
        await anext(stream)
        permits.release(10)
        await anext(stream)
        await stream.aclose()
        while not monitors[client].statistics().aborted_requests:
            permits.release()
            await asyncio.sleep(0.01)
        permits.release(100)
        answer = await task
        await until(client, **IDLE)
        return answer

    assert run(main()).exact() == alone(other).exact()


def test_status_answers_during_a_step_and_cancelling_frees_prefill_and_queue(start, monitors):
    client, permits = start(gated=True)

    async def main():
        tasks = [asyncio.create_task(collect(client, LONG))]
        await until(client, running=1)
        tasks += [asyncio.create_task(collect(client, LONG)) for _ in range(5)]
        await until(client, running=1, queued=5)
        assert (await client.health()).ok
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        permits.release(1000)
        await until(client, **IDLE)

    run(main())
    assert monitors[client].statistics().aborted_requests == 6


def test_a_closed_event_loop_loses_only_its_own_work(start, monitors):
    client, permits = start(gated=True)
    loop, stream = asyncio.new_event_loop(), client.generate(LONG)
    loop.run_until_complete(anext(stream))
    loop.close()
    run(client.load())
    permits.release(1000)

    run(until(client, **IDLE))

    assert monitors[client].statistics().aborted_requests == 1
    assert len(run(collect(client, make_request(5))).tokens()) == 8


def test_a_request_that_does_not_fit_is_refused_by_name(client, kind):
    wrong_type = make_request(5, stop_token_ids=(1.5,))
    cases = [
        ("prompt", make_request([])),
        ("prompt", make_request(513, max_tokens=0)),
        ("prompt", make_request([49152])),
        ("prompt", make_request([-3])),
        ("prompt", make_request([1.5])),
        ("prompt", make_request([2**64])),
        ("max_tokens", make_request(512, max_tokens=2)),
        ("max_tokens", make_request(5, max_tokens=-1)),
        ("min_tokens", make_request(5, min_tokens=9)),
        ("n", make_request(5, n=0)),
        ("n", make_request(5, n=129)),
        ("n", make_request(5, n=2**62)),
        ("logprobs", make_request(5, logprobs=21)),
        ("prompt_logprobs", make_request(5, prompt_logprobs=-1)),
        ("priority", make_request(5, priority=2**63)),
        ("priority", make_request(5, priority=0.5)),
        ("key", replace(make_request(5), key=2**63)),
        ("seed", make_request(5, seed=2**64)),
        ("temperature", make_request(5, temperature=math.nan)),
        ("logit_bias", make_request(5, logit_bias=((49152, 1.0),))),
        ("logit_bias", make_request(5, logit_bias=((1, math.inf),))),
        ("stop_token_ids", make_request(5, stop_token_ids=(-3,))),
        ("stop_token_ids", wrong_type),
        ("stop_token_ids", wrong_type),  # the same lists again
        ("stop", make_request(5, stop=("",))),
        ("stop", make_request(5, stop=("\ud83e",))),
        ("stop", make_request(5, stop=("a",) * 65)),
    ]
    if kind in NEAR:  # another machine has a clock of its own
        cases.append(("created_s", replace(make_request(5), created_s=math.nan)))

    *errors, good = run(collect_all(client, [*(bad for _, bad in cases), make_request(5)]))

    assert [(type(e), e.param) for e in errors] == [(InvalidRequest, name) for name, _ in cases]
    assert len(good.tokens()) == 8


def test_a_request_with_no_token_to_choose_fails_alone(client, alone):
    banned = make_request(5, logit_bias=tuple((token, -math.inf) for token in range(49152)))

    error, answer = run(collect_all(client, [banned, make_request(5)]))

    assert type(error) is EngineError and "No token could be chosen" in str(error)
    assert answer.exact() == alone(make_request(5)).exact()


def test_a_full_queue_refuses_at_once_all_but_what_was_accepted_before(start, alone, monitors):
    client, permits = start(gated=True, max_num_seqs=1, max_queued_requests=2)
    request = make_request(5)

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
        return await asyncio.gather(*tasks)

    assert [answer.exact() for answer in run(main())] == [alone(request).exact()] * 4
    assert monitors[client].statistics().refused_requests == 1


def test_a_burst_is_refused_only_beyond_the_free_slots(start, monitors):
    client, permits = start(gated=True, max_num_seqs=4, max_queued_requests=1)

    async def main():
        first = asyncio.create_task(collect(client, make_request(5)))
        await until(client, running=1)
        burst = asyncio.create_task(collect_all(client, [make_request(5)] * 6))
        while monitors[client].statistics().refused_requests < 2:
            await asyncio.sleep(0.002)
        permits.release(1000)
        return [await first, *await burst]

    assert [type(answer) for answer in run(main())] == [Answer] * 5 + [Overloaded] * 2


def test_a_resumed_stream_ends_with_its_open_choices(client, alone):
    request = make_request(9, n=3, max_tokens=2)
    whole = alone(request)
    before = Answer(whole.deltas[:4])  # one choice has finished

    after = run(collect(client, before.resumed(request)))

    assert Answer(before.deltas + after.deltas).exact() == whole.exact()


def test_a_reader_that_does_not_read_is_cut_off_alone(client, kind, alone, monkeypatch):
    monkeypatch.setattr("saltern.contracts.backlog.MAX_UNREAD_BYTES", 20_000)

    async def main():
        stream, read = client.generate(LONG), []
        await anext(stream)
        await until(client, **IDLE)
        other = await collect(client, make_request(5))
        with pytest.raises(ReaderTooSlow, match="waiting to be read"):
            async for delta in stream:
                read.append(delta)
        return Answer(read), other

    cut, other = run(main())

    assert 0 < len(cut.deltas) < (40 if kind in NEAR else 600)  # HTTP/2 lets 64 KiB be on its way
    assert cut.tokens() == alone(replace(LONG, n=1)).tokens()[: len(cut.tokens())]
    assert other.ending() == ("length", None)


def test_a_reader_that_keeps_up_has_no_limit(start, monkeypatch):
    monkeypatch.setattr("saltern.contracts.backlog.MAX_UNREAD_BYTES", 1)
    client, permits = start(gated=True)

    async def main():
        async for delta in client.generate(make_request(5, max_tokens=30, prompt_logprobs=20)):
            permits.release()
            last = delta
        return last

    assert run(main()).finish_reason == "length"


def test_a_blocked_event_loop_holds_up_neither_the_engine_nor_its_answer(client, alone, monitors):
    wordy = make_request(5, n=16, max_tokens=60, logprobs=20)  # more than a socket holds

    async def main():
        stream = client.generate(wordy)
        await anext(stream)
        wait_for(lambda: monitors[client].statistics().length_choices == 16)
        return Answer([delta async for delta in stream])

    assert run(main()).exact() == alone(wordy).exact()


def test_closing_from_another_thread_fails_open_and_later_requests(client, monitors):
    async def main():
        stream = client.generate(make_request(5, n=64, max_tokens=500))
        await anext(stream)
        await asyncio.to_thread(client.close)
        client.close()
        with pytest.raises(EngineLost, match="shut down"):
            async for _ in stream:
                pass
        with pytest.raises(EngineLost, match="shut down"):
            await collect(client, LONG)
        assert not (await client.health()).ok

    run(main())

    def idle():
        load = monitors[client].statistics().load
        return (load.running_requests, load.queued_requests, load.used_kv_blocks) == (0, 0, 0)

    wait_for(idle)


def test_a_forked_child_is_refused_and_harms_nothing(client):
    if not (child := os.fork()):
        try:
            (error,) = run(collect_all(client, [make_request(5)]))
            os._exit(0 if isinstance(error, EngineLost) and "forked" in str(error) else 1)
        finally:
            os._exit(2)

    assert os.waitpid(child, 0)[1] == 0
    assert len(run(collect(client, make_request(5))).tokens()) == 8


@takes_commands
def test_commands_are_answered_and_a_waiting_one_holds_up_no_other(client):
    salted = Namespace(cache_salt="é")

    async def main():
        start = await client.call(ReadEvents())
        waiting = asyncio.create_task(client.call(ReadEvents(start.cursor, DEADLINE_S)))
        assert await client.call(GetUsage()) == []
        request = make_request(17, salt="é", max_tokens=1)
        await collect(client, request)
        (stored,) = (await waiting).events
        assert (stored.data.namespace, stored.data.tokens) == (salted, list(request.prompt[:16]))
        assert await client.call(GetUsage()) == [Usage(salted, 1, 1)]
        assert [await client.call(Evict(salted)) for _ in range(2)] == [1, 0]

    run(main())


@takes_commands
def test_a_malformed_command_fails_alone(client):
    class Unknown(Command, frozen=True):
        answer = int

    async def main():
        for command in (
            Unknown(),
            Truncate(Namespace(), ((5,),), ()),
            Truncate(Namespace(), ((5,),), (-1,)),
            Truncate(Namespace(), ((2**70,),), (0,)),
            Truncate(Namespace(), (("5",),), (0,)),
        ):
            with pytest.raises(InvalidRequest):
                await client.call(command)
        assert await client.call(Reset()) == 0

    run(main())


@takes_commands
def test_closing_fails_a_waiting_command_and_a_cancelled_one_does_no_harm(client):
    async def main():
        command = ReadEvents((await client.call(ReadEvents())).cursor, DEADLINE_S)
        cancelled, waiting = (asyncio.create_task(client.call(command)) for _ in range(2))
        await client.call(GetUsage())
        cancelled.cancel()
        assert await client.call(GetUsage()) == []
        await asyncio.to_thread(client.close)
        for call in (waiting, client.call(Reset())):
            with pytest.raises(EngineLost, match="shut down"):
                await call

    run(main())
