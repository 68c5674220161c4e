"""Every request is served, or refused with a 4xx that names the field."""

import json
import math
import random

import pytest

from tests.http.serving import (
    CHAT,
    COMPLETIONS,
    HELLO,
    JSON,
    parse_events,
    refusal,
    streamed,
    strict_json,
    whole,
)

VOCAB_SIZE = 49152
TOOLS = [{"type": "function", "function": {"name": "f"}}]
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
GOOD = {
    CHAT: {"messages": HELLO, "max_tokens": 2},
    COMPLETIONS: {"prompt": "Hi", "max_tokens": 2},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [9]},
}
BAD_IN_BOTH = {
    "n": [0, 100_000, "2", True, 1.5, 10**400],
    "best_of": [0, 129],
    "max_tokens": [-1, 10**20, [1]],
    "max_completion_tokens": [-1, 10**6],
    "min_tokens": [-1, 3],
    "temperature": [-1, "hot", math.nan, math.inf, 10**400],
    "top_p": [1.5, -math.inf],
    "top_k": [-2, 0.5],
    "min_p": [2],
    "seed": [2**70, "7"],
    "presence_penalty": [3],
    "frequency_penalty": [-3],
    "repetition_penalty": [0],
    "logit_bias": [
        {str(VOCAB_SIZE): 1},
        {"-3": 1},
        {"cat": 1},
        {"²": 1},
        {"9" * 5000: 1},
        {"5": math.nan},
        {"5": 1000},
        [1],
    ],
    "stop": [5, [5], ["x"] * 65, "x" * 1025],
    "stop_token_ids": [[VOCAB_SIZE], [-3], ["1"]],
    "prompt_logprobs": [-1, 21],
    "cache_salt": ["", "s" * 1025, 5],
    "stream": ["yes"],
    "stream_options": [[], {"include_usage": 1}],
    "model": [5],
    "response_format": [{"type": "yaml"}, {"type": "json_schema", "json_schema": {}}],
    "structured_outputs": [{"json": {"type": "strng"}}],
    "guided_json": [{"enum": []}],
    "guided_regex": ["a("],
    "priority": [2**63, -(2**63) - 1, 1.5, "1", True],
    "allowed_token_ids": [[], [VOCAB_SIZE], [-3]],
    "bad_words": [["cat"]],
    "use_beam_search": [True],
    "truncate_prompt_tokens": [0, -2, 10**6, 10**400],
    "truncation_side": ["middle"],
    "min_new_tokens": [-1, 3],
    "repetition_ngram_size": [-1, 1025],
    "repetition_ngram_threshold": [-1, 1025],
    "request_id": [5, "r" * 129, "\ud83e"],
    "session_id": [2**63, 1.5, True],
    "return_routed_experts": [True],
}
BAD = {
    CHAT: BAD_IN_BOTH
    | {
        "messages": [
            None,
            [],
            "",
            ["Hi"],
            [{"content": "Hi"}],
            [{"role": "user", "content": 5}],
            [{"role": "user", "content": [IMAGE]}],
        ],
        "logprobs": [2],
        "top_logprobs": [1, 21],
        "tools": [[{"type": "function"}]],
        "tool_choice": ["required", TOOLS[0], 5],
        "functions": [[{"name": "f"}]],
        "audio": [{"voice": "alloy"}],
        "modalities": [["text", "audio"]],
        "reasoning_effort": ["high"],
        "chat_template": ["{{ 1 }}"],
        "chat_template_kwargs": [[]],
        "continue_final_message": [True],
        "echo": [True],
    },
    COMPLETIONS: BAD_IN_BOTH
    | {
        "prompt": [None, "", [], [[]], ["hi", ""], [VOCAB_SIZE], [[5], [-3]], [1, "a"], [True], {}],
        "logprobs": [True, -1, 21],
        "suffix": ["end"],
    },
    "/tokenize": {"prompt": [None, [1]], "messages": [HELLO[0]]},
    "/detokenize": {"tokens": [None, [VOCAB_SIZE], [-3], [2**64], "9"]},
}


@pytest.mark.parametrize(("path", "field"), [(path, field) for path in BAD for field in BAD[path]])
def test_bad_field_is_named(server, path, field):
    for value in BAD[path][field]:
        response = server.post(path, **GOOD[path] | {field: value})
        assert field in refusal(response, 400, field)


@pytest.mark.parametrize("fields", [{"n": 3, "best_of": 2}, {"best_of": 2, "stream": True}])
def test_best_of_conflicts(server, fields):
    refusal(server.post(COMPLETIONS, prompt="Hi", **fields), 400, "best_of")


@pytest.mark.parametrize("stream", [False, True])
def test_min_tokens_when_every_token_stops(server, stream):
    ask = {"prompt": "Hi", "stop_token_ids": list(range(VOCAB_SIZE))}
    refusal(server.post(COMPLETIONS, **ask, min_tokens=1, stream=stream), 400, "stop_token_ids")
    assert whole(server.reply(COMPLETIONS, **ask)) == [("", "stop")]


def test_spaces_between_special_tokens_leave_the_text_as_it_was_written(server):
    field = "spaces_between_special_tokens"
    ask = GOOD[COMPLETIONS] | {"logit_bias": {"1": 100}, "skip_special_tokens": False}

    shown = server.reply(COMPLETIONS, **ask | {field: False})
    assert whole(server.reply(COMPLETIONS, **ask | {field: True})) == whole(shown)
    skipped = server.reply(COMPLETIONS, **ask | {field: True, "skip_special_tokens": True})
    assert whole(shown) + whole(skipped) == [("<|im_start|>" * 2, "length"), ("", "length")]


@pytest.mark.parametrize("path", GOOD)
def test_unknown_model(server, path):
    refusal(server.post(path, **GOOD[path], model="x" * 100_000), 404, "model")


def test_neutral_null_and_unknown_fields_change_nothing(server):
    ask = GOOD[CHAT] | {"seed": 1}
    harmless = dict.fromkeys(BAD[CHAT]) | {
        "response_format": {"type": "text"},
        "tools": TOOLS,
        "tool_choice": "none",
        "modalities": ["text"],
        "use_beam_search": False,
        "stream_options": {"include_usage": None},
        "user": "me",
        "metadata": {"a": "b"},
        "store": True,
        "never_heard_of": [1],
        "\ud83e": 1,
    }
    assert whole(server.reply(CHAT, **harmless | ask)) == whole(server.reply(CHAT, **ask))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "Hi"', "not valid JSON"),
        (b'{"prompt": "\xff"}', "UTF-8"),
        (b'{"prompt": "\xed\xa0\xbe"}', "UTF-8"),
        (b"[]", "JSON object"),
        (b"]" * 300 + b"[" * 300, "not valid JSON"),
        (b'"' + b"[" * 300, "not valid JSON"),
    ],
)
def test_body_that_is_not_a_json_object(server, body, cause):
    assert cause in refusal(server.http.post(COMPLETIONS, content=body, headers=JSON))


def test_huge_values_give_one_short_error(server):
    body = b'{"prompt": "Hi", "seed": ' + b"9" * 1_000_000 + b"}"
    refusal(server.http.post(COMPLETIONS, content=body), 400, "seed")
    many = [None] * 500_000
    for field in ("prompt", "stop", "stop_token_ids"):
        refusal(server.post(COMPLETIONS, **{"prompt": "Hi", field: many}), 400, field)
    refusal(server.post(CHAT, messages=many), 400, "messages")
    bias = dict.fromkeys(map(str, range(100_000)))
    refusal(server.post(CHAT, messages=HELLO, logit_bias=bias), 400, "logit_bias")


def test_bad_requests_leave_a_running_stream_alone(server):
    ask = {"prompt": "Hi", "seed": 1, "max_tokens": 200, "ignore_eos": True}
    with server.http.stream("POST", COMPLETIONS, json=ask | {"stream": True}) as response:
        for field in ("prompt", "logit_bias", "stop_token_ids", "n"):
            for value in BAD[COMPLETIONS][field]:
                refusal(server.post(COMPLETIONS, **ask | {field: value}), 400, field)
        chunks = parse_events(response.read())
    assert streamed(chunks) == whole(server.reply(COMPLETIONS, **ask))


ATOMS = [
    *(None, True, False, 0, 1, 2, -1, 20, 2**31, 2**63, 2**64, -(2**63), 10**30),
    *(0.5, -0.0, 1e-320, 1e308, math.nan, math.inf),
    *("", "a", "5", "\x00", "\ud83e", "🦩", "<|im_end|>", "{{ 1 }}", "user", "assistant", "text"),
]
KEYS = ["role", "content", "type", "text", "tool_calls", "function", "include_usage", "5", "\udfff"]


def any_value(rng: random.Random, depth: int = 0) -> object:
    kind = rng.random() + depth / 5
    if kind < 0.2:
        return [any_value(rng, depth + 1) for _ in range(rng.randrange(3))]
    if kind < 0.4:
        return {rng.choice(KEYS): any_value(rng, depth + 1) for _ in range(rng.randrange(3))}
    return rng.choice(ATOMS)


@pytest.mark.parametrize("path", GOOD)
def test_fuzzed_bodies_never_give_500(server, path):
    rng = random.Random(path)
    operation = server.http.get("/openapi.json").json()["paths"][path]["post"]
    fields = list(operation["requestBody"]["content"]["application/json"]["schema"]["properties"])
    statuses = set()
    for _ in range(250):
        body = GOOD[path] | {rng.choice(fields): any_value(rng) for _ in range(rng.randrange(3))}
        if path == CHAT and rng.random() < 0.3:
            body["messages"] = [HELLO[0] | {rng.choice(KEYS): any_value(rng)}]
        data = bytearray(json.dumps(body).encode())
        if rng.random() < 0.1:
            data[rng.randrange(len(data))] = rng.randrange(256)
        response = server.http.post(path, content=bytes(data), headers=JSON)
        assert response.status_code in (200, 400, 404), data
        if response.headers["content-type"] == "application/json":
            assert ("error" in strict_json(response.content)) == response.is_error
        else:
            assert streamed(parse_events(response.content))
        statuses.add(response.status_code)
    assert statuses >= {200, 400}
