"""Sleep, abort and terminate, on an `LLM` of this process that is mounted in an app."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from saltern import LLM, SamplingParams
from saltern.contracts.errors import EngineError
from saltern.contracts.operating.management import AbortRequests
from saltern.contracts.request import ACCEPTED
from tests.http.managing import PROBE, PROMPT, answer, cached_tokens, endless, full_answer, ok
from tests.http.serving import (
    CHAT,
    COMPLETIONS,
    GENERATING_ROUTES,
    HELLO,
    refusal,
    serve,
    wait_until,
    whole,
)
from tests.kv_readers import Mirror

ADMIN, A, B = ({"x-api-key": key} for key in ("admin", "key-a", "key-b"))


@pytest.fixture(scope="module")
def llm(tiny_model):
    with LLM(tiny_model, max_num_seqs=2, threads=1) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def tiny_server(llm):
    with serve(llm.served) as running:
        yield running


def is_sleeping(server) -> bool:
    return server.http.get("/is_sleeping").json()["is_sleeping"]


def test_sleep_aborts_refuses_and_wakes_to_the_same_bits(server, llm):
    http = server.http
    before, expected = answer(http), full_answer(http)
    ok(http.post("/reset_prefix_cache"))
    with endless(http) as stream:
        ok(http.post("/sleep"))
        stream.assert_aborted(*expected)

    assert is_sleeping(server) and server.is_idle()
    assert ok(http.get("/health")).json()["status"] == "sleeping"
    assert http.get("/load").json()["cached_kv_blocks"] == 0
    mirror = Mirror().read_json(*http.post("/kv_cache_events").json())
    assert mirror.clearings and not mirror.blocks
    for route, body_of in GENERATING_ROUTES.items():
        response = server.post(route.split()[1], **body_of("Hi"), max_tokens=1)
        assert "asleep" in refusal(response, 503)
    assert http.get("/health_generate").status_code == 503
    with pytest.raises(EngineError, match="asleep"):
        llm.generate("Hi")
    assert server.tokens("Hi")

    ok(http.post("/sleep", params={"level": 2}))
    ok(http.post("/wakeup", params={"tags": "weights"}))
    assert is_sleeping(server) and server.post(COMPLETIONS, **PROBE).status_code == 503
    ok(http.post("/wake_up", params={"tags": "kv_cache"}))
    assert not is_sleeping(server) and http.get("/health").json()["status"] == "healthy"
    assert cached_tokens(http) == 0
    ok(http.post("/wakeup"))
    assert answer(http) == before and cached_tokens(http) == 32


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/sleep?level=3", {}, "level"),
        ("/sleep?levle=2", {}, "levle"),
        ("/sleep?mode=keep", {}, "mode"),
        ("/sleep", {"level": 0}, "level"),
        ("/wakeup?tags=all", {}, "tags"),
        ("/wakeup", {"tags": ["all"]}, "tags"),
        ("/abort_request", {}, "session_id"),
        ("/abort_request", {"session_id": 404}, "session_id"),
        ("/abort_request", {"session_id": 2**64}, "session_id"),
        ("/abort_request", {"abort_all": True, "tenant": "acme"}, "tenant"),
        ("/update_weights?drain_timeout=nan", {"model_path": "."}, "drain_timeout"),
        ("/terminate", {}, None),
    ],
)
def test_a_bad_command_is_refused_and_does_nothing(server, path, body, param):
    refusal(server.post(path, **body), 400, param)
    assert not is_sleeping(server)


def test_aborting_a_session_ends_all_its_prompts_and_nobody_elses(server):
    http, expected = server.http, full_answer(server.http)
    with endless(http, session_id=7) as victim, endless(http, session_id=8) as other:
        for path, body in ((COMPLETIONS, PROBE), (CHAT, {"messages": HELLO})):
            refusal(server.post(path, **body, session_id=7), 409, "session_id")
        ok(server.post("/abort_request", session_id=7))
        victim.assert_aborted(*expected)
        refusal(server.post("/abort_request", session_id=7), 400, "session_id")
        assert answer(http, session_id=7)[1]["finish_reason"] == "length"
        assert not server.is_idle()
        ok(server.post("/abort_request", abort_all=True))
        other.assert_aborted(*expected)


def test_prompts_that_await_their_grammar_are_aborted_too(server):
    grammar = {"structured_outputs": {"regex": "a{500}"}, "ignore_eos": False}
    with endless(server.http, **grammar) as stream:
        ok(server.post("/abort_request", abort_all=True))
        assert stream.finish()[-1] == ("", "abort")


def test_a_session_is_released_on_every_path(server):
    for bad in ({"max_tokens": 10**6}, {"prompt": [-1]}):
        assert server.post(COMPLETIONS, **PROBE | bad, session_id=0).status_code == 400
    server.chunks(COMPLETIONS, **PROBE, session_id=0)
    answer(server.http, session_id=0)
    with endless(server.http, session_id=0):
        pass  # the client hangs up
    wait_until(lambda: server.post(COMPLETIONS, **PROBE, session_id=0).status_code == 200)


def test_each_tenant_has_session_ids_of_its_own(server, llm, tenants_file):
    with serve(llm.served, tenants=tenants_file, admin_key="admin") as keyed:
        http = keyed.http
        with endless(http, A, session_id=1) as first, endless(http, B, session_id=1) as second:
            assert http.post("/abort_request", json={"session_id": 1}, headers=B).status_code == 403
            named = {"session_id": 1, "tenant": "acme"}
            ok(http.post("/abort_request", json=named, headers=ADMIN))
            assert first.finish()[-1][1] == "abort" and not server.is_idle()
            refusal(http.post("/abort_request", json=named, headers=ADMIN), 400, "session_id")
            ok(http.post("/abort_request", json={"session_id": 1}, headers=ADMIN))
            assert second.finish()[-1][1] == "abort"


def test_a_queued_request_ends_every_choice(server):
    replies = []
    body = PROBE | {"n": 3, "echo": True, "priority": 1, "session_id": 3}
    with endless(server.http):
        caller = threading.Thread(target=lambda: replies.append(server.reply(COMPLETIONS, **body)))
        caller.start()
        wait_until(lambda: server.post("/abort_request", session_id=3).status_code == 200)
        caller.join()
    assert [reason for _, reason in whole(replies[0])] == ["abort"] * 3


def test_a_queued_request_that_wants_scores_ends_without_them(server):
    def aborted(path, **body):
        with ThreadPoolExecutor(1) as pool:
            call = pool.submit(server.post, path, priority=1, session_id=3, **body)
            wait_until(lambda: server.post("/abort_request", session_id=3).status_code == 200)
            return call.result()

    with endless(server.http):
        generated = aborted("/generate", input_ids=[5, 6], return_logprob=True).json()
        echoed = aborted(COMPLETIONS, prompt=[5, 6], echo=True, logprobs=1).json()
        assert "aborted" in refusal(aborted("/get_ppl", input=[5, 6]), 503)
    assert (generated["output_ids"], generated["meta_info"]["finish_reason"]) == (
        [],
        {"type": "abort"},
    )
    assert echoed["choices"][0]["logprobs"]["token_logprobs"] == [None, None]


def test_text_held_back_for_a_stop_string_is_flushed(server, llm):
    (token,) = server.tokens("a")
    params = SamplingParams(max_tokens=400, n=8, logit_bias={token: 100}, stop="a" * 900 + "b")
    job = llm.served.prepare(PROMPT, params, request_id="held")

    def steps() -> int:
        return sum(llm.served.monitor.statistics().step_tokens.counts)

    async def run():
        until, deltas = steps() + 5, llm.engine.generate(replace(job.request, session_id=1))
        assert await anext(deltas) == ACCEPTED
        wait_until(lambda: steps() >= until)
        await llm.served.control.call(AbortRequests(time.monotonic()))
        return [delta async for delta in deltas]

    aborted = [delta for delta in asyncio.run(run()) if delta.finish_reason == "abort"]
    assert any(delta.tokens for delta in aborted)
    assert all(delta.text == b"a" * len(delta.tokens) for delta in aborted)


def test_a_mounted_app_terminates_through_its_own_function(llm):
    stopped = threading.Event()
    with serve(llm.served, terminate=stopped.set) as server:
        image_on_a_page = server.http.get("/terminate", headers={"Sec-Fetch-Site": "cross-site"})
        refusal(image_on_a_page, 403)
        assert not stopped.is_set()
        ok(server.http.get("/terminate"))
        assert stopped.wait(60)
