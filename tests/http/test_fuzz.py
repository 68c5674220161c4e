"""schemathesis over the OpenAPI document finds no server error, on any kind of model.

A generated body is nearly always refused at its first field. So each of its values is also put,
alone, into a body that is served. For a longer run, set FUZZ_EXAMPLES (and FUZZ_SEED).
"""

import copy
import json
import os
import random
import re
from contextlib import ExitStack

import hypothesis
import pytest
import schemathesis
from hypothesis import HealthCheck, Phase

from saltern import LLM
from tests.http.serving import (
    CHAT,
    COMPLETIONS,
    HELLO,
    JSON,
    MESSAGES,
    RESPONSES,
    serve,
    wait_until,
)
from tests.tiny import make_tiny_encoder

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "3"))
SEED = int(os.environ.get("FUZZ_SEED", "0"))

SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, "b"]}}, "required": ["a"]}
FUNCTION = {"name": "f", "description": "F", "parameters": SCHEMA, "strict": True}
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
TOOL_CHAT = {
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
        {"role": "assistant", "content": None, "reasoning_content": "So", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c", "content": "2"},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
    "tool_choice": {"type": "function", "function": {"name": "f"}},
}
ANTHROPIC = {
    "system": [{"type": "text", "text": "Be brief"}],
    "messages": [
        *HELLO,
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {}}],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "2"}]},
    ],
    "tools": [{"name": "f", "input_schema": SCHEMA}],
    "tool_choice": {"type": "any"},
}
ITEMS = [
    {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
    {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "c", "output": "2"},
]
FORMAT = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
SHORT = {"max_tokens": 2}
# Paths that end alike take the same body.
SERVED = {
    CHAT: [SHORT | TOOL_CHAT, SHORT | {"messages": HELLO, "response_format": FORMAT}],
    COMPLETIONS: [
        SHORT | {"prompt": ["Hi"], "echo": True, "logprobs": 1},
        SHORT | {"prompt": [5], "stream": True, "structured_outputs": {"regex": "a+"}},
    ],
    MESSAGES: [SHORT | ANTHROPIC, SHORT | {"messages": HELLO, "stream": True}],
    "/count_tokens": [ANTHROPIC],
    RESPONSES: [
        {"max_output_tokens": 2, "input": ITEMS, "tools": [{"type": "function", **FUNCTION}]},
        {"max_output_tokens": 2, "input": "Hi", "stream": True},
    ],
    "/generate": [SHORT | {"prompt": "Hi", "return_logprob": True}],
    "/tokenize": [{"prompt": "Hi"}, TOOL_CHAT],
    "/detokenize": [{"tokens": [5]}],
    "/v1/encode": [{"input": ["Hi"]}],
    "/get_ppl": [{"input": [5, 6]}],
    "/v1/embeddings": [{"input": ["Hi"]}],
    "/pooling": [{"input": "Hi"}],
    "/score": [{"text_1": "Hi", "text_2": ["Ho"]}],
    "/rerank": [{"query": "Hi", "documents": ["Ho", {"text": "Ha"}]}],
}
JSON_TYPES = dict | list | str | bytes | int | float
ODD_VALUES = [None, True, -1, 2**64, 10**400, 0.5, "", "\ud83e", [], [[]], [None], {}, {"a": {}}]


@pytest.fixture(scope="module")
def servers(tiny_model, tmp_path_factory):
    """Engines of their own, since they will be put to sleep and have their caches emptied."""
    folders = [
        tiny_model,
        make_tiny_encoder(tmp_path_factory.mktemp("embedder"), pooling="mean"),
        make_tiny_encoder(tmp_path_factory.mktemp("cross-encoder"), labels=1),
    ]
    with ExitStack() as stack:
        llms = [stack.enter_context(LLM(f, threads=1)) for f in folders]
        yield [stack.enter_context(serve(llm.served)) for llm in llms]


@pytest.fixture(scope="module")
def document(servers):
    return servers[0].http.get("/openapi.json").json()


def served_bodies(path):
    return next((bodies for end, bodies in SERVED.items() if path.endswith(end)), [])


def generated_cases(operation):
    cases = []

    @hypothesis.seed(SEED)
    @hypothesis.settings(
        max_examples=EXAMPLES,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @hypothesis.given(
        hypothesis.strategies.tuples(*map(operation.as_strategy, schemathesis.GenerationMode))
        if operation.body
        else hypothesis.strategies.tuples(operation.as_strategy())
    )
    def collect(drawn):
        cases.extend(drawn)

    collect()
    return cases


def with_odd_value(body, pick):
    """Reaches inside the objects that the document leaves open, such as a tool's schema."""
    holder = body = copy.deepcopy(body)
    while True:
        key = pick.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        if not (holder[key] and isinstance(holder[key], dict | list)) or pick.random() < 0.2:
            holder[key] = pick.choice(ODD_VALUES)
            return body
        holder = holder[key]


def status_of(server, method, path, body=None, query=None):
    content = body if body is None or isinstance(body, bytes) else json.dumps(body)
    with server.http.stream(method, path, content=content, params=query, headers=JSON) as response:
        endless = path == "/kv_cache_events/stream" and response.status_code == 200
        text = "" if endless else response.read().decode()
    failed = response.status_code >= 500 or re.search("server_error|api_error", text)
    assert not failed, f"{method} {path} {query} {content!a} gave {text}"
    if path == "/sleep":
        assert server.http.post("/wakeup").status_code == 200
    return response.status_code


def check_operation(servers, operation, folder):
    method, pick = operation.method.upper(), random.Random(SEED)
    cases = generated_cases(operation)
    bodies = [case.body if isinstance(case.body, JSON_TYPES) else None for case in cases]
    for case, body in zip(cases, bodies, strict=True):
        if isinstance(body, dict):
            body.pop("model", None)  # any other name is a 404
            if operation.path == "/update_weights":  # keep it to a folder of our own
                body |= {name: str(folder) for name, v in body.items() if isinstance(v, str)}
        for server in servers:
            status_of(server, method, case.formatted_path, body, case.query)

    fields = [field for body in bodies if isinstance(body, dict) for field in body.items()]
    for good in served_bodies(operation.path):
        able = [s for s in servers if status_of(s, method, operation.path, good) == 200]
        assert able, f"{operation.path} does not serve {good}"
        changed = [good | {name: value} for name, value in fields]
        for body in changed + [with_odd_value(good, pick) for _ in range(4 * EXAMPLES)]:
            status_of(pick.choice(able), method, operation.path, body)


def test_no_request_gives_a_server_error(servers, document, tmp_path):
    operations = [
        found.ok() for found in schemathesis.openapi.from_dict(document).get_all_operations()
    ]
    assert len(operations) == sum(map(len, document["paths"].values()))
    for operation in operations:
        check_operation(servers, operation, tmp_path)
    for server in servers:
        wait_until(server.is_idle)
        assert server.http.get("/health_generate").status_code == 200


def test_the_document_is_valid_and_describes_every_body(document):
    schemathesis.openapi.from_dict(document).validate()
    bodiless = {
        path
        for path, operations in document["paths"].items()
        if "post" in operations and "requestBody" not in operations["post"]
    }
    assert bodiless == {"/kv_cache_events", "/reset_prefix_cache", "/terminate"}
