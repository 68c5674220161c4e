"""A probe does not wait for a crowd that came before it."""

import threading
from contextlib import ExitStack
from http.client import HTTPConnection

import pytest

from saltern.frontends.http import ServerContext, create_app
from tests.http.serving import run_app

CROWD = 100


@pytest.mark.parametrize("reused", [False, True])
def test_health_overtakes_a_crowd(tiny_served, reused):
    inner, answered = create_app(ServerContext(model=tiny_served)), []
    held, sent = threading.Event(), threading.Event()

    async def app(scope, receive, send):
        if scope["path"] == "/hold":  # stops the loop, so that all the rest arrive at once
            held.set()
            sent.wait(60)
        await inner(scope, receive, send)
        answered.append(scope["path"])

    with run_app(app) as server, ExitStack() as stack:
        holder, *crowd, probe = clients = [
            HTTPConnection("127.0.0.1", server.port, timeout=60) for _ in range(CROWD + 2)
        ]
        for client in clients:
            stack.callback(client.close)
            if reused:
                client.request("GET", "/load")
                client.getresponse().read()
        holder.request("GET", "/hold")
        assert held.wait(60)
        for client in crowd:
            client.request("POST", "/tokenize", b'{"prompt": "Hi"}')
        probe.request("GET", "/health")
        sent.set()
        assert [client.getresponse().status for client in (*crowd, probe)] == [200] * (CROWD + 1)
    assert answered[: answered.index("/health")].count("/tokenize") < CROWD / 10
