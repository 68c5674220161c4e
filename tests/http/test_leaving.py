"""A client that leaves frees its own work, and an engine that stops tells its clients."""

import dataclasses
import json
from contextlib import aclosing

import openai
import pytest

from saltern import LLM
from saltern.contracts.request import ACCEPTED
from tests.http.serving import (
    CHAT,
    COMPLETIONS,
    HELLO,
    MESSAGES,
    RESPONSES,
    SLOTS,
    parse_events,
    refusal,
    serve,
    streamed,
    wait_until,
    whole,
)

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on completions

ENDLESS = {"max_tokens": 4000, "ignore_eos": True}


class Watched:
    """Passes everything on to a real engine, and keeps the deltas that came back."""

    def __init__(self, engine):
        self.engine, self.health, self.load = engine, engine.health, engine.load
        self.deltas = []
        self.open = self.most_open = 0

    async def generate(self, request):
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        async with aclosing(self.engine.generate(request)) as deltas:
            async for delta in deltas:
                if delta != ACCEPTED:
                    self.deltas.append(delta)
                yield delta
        self.open -= 1


@pytest.fixture
def watched(smol_served):
    engine = Watched(smol_served.engine)
    with serve(dataclasses.replace(smol_served, engine=engine)) as server:
        yield server, engine.deltas
        assert server.reply(COMPLETIONS, prompt="Hi", max_tokens=1)["choices"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"messages": HELLO}),
        (CHAT, {"messages": HELLO, "n": 4}),
        (COMPLETIONS, {"prompt": ["One", "Two", "Three"], "n": 2}),
        (MESSAGES, {"messages": HELLO}),
        (RESPONSES, {"input": "Hello"}),
    ],
)
def test_leaving_while_decoding(watched, path, fields, stream):
    server, deltas = watched
    with server.open(path, json.dumps(ENDLESS | fields | {"stream": stream}).encode()):
        wait_until(lambda: len(deltas) >= 8)
        assert not server.is_idle()
    wait_until(server.is_idle)
    assert not any(delta.finish_reason for delta in deltas)


@pytest.mark.parametrize("stream", [False, True])
def test_leaving_during_prefill(watched, stream):
    server, deltas = watched
    ask = {"prompt": list(range(100, 4100)), "stream": stream, "cache_salt": str(stream)}
    with server.open(COMPLETIONS, json.dumps(ask).encode()):
        wait_until(lambda: not server.is_idle())
    wait_until(server.is_idle)
    assert deltas == []


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_list_of_prompts_leaves_the_queue_open_to_others(tiny_served, stream):
    engine = Watched(tiny_served.engine)
    ask = {"prompt": [f"{i}:" for i in range(40)], "n": 2, "max_tokens": 0, "echo": True}
    with serve(dataclasses.replace(tiny_served, engine=engine)) as server:
        if stream:
            choices = streamed(server.chunks(COMPLETIONS, **ask))
        else:
            choices = whole(server.reply(COMPLETIONS, **ask))
    assert choices == [(f"{i // 2}:", "length") for i in range(80)]
    assert engine.most_open == SLOTS + 1


def test_leaving_in_the_middle_of_the_body(server):
    server.open(CHAT, b'{"messages": [', "Content-Length: 1000").close()
    assert server.http.get("/health").status_code == 200


def test_leaving_disturbs_nobody_else(trained):
    ask = {"prompt": "Once", "seed": 1, "max_tokens": 24, "ignore_eos": True}
    leaver = trained.openai.completions.create(
        model="smol", prompt="Once", stream=True, extra_body=ENDLESS
    )
    with trained.http.stream("POST", COMPLETIONS, json=ask | {"stream": True}) as stayer:
        next(leaver)
        leaver.close()
        chunks = parse_events(stayer.read())
    assert streamed(chunks) == whole(trained.reply(COMPLETIONS, **ask))


def test_engine_that_stops_in_mid_stream(smol):
    with LLM(smol, max_model_len=4096, kv_cache_size="256MiB") as llm, serve(llm.served) as server:
        stream = server.openai.completions.create(
            model=llm.served.name, prompt=["One", "Two"], stream=True, extra_body=ENDLESS
        )
        next(stream)
        llm.shutdown()
        with pytest.raises(openai.APIError, match="shut down"):
            list(stream)

        for streaming in (False, True):
            assert "shut down" in refusal(server.post(CHAT, messages=HELLO, stream=streaming), 503)
        health = server.http.get("/health")
        assert (health.status_code, health.json()["status"]) == (503, "unhealthy")
