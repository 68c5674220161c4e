"""A router's /nodes routes, and engines that register themselves with --proxy-url."""

import asyncio
import json

import pytest

from benchmarks.shared.process import free_port
from saltern.contracts.errors import EngineError, InvalidOption
from saltern.contracts.options import ProxyOptions
from saltern.transport.remote.locate import locate
from tests.fleet.nodes import NAME
from tests.http.serving import refusal
from tests.launch.commands import saltern, wait_for

ADMIN = {"Authorization": "Bearer admin"}
KEYS = ("--admin-key", "admin", "--api-key", "user")


@pytest.fixture(scope="module")
def pair(fleet):
    """An empty router, and an engine that has found it."""
    router = fleet.route("--model", fleet.model, "--served-model-name", NAME, *KEYS)
    engine = fleet.serve("--proxy-url", router.url, *KEYS)
    router.ready(), engine.ready()
    wait_for(lambda: "Registered with" in engine.log)
    return router, engine


def table(router):
    response = router.http.get("/nodes/status", headers=ADMIN)
    assert response.status_code == 200, response.text
    return response.json()


def change(router, route, **body):
    return router.http.post(f"/nodes/{route}", json=body, headers=ADMIN)


def ask(router):
    body = {"prompt": "Hello", "max_tokens": 2}
    return router.http.post("/v1/completions", json=body, headers={"x-api-key": "user"})


def test_an_engine_registers_itself_and_serves(pair):
    router, engine = pair

    reply = ask(router).json()

    ((address, node),) = table(router).items()
    assert (address, node["role"], node["models"], node["up"]) == (engine.grpc, 1, [NAME], True)
    assert (node["fingerprint"], node["unfinished"]) == (reply["system_fingerprint"], 0)
    assert "admin" not in engine.log + router.log


def test_each_route_needs_the_admin_key(pair):
    router, engine = pair
    for method, route in (("GET", "status"), ("POST", "add"), ("POST", "remove")):
        for key, status in (("wrong", 401), ("user", 403)):
            sent = {"json": {"url": engine.grpc}, "headers": {"x-api-key": key}}
            refusal(router.http.request(method, f"/nodes/{route}", **sent), status)
    assert list(table(router)) == [engine.grpc]
    assert engine.http.get("/nodes/status", headers=ADMIN).status_code == 404


def test_a_bad_node_is_refused_with_a_status_and_not_kept(pair):
    router, engine = pair
    for url in ("", "unix:/x", "host", "http://[:::]", "http://a:b@c", "\ud83e", "a" * 301, 5):
        response = router.http.post("/nodes/add", content=json.dumps({"url": url}), headers=ADMIN)
        refusal(response, 400, "url")
    assert "--grpc-port" in refusal(change(router, "add", url=router.url), 400, "url")
    refusal(change(router, "add", url=engine.grpc, status={"role": 2}), 400, "url")
    for status in ({"role": 4}, {"speed": 2}, {"models": ["another"]}):
        refusal(change(router, "add", url=engine.grpc, status=status), 400, "status")
    refusal(change(router, "remove", url=f"127.0.0.1:{router.port}"), 404, "url")
    assert [(name, node["up"]) for name, node in table(router).items()] == [(engine.grpc, True)]


def test_an_operator_removes_an_engine_and_adds_it_by_its_http_url(pair):
    router, engine = pair
    assert change(router, "remove", url=engine.grpc).json() == "Deleted successfully"
    assert table(router) == {}
    refusal(ask(router), 503)

    status = {"role": 1, "models": [NAME], "unfinished": 0, "latency": [], "speed": None}
    for _ in range(2):
        assert change(router, "add", url=engine.url, status=status).json() == "Added successfully"

    assert ask(router).status_code == 200
    assert {name: node["address"] for name, node in table(router).items()} == {
        engine.url: engine.grpc
    }
    assert change(router, "remove", url=engine.url).status_code == 200
    assert table(router) == {}
    with pytest.raises(EngineError, match=r"403.*admin key"):
        asyncio.run(locate(engine.url, key="user"))


def test_an_engine_finds_a_restarted_router_and_leaves_when_it_stops(pair):
    router, engine = pair
    router.restart().ready()
    wait_for(lambda: engine.log.count("Registered with") == 2)
    assert ask(router).status_code == 200

    assert engine.stop() == 0

    assert table(router) == {}
    for url in (engine.grpc, engine.url):
        assert "does not answer" in refusal(change(router, "add", url=url), 400, "url")
    assert table(router) == {}


def test_options_that_cannot_work_are_refused_at_the_start(tiny_model):
    command = ("serve", tiny_model, "--port", 0, "--proxy-url", f"http://127.0.0.1:{free_port()}")
    for flags, reason in (
        ((), "--proxy-url needs --grpc-port"),
        (("--grpc-port", 0, "--proxy-advertise", "host"), "--proxy-advertise: "),
    ):
        ended = saltern(*command, *flags)
        assert ended.returncode == 1 and reason in ended.stderr
    for options, reason in (
        ({"proxy_url": "router:8000"}, "must be http://"),
        ({"proxy_url": "http://user:secret@router"}, "https://HOST:PORT$"),
        ({"proxy_key": "k"}, "needs --proxy-url"),
    ):
        with pytest.raises(InvalidOption, match=reason):
            ProxyOptions(**options)
