"""Aggregated workers behind Dynamo's own frontend."""

import json
import shutil
import signal
from itertools import chain

import msgspec
import pytest
import zmq

from saltern import SamplingParams
from tests.dynamo.cluster import (
    MANUALS_MODEL,
    bits,
    bits_of,
    cached,
    commands,
    prompt,
    served_by,
    texts,
)
from tests.fleet.nodes import NAME

HELLO = [{"role": "user", "content": "Hello"}]
SEEDED = {"n": 2, "temperature": 0.7, "top_p": 0.9, "seed": 3, "max_tokens": 12}
LONG = {"max_tokens": 400, "ignore_eos": True}
END_OF_TURN = 2


@pytest.fixture(scope="module")
def cluster(new_cluster):
    with new_cluster() as cluster:
        yield cluster


@pytest.fixture(scope="module")
def started(cluster):
    frontend = cluster.frontend()
    checks = {"DYN_HEALTH_CHECK_ENABLED": "true", "DYN_CANARY_WAIT_TIME": "1"}
    one, two = commands("saltern", "dynamo", MANUALS_MODEL)
    workers = [cluster.worker(*one, "--kv-cache-size", "512KiB"), cluster.worker(*two, **checks)]
    frontend.wait_until_it_uses(*workers)
    return frontend, workers


@pytest.fixture
def frontend(started):
    return started[0]


@pytest.fixture
def workers(started):
    return started[1]


def test_the_manuals_request(frontend, workers):
    ((url, *_, body),) = commands("curl")
    body = json.loads(body.replace(MANUALS_MODEL, NAME))
    reply = frontend.http.post(url.removeprefix("http://127.0.0.1:8000"), json=body).json()
    assert [bool(choice["finish_reason"]) for choice in reply["choices"]] == [True, True]
    assert served_by(reply) in [worker.id for worker in workers]


def test_a_chat_has_two_finished_choices(frontend, llm):
    (expected,) = llm.chat(HELLO, SamplingParams(**SEEDED))
    reply = frontend.client.chat.completions.create(model=NAME, messages=HELLO, **SEEDED)
    assert [(c.index, c.message.content, c.finish_reason) for c in reply.choices] == [
        (c.index, c.text, "length") for c in expected.outputs
    ]
    assert expected.outputs[0].text != expected.outputs[1].text
    assert reply.usage.prompt_tokens == len(expected.prompt_token_ids)
    assert reply.usage.completion_tokens == 24


def test_a_streamed_chat_has_two_finished_choices(frontend, llm):
    (expected,) = llm.chat(HELLO, SamplingParams(**SEEDED))
    *chunks, last = frontend.client.chat.completions.create(
        model=NAME, messages=HELLO, stream=True, stream_options={"include_usage": True}, **SEEDED
    )
    for output in expected.outputs:
        parts = [c for chunk in chunks for c in chunk.choices if c.index == output.index]
        assert "".join(part.delta.content or "" for part in parts) == output.text
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]
    assert last.usage.completion_tokens == 24


def test_logprobs_have_the_bits_of_a_local_engine(frontend, llm):
    fields = SEEDED | {"top_k": 50, "min_p": 0.01, "repetition_penalty": 1.1}
    (expected,) = llm.chat(HELLO, SamplingParams(logprobs=2, **fields))
    reply = frontend.ask("Hello", logprobs=True, top_logprobs=2, **fields)
    assert bits(reply) == bits_of(expected)
    best = sorted(expected.outputs[1].logprobs[0].values(), key=lambda each: each.rank)
    top = reply["choices"][1]["logprobs"]["content"][0]["top_logprobs"]
    assert [each["token"] for each in top[:2]] == [each.decoded_token for each in best[:2]]


def test_prompt_logprobs(frontend, llm):
    (expected,) = llm.generate([[5, 6]], SamplingParams(prompt_logprobs=1, max_tokens=1))
    reply = frontend.ask([5, 6], prompt_logprobs=1, nvext={"extra_fields": ["prompt_logprobs"]})
    first, second = reply["nvext"]["prompt_logprobs"]
    assert first is None
    assert second["6"]["logprob"] == expected.prompt_logprobs[1][6].logprob


@pytest.mark.parametrize("best_of", [2, 5])
def test_best_of(frontend, llm, best_of):
    (expected,) = llm.generate([[5, 6]], SamplingParams(best_of=best_of, **SEEDED))
    reply = frontend.ask([5, 6], best_of=best_of, **SEEDED)
    assert texts(reply) == [choice.text for choice in expected.outputs]


@pytest.mark.parametrize(
    "ending", [{"allowed_token_ids": [100, 101, END_OF_TURN]}, {"allowed_token_ids": [100, 101]}]
)
def test_choices_end_at_different_times(frontend, llm, ending):
    fields = {"n": 6, "temperature": 2, "seed": 1, "max_tokens": 9, "stop": ["utu"]} | ending
    (expected,) = llm.generate([[5, 6]], SamplingParams(**fields))
    assert len({len(choice.token_ids) for choice in expected.outputs}) > 1
    reply = frontend.ask([5, 6], **fields)
    assert [(c["text"], c["finish_reason"]) for c in reply["choices"]] == [
        (c.text, c.finish_reason) for c in expected.outputs
    ]
    assert reply["usage"]["completion_tokens"] == expected.completion_tokens


def test_guided_decoding(frontend):
    def message(**fields):
        return frontend.ask("Hello", max_tokens=200, **fields)["choices"][0]["message"]

    schema = {"properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
    schema["type"] = "object"
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    assert json.loads(message(response_format=form)["content"]) == {"a": 1}
    assert message(guided_choice=["yes", "no"])["content"] in ("yes", "no")
    assert message(guided_regex="a{3}b")["content"] == "aaab"
    assert message(guided_grammar='root ::= "x" "y"')["content"] == "xy"
    tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
    choice = {"type": "function", "function": {"name": "f"}}
    (call,) = message(tools=[tool], tool_choice=choice)["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"a": 1}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"max_tokens": 1000}, "maximum context length is 512"),
        ({"guided_regex": "("}, "unclosed group"),
        ({"cache_salt": "x" * 1025}, "cache_salt must have 1 to 1024 characters"),
        ({"bad_words_token_ids": [[9]]}, "bad_words_token_ids"),
        ({"nvext": {"max_thinking_tokens": 3}}, "max_thinking_tokens"),
    ],
)
def test_a_refusal_is_a_400_with_its_cause(frontend, fields, words):
    response = frontend.post("Hello", **fields)
    assert (response.status_code, words in response.json()["message"]) == (400, True)


def test_an_image_is_refused_and_never_dropped(frontend):
    part = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    messages = [{"role": "user", "content": [{"type": "text", "text": "What is it?"}, part]}]
    response = frontend.http.post(
        "/v1/chat/completions", json={"model": NAME, "messages": messages}
    )
    assert response.status_code == 400, response.text


def test_a_prefix_goes_to_the_worker_that_holds_it_under_its_salt(frontend, workers):
    """Both workers hold the same tokens, so only the salt tells the router where to go."""
    tokens = prompt(1000)
    holders = {None: workers[0], "a": workers[1], "b": workers[0], "é": workers[1]}
    for salt, worker in holders.items():
        assert cached(frontend.ask(tokens, to=worker, cache_salt=salt, max_tokens=1)) == 0
        frontend.teach(tokens, worker, cache_salt=salt)
    for turn in range(4):
        for salt, worker in holders.items():
            reply = frontend.ask([*tokens, turn], cache_salt=salt, max_tokens=1)
            assert (served_by(reply), cached(reply)) == (worker.id, 192)


def test_the_router_hears_of_evictions(frontend, workers):
    small, tokens = workers[0], prompt(2000)
    frontend.teach(tokens, small)
    for start in range(3000, 3005):
        frontend.teach(prompt(start, 500), small)
    assert frontend.overlap(tokens, small) == 0


def test_load_is_published(cluster, frontend, workers):
    with zmq.Context() as context, context.socket(zmq.SUB) as events:
        events.subscribe("namespace.dynamo.component.backend.endpoint.generate.kv_metrics")
        events.connect(cluster.events_url)

        used = []

        def rose_and_fell():
            if not any(used):
                frontend.ask(prompt(4000, 64), to=workers[0], **LONG)
            while events.poll(0):
                envelope = msgspec.msgpack.decode(events.recv_multipart()[-1][5:])
                report = msgspec.msgpack.decode(envelope["payload"])
                if report["worker_id"] == workers[0].id and report["kv_used_blocks"] is not None:
                    used.append(report["kv_used_blocks"])
            return any(used) and used[-1] == 0

        frontend.wait_for(rose_and_fell)
    assert 4 <= max(used) <= 29


def test_leaving_cancels_the_work(frontend, workers):
    worker = workers[1]
    chunks = frontend.stream([7], to=worker, n=128, temperature=1, **LONG)
    next(chunks)
    chunks.close()
    worker.wait_for(worker.is_idle)
    assert worker.metric("saltern_request_success_total", finished_reason="abort") == 1


def test_health_checks_run_a_token(workers):
    worker = workers[1]
    before = worker.metric("saltern_generation_tokens_total")
    worker.wait_for(lambda: worker.metric("saltern_generation_tokens_total") > before)
    worker.wait_for(lambda: worker.http.get("/health").is_success)


def test_a_guided_answer_follows_reasoning_within_its_budget(
    cluster, frontend, tiny_model, tmp_path
):
    folder = shutil.copytree(tiny_model, tmp_path / "thinker")
    text = (folder / "tokenizer.json").read_text()
    tokenizer = json.loads(text.replace("<filename>", "<think>").replace("<gh_stars>", "</think>"))
    for token in tokenizer["added_tokens"]:
        token["special"] = "think>" not in token["content"]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    template = "{{ messages[0].content }}<|im_start|><think>{# </think> #}"
    flags = ("--served-model-name", "thinker", "--namespace", "other", "--chat-template", template)
    worker = cluster.worker(*flags, model=folder)
    worker.wait_for(lambda: frontend.post("Hello", model="thinker").is_success)
    fields = {"max_tokens": 99, "guided_choice": ["yes"], "nvext": {"max_thinking_tokens": 3}}
    message = frontend.ask("Hello", model="thinker", **fields)["choices"][0]["message"]
    assert message["reasoning_content"]
    assert message["content"].strip() == "yes"
    worker.kill()


def caught_in_mid_stream(frontend, workers, tokens, **fields):
    """A stream that has begun, and its worker, whose engine is frozen before the end."""
    while True:
        chunks = frontend.stream(tokens, **LONG, **fields)
        first = next(chunks)
        (worker,) = (each for each in workers if each.id == served_by(first))
        worker.signal_engine(signal.SIGSTOP)
        if not worker.is_idle():
            return chain([first], chunks), worker
        worker.signal_engine(signal.SIGCONT)
        chunks.close()


def joined(chunks, n=1) -> list[str]:
    parts = [choice for chunk in chunks for choice in chunk["choices"]]
    assert [part.get("finish_reason") for part in parts].count("length") == n
    return ["".join(part["text"] for part in parts if part["index"] == i) for i in range(n)]


def test_a_worker_restarts_its_engine_unnoticed(frontend, workers):
    tokens, held = prompt(5000, 40), prompt(5100)
    expected = texts(frontend.ask(tokens, **SEEDED | LONG))
    for worker in workers:
        frontend.teach(held, worker)
    fields = {name: value for name, value in SEEDED.items() if name != "max_tokens"}
    chunks, worker = caught_in_mid_stream(frontend, workers, tokens, **fields)
    worker.signal_engine(signal.SIGKILL)
    assert joined(chunks, n=2) == expected
    frontend.teach(prompt(5400), worker)
    assert frontend.overlap(held, worker) == 0


def test_killing_a_worker_loses_no_request(frontend, workers):
    tokens = prompt(6000, 100)
    expected = texts(frontend.ask(tokens, **LONG))
    chunks, worker = caught_in_mid_stream(frontend, workers, tokens)
    worker.kill()
    workers.remove(worker)
    assert joined(chunks) == expected
    for _ in range(10):
        reply = frontend.ask(tokens)
        assert expected[0].startswith(texts(reply)[0])


def test_killing_an_idle_worker_loses_no_later_request(cluster, frontend):
    """Dynamo never moves a request with n above 1. It answers 503, and OpenAI's client retries."""
    late = {2: cluster.worker(), 1: cluster.worker()}
    frontend.wait_until_it_uses(*late.values())
    for n, worker in late.items():
        text = f"{n} " + "salt and sea " * 70
        frontend.teach(text, worker)
        assert served_by(frontend.ask(text)) == worker.id
        worker.kill()
        client = frontend.client.with_options(max_retries=0 if n == 1 else 2)
        messages = [{"role": "user", "content": text}]
        for _ in range(5):
            reply = client.chat.completions.create(
                model=NAME, messages=messages, **SEEDED | {"n": n}
            )
            assert [choice.finish_reason for choice in reply.choices] == ["length"] * n


def test_a_stopping_worker_finishes_its_requests(frontend, workers):
    last = workers[0]
    chunks, _ = caught_in_mid_stream(frontend, workers, [8], to=last, n=2, temperature=1)
    last.process.terminate()
    last.wait_for(lambda: "Stopping." in last.log)
    last.signal_engine(signal.SIGCONT)
    assert all(joined(chunks, n=2))
    assert last.process.wait(60) == 0
