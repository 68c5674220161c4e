"""Adapters on a real server with two frontends: over gRPC, through kills, and behind a router."""

import os
import re
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from tests.adapters.calls import listed, load, unload
from tests.fleet.nodes import NAME, Fleet
from tests.grpc_api.client import Client, Code, refused
from tests.http.managing import PROBE, PROMPT, answer, endless, ok
from tests.http.serving import COMPLETIONS, refusal
from tests.launch.commands import wait_for


@pytest.fixture(scope="module")
def site(tiny_model, folders):
    a, b = f"a={folders.a}", f"b={folders.b}"
    limits = httpx.Limits(max_keepalive_connections=0)  # so either frontend may answer
    with Fleet(tiny_model) as fleet:
        decode = fleet.serve(
            *("--role", "decode", "--frontends", 2, "--max-num-seqs", 2, "--lora-modules", a, b)
        )
        prefill = fleet.serve("--role", "prefill", "--lora-modules", a)
        router = fleet.route(
            "--model", tiny_model, "--engine", decode.grpc, "--prefill", prefill.grpc
        )
        for node in (decode, prefill, router):
            node.ready()
        http = httpx.Client(base_url=decode.url, timeout=90, limits=limits, trust_env=False)
        yield SimpleNamespace(decode=decode, router=router.http, http=fleet.enter_context(http))


def info(http):
    return http.get("/server_info").json()


def copies(http) -> int:
    """The engine's private directory is where its board is mapped from."""
    maps = Path(f"/proc/{info(http)['engine_pid']}/maps").read_text()
    return len(list(Path(re.search(r"(/\S+)/board$", maps, re.M)[1]).glob("adapter-*")))


def pulled_blocks(http) -> float:
    return float(re.search(r"kv_pulled_blocks_total\S+ (\S+)", http.get("/metrics").text)[1])


def test_openengine(site, folders):
    client = Client(site.decode.grpc)
    assert client("GetModelInfo", model=NAME).supports_lora
    assert client("GetServerInfo").capacity.max_loras > 0
    c = {"lora_id": 7, "lora_name": "c", "source_path": str(folders.c)}
    first, again = (client("LoadLora", adapter=c) for _ in range(2))
    assert (first.already_loaded, again.already_loaded) == (False, True)
    assert client("ListLoras").adapters[2] == first.adapter == type(first.adapter)(**c)
    assert listed(site.http) == ["a", "b", "c"]

    other = {"lora_id": 8, "lora_name": "d", "source_path": str(folders.c.parent)}
    for field, word in (("lora_id", "id"), ("lora_name", "name"), ("source_path", "path")):
        with refused(Code.ALREADY_EXISTS, word):
            client("LoadLora", adapter=other | {field: c[field]})
    for field, value in (("lora_id", 0), ("lora_name", ""), ("source_path", "relative")):
        with refused(Code.INVALID_ARGUMENT, f"adapter.{field}"):
            client("LoadLora", adapter=other | {field: value})
    with refused(Code.INVALID_ARGUMENT, "adapter_config.json"):
        client("LoadLora", adapter=other)

    asked = {"token_ids": {"ids": PROMPT}, "sampling": {"temperature": 0}}
    asked["stopping"] = {"max_tokens": PROBE["max_tokens"], "ignore_eos": True}
    text = answer(site.http, model="c")[1]["text"]
    assert client.generate(lora_name="c", **asked).text() == text
    assert client.generate(model="c", **asked).text() == text != client.generate(**asked).text()
    with refused(Code.INVALID_ARGUMENT, "different adapters"):
        client.generate(model="a", lora_name="c", **asked)

    assert client("UnloadLora", lora_name="c").adapter == first.adapter
    with refused(Code.NOT_FOUND, "'c'"):
        client("UnloadLora", lora_name="c")
    with refused(Code.NOT_FOUND, "'c'"):
        client.generate(lora_name="c", **asked)


def test_a_router_and_its_hand_off(site, folders):
    router, http = site.router, site.http
    wait_for(lambda: all(node["up"] for node in router.get("/nodes/status").json().values()))
    wait_for(lambda: listed(router) == ["a", "b"])
    for name, pulls in (("a", True), ("b", False)):  # the prefill engine lacks b
        before = pulled_blocks(http)
        assert answer(router, model=name, cache_salt="far") == answer(http, model=name)
        assert (pulled_blocks(http) > before) == pulls

    assert "each engine" in refusal(load(router, "c", folders.c))
    old = answer(http, model="a")
    ok(load(http, "a", folders.c, load_inplace=True))  # the prefill engine keeps the old one
    wait_for(lambda: router.get("/v1/models/a").json()["root"] == str(folders.c))
    assert answer(router, model="a", cache_salt="far") == answer(http, model="a") != old

    ok(unload(http, "a"))
    assert "'a'" in refusal(router.post(COMPLETIONS, json=PROBE | {"model": "a"}), 404, "model")
    wait_for(lambda: listed(router) == ["b"])
    ok(load(http, "a", folders.a))


def test_an_open_call_outlasts_a_reload_the_folder_and_the_engine(site, folders, tmp_path):
    http, folder = site.http, shutil.copytree(folders.c, tmp_path / "trained")
    ok(load(http, "x", folder))
    ok(unload(http, "b"))
    long = {"model": "x", "max_tokens": 60}
    fingerprint, choice = answer(http, logprobs=None, **long)
    first = answer(http, model="a")

    engine_pid = info(http)["engine_pid"]
    with endless(http, prompt=[PROMPT] * 40, **long) as stream:
        shutil.copytree(folders.b, folder, dirs_exist_ok=True)
        ok(load(http, "x", folder, load_inplace=True))
        shutil.rmtree(folder)
        os.kill(engine_pid, signal.SIGKILL)
        second = answer(http, model="x")
        assert stream.finish() == [(choice["text"], "length")] * 40
    assert {chunk["system_fingerprint"] for chunk in stream.chunks} == {fingerprint}
    metrics = http.get("/metrics").text
    assert float(re.search(r"requests_resumed_total\S+ (\S+)", metrics)[1]) > 0

    assert answer(http, model="a") == first
    wait_for(lambda: copies(http) == 2)  # the first x has gone with its last call
    for other in info(http)["frontend_pids"]:
        os.kill(other, signal.SIGSTOP)
        try:
            assert listed(http) == ["a", "x"]  # b stays unloaded, though --lora-modules names it
        finally:
            os.kill(other, signal.SIGCONT)
    ok(load(http, "b", folders.b))
    assert answer(http, model="b") == second
