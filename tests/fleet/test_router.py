"""Routers over real engines. The processes are those of the recipes in docs/fleets.md."""

import asyncio
import json
import re
import shlex
import signal
import socket
import uuid
from contextlib import aclosing, asynccontextmanager, closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import anthropic
import httpx
import openai
import pytest

from saltern import EngineError, InvalidOption, Router, Tenant
from saltern.contracts.errors import EngineLost, Overloaded
from saltern.contracts.options import RouteOptions
from saltern.transport.remote.client import RemoteEngine
from saltern.transport.routing.client import RoutingEngine
from tests.engine.rig import Answer, make_prompt, make_request
from tests.fleet.nodes import NAME
from tests.fleet.relay import Relay
from tests.http.serving import PLAIN_HTTP
from tests.launch.commands import wait_for
from tests.tiny import make_tiny
from tests.transport.hosting import collect, collect_all, run
from tests.transport.test_other_servers import END, TOKEN, Mock, status

MANUAL = (Path(__file__).parents[2] / "docs/fleets.md").read_text()
KEY = "operators-only"
ADMIN = {"Authorization": f"Bearer {KEY}"}
LONG = make_request(100, n=3, max_tokens=40, temperature=0.9, seed=5, prompt_logprobs=1)


def follow(fleet, heading):
    """Start a recipe's commands. The flags that a node adds come later, and so win."""
    script = re.search(rf"## {heading}\n+```sh\n(.*?)```", MANUAL, re.DOTALL)[1]
    nodes, addresses = [], {}
    for line in script.replace("$KEY", KEY).splitlines():
        match shlex.split(line):
            case ["saltern", "serve", "$MODEL", *flags, "&"]:
                nodes.append(fleet.serve(*flags))
                addresses[f"127.0.0.1:{flags[flags.index('--grpc-port') + 1]}"] = nodes[-1].grpc
            case ["saltern", "route", *flags, "&"]:
                nodes.append(fleet.route(*(addresses.get(each, each) for each in flags)))
            case _:
                pytest.fail(f"the recipe has an unknown command: {line}")
        nodes[-1].http.headers.update(ADMIN)
    return nodes


@pytest.fixture(scope="module")
def site(fleet):
    one, two, router = follow(fleet, "Two engines behind a router")
    prefill, decode, split = follow(fleet, "Prefill and decode engines")
    for node in (one, two, router, prefill, decode, split):
        node.ready()
    for each in (router, split):
        wait_for(lambda each=each: [node["up"] for node in table(each)] == [True, True])
        wait_for(lambda each=each: each.http.get("/health").is_success)
    return SimpleNamespace(**locals())


@pytest.fixture
def start(site):
    """Routers in this process."""
    routers = []

    def start(*engines, **options):
        routers.append(Router(engines, **{"port": 0, "engine_key": KEY} | options))
        return routers[-1]

    yield start
    for router in routers:
        router.shutdown()


@pytest.fixture
def relay_to(fleet):
    """A relay to a node. Once it is `cut`, it leads to a port of ours that refuses."""
    closed = fleet.enter_context(socket.socket())
    closed.bind(("127.0.0.1", 0))

    def relay_to(node):
        relay = fleet.enter_context(closing(Relay(int(node.grpc.rpartition(":")[2]))))
        relay.cut = lambda: setattr(relay, "target", closed.getsockname()[1])
        return relay

    return relay_to


@asynccontextmanager
async def routing(*engines, **options):
    """The client alone. On one event loop it has one connection to each engine."""
    client = RoutingEngine(RouteOptions(engine=engines, engine_key=KEY, **options))
    async with aclosing(client):
        await client.start()
        yield client


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


def sent(client):
    return [(node.requests, node.failures) for node in client.nodes.nodes()]


def table(router):
    reply = router.http.get("/nodes/status")
    return list(reply.json().values()) if reply.is_success else []


def metric(node, name):
    return float(re.search(rf"^saltern_{name}\{{.*\}} (\S+)$", node.get("/metrics").text, re.M)[1])


def salted(request):
    return replace(request, cache_salt=uuid.uuid4().hex)


def complete(http, prompt, **fields):
    reply = http.post("/v1/completions", json={"prompt": prompt, "max_tokens": 2} | fields)
    assert reply.status_code == 200, reply.text
    return reply.json()


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def client_of(router, key=None):
    headers = {"x-api-key": key} if key else {}
    return httpx.Client(base_url=router.address, headers=headers, timeout=60, **PLAIN_HTTP)


def test_the_manuals_request_is_answered_by_both_recipes(site):
    *_, body = words = shlex.split(re.search(r"^curl .*$", MANUAL, re.MULTILINE)[0])
    path, body = httpx.URL(words[1]).path, json.loads(body) | {"seed": 1, "logprobs": True}

    nodes = site.one, site.router, site.split
    replies = [httpx.post(each.url + path, json=body, **PLAIN_HTTP) for each in nodes]

    direct, *routed = (
        (each.json()["choices"], each.json()["model"], each.json()["system_fingerprint"])
        for each in replies
    )
    assert routed == [direct, direct]
    assert metric(site.decode.http, "kv_pulled_blocks_total") > 0


def test_every_generating_route_answers_as_an_engine_does(site):
    def answers(node):
        client = openai.OpenAI(base_url=f"{node.url}/v1", api_key="none")
        claude = anthropic.Anthropic(base_url=node.url, api_key="none")
        chat = {"model": NAME, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 6}
        greedy = {"extra_body": {"temperature": 0}}
        choice = {"structured_outputs": {"choice": ["salt", "brine"]}, "temperature": 0}
        stream = client.chat.completions.create(**chat, **greedy, stream=True)
        generated = node.http.post("/generate", json={"prompt": "Hi", "max_tokens": 4, "seed": 1})
        return [
            "".join(chunk.choices[0].delta.content or "" for chunk in stream),
            client.chat.completions.create(**chat, extra_body=choice).choices,
            client.completions.create(model=NAME, prompt=["a", "b"], n=2, seed=3).choices,
            client.responses.create(
                model=NAME, input="Hi", max_output_tokens=16, **greedy
            ).output_text,
            claude.messages.create(**chat, **greedy).content,
            generated.json()["output_ids"],
        ]

    assert answers(site.router) == answers(site.one)
    assert site.router.http.get("/health_generate").status_code == 200
    total = site.one.load()["total_kv_blocks"] + site.two.load()["total_kv_blocks"]
    assert site.router.load()["total_kv_blocks"] == total


def test_what_a_router_cannot_do_is_refused(site):
    http = site.router.http

    too_long = http.post("/v1/completions", json={"prompt": [5] * 513})
    bad_grammar = {"prompt": "a", "structured_outputs": {"regex": "(?<=a)b"}, "stream": True}

    assert (too_long.status_code, too_long.json()["error"]["param"]) == (400, "prompt")
    assert http.post("/v1/completions", json=bad_grammar).status_code == 400
    assert "each engine" in http.post("/sleep").json()["error"]["message"]
    assert http.post("/v1/embeddings", json={"input": "a"}).status_code == 400
    assert KEY not in http.get("/server_info").text


def test_a_prefix_goes_to_the_engine_that_holds_it_under_its_salt(site, start):
    prompt = list(make_prompt(200, seed=1))
    complete(site.two.http, prompt, cache_salt="before")  # a router learns this from a snapshot
    router = start(site.one.grpc, site.two.grpc)
    known = router.nodes()[0].cached_blocks
    complete(site.one.http, prompt, cache_salt="after")  # and this from an event
    wait_for(lambda: router.nodes()[0].cached_blocks == known + 12)

    with client_of(router) as http:
        for salt in ("before", "after", "after", "before"):
            assert cached(complete(http, prompt, cache_salt=salt)) == 192
        assert cached(complete(http, prompt)) == 0
        assert metric(http, "prefix_cache_hits_total") == 4 * 192
        assert metric(http, "generation_tokens_total") == 10
        assert metric(http, "node_requests_total") == router.nodes()[0].requests >= 2

    site.two.http.post("/reset_prefix_cache").raise_for_status()
    wait_for(lambda: router.nodes()[1].cached_blocks == 0)


def test_round_robin_ignores_the_cache_and_passes_over_a_sleeping_engine(site):
    request = salted(make_request(100))

    async def main():
        async with routing(site.one.grpc, site.two.grpc, policy="round-robin") as client:
            hits = [(await collect(client, request)).prompt.cached_tokens for _ in range(4)]
            assert hits == [0, 0, 96, 96]
            site.one.http.post("/sleep").raise_for_status()
            return [len((await collect(client, request)).tokens()) for _ in range(2)]

    try:
        assert run(main()) == [8, 8]
    finally:
        site.one.http.post("/wakeup").raise_for_status()


def test_tenants_have_their_own_keys_caches_and_one_limit_over_the_fleet(site, start, tmp_path):
    tenants = tmp_path / "tenants.toml"
    tenants.write_text('[tenants.acme]\nkey = "a"\n[tenants.zenith]\nkey = "z"\n')
    router = start(site.one.grpc, site.two.grpc, tenants=tenants, admin_key="root")
    prompt = list(make_prompt(200, seed=2))

    with client_of(router, "a") as acme, client_of(router, "z") as zenith:
        hits = [cached(complete(each, prompt)) for each in (acme, zenith, zenith, acme)]
        assert hits == [0, 0, 192, 192]
        assert acme.get("/nodes/status").status_code == 403
        assert metric(acme, "tenant_prompt_tokens_total") == 400
        assert not re.search("zenith|saltern_node", acme.get("/metrics").text)
        assert acme.get("/load", headers={"x-api-key": "wrong"}).status_code == 401

    async def crowd():
        request = replace(make_request(5), tenant=Tenant("acme", max_requests=1))
        first = router.engine.generate(request)
        await anext(first)
        leaver, stayer = (asyncio.create_task(collect(router.engine, request)) for _ in range(2))
        await collect(router.engine, replace(request, tenant=Tenant("zenith", max_requests=1)))
        assert sum(node.unfinished for node in router.nodes()) == 1 and not stayer.done()
        leaver.cancel()
        await first.aclose()
        return await stayer

    assert len(run(crowd()).tokens()) == 8


@pytest.mark.parametrize("after_bytes", [1, 300, 9000])
def test_a_cut_stream_continues_elsewhere_and_its_engine_rejoins(site, relay_to, after_bytes):
    relay = relay_to(site.one)

    async def main():
        async with routing(relay.address, site.two.grpc, policy="round-robin") as client:
            relay.strike_after(after_bytes, lambda: None)
            answer = await collect(client, salted(LONG))
            assert sent(client) == [(1, 1), (1, 0)]
            assert client.statistics().output_tokens == 3 * 40
            await until(lambda: client.nodes.nodes()[0].up)
            assert (await collect(client, salted(LONG))).exact() == answer.exact()
            assert sent(client) == [(2, 1), (1, 0)]

    run(main())
    wait_for(site.one.is_idle)


def test_with_no_engine_left_new_requests_are_refused_and_open_ones_wait(site, relay_to):
    relay = relay_to(site.one)
    port = relay.target

    async def main():
        async with routing(relay.address) as client:
            relay.strike_after(9000, relay.cut)
            waiting = asyncio.create_task(collect(client, salted(LONG)))
            await until(lambda: not client.nodes.nodes()[0].up)
            assert not (await client.health()).ok
            with pytest.raises(EngineLost, match="None of the router's engines"):
                await anext(client.generate(LONG))
            relay.target = port
            assert (await waiting).exact() == (await collect(client, LONG)).exact()

    run(main())


def test_a_request_that_loses_every_engine_it_meets_is_given_up(site, monkeypatch):
    generate = RemoteEngine.generate

    async def accepted_and_lost(*arguments):
        async with aclosing(generate(*arguments)) as deltas:
            yield await anext(deltas)
        raise EngineLost("The connection has closed.")

    async def main():
        async with routing(site.one.grpc, site.two.grpc) as client:
            monkeypatch.setattr(RemoteEngine, "generate", accepted_and_lost)
            await collect(client, LONG)

    with pytest.raises(EngineError, match="5 engines in a row"):
        run(main())


def test_a_full_engine_is_passed_over_and_a_full_fleet_refuses(site, monkeypatch):
    generate, full = RemoteEngine.generate, {site.one.grpc}

    async def unless_full(engine, request):
        if engine.address in full:
            raise Overloaded("The queue is full.", retry_after_s=7)
        async for delta in generate(engine, request):
            yield delta

    async def main():
        async with routing(site.one.grpc, site.two.grpc, policy="round-robin") as client:
            monkeypatch.setattr(RemoteEngine, "generate", unless_full)
            assert len((await collect(client, make_request(5))).tokens()) == 8
            full.add(site.two.grpc)
            (refusal,) = await collect_all(client, [make_request(5)])
            assert (refusal.retry_after_s, sent(client)) == (7, [(2, 0), (2, 0)])

    run(main())


def test_an_operator_can_abort_a_session_and_a_shutdown_ends_the_rest(site, start, relay_to):
    relay = relay_to(site.one)
    router = start(relay.address, shutdown_timeout=0)
    relay.strike_after(9000, relay.cut)  # so the stream stays open
    body = {"prompt": "a", "n": 4, "max_tokens": 400, "ignore_eos": True, "stream": True}

    with (
        client_of(router) as http,
        http.stream("POST", "/v1/completions", json=body | {"session_id": 7}) as aborted,
    ):
        assert relay.sprung.wait(60)
        assert http.post("/abort_request", json={"session_id": 7}).status_code == 200
        assert aborted.read().decode().count('"finish_reason":"abort"') == 4
        wait_for(lambda: http.get("/health").status_code == 503)
        refused = http.post("/v1/completions", json=body)
        assert refused.status_code == 503 and relay.address not in refused.text

    async def main():
        owed = asyncio.create_task(collect(router.engine, Answer().resumed(LONG)))
        await asyncio.to_thread(router.shutdown)
        with pytest.raises(EngineLost, match="shut down"):
            await owed

    run(main())
    with pytest.raises(httpx.ConnectError), client_of(router) as http:
        http.get("/health")


def test_a_hand_off_is_skipped_when_it_cannot_help_and_freed_when_unused(site):
    request = salted(replace(LONG, sampling=replace(LONG.sampling, prompt_logprobs=None)))

    async def main():
        async with routing(site.decode.grpc, prefill=site.prefill.grpc) as client:
            first = await collect(client, request)
            assert (first.prompt.cached_tokens, sent(client)) == (99, [(1, 0), (1, 0)])
            again, scored, _ = await collect_all(client, [request, salted(LONG), make_request(9)])
            assert sent(client) == [(4, 0), (1, 0)]
            assert first.exact()[1] == again.exact()[1] == scored.exact()[1]

            (refused,) = await collect_all(client, [salted(make_request(100, logprobs=21))])
            assert refused.param == "logprobs"
            for step in range(30):  # callers who leave at every stage
                task = asyncio.create_task(collect(client, salted(request)))
                await asyncio.sleep(step / 1500)
                task.cancel()
            await until(lambda: site.prefill.is_idle() and site.decode.is_idle())

    run(main())
    assert metric(site.prefill.http, "kv_dropped_sessions_total") == 0  # none was left to expire


def test_a_lost_prefill_engine_leaves_the_prompt_to_the_decode_engine(site, relay_to):
    relay = relay_to(site.prefill)

    async def main():
        async with routing(site.decode.grpc, prefill=relay.address) as client:
            expected = await collect(client, salted(make_request(100)))
            relay.strike_after(1, relay.cut)
            for _ in range(2):  # as it is lost, and once it is known to be
                answer = await collect(client, salted(make_request(100)))
                assert (answer.exact(), answer.prompt.cached_tokens) == (expected.exact(), 0)

    run(main())


def test_bad_options_and_unfit_engines_are_named(site, start, tiny_model, tmp_path):
    for options, cause in [
        ({"engine": "no-port"}, "HOST:PORT"),
        ({"engine": "127.0.0.1:1", "prefill": "127.0.0.1:1"}, "both"),
        ({"policy": "random"}, "policy"),
        ({"threads": 2}, "threads"),
    ]:
        with pytest.raises(InvalidOption, match=cause):
            Router(**options, port=0)
    for file in tiny_model.glob("*"):
        if file.suffix != ".safetensors":  # a router needs no weights
            (tmp_path / file.name).write_bytes(file.read_bytes())

    swapped = start(site.prefill.grpc, site.one.grpc, prefill=site.two.grpc, model=tmp_path)
    locked_out = start(site.one.grpc, engine_key="wrong")

    details = [node.detail for node in swapped.nodes()]
    assert "under --prefill" in details[0] and not details[1] and "under --engine" in details[2]
    assert "admin key" in locked_out.nodes()[0].detail
    with client_of(swapped) as served, client_of(locked_out) as refused:
        assert complete(served, "a")["model"] == NAME
        assert refused.get("/health").status_code == 503


def test_another_kind_of_server_is_routed_to_but_continues_no_stream(start, tiny_model):
    mock = Mock()
    try:
        router = start(mock.address, model=tiny_model)
        with client_of(router) as http:
            mock.scripts["Generate"] = [TOKEN, END]
            assert complete(http, "a")["choices"][0]["text"] == "é"
            assert http.get("/health_generate").status_code == 200
            mock.scripts["Generate"] = [TOKEN, status("UNAVAILABLE")]
            assert "only saltern" in http.post("/v1/completions", json={"prompt": "a"}).text
    finally:
        mock.server.stop(0).wait()


def test_only_an_equal_fingerprint_continues_a_stream(site, start, relay_to, tmp_path, caplog):
    """It leaves the second engine with other weights."""
    relay = relay_to(site.one)
    router = start(relay.address, site.two.grpc, failover_timeout=0.3)
    update = site.two.http.post("/update_weights", json={"path": str(make_tiny(tmp_path, seed=9))})
    fingerprint = update.raise_for_status().json()["system_fingerprint"]
    wait_for(lambda: fingerprint in router.nodes()[1].detail)

    with client_of(router) as http:
        newcomer = relay_to(site.two).address
        assert fingerprint in http.post("/nodes/add", json={"url": newcomer}).text
        assert f"The engine {newcomer}" not in caplog.text and len(router.nodes()) == 2
        relay.strike_after(9000, relay.cut)
        body = {"prompt": "a", "n": 4, "max_tokens": 400, "ignore_eos": True}
        assert "No engine with the fingerprint" in http.post("/v1/completions", json=body).text
        assert [node.requests for node in router.nodes()] == [1, 0]
        assert complete(http, "a")["system_fingerprint"] == fingerprint


def test_sigterm_lets_an_open_stream_finish(site):
    body = {"prompt": "a", "n": 4, "max_tokens": 200, "ignore_eos": True, "stream": True}

    with site.router.http.stream("POST", "/v1/completions", json=body) as stream:
        site.router.process.send_signal(signal.SIGTERM)
        assert stream.read().decode().count('"finish_reason":"length"') == 4

    assert site.router.process.wait(60) == 0
    assert "Traceback" not in site.router.log + site.split.log
