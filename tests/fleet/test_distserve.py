"""The recipe in docs/reference/disaggregation.md, and LMDeploy's routes, on real servers."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.http.serving import CHAT, COMPLETIONS, parse_events, refusal, streamed, whole
from tests.launch.commands import wait_for

PAGE = Path(__file__).parents[2] / "docs/reference/disaggregation.md"
ADMIN = {"Authorization": "Bearer secret"}
TEXT = "Salt is won from the sea in shallow pans, which the sun dries out. " * 5
SETTINGS = {"n": 2, "seed": 7, "max_tokens": 6, "ignore_eos": True}
BODIES = {
    COMPLETIONS: {"prompt": TEXT, "logprobs": 2, **SETTINGS},
    CHAT: {"messages": [{"role": "user", "content": TEXT}], "logprobs": True, **SETTINGS},
}
BODY = BODIES[COMPLETIONS]


@pytest.fixture(scope="module")
def pair(fleet):
    flags = ("--admin-key", "secret", "--kv-session-timeout", 600)  # so that a leak shows
    nodes = [fleet.serve("--role", role, *flags) for role in ("prefill", "decode")]
    prefill, decode = (node.ready() for node in nodes)
    connect(prefill, decode)
    connect(decode, prefill)
    return prefill, decode


def operate(node, route, **body):
    return node.http.post(route, json=body, headers=ADMIN)


def connect(remote, local, name=None):
    """As LMDeploy's proxy does."""
    config = local.http.get("/distserve/engine_info", headers=ADMIN).json()
    ends = operate(
        remote,
        "/distserve/p2p_initialize",
        protocol=2,
        remote_engine_id=local.url,
        remote_engine_config=config,
    ).json()
    reply = operate(
        local,
        "/distserve/p2p_connect",
        protocol=2,
        remote_engine_id=name or remote.url,
        remote_engine_endpoint_info=ends["engine_endpoint_info"],
        remote_kvtransfer_endpoint_info=ends["kvtransfer_endpoint_info"],
    )
    assert reply.json() == {"status": ends["status"]} == {"status": 1}


def hold(prefill, path=COMPLETIONS, **changes):
    asked = {"max_tokens": 1, "with_cache": True, "preserve_cache": True}
    reply = prefill.http.post(path, json=BODIES[path] | asked | changes).json()
    return {
        "protocol": 2,
        "remote_engine_id": prefill.url,
        "remote_session_id": int(reply["id"]),
        "remote_token_id": reply["remote_token_ids"][-1],
        "remote_block_ids": reply["cache_block_ids"],
    }


def migrate(decode, migration, path=COMPLETIONS, **changes):
    return decode.http.post(path, json=BODIES[path] | {"migration_request": migration} | changes)


def metric(node, name):
    return float(re.search(rf"^saltern_{name}{{.*}} (.*)", node.http.get("/metrics").text, re.M)[1])


@pytest.mark.parametrize("path", BODIES)
def test_a_migrated_request_has_the_bits_of_a_local_one(pair, path):
    prefill, decode = pair
    local = decode.http.post(path, json=BODIES[path] | {"cache_salt": "local"}).json()
    migration, before = hold(prefill, path), metric(decode, "kv_pulled_blocks_total")
    blocks = len(migration["remote_block_ids"])
    assert (prefill.load()["used_kv_blocks"], metric(prefill, "kv_sessions")) == (blocks, 1)
    reply = migrate(decode, migration, path).json()
    assert reply["choices"] == local["choices"]
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert cached == reply["usage"]["prompt_tokens"] - 1
    assert metric(decode, "kv_pulled_blocks_total") - before == -(-cached // 16)
    stream = migrate(decode, hold(prefill, path), path, stream=True)
    assert streamed(parse_events(stream.content)) == whole(local)
    wait_for(prefill.is_idle)
    assert "pulled" in refusal(
        migrate(decode, migration, path, stream=True), 400, "migration_request"
    )


def test_the_manuals_script(pair):
    (script,) = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.S)
    for url, node in zip(("http://prefill:8000", "http://decode:8000"), pair, strict=True):
        script = script.replace(url, node.url)
    env = os.environ | {"SALTERN_ADMIN_KEY": "secret", "NO_PROXY": "127.0.0.1"}
    printed = subprocess.check_output([sys.executable, "-c", script], env=env, text=True)
    cached, prompt = re.search(r"(\d+) of (\d+) prompt tokens", printed).groups()
    assert int(cached) == int(prompt) - 1 > 0


def test_fields_that_cannot_be_honoured(pair):
    prefill, decode = pair
    unknown = {"remote_engine_id": prefill.url, "remote_session_id": 1}
    for node, fields, param, cause in (
        (prefill, {"with_cache": True, "prompt": ["a", "b"]}, "with_cache", "one prompt"),
        (prefill, {"with_cache": True, "stream": True}, "stream", "streamed"),
        (prefill, {"with_cache": True, "max_tokens": 2}, "max_tokens", "at most 1"),
        (prefill, {"preserve_cache": True}, "preserve_cache", "with_cache"),
        (prefill, {}, None, "--role prefill"),
        (prefill, {"migration_request": unknown}, "migration_request", "--role decode"),
        (decode, {"with_cache": True}, "with_cache", "--role prefill"),
    ):
        reply = node.http.post(COMPLETIONS, json={"prompt": "a"} | fields)
        assert cause in refusal(reply, 400, param)
    for changes, cause in (
        ({}, "expired"),
        ({"remote_engine_id": decode.url}, "p2p_connect"),
        ({"remote_session_id": 2**64}, "remote_session_id"),
        ({"is_dummy_prefill": True}, "is_dummy_prefill"),
    ):
        assert cause in refusal(migrate(decode, unknown | changes), 400, "migration_request")
    reply = decode.http.post("/generate", json={"prompt": "a", "migration_request": unknown})
    refusal(reply, 400, "migration_request")
    assert prefill.http.get("/health_generate").status_code == 200


def test_the_routes_are_the_operators_and_check_the_peer(pair):
    prefill, decode = pair
    refusal(decode.http.get("/distserve/engine_info"), 401)
    info = decode.http.get("/distserve/engine_info", headers=ADMIN).json()
    assert (info["tp_size"], info["block_size"]) == (1, 16)
    assert info["num_gpu_blocks"] == decode.load()["total_kv_blocks"]
    other = {"remote_engine_id": "other", "remote_engine_config": {"block_size": 64}}
    refusal(operate(decode, "/distserve/p2p_initialize", **other), 400, "remote_engine_config")
    unsigned = [{"endpoint_info": decode.url.replace("http", "tcp")}]
    reply = operate(
        decode, "/distserve/p2p_connect", **other, remote_kvtransfer_endpoint_info=unsigned
    )
    assert "not signed" in refusal(reply, 400, "remote_kvtransfer_endpoint_info")
    connect(prefill, decode, "other")
    assert migrate(decode, hold(prefill) | {"remote_engine_id": "other"}).status_code == 200
    assert operate(decode, "/distserve/p2p_drop_connect", **other).status_code == 200
    dropped = {"remote_engine_id": "other", "remote_session_id": 1}
    assert "p2p_connect" in refusal(migrate(decode, dropped), 400, "migration_request")


def test_every_refusal_frees_the_session(pair):
    prefill, decode = pair
    for changes, status in (
        ({"cache_salt": "another"}, 400),
        ({"prompt": "Another"}, 400),
        ({"prompt": ["a", "b"]}, 400),
        ({"max_tokens": 10**6}, 400),
        ({"model": "another"}, 404),
    ):
        assert migrate(decode, hold(prefill), **changes).status_code == status
        wait_for(prefill.is_idle)
    assert metric(prefill, "kv_dropped_sessions_total") == 0


def test_what_an_operator_frees(pair):
    prefill, _ = pair
    for node in pair:
        migration = hold(prefill)
        for _ in range(2):
            assert operate(node, "/distserve/free_cache", **migration).json() == {
                "status": "SUCCESS"
            }
        wait_for(prefill.is_idle)
    for route in ("/reset_prefix_cache", "/sleep"):
        hold(prefill)
        assert operate(prefill, route).status_code == 200
        assert prefill.is_idle()
    assert operate(prefill, "/wakeup").status_code == 200
    assert metric(prefill, "kv_dropped_sessions_total") == 0


def test_peers_and_the_port_outlast_restarts_and_an_answer_outlasts_its_peer(pair):
    prefill, decode = pair
    for node in pair:
        os.kill(node.http.get("/server_info", headers=ADMIN).json()["engine_pid"], signal.SIGKILL)
    first = migrate(decode, hold(prefill, cache_salt="a"), cache_salt="a").json()
    assert first["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
    migration = hold(prefill, cache_salt="b")
    prefill.kill()
    second = migrate(decode, migration, cache_salt="b").json()
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert second["choices"] == first["choices"]
    assert decode.is_idle()
