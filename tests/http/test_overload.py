"""A full queue, priorities, and what a waiting client and a probe see meanwhile."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import openai
import pytest

from saltern import LLM, SamplingParams
from saltern.frontends.job_group import JobGroup
from tests.http.serving import CHAT, COMPLETIONS, HELLO, refusal, serve, streamed, wait_until, whole

QUEUE = 2
ENDLESS = {"prompt": "Once", "max_tokens": 8000, "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def one_slot(smol):
    limits = {"max_num_seqs": 1, "max_queued_requests": QUEUE, "kv_cache_size": "256MiB"}
    with LLM(smol, served_model_name="smol", speculative="none", threads=1, **limits) as llm:
        yield llm.served


@pytest.fixture
def server(one_slot):
    with serve(one_slot, keep_alive_s=0.1) as server:
        yield server
        wait_until(server.is_idle)


def wait_for_load(server, running, queued):
    def reached():
        load = server.http.get("/load").json()
        return (load["running_requests"], load["queued_requests"]) == (running, queued)

    wait_until(reached)


@contextmanager
def occupied(server, *, queued=0):
    with ExitStack() as stack:
        for waiting in range(queued + 1):
            stack.enter_context(server.open(COMPLETIONS, json.dumps(ENDLESS).encode()))
            wait_for_load(server, 1, waiting)
        yield


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_is_a_429_and_starts_nothing(server, one_slot, stream):
    with occupied(server, queued=QUEUE):
        before = one_slot.monitor.statistics()
        response = server.post(COMPLETIONS, prompt=["One", "Two", "Three"], stream=stream)
        assert str(QUEUE) in refusal(response, 429)
        assert int(response.headers["retry-after"]) >= 1
        with pytest.raises(openai.RateLimitError):
            server.openai.chat.completions.create(model="smol", messages=HELLO, stream=stream)
        after = one_slot.monitor.statistics()
        assert after.refused_requests == before.refused_requests + 2
        assert (after.load.queued_requests, after.aborted_requests) == (
            QUEUE,
            before.aborted_requests,
        )


@pytest.mark.parametrize("stream", [False, True])
def test_the_last_place_takes_a_whole_list_of_prompts(server, stream):
    ask = {"prompt": [f"{i}:" for i in range(8)], "max_tokens": 0, "echo": True}
    with ThreadPoolExecutor(1) as thread:
        with occupied(server, queued=QUEUE - 1):
            reply = thread.submit(server.chunks if stream else server.reply, COMPLETIONS, **ask)
            wait_until(lambda: server.http.get("/load").json()["queued_requests"] > QUEUE)
        choices = (streamed if stream else whole)(reply.result())
    assert choices == [(f"{i}:", "length") for i in range(8)]


def test_an_admitted_batch_is_never_refused(server, one_slot):
    params = SamplingParams(max_tokens=1)
    jobs = [one_slot.prepare([9 + i], params, request_id=str(i)) for i in range(4 * QUEUE)]
    with ThreadPoolExecutor(1) as thread:
        with occupied(server, queued=QUEUE):
            results = thread.submit(asyncio.run, JobGroup(one_slot, jobs, admitted=True).complete())
            wait_until(lambda: server.http.get("/load").json()["queued_requests"] > QUEUE)
        assert [each.request_id for each in results.result()] == [job.request.id for job in jobs]


def test_busy_is_healthy(server, one_slot):
    with occupied(server, queued=QUEUE):
        assert server.http.get("/health").status_code == 200
        proof = server.http.get("/health_generate")
        assert (proof.status_code, "busy" in proof.json()["message"]) == (200, True)
        assert asyncio.run(one_slot.health()).ok
        wait_for_load(server, 1, QUEUE)


def test_a_lower_priority_starts_first(server):
    with ThreadPoolExecutor(1) as thread, ExitStack() as later:
        with occupied(server):
            later.enter_context(server.open(COMPLETIONS, json.dumps(ENDLESS).encode()))
            wait_for_load(server, 1, 1)
            urgent = thread.submit(server.reply, CHAT, messages=HELLO, max_tokens=1, priority=-9)
            wait_for_load(server, 1, 2)
        assert whole(urgent.result())
        wait_for_load(server, 1, 0)  # the endless one has still not ended


def test_a_queued_stream_has_its_headers_and_keep_alives(server):
    with occupied(server):
        raw = server.http.send(
            server.http.build_request(
                "POST", COMPLETIONS, json={"prompt": "Hi", "max_tokens": 1, "stream": True}
            ),
            stream=True,
        )
        stream = server.openai.chat.completions.create(
            model="smol", messages=HELLO, max_tokens=2, stream=True
        )
        lines = (line for line in raw.iter_lines() if line)
        assert [next(lines) for _ in range(3)] == [": keep-alive"] * 3
    assert list(lines)[-1] == "data: [DONE]"
    assert list(stream)[-1].choices[0].finish_reason == "length"


def test_lmdeploys_client_is_kept_alive_by_empty_lines(server):
    ask = {"prompt": "Hi", "max_tokens": 1, "stream": True, "kwargs": {}}
    with occupied(server):
        request = server.http.build_request("POST", COMPLETIONS, json=ask)
        lines = server.http.send(request, stream=True).iter_lines()
        assert [next(lines) for _ in range(2)] == ["", ""]
    assert [line[:6] for line in lines if line] == ["data: "] * 2
