"""Health tells the truth while the server loads, works, fails and drains."""

import asyncio
import dataclasses
import threading

import pytest

from saltern.contracts.errors import EngineError
from saltern.contracts.request import ACCEPTED
from saltern.contracts.state.board import Board
from saltern.frontends.http import ServerContext
from saltern.frontends.http.gate import Gate
from tests.http.serving import CHAT, COMPLETIONS, HELLO, refusal, run_app, serve, wait_until, whole


class Broken:
    """An engine that looks well until it is given work, and then fails or hangs."""

    def __init__(self, *, hangs):
        self.board, self.hangs = Board(), hangs
        self.board.update(phase="ready")

    async def health(self):
        return self.board.health()

    async def generate(self, request):
        yield ACCEPTED
        if not self.hangs:
            raise EngineError("No token could be chosen.")
        self.board.beat(0)
        await asyncio.Event().wait()


def unhealthy(response):
    assert (response.status_code, response.json()["status"]) == (503, "unhealthy")
    return response.json()["error"]["message"]


def test_health_generate_runs_a_token(server, tiny_served):
    before = tiny_served.monitor.statistics().output_tokens
    assert server.http.get("/health").json()["status"] == "healthy"
    assert tiny_served.monitor.statistics().output_tokens == before
    assert server.http.get("/health_generate").json()["status"] == "healthy"
    assert tiny_served.monitor.statistics().output_tokens > before


@pytest.mark.parametrize(("hangs", "cause"), [(False, "No token"), (True, "stuck")])
def test_health_generate_finds_an_engine_that_only_looks_well(tiny_served, hangs, cause):
    engine = Broken(hangs=hangs)
    model = dataclasses.replace(tiny_served, engine=engine, monitor=engine.board)
    with serve(model) as server:
        assert server.http.get("/health").status_code == 200
        assert cause in unhealthy(server.http.get("/health_generate"))
        assert server.http.get("/health").status_code == (503 if hangs else 200)
    assert cause in asyncio.run(model.health(generate=True)).detail


def test_everything_is_503_until_the_gate_opens(tiny_served):
    gate = Gate(allowed_origins=["https://app.test"])
    with run_app(gate) as server:
        assert "loading" in unhealthy(server.http.get("/health"))
        models = server.http.get("/v1/models", headers={"Origin": "https://app.test"})
        assert models.headers["access-control-allow-origin"] == "https://app.test"
        for response in (models, server.post(CHAT, messages=HELLO, stream=True)):
            assert "loading" in refusal(response, 503)
            assert response.headers["retry-after"] == "1"
            assert response.headers["x-request-id"]

        gate.open(ServerContext(model=tiny_served))
        assert server.http.get("/health").status_code == 200
        with server.open(CHAT, b"{", "Content-Length: 2"):
            wait_until(lambda: gate.open_requests == 1)
        wait_until(lambda: gate.open_requests == 0)


def test_draining_refuses_new_work_and_finishes_the_old(tiny_served):
    draining = threading.Event()
    body = b'{"prompt": "Hi", "max_tokens": 1}'
    headers = f"Content-Length: {len(body)}\r\nExpect: 100-continue"
    with (
        serve(tiny_served, draining=draining.is_set) as server,
        server.open(COMPLETIONS, b"", headers) as begun,
    ):
        assert begun.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        assert whole(server.reply(CHAT, messages=HELLO, max_tokens=1))
        draining.set()
        for path in ("/health", "/health_generate"):
            assert "shutting down" in unhealthy(server.http.get(path))
        for response in (
            server.post(CHAT, messages=HELLO, stream=True),
            server.post(COMPLETIONS, prompt="Hi"),
            server.post("/tokenize", prompt="Hi"),
            server.http.get("/v1/models"),
        ):
            assert "shutting down" in refusal(response, 503)
            assert response.headers["connection"] == "close"
        for path in ("/load", "/metrics", "/server_info"):
            assert server.http.get(path).status_code == 200
        begun.sendall(body)
        assert begun.recv(12) == b"HTTP/1.1 200"
