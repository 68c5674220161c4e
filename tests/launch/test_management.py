"""The management routes of one real server with two frontends, whose engine is killed often."""

import os
import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from tests.http.managing import (
    PROBE,
    answer,
    cached_tokens,
    endless,
    full_answer,
    ok,
    retrained,
)
from tests.http.serving import COMPLETIONS
from tests.launch.commands import serving, wait_for
from tests.weights import as_body, as_folder, tensors_of


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    options = "--frontends 2 --threads 1 --max-num-seqs 2 --kv-cache-size 16MiB --allow-terminate"
    disk = tmp_path_factory.mktemp("disk")
    with serving(tiny_model, *options.split(), "--kv-disk", disk) as running:
        yield running


@pytest.fixture(scope="module")
def http(server):
    """Every request has a connection of its own, which either frontend may take."""
    limits = httpx.Limits(max_keepalive_connections=0)
    with httpx.Client(base_url=server.url, timeout=90, limits=limits, trust_env=False) as client:
        yield client


def info(http):
    return http.get("/server_info").json()


def kill_engine(http) -> None:
    os.kill(wait_for(lambda: info(http)["engine_pid"]), signal.SIGKILL)


def on_each_frontend(http, call) -> list:
    """The other is stopped meanwhile, so that it cannot accept."""
    results = []
    for other in info(http)["frontend_pids"]:
        os.kill(other, signal.SIGSTOP)
        try:
            results.append(call())
        finally:
            os.kill(other, signal.SIGCONT)
    assert len(results) == 2
    return results


def resident_bytes(http) -> dict[str, int]:
    status = Path(f"/proc/{info(http)['engine_pid']}/status").read_text()
    return {kind: 1024 * int(kib) for kind, kib in re.findall(r"Rss(\w+):\s+(\d+)", status)}


def test_sleep_returns_the_memory_and_outlasts_the_engine(http):
    prompts = [[number] * 500 for number in range(32)]
    ok(http.post(COMPLETIONS, json={"prompt": prompts, "max_tokens": 1}))
    before, facts, load = answer(http), info(http), http.get("/load").json()
    kv_bytes = facts["kv_cache_bytes"] * load["cached_kv_blocks"] / load["total_kv_blocks"]
    awake = resident_bytes(http)

    ok(http.post("/sleep?level=2"))
    asleep = resident_bytes(http)
    assert awake["Anon"] - asleep["Anon"] > 0.9 * kv_bytes > 2**20
    assert awake["File"] - asleep["File"] > 0.9 * facts["weight_bytes"]

    kill_engine(http)
    refusals = on_each_frontend(http, lambda: http.post(COMPLETIONS, json=PROBE).status_code)
    assert refusals == [503, 503]
    assert ok(http.get("/kv_cache/usage")).json()["namespaces"]  # the next engine answers this
    wait_for(lambda: http.get("/health").json()["status"] == "sleeping")
    assert awake["File"] - resident_bytes(http)["File"] > 0.9 * facts["weight_bytes"]

    ok(http.post("/wakeup"))
    assert cached_tokens(http) == 32 and answer(http) == before


def test_a_session_is_known_everywhere_and_its_abort_outlasts_the_engine(http):
    expected = full_answer(http)
    with endless(http, session_id=5) as stream:
        kill_engine(http)
        again = PROBE | {"session_id": 5}
        refusals = on_each_frontend(http, lambda: http.post(COMPLETIONS, json=again).status_code)
        assert refusals == [409, 409]
        ok(http.post("/abort_request", json={"session_id": 5}))
        kill_engine(http)
        stream.assert_aborted(*expected)
    on_each_frontend(http, lambda: answer(http, session_id=5))


def test_no_answer_mixes_weights_when_the_engine_dies_during_an_update(server, http, tiny_model):
    (weights, expected), old = retrained(tiny_model), full_answer(http)
    with ThreadPoolExecutor() as pool, endless(http) as stream:
        update = pool.submit(http.post, "/update_weights", content=as_body(weights))
        wait_for(lambda: info(http)["fingerprint"] != old[1])
        kill_engine(http)
        stream.assert_aborted(*old)
        ok(update.result())
    assert on_each_frontend(http, lambda: answer(http)) == [expected] * 2
    assert len(list(server.temporary.glob("*/weights-*"))) == 1


def test_a_trainers_round_and_a_restart_on_its_weights(server, http, tiny_model, tmp_path):
    weights, expected = retrained(tiny_model)
    folder = as_folder(weights, tiny_model, tmp_path / "step")
    ok(http.post("/update_weights", content=as_body(tensors_of(tiny_model))))
    assert answer(http) != expected
    ok(http.post("/sleep?level=2"))
    ok(http.post("/wakeup?tags=weights"))
    ok(http.post("/update_weights", json={"model_path": str(folder)}))
    assert http.get("/is_sleeping").json() == {"is_sleeping": True}
    ok(http.post("/wakeup?tags=kv_cache"))
    assert answer(http) == expected

    shutil.rmtree(folder)
    kill_engine(http)
    assert answer(http) == expected
    assert len(list(server.temporary.glob("*/weights-*"))) == 1


def test_terminate_drains_the_whole_server(server, http):
    pids = server.pids()
    with endless(http, prompt=[PROBE["prompt"]] * 8) as stream:
        ok(http.post("/terminate"))
        assert [reason for _, reason in stream.finish()] == ["length"] * 8
    assert server.process.wait(60) == 0
    server.assert_nothing_is_left(pids)
