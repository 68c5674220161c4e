"""No client ties up the server by sending or reading slowly, or by sending a lot."""

import json
import socket
import time
from contextlib import ExitStack, suppress

import pytest

from saltern.contracts.limits import MAX_BODY_BYTES, MAX_HEAD_BYTES
from saltern.frontends.allowance import MAX_HELD_BYTES
from saltern.frontends.http import ServerContext
from saltern.frontends.http.gate import Gate
from saltern.frontends.http.protocol import MAX_PIPELINED_REQUESTS
from tests.http.serving import COMPLETIONS, refusal, run_app, serve, strict_json, wait_until

HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
# About 30 MB, which is more than the kernel buffers for a socket.
LONG_REPLY = {"prompt": [[9] * 250] * 20, "n": 8, "max_tokens": 0, "prompt_logprobs": 10}


@pytest.fixture(scope="module")
def impatient(tiny_served):
    with serve(tiny_served, client_timeout_s=0.4) as server:
        yield server


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), timeout=60)


def read_all(connection):
    data = bytearray()
    with suppress(ConnectionResetError):
        while chunk := connection.recv(1 << 20):
            data += chunk
    return bytes(data)


def trickle(connection):
    """Send a byte now and then, until the server answers or hangs up."""

    def answered():
        try:
            connection.recv(1, socket.MSG_PEEK)
        except BlockingIOError:
            connection.send(b" ")
            return False
        return True

    connection.setblocking(False)
    with suppress(ConnectionError):
        wait_until(answered)
    connection.settimeout(60)


def error_in(reply, status):
    head, _, body = reply.partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 %d " % status)
    return strict_json(body)["error"]["message"]


def test_a_silent_connection_is_closed(impatient):
    with connect(impatient) as connection:
        assert read_all(connection) == b""


def test_a_trickled_head_is_a_408(impatient):
    with connect(impatient) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nX-Slow: a")
        trickle(connection)
        assert "headers must arrive within 0.4 s" in error_in(read_all(connection), 408)


def test_a_trickled_body_is_a_408(impatient):
    with impatient.open(COMPLETIONS, b"{", "Content-Length: 1000000") as connection:
        trickle(connection)
        assert "too slowly" in error_in(read_all(connection), 408)


def test_a_refused_body_cannot_trickle_on(impatient):
    with impatient.open(COMPLETIONS, b"{", f"Content-Length: {1 << 30}") as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"
        with pytest.raises(ConnectionError):
            wait_until(lambda: not connection.send(b" "))


def test_a_steady_body_may_take_longer_than_the_timeout(tiny_served):
    def body():
        yield b'{"prompt": "Hi"}'
        for _ in range(25):
            time.sleep(0.1)
            yield b" " * 65536

    with serve(tiny_served, client_timeout_s=2) as server:
        assert server.http.post("/tokenize", content=body()).status_code == 200


@pytest.mark.parametrize("ending", [b"", b"\r\n\r\n"])
def test_a_huge_head_is_a_431(server, ending):
    with connect(server) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nX-Big: " + b"a" * MAX_HEAD_BYTES + ending)
        assert str(MAX_HEAD_BYTES) in error_in(read_all(connection), 431)
    assert server.http.get("/health", headers={"X-Big": "a" * 60_000}).status_code == 200


@pytest.mark.parametrize("status", [408, 431])
@pytest.mark.parametrize(
    "head",
    [b"POST /v1/messages?beta=true HTTP/1.1", b"GET /v1/models HTTP/1.1\r\nAnthropic-Version: 1"],
)
def test_a_refused_head_has_the_shape_of_its_route(impatient, head, status):
    with connect(impatient) as connection:
        connection.sendall(head + b"\r\nX-Last: " + b"a" * (MAX_HEAD_BYTES if status == 431 else 1))
        reply = read_all(connection)
    assert "headers" in error_in(reply, status)
    assert strict_json(reply.partition(b"\r\n\r\n")[2]).keys() == {"type", "error"}


def test_endless_trailers_are_cut_off(server):
    with (
        server.open("/tokenize", b"1\r\n{\r\n0\r\n", "Transfer-Encoding: chunked") as connection,
        pytest.raises(ConnectionError),
    ):
        for _ in range(1000):
            connection.sendall(b"X-More: " + b"a" * 50_000 + b"\r\n")


def test_pipelining_works_up_to_a_limit(server):
    last = HEALTH.replace(b"\r\n\r\n", b"\r\nConnection: close\r\n\r\n")
    with connect(server) as connection:
        connection.sendall(HEALTH * (MAX_PIPELINED_REQUESTS - 1) + last)
        assert read_all(connection).count(b"200 OK") == MAX_PIPELINED_REQUESTS
    with connect(server) as connection:
        connection.sendall(HEALTH * 200 + last)
        assert read_all(connection).count(b"200 OK") < 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_stops_reading_is_cut_off(tiny_served, stream):
    gate = Gate()
    gate.open(ServerContext(model=tiny_served))
    body = json.dumps(LONG_REPLY | {"stream": stream}).encode()
    with run_app(gate, client_timeout_s=0.4) as server:
        with server.open(COMPLETIONS, body) as connection:
            assert connection.recv(12) == b"HTTP/1.1 200"
            with pytest.raises(ConnectionError):  # blank lines are allowed before a request
                wait_until(lambda: not connection.send(b"\r\n"))
        wait_until(lambda: gate.open_requests == 0 and server.is_idle())


def test_a_reader_that_pauses_gets_everything(server):
    ask = LONG_REPLY | {"prompt": LONG_REPLY["prompt"][:8], "stream": True}
    with server.http.stream("POST", COMPLETIONS, json=ask) as response:
        time.sleep(1)
        events = response.read()
    assert events.count(b'"finish_reason":"length"') == 64
    assert events.endswith(b"data: [DONE]\n\n")


def test_large_bodies_share_a_bound_that_spares_small_ones(server):
    part = b" " * (MAX_HELD_BYTES // 4 - (4 << 20))
    large = b'{"prompt": "Hi"}' + b" " * (32 << 20)

    def post_large():
        return server.http.post("/tokenize", content=large)

    with ExitStack() as stack:
        for _ in range(4):
            stack.enter_context(server.open("/tokenize", part, f"Content-Length: {MAX_BODY_BYTES}"))
        response = post_large()
        assert "256 MiB" in refusal(response, 429)
        assert response.headers["retry-after"] == "1"
        assert server.tokens("Hi")
    wait_until(lambda: post_large().status_code == 200)
