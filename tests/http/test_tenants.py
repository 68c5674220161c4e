"""The key decides the tenant, and the tenant and the salt decide what is shared."""

import asyncio
import dataclasses
import itertools
import json
import logging
import re
import threading
from contextlib import ExitStack

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from saltern.contracts.client import Health
from saltern.contracts.errors import InvalidOption
from saltern.contracts.limits import MAX_BODY_BYTES
from saltern.frontends.http import ServerContext, create_app
from saltern.frontends.pacing import TenantWorkers, Workers
from tests.http.serving import (
    CHAT,
    COMPLETIONS,
    GENERATING_ROUTES,
    NAME,
    ODD_TENANT,
    refusal,
    run_app,
    serve,
    wait_until,
)

CACHED_TOKENS = re.compile(r'"(?:cached_tokens|cache_read_input_tokens)":(\d+)')
NUMBERS = itertools.count()
every_route = pytest.mark.parametrize("route", GENERATING_ROUTES)


@pytest.fixture(scope="module")
def server(tiny_served, tenants_file):
    with serve(tiny_served, tenants=tenants_file, api_key="user", admin_key="admin") as server:
        yield server


def prober(server, route="POST /v1/completions", **common):
    """Gives a function that sends one new 100-token prompt, and says if it was cached."""
    text = f"tenant test {next(NUMBERS)}" + " salt" * 96

    def was_cached(key, salt=None, headers=None, **fields):
        body = {**GENERATING_ROUTES[route](text), "model": NAME, "max_tokens": 1, **common}
        response = server.http.request(
            *route.split(),
            json={**body, "cache_salt": salt, **fields},
            headers={"Authorization": f"Bearer {key}", **(headers or {})},
        )
        assert response.status_code == 200, response.text
        return int(CACHED_TOKENS.findall(response.text)[-1]) > 0

    return was_cached


def get(server, path, key):
    return server.http.get(path, headers={"x-api-key": key})


@pytest.mark.parametrize(
    ("route", "n"),
    [*((route, 1) for route in GENERATING_ROUTES), (f"POST {CHAT}", 2), (f"POST {COMPLETIONS}", 2)],
)
@pytest.mark.parametrize("key", ["user", "key-a"])
def test_only_the_same_salt_shares_the_cache(server, route, n, key):
    was_cached = prober(server, route, n=n)
    assert [was_cached(key, salt) for salt in ("a", "b", None, "a")] == [False, False, False, True]


@every_route
@pytest.mark.parametrize("salt", [None, "acme"])
@pytest.mark.parametrize("how", [{}, {"stream": True, "stream_options": {"include_usage": True}}])
def test_tenants_share_nothing(server, route, salt, how):
    was_cached, keys = prober(server, route, **how), ("key-a", "key-b", "user")
    assert [was_cached(key, salt) for key in keys] == [False] * 3
    assert [was_cached(key, salt) for key in keys] == [True] * 3


def test_only_the_key_names_the_tenant(server):
    was_cached = prober(server)
    assert not was_cached("key-a")
    headers = dict.fromkeys(("X-Tenant", "OpenAI-Organization", "OpenAI-Project"), "acme")
    for key in ("key-b", "user"):
        assert not was_cached(key, headers=headers, tenant="acme", user="acme")
        assert not was_cached(key, "acme")
    assert was_cached("admin")  # like the API key, it has no tenant

    was_cached = prober(server)
    assert not was_cached("key-a")
    for beside in ("placeholder", "user", "admin"):
        assert was_cached(beside, headers={"x-api-key": "key-a"})
    assert not was_cached("key-b", headers={"x-api-key": "key-a"})


@every_route
def test_every_character_of_a_salt_counts(server, route):
    was_cached, long = prober(server, route), "🦩" * 1023
    salts = ("a", "A", "a ", "a\0", long, long + "a", long + "b", "é", "e\u0301")
    assert not any(was_cached("key-a", salt) for salt in salts)
    assert was_cached("key-a", long + "b")


@every_route
@pytest.mark.parametrize(
    "salt", ["", "s" * 1025, "s\ud83e", 7, True, ["a"], {}], ids=lambda salt: ascii(salt)[:9]
)
def test_a_bad_salt_is_refused(server, route, salt):
    body = {**GENERATING_ROUTES[route]("Hi"), "max_tokens": 1, "cache_salt": salt}
    response = server.http.request(
        *route.split(), content=json.dumps(body), headers={"x-api-key": "key-a"}
    )
    refusal(response, 400, "cache_salt")


def test_the_log_names_the_tenant_as_text(server, caplog):
    caplog.set_level(logging.INFO, "saltern")
    get(server, "/v1/models", "key-a")
    get(server, "/server_info", "key-b")
    wait_until(lambda: " 403 " in caplog.text and " tenant=acme " in caplog.text)
    assert f" tenant={json.dumps(ODD_TENANT)} " in caplog.text
    assert "key-" not in caplog.text


def test_a_tenant_sees_only_its_own_metrics(server):
    def seen(key):
        families = text_string_to_metric_families(get(server, "/metrics", key).text)
        return {sample.labels.get("tenant") for family in families for sample in family.samples}

    was_cached = prober(server)
    assert not (was_cached("key-a") or was_cached("key-b"))
    assert (seen("key-a"), seen("key-b"), seen("user")) == ({"acme"}, {ODD_TENANT}, {None})
    assert seen("admin") >= {None, "acme", ODD_TENANT}


def test_a_crowd_of_probes_costs_the_engine_one_request(tiny_served, tenants_file):
    class Counting:
        arrivals = requests = 0

        async def health(self):
            return Health(True)

        async def generate(self, request):
            self.requests += 1
            while self.arrivals < 20:
                await asyncio.sleep(0)
            yield

        def arrive(self):
            self.arrivals += 1
            return False

    async def crowd():
        async with httpx.AsyncClient(headers={"x-api-key": "key-a"}, trust_env=False) as http:
            url = f"http://127.0.0.1:{server.port}/health_generate"
            return await asyncio.gather(*(http.get(url, timeout=60) for _ in range(20)))

    engine = Counting()
    model = dataclasses.replace(tiny_served, engine=engine)
    with serve(model, tenants=tenants_file, draining=engine.arrive) as server:
        assert all(reply.is_success for reply in asyncio.run(crowd()))
    assert engine.requests == 1


def test_one_tenants_large_bodies_do_not_lock_out_another(server):
    def post(key):
        body = b'{"prompt": "Hi"}' + b" " * (2 << 20)
        return server.http.post("/tokenize", content=body, headers={"x-api-key": key}).status_code

    headers = f"x-api-key: key-a\r\nContent-Length: {MAX_BODY_BYTES}"
    part = b" " * (MAX_BODY_BYTES - (256 << 10))
    with ExitStack() as stack:
        for _ in range(4):
            stack.enter_context(server.open("/tokenize", part, headers))
        for _ in range(50):  # each takes a pass of the loop, which reads what is on its way
            get(server, "/version", "key-a")
        assert post("key-a") == 429
        assert post("key-b") == 200
    wait_until(lambda: post("key-a") == 200)


def test_tenants_take_turns_at_the_threads():
    workers, go, order = Workers(), threading.Event(), []

    async def work(tenant):
        await TenantWorkers(workers, tenant).run(
            100_000, lambda: go.wait() and order.append(tenant)
        )

    async def crowd():
        everyone = asyncio.gather(*map(work, ["heavy"] * 20 + ["light"]))
        await asyncio.sleep(0)
        go.set()
        await everyone

    asyncio.run(crowd())
    assert (order.index("light"), len(order)) == (2, 21)


def test_a_mounted_context_reloads_its_file(tiny_served, tmp_path):
    path = tmp_path / "tenants.toml"
    path.write_text("tenants.acme.key = 'old'")
    context = ServerContext(model=tiny_served, tenants=path)
    with run_app(create_app(context)) as server:
        was_cached = prober(server)
        assert not was_cached("old")
        path.write_text("tenants.acme.key = 'new'")
        context.reload_tenants()
        path.write_text("\ntenants.acme.key = 1")
        with pytest.raises(InvalidOption, match="line 2"):
            context.reload_tenants()
        assert was_cached("new")  # the cache belongs to the name
        refusal(get(server, "/v1/models", "old"), 401)
        refusal(server.post(COMPLETIONS, prompt="Hi"), 401)
