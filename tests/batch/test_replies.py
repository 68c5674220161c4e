"""A batch's replies are the server's, and its order spares the cache."""

import json
import random
import tracemalloc
from dataclasses import replace

import pytest

from saltern import LLM
from saltern.contracts.errors import EngineError, Overloaded
from saltern.formats.hub import find_model
from tests.batch.files import NAME, bodies, errors, line, records, run, write
from tests.encoders.samples import MARCO, MINILM
from tests.http.serving import serve

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3, "seed": 1}
GENERATING = [
    ("/v1/chat/completions", CHAT | {"n": 2, "logprobs": True}),
    ("/v1/chat/completions", CHAT | {"top_p": 7}),
    ("/v1/completions", {"prompt": ["One", "Two"], "max_tokens": 3, "temperature": 0}),
    ("/v1/responses", {"input": "Hi", "max_output_tokens": 16, "temperature": 0}),
    ("/v1/messages", CHAT | {"temperature": 0}),
]
EMBEDDING = [("/v1/embeddings", {"input": ["One", "Two"]}), ("/pooling", {"input": "One"})]
RANKING = [
    ("/v1/score", {"text_1": "Salt?", "text_2": ["Sea", "Sky"]}),
    ("/rerank", {"query": "Salt?", "documents": ["Sea", "Sky"]}),
]


def lasting(value):
    """Without what differs between two calls."""
    passing = ("id", "created", "created_at", "completed_at")
    if isinstance(value, dict):
        return {name: lasting(each) for name, each in value.items() if name not in passing}
    return list(map(lasting, value)) if isinstance(value, list) else value


def assert_same_as_served(served, calls, source, target):
    lines = (
        line(str(at), url, **body, cache_salt=f"a{at}") for at, (url, body) in enumerate(calls)
    )
    run(served, write(source, lines), target)
    responses = {each["custom_id"]: each["response"] for each in records(target)}
    with serve(served) as server:
        for at, (url, body) in enumerate(calls):
            reply, response = server.post(url, **body, cache_salt=f"b{at}"), responses[str(at)]
            assert response["status_code"] == reply.status_code == (400 if "top_p" in body else 200)
            assert lasting(response["body"]) == lasting(reply.json())
            assert response["request_id"]


def test_generated_replies_are_the_servers(served, source, target):
    assert_same_as_served(served, GENERATING, source, target)


@pytest.mark.parametrize(("model", "calls"), [(MINILM, EMBEDDING), (MARCO, RANKING)], ids=[1, 2])
def test_an_encoders_replies_are_the_servers(model, calls, source, target):
    with LLM(find_model(model), served_model_name=NAME, threads=1) as llm:
        assert_same_as_served(llm.served, calls, source, target)


def test_another_services_model_is_replaced(served, source, target):
    run(served, write(source, [line("a", model="gpt-4o-mini"), line("b", model=3)]), target)
    assert bodies(target)["a"]["model"] == NAME
    assert errors(target) == [(2, "b", "invalid_request_error")]


def test_model_chooses_an_adapter_and_a_misspelt_one_is_refused(served, adapters, source, target):
    names = ["pirate", NAME, "pirat"]
    write(source, (line(name, model=name, prompt="Ahoy", logprobs=0) for name in names))
    run(served, source, target, lora_modules=adapters)
    found = bodies(target)
    assert {name: body["model"] for name, body in found.items()} == {"pirate": "pirate", NAME: NAME}
    assert found["pirate"]["choices"] != found[NAME]["choices"]
    assert errors(target) == [(3, "pirat", "not_found_error")]


def test_interleaved_prefixes_are_each_computed_once(tiny_model, adapters, source, target):
    """The cache holds two of the six prefixes, so in the file's order it would find none."""
    draw = random.Random(1)
    common = draw.choices(range(1000, 9000), k=64)
    first, second = (common + draw.choices(range(1000, 9000), k=64) for _ in range(2))
    spaces = [{}, {"cache_salt": "acme"}, {"model": "pirate"}]
    groups = [(prefix, space) for prefix in (first, second) for space in spaces]
    calls = [
        {"prompt": [*prefix, 100 + turn], **space} for turn in range(4) for prefix, space in groups
    ]
    write(source, (line(str(at), **call) for at, call in enumerate(calls)))
    options = {"lora_modules": adapters, "max_num_seqs": 1, "max_model_len": 160, "threads": 1}
    with LLM(tiny_model, served_model_name=NAME, **options) as llm:
        block_bytes = (
            llm.served.info.kv_cache_bytes // llm.served.monitor.statistics().load.total_kv_blocks
        )
    with LLM(tiny_model, served_model_name=NAME, kv_cache_size=16 * block_bytes, **options) as llm:
        run(llm.served, source, target, **options)
        with serve(llm.served) as server:
            in_order = [server.reply("/v1/completions", **call, max_tokens=2) for call in calls]

    def cached(replies):
        return sum(each["usage"]["prompt_tokens_details"]["cached_tokens"] for each in replies)

    assert cached(bodies(target).values()) == 6 * 3 * 128 + 3 * 64
    assert cached(in_order[6:]) < 6 * 3 * 128 // 4


def test_a_full_queue_is_waited_for(tiny_model, source, target):
    write(source, (line(str(at), max_tokens=20, ignore_eos=True) for at in range(8)))
    with LLM(tiny_model, served_model_name=NAME, max_num_seqs=3, max_queued_requests=1) as llm:
        run(llm.served, source, target)
    assert len(bodies(target)) == 8


class Failing:
    """An engine that fails the requests with a salt."""

    def __init__(self, engine, failures):
        self._engine, self._failures = engine, iter(failures)

    def generate(self, request):
        if request.cache_salt and (error := next(self._failures, None)):
            raise error
        return self._engine.generate(request)


def test_a_passing_failure_is_never_final(served, source, target, monkeypatch):
    monkeypatch.setattr("saltern.frontends.batch_files.sending._PAUSE_S", 0.01)
    write(source, [line("a"), line("b", cache_salt="x")])

    broken = replace(served, engine=Failing(served.engine, [EngineError("Lost.")] * 3))
    assert run(broken, source, target).to_retry == 1
    assert errors(target) == [(2, "b", "server_error")]

    shaky = replace(
        served, engine=Failing(served.engine, [Overloaded("Full."), EngineError("No.")])
    )
    assert run(shaky, source, target).errors == 0
    assert [each["custom_id"] for each in records(target)] == ["a", "b"]


def test_memory_does_not_grow_with_the_number_of_lines(source, target):
    def peak_bytes(count):
        padding = "x" * 500
        write(
            source, (json.dumps({"custom_id": f"{at}{padding}", "url": 0}) for at in range(count))
        )
        target.unlink(missing_ok=True)
        tracemalloc.start()
        try:
            assert run(None, source, target).errors == run(None, source, target).earlier == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak_bytes(1000) < peak_bytes(50) + 50_000
