"""Real servers on loopback ports, and the clients that talk to them."""

import json
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import httpx
import openai
import uvicorn
from starlette.types import ASGIApp

from saltern.frontends.http import ServerContext, create_app
from saltern.frontends.http.protocol import guarded_protocol
from saltern.frontends.served import ServedModel

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
MESSAGES = "/v1/messages"
RESPONSES = "/v1/responses"
HELLO = [{"role": "user", "content": "Hello"}]
JSON = {"Content-Type": "application/json"}
# For a client that meets no certificate. Loading the authorities takes longer than most tests.
PLAIN_HTTP = {"trust_env": False, "verify": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)}
NAME = "acme/small"
CONTEXT = 256
SLOTS = 8
ODD_TENANT = 'b" status=500\n{x}\\'

# A new route is held to be an operator's until it is listed here. One that gives the engine a
# prompt goes in the first list, with the fields for one, and so is tested with salts and tenants.
GENERATING_ROUTES = {
    f"POST {CHAT}": lambda text: {"messages": [{"role": "system", "content": text}]},
    f"POST {COMPLETIONS}": lambda text: {"prompt": text},
    f"POST {MESSAGES}": lambda text: {"messages": [{"role": "system", "content": text}]},
    f"POST {RESPONSES}": lambda text: {"input": [{"role": "system", "content": text}]},
    "POST /generate": lambda text: {"prompt": text},
}
CALLER_ROUTES = {
    "GET /anthropic/v1/models",
    "GET /console.json",
    "GET /health_generate",
    "GET /load",
    "GET /metrics",
    "GET /openapi.json",
    "GET /v1/models",
    "GET /v1/models/{id}",
    "GET /version",
    "POST /detokenize",
    "POST /get_ppl",
    "POST /pooling",
    "POST /rerank",
    "POST /score",
    "POST /tokenize",
    "POST /v1/audio/transcriptions",
    "POST /v1/audio/translations",
    "POST /v1/chat/interactive",
    "POST /v1/embeddings",
    "POST /v1/encode",
    "POST /v1/rerank",
    "POST /v1/score",
    "POST /v2/rerank",
    "POST /v1/messages/count_tokens",
}


@dataclass(frozen=True)
class Server:
    port: int
    http: httpx.Client
    openai: openai.OpenAI

    def post(self, path: str, **body: Any) -> httpx.Response:
        """Unlike httpx's own encoder, this one can send NaN and half a surrogate pair."""
        return self.http.post(path, content=json.dumps(body), headers=JSON)

    def reply(self, path: str, **body: Any) -> dict[str, Any]:
        response = self.post(path, **body)
        assert response.status_code == 200, response.text
        return strict_json(response.content)

    def chunks(self, path: str, **body: Any) -> list[dict[str, Any]]:
        response = self.post(path, stream=True, **body)
        assert response.status_code == 200, response.text
        assert response.headers["content-type"].startswith("text/event-stream")
        return parse_events(response.content)

    def tokens(self, text: str) -> list[int]:
        return self.reply("/tokenize", prompt=text)["tokens"]

    def is_idle(self) -> bool:
        load = self.http.get("/load").json()
        return load["running_requests"] == load["queued_requests"] == load["used_kv_blocks"] == 0

    def open(self, path: str, body: bytes, headers: str | None = None) -> socket.socket:
        """Send a POST on a bare socket, which the caller may leave unfinished or unread."""
        headers = headers or f"Content-Length: {len(body)}"
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n\r\n"
        connection.sendall(head.encode() + body)
        return connection


@contextmanager
def run_app(app: ASGIApp, client_timeout_s: float = 30.0) -> Iterator[Server]:
    protocol = guarded_protocol(client_timeout_s)
    server = uvicorn.Server(
        uvicorn.Config(
            app, http=protocol, log_config=None, access_log=False, ws="none", lifespan="off"
        )
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        url = f"http://127.0.0.1:{port}"
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            wait_until(lambda: server.started)
            with (
                httpx.Client(base_url=url, timeout=120, **PLAIN_HTTP) as http,
                openai.OpenAI(
                    base_url=f"{url}/v1",
                    api_key="none",
                    max_retries=0,
                    http_client=openai.DefaultHttpxClient(**PLAIN_HTTP),
                ) as client,
            ):
                yield Server(port, http, client)
        finally:
            server.should_exit = True
            thread.join(60)


@contextmanager
def serve(model: ServedModel, **settings: Any) -> Iterator[Server]:
    context = ServerContext(model=model, **settings)
    with run_app(create_app(context), context.client_timeout_s) as server:
        yield server


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.005)


def strict_json(data: bytes) -> Any:
    def refuse(constant: str) -> None:
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(data.decode(), parse_constant=refuse)


def parse_events(data: bytes) -> list[dict[str, Any]]:
    *events, done, rest = data.split(b"\n\n")
    assert (done, rest) == (b"data: [DONE]", b"")
    events = [event for event in events if event != b": keep-alive"]
    assert all(event.startswith(b"data: ") for event in events)
    return [strict_json(event.removeprefix(b"data: ")) for event in events]


def streamed(chunks: list[dict[str, Any]]) -> list[tuple[str, str]]:
    """Each choice's text and finish reason. A choice must end once, and then stay silent."""
    texts: dict[int, str] = {}
    endings: dict[int, str] = {}
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        index = choice["index"]
        assert index not in endings
        text = choice["text"] if "text" in choice else choice["delta"]["content"]
        texts[index] = texts.get(index, "") + text
        if choice["finish_reason"]:
            endings[index] = choice["finish_reason"]
    return [(texts[index], endings[index]) for index in range(len(texts))]


def whole(reply: dict[str, Any]) -> list[tuple[str, str]]:
    choices = reply["choices"]
    assert [choice["index"] for choice in choices] == list(range(len(choices)))
    return [
        (
            choice["text"] if "text" in choice else choice["message"]["content"],
            choice["finish_reason"],
        )
        for choice in choices
    ]


def refusal(response: httpx.Response, status: int = 400, param: str | None = None) -> str:
    """Check the status and the error's shape, and return its message."""
    assert response.status_code == status, response.text
    body = strict_json(response.content)
    error = body["error"]
    if MESSAGES in response.url.path or "/anthropic/" in response.url.path:
        assert body == {"type": "error", "error": error}
        assert error.keys() == {"type", "message"}
        assert (param or "") in error["message"]
        return error["message"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert body == {"error": error, "object": "error", **error}
    assert (error["code"], error["param"]) == (status, param), error
    assert len(error["message"]) < 2000
    return error["message"]
