"""Length boundaries, the model's own defaults, and the size and depth of a body."""

import dataclasses
import json
import shutil
from http.client import HTTPResponse

import pytest

from saltern import LLM
from saltern.contracts.limits import MAX_BODY_BYTES
from saltern.frontends.http.wire.json_text import MAX_JSON_OBJECTS, MAX_JSON_VALUES
from saltern.text.tokenizer import Tokenizer
from tests.http.serving import CHAT, COMPLETIONS, CONTEXT, HELLO, JSON, refusal, serve, whole


@pytest.mark.parametrize("length", [CONTEXT - 1, CONTEXT, CONTEXT + 1])
@pytest.mark.parametrize("max_tokens", [0, 1, 2, None])
def test_context_edge(server, length, max_tokens):
    response = server.post(COMPLETIONS, prompt=[9] * length, max_tokens=max_tokens, ignore_eos=True)
    room = CONTEXT + 1 - length
    if length <= CONTEXT and (max_tokens or 0) <= room:
        made = response.json()["usage"]["completion_tokens"]
        assert made == (room if max_tokens is None else max_tokens)
    else:
        message = refusal(response, 400, "prompt" if length > CONTEXT else "max_tokens")
        assert str(length) in message
        assert str(CONTEXT) in message


def test_chat_may_fill_the_context(server):
    assert (
        server.reply(CHAT, messages=HELLO, ignore_eos=True)["usage"]["total_tokens"] == CONTEXT + 1
    )


def test_max_completion_tokens_wins(server):
    reply = server.reply(CHAT, messages=HELLO, max_tokens=9, max_completion_tokens=0)
    assert (whole(reply), reply["usage"]["completion_tokens"]) == ([("", "length")], 0)


def test_overflow_is_a_status_even_when_streaming(server):
    text = " word" * 2 * CONTEXT
    refusal(server.post(COMPLETIONS, prompt=["Hi", text], stream=True), 400, "prompt")
    messages = [{"role": "user", "content": text}]
    refusal(server.post(CHAT, messages=messages, stream=True), 400, "messages")


def test_the_models_file_only_fills_omitted_fields(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    defaults = {"max_new_tokens": 8, "top_k": 1, "temperature": 0.9, "do_sample": True}
    (folder / "generation_config.json").write_text(json.dumps(defaults))

    with LLM(folder, max_model_len=CONTEXT, threads=1) as llm, serve(llm.served) as server:

        def ask(**fields):
            reply = server.reply(CHAT, messages=HELLO, n=4, ignore_eos=True, **fields)
            return reply["usage"]["completion_tokens"] // 4, len(set(whole(reply)))

        assert ask() == ask(top_k=None, max_tokens=None) == (8, 1)
        assert ask(max_tokens=40) == (40, 1)
        assert ask(top_k=50, seed=1) == (8, 4)
        assert ask(top_k=50, temperature=0) == (8, 1)


def test_most_prompts_in_one_request(server):
    reply = server.reply(COMPLETIONS, prompt=[[9]] * 2048, max_tokens=0)
    assert len(whole(reply)) == 2048
    message = refusal(server.post(COMPLETIONS, prompt=[[9]] * 2049), 400, "prompt")
    assert "2048" in message
    assert "2049" in message


def test_declared_size_is_refused_unread(server):
    with server.open(CHAT, b"", f"Content-Length: {MAX_BODY_BYTES + 1}") as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_body_size_boundary_in_chunks(server):
    def body(size):
        start = b'{"prompt": "Hi"}'
        yield start
        for offset in range(len(start), size, 1 << 20):
            yield b" " * min(1 << 20, size - offset)

    assert server.http.post("/tokenize", content=body(MAX_BODY_BYTES)).status_code == 200
    response = server.http.post("/tokenize", content=body(MAX_BODY_BYTES + 1))
    assert str(MAX_BODY_BYTES) in refusal(response, 413)


@pytest.mark.parametrize("text", ["Hi", "[" * 500, '\\"' + "{" * 500, "]" * 500 + "\\"])
def test_nesting_boundary_ignores_brackets_in_strings(server, text):
    def post(depth):
        inner = "[" * (depth - 1) + "]" * (depth - 1)
        body = f'{{"prompt": {json.dumps(text)}, "extra": {inner}}}'
        return server.http.post("/tokenize", content=body, headers=JSON)

    assert post(128).status_code == 200
    assert "128 levels deep, got 129" in refusal(post(129))
    assert "128 levels" in refusal(post(200_000))


@pytest.mark.parametrize(
    ("items", "limit"),
    [
        (b"[]," * MAX_JSON_OBJECTS, f"{MAX_JSON_OBJECTS} strings, arrays and objects"),
        (b'"a",' * MAX_JSON_OBJECTS, f"{MAX_JSON_OBJECTS} strings, arrays and objects"),
        (b"0," * MAX_JSON_VALUES, f"{MAX_JSON_VALUES} values"),
        (b"[" * 200, "128 levels"),
    ],
    ids=["arrays", "strings", "numbers", "depth"],
)
def test_json_is_refused_before_the_rest_arrives(server, items, limit):
    start = b'{"prompt": "Hi", "extra": [' + items
    with server.open("/tokenize", start, f"Content-Length: {MAX_BODY_BYTES}") as connection:
        response = HTTPResponse(connection)
        response.begin()
        assert (response.status, limit in response.read().decode()) == (400, True)


def test_most_tokens_to_detokenize(server):
    response = server.post("/detokenize", tokens=[9] * (2**20 + 1))
    assert str(2**20) in refusal(response, 400, "tokens")


def test_the_limit_on_tokenizing_is_not_called_the_context(server):
    message = refusal(server.post("/tokenize", prompt="1" * (2**20 + 1)), 400, "prompt")
    assert message.endswith(f"{2**20 + 1} tokens do not fit the tokenizing limit of {2**20} tokens")


def test_tokenizing_to_an_id_that_the_model_lacks(tiny_served, tiny_model):
    narrow = dataclasses.replace(tiny_served, tokenizer=Tokenizer(tiny_model, vocab_size=300))
    with serve(narrow) as server:
        response = server.post("/tokenize", prompt="Hello", return_token_strs=True)
    assert "0 to 299" in refusal(response, 400, "prompt")
