"""`saltern serve --backend torch`, through a kill, a sleep and new weights."""

import os
import signal

import httpx
import openai
import pytest

from saltern.backends.torch.packed import is_exact
from tests.adapters.calls import load
from tests.engine.targets import TOLERANCE
from tests.http.managing import ok
from tests.http.serving import refusal
from tests.launch.commands import serving, wait_for
from tests.tiny import make_tiny

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on completions

FLAGS = ("--backend", "torch", "--device", "cpu", "--threads", 1, "--max-num-seqs", 1)
ASK = {"prompt": "One", "n": 2, "max_tokens": 60, "seed": 1, "logprobs": 0, "stream": True}


def answer(chunks):
    choices = sorted((c for chunk in chunks for c in chunk.choices), key=lambda c: c.index)
    scored = [choice.logprobs for choice in choices if choice.logprobs]
    return "".join(c.text for c in choices), [p for each in scored for p in each.token_logprobs]


@pytest.fixture(scope="module")
def server(tiny_model):
    with serving(tiny_model, *FLAGS) as server:
        yield server


@pytest.fixture
def http(server):
    with httpx.Client(base_url=server.url, timeout=90, trust_env=False) as http:
        yield http


def test_it_states_its_backend_and_refuses_adapters(server, http, tiny_model):
    facts = http.get("/server_info").json()

    assert (facts["backend"], facts["device"], facts["exact"]) == ("torch", "cpu", is_exact())
    assert "torch on cpu" in server.log
    assert "native backend" in refusal(load(http, "a", tiny_model))


def test_an_answer_is_the_same_across_a_kill_and_after_a_sleep(server, http):
    facts = http.get("/server_info").json()
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", http_client=http)
    model = client.models.list().data[0].id

    def ask():
        return client.completions.create(model=model, extra_body={"ignore_eos": True}, **ASK)

    text, logprobs = answer(ask())
    assert len(logprobs) == 120
    expected = text, logprobs if facts["exact"] else pytest.approx(logprobs, abs=TOLERANCE)

    chunks = ask()
    first = next(chunks)
    os.kill(facts["engine_pid"], signal.SIGKILL)
    assert answer([first, *chunks]) == expected
    wait_for(lambda: http.get("/server_info").json()["engine_restarts"] == 1)

    ok(http.post("/sleep?level=2"))
    assert http.get("/health").json()["status"] == "sleeping"
    ok(http.post("/wakeup"))
    assert answer(ask()) == expected


def test_it_takes_new_weights_awake_and_asleep(http, tiny_model, tmp_path):
    def greedy():
        body = {"prompt": "One", "max_tokens": 4, "temperature": 0, "logprobs": 1}
        reply = ok(http.post("/v1/completions", json=body)).json()
        return reply["system_fingerprint"], reply["choices"]

    def update(folder):
        ok(http.post("/update_weights", json={"model_path": str(folder)}))

    first = greedy()
    update(make_tiny(tmp_path, seed=1))
    assert all(old != new for old, new in zip(first, greedy(), strict=True))
    ok(http.post("/sleep?level=2"))
    update(tiny_model)
    ok(http.post("/wakeup"))
    assert greedy() == first
