"""KV events and cache control from `LLM`, over ZeroMQ, and across the restart of an engine."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx
import msgspec
import pytest

from saltern import (
    LLM,
    EngineError,
    InvalidOption,
    InvalidRequest,
    ModelError,
    SamplingParams,
    Tenant,
)
from saltern.contracts.kv_events import DISK, MEMORY, KvEvent, Updated
from saltern.contracts.tenancy import Namespace
from saltern.frontends.kv_json import event_json
from saltern.transport.zeromq.batches import pack_batch
from tests.engine.rig import make_prompt
from tests.kv_readers import Mirror, by_namespace, replay, streaming, subscribing
from tests.launch.commands import serving, wait_for

ANY_PORT = "tcp://127.0.0.1:0"
ONE = SamplingParams(max_tokens=1)
PROMPT = list(make_prompt(65))


@pytest.fixture
def llm(tiny_model):
    with LLM(tiny_model, threads=1, kv_events_endpoint="tcp://localhost:0") as llm:
        yield llm


def endpoints(llm):
    return llm.served.info.kv_events_endpoint, llm.served.info.kv_events_replay_endpoint


def rebuilt(batches):
    mirror = Mirror()
    for _, payload in batches:
        mirror.read_batch(payload)
    return mirror


def test_python_calls_name_tenants_and_control_their_blocks(llm):
    governor, talk = llm.resource_governor, [{"role": "user", "content": "word " * 40}]

    async def stream():
        return [each async for each in llm.generate_async(PROMPT, ONE, tenant="b")][-1]

    llm.generate(PROMPT, ONE, tenant=Tenant("a", max_requests=1), cache_salt="s")
    llm.chat(talk, ONE, tenant="a")
    assert asyncio.run(stream()).cached_tokens == 0
    assert llm.generate(PROMPT, ONE, tenant="a", cache_salt="s")[0].cached_tokens == 64
    mirror = Mirror().read_json(*llm.get_kv_cache_events())
    wanted = {("a", "s"): 4, ("a", None): 4, ("b", None): 4}
    assert mirror.usage() == by_namespace(governor.usage()) == wanted

    assert governor.truncate(talk, talk, tenant="a") == 0
    assert governor.truncate(talk, tenant="a") == 4
    assert governor.truncate_tokens([PROMPT], [16], tenant=Tenant("b")) == 3
    assert governor.evict(tenant="a", cache_salt="s") == 4
    assert mirror.read_json(*llm.get_kv_cache_events()).usage() == {("b", None): 1}
    assert llm.get_kv_cache_events() == llm.get_kv_cache_events(0.01) == []
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(llm.get_kv_cache_events, 60)
        assert governor.reset() == 1
        (created,) = waiting.result()

    (blocks,) = created["data"]["num_blocks_per_cache_level"]
    capacity = {"maxNumBlocks": blocks, "tokensPerBlock": 16, "maxNumTokens": 16 * blocks}
    assert llm.get_kv_cache_capacity() == capacity
    *totals, (_, ranks) = llm.get_kv_cache_load().items()
    assert (dict(totals)["usedKvBlocks"], dict(totals)["totalKvBlocks"]) == (0, blocks)
    assert ranks == [{"rank": 0, "runningRequests": 0, **dict(totals)}]
    for param, call in [
        ("tenant", lambda: llm.generate(PROMPT, tenant=7)),
        ("cache_salt", lambda: governor.evict(cache_salt="")),
        ("prefixes", lambda: governor.truncate_tokens(["text"], [0])),
        ("messages_to_retain", lambda: governor.truncate(talk, None)),
        ("timeout", lambda: llm.get_kv_cache_events(-1)),
    ]:
        with pytest.raises(InvalidRequest) as caught:
            call()
        assert caught.value.param == param
    llm.shutdown()
    with pytest.raises(EngineError, match="shut down"):
        governor.usage()


def test_zeromq_gives_the_batches_of_vllm_and_replays_them(llm, monkeypatch):
    live, again = endpoints(llm)
    with subscribing(live, again) as subscriber:
        assert subscriber.next() == [{"type": "AllBlocksCleared"}]
        llm.generate(PROMPT[:33], ONE, tenant="a", cache_salt="s")
        llm.generate(PROMPT, ONE, tenant="a", cache_salt="s")
        root, tail = subscriber.until({("a", "s"): 4})
        assert subscriber.mirror.blocks == Mirror().read_json(*llm.get_kv_cache_events()).blocks
        monkeypatch.setattr("saltern.transport.zeromq.publisher.HEARTBEAT_S", 0.01)
        llm.resource_governor.evict(tenant="a", cache_salt="s")
        (removed,) = subscriber.until({})
        assert subscriber.next() == []

    assert tail == {
        "type": "BlockStored",
        "block_hashes": tail["block_hashes"],
        "parent_block_hash": root["block_hashes"][1],
        "token_ids": PROMPT[32:64],
        "block_size": 16,
        "lora_id": None,
        "lora_name": None,
        "medium": "GPU",
        "extra_keys": [None, None],
        "cache_salt": "s",
        "tenant": "a",
    }
    assert root["extra_keys"] == [["s"], None]
    assert (removed["type"], removed["medium"]) == ("BlockRemoved", "GPU")
    batches = subscriber.batches
    assert [sequence for sequence, _ in batches] == list(range(len(batches)))
    assert replay(again, 1)[: len(batches) - 1] == batches[1:]
    assert replay(again, 10**6) == replay(again, b"short") == []

    block = Updated(Namespace(), None, (2**64 - 1,), bytes(64), DISK, MEMORY)
    _, moved, _ = msgspec.msgpack.decode(pack_batch([KvEvent(1, 2, block)]))
    assert [(e["type"], e["medium"], e["block_hashes"]) for e in moved] == [
        ("BlockRemoved", "GPU", [-1]),
        ("BlockStored", "DISK", [-1]),
    ]
    level = event_json(KvEvent(1, 2, block), llm.served.info)["data"]["cache_level"]
    assert level == {"type": "event_diff", "old_value": 0, "new_value": 1}


def test_a_late_subscriber_rebuilds_the_cache_from_a_short_history(llm, monkeypatch):
    monkeypatch.setattr("saltern.transport.zeromq.batches.REPLAY_BYTES", 3000)
    prompts = [list(make_prompt(49, seed)) for seed in range(30)]
    llm.generate(prompts, SamplingParams(max_tokens=20, ignore_eos=True), cache_salt="s")
    for prompt in prompts[:20]:
        llm.resource_governor.truncate_tokens([prompt], [16], cache_salt="s")
    cached = Mirror().read_json(*llm.get_kv_cache_events()).blocks

    wait_for(lambda: rebuilt(replay(endpoints(llm)[1], 0)).blocks == cached)
    numbers = [sequence for sequence, _ in replay(endpoints(llm)[1], 0)]
    assert 0 < numbers[0] == numbers[-1] + 1 - len(numbers)


def test_ports_are_claimed_first_and_freed_at_the_end(tiny_model, tmp_path):
    with ExitStack() as held:
        with socket.create_server(("127.0.0.1", 0)) as taken:
            port = taken.getsockname()[1]
            endpoint = f"tcp://127.0.0.1:{port}"
            with pytest.raises(InvalidOption, match=r"in use.*--kv-events-endpoint"):
                LLM(tmp_path, kv_events_endpoint=endpoint)
            with pytest.raises(InvalidOption, match=r"in use.*--kv-events-replay-endpoint"):
                LLM(tmp_path, kv_events_endpoint=ANY_PORT, kv_events_replay_endpoint=endpoint)
            with suppress(OSError):  # it is taken already
                held.enter_context(socket.create_server(("127.0.0.1", port + 1)))
        with LLM(tiny_model, threads=1, kv_events_endpoint=endpoint) as llm:
            live, again = endpoints(llm)
            assert live == endpoint and again != f"tcp://127.0.0.1:{port + 1}"
            assert [sequence for sequence, _ in replay(again, 0)] == [0]
        socket.create_server(("127.0.0.1", port)).close()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_events_endpoint": "127.0.0.1:5557"}, "tcp://HOST:PORT"),
        ({"kv_events_endpoint": "tcp://127.0.0.1:65536"}, "tcp://HOST:PORT"),
        ({"kv_events_replay_endpoint": ANY_PORT}, "needs --kv-events-endpoint"),
        ({"kv_events_endpoint": ANY_PORT, "enable_prefix_caching": False}, "nothing to publish"),
    ],
)
def test_an_option_that_cannot_work_is_refused(tmp_path, options, message):
    with pytest.raises(InvalidOption, match=message):
        LLM(tmp_path, **options)


def test_an_endpoint_that_others_can_reach_gets_a_warning(tmp_path, caplog):
    with pytest.raises(ModelError):  # so nothing is ever published
        LLM(tmp_path, kv_events_endpoint=ANY_PORT, kv_events_replay_endpoint="tcp://*:0")

    assert "salts and prompts" in caplog.text and "reach tcp://0.0.0.0:" in caplog.text


def test_pyzmq_is_needed_only_when_asked_for(tmp_path):
    program = (
        "import sys; sys.modules['zmq'] = None; import saltern.launch.processes.worker; "
        f"saltern.LLM({str(tmp_path)!r}, kv_events_endpoint={ANY_PORT!r})"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)

    assert done.stderr.endswith('pip install ".[events]"\n')


def test_readers_follow_a_restart_and_do_not_hold_up_the_end(tiny_model):
    flags = ("--threads", 1, "--kv-events-endpoint", ANY_PORT, "--shutdown-timeout", 600)
    with (
        serving(tiny_model, *flags, "--client-timeout", 600) as server,
        httpx.Client(base_url=server.url, trust_env=False, timeout=60) as http,
    ):

        def send(salt, prompt=PROMPT):
            body = {"prompt": prompt, "cache_salt": salt, "max_tokens": 1}
            http.post("/v1/completions", json=body).raise_for_status()

        info, port = http.get("/server_info").json(), http.base_url.port
        live, again = info["kv_events_endpoint"], info["kv_events_replay_endpoint"]
        with streaming(port) as stream, subscribing(live, again) as subscriber:
            subscriber.next()
            send("before")
            before = stream.until({(None, "before"): 4})[-1]
            subscriber.until({(None, "before"): 4})
            count = len(subscriber.batches)

            os.kill(info["engine_pid"], signal.SIGKILL)
            assert subscriber.next() == [{"type": "AllBlocksCleared"}]
            created = stream.next()
            send("after")
            stream.until({(None, "after"): 4})
            subscriber.until({(None, "after"): 4})

            assert created["data"]["type"] == "created"
            assert created["epoch"] != before["epoch"]
            assert created["event_id"] == before["event_id"] + 1
            assert subscriber.batches[count][0] == count
            assert rebuilt(replay(again, 0)).blocks == stream.mirror.blocks
            send("🦩" * 1024, [list(make_prompt(500, seed)) for seed in range(8)])
            with streaming(port):  # it never reads its snapshot
                server.process.terminate()
                assert stream.response.read().endswith(b"data: [DONE]\n\n")
                assert server.process.wait(60) == 0
        assert "Traceback" not in server.log and "disclose" not in server.log
