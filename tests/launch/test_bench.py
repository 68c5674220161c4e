"""`saltern bench` times real work only."""

import json
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from saltern.contracts.errors import SalternError
from saltern.launch.commands.api_client import Target
from saltern.launch.commands.bench.timing import time_workload
from saltern.launch.commands.bench.workloads import WORKLOADS
from tests.launch.commands import saltern, serving


@pytest.fixture(scope="module")
def url(tiny_model):
    with serving(tiny_model, "--api-key", "key", "--threads", 1) as server:
        yield server.url


@contextmanager
def scripted(events):
    """Another maker's server, which answers every request with these events."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.end_headers()
            self.wfile.write("".join(f"data: {json.dumps(e)}\n\n" for e in events).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield Target(url=f"http://127.0.0.1:{server.server_port}")
        finally:
            server.shutdown()


def ending(index, new_tokens):
    usage = {"prompt_tokens": 512, "completion_tokens": new_tokens}
    return {"choices": [{"index": index}], "usage": usage}


def test_json_lines_and_a_refused_workload(url):
    # The tiny model's context is too short for prefill.
    workloads = ("--workload", "prefill", "single")
    result = saltern("bench", f"{url}/v1/", "--api-key", "key", "--json", *workloads)
    refused, single = map(json.loads, result.stdout.splitlines())

    assert result.returncode == 1
    assert "400" in refused["error"]
    assert len(single["all_wall_s"]) == 2
    assert single["wall_s"] == min(single["all_wall_s"])
    assert single["output_tok_s"] == pytest.approx(128 / single["wall_s"], rel=0.02)


def test_the_table(url):
    result = saltern("bench", url, "--api-key", "key", "--workload", "single", "--repeat", 1)

    assert result.returncode == 0, result.stderr
    assert [line.split()[0] for line in result.stdout.splitlines()] == ["workload", "single"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [([], "401"), (["--api-key=key", "--model=other"], "404"), (["--repeat=0"], "--repeat")],
)
def test_a_refusal_is_reported(url, flags, cause):
    result = saltern("bench", url, *flags)

    assert result.returncode == 1
    assert cause in result.stderr


def test_a_missing_or_dead_url_is_reported():
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        dead = saltern("bench", f"http://127.0.0.1:{silent.getsockname()[1]}")

    assert (dead.returncode, "no answer from" in dead.stderr) == (1, True)
    assert "http://HOST:PORT" in saltern("bench", "no-scheme").stderr
    assert "required: URL" in saltern("bench").stderr


def test_usage_may_come_once_per_choice():
    with scripted([ending(index, 64) for index in range(8)]) as target:
        timing = time_workload(target, WORKLOADS["n8"])

    assert 0 < timing.first_token_s <= timing.wall_s


@pytest.mark.parametrize(
    ("events", "cause"),
    [
        ([ending(0, 64)], "usage shows 512 and 64"),
        ([{"choices": [{"index": 0}]}], "without usage"),
        ([ending(0, 512), {"error": "out of memory"}], "out of memory"),
        (["nonsense"], "not in OpenAI's format"),
    ],
)
def test_less_work_than_was_asked_is_no_result(events, cause):
    with scripted(events) as target, pytest.raises(SalternError, match=cause):
        time_workload(target, WORKLOADS["n8"])


def test_prompts_share_only_what_they_should():
    first, second = (WORKLOADS["shared"].draw_prompts() for _ in range(2))

    assert len({tuple(prompt[:1024]) for prompt in first + second}) == 2
    assert len({tuple(prompt[1024:]) for prompt in first + second}) == 16
