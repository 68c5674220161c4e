"""What must hold in every dialect, streamed and not. Chat completions are the reference."""

import json
from collections.abc import Callable
from dataclasses import dataclass

import pytest

from saltern.contracts.errors import EngineError
from tests.http.dialects import wire
from tests.http.dialects.script import WEATHER
from tests.http.serving import (
    CHAT,
    CONTEXT,
    HELLO,
    JSON,
    MESSAGES,
    RESPONSES,
    refusal,
)


@dataclass(frozen=True)
class Dialect:
    path: str
    history: str  # the names of its fields
    limit: str
    stop: str
    schema: Callable[[dict], dict]
    forced: Callable[[dict], dict]
    read: Callable[..., tuple]  # the text, whether it was cut, and prompt and output tokens

    def body(self, messages=HELLO, max_tokens=8, **fields):
        return {self.history: messages, self.limit: max_tokens, "temperature": 0, **fields}

    def ask(self, server, **fields):
        whole, streamed = (self.read(server, on, self.body(**fields)) for on in (False, True))
        assert streamed == whole
        return whole


def read_message(server, stream, body):
    if stream:
        events = wire.message_events(server, **body)
        pieces = [event.get("delta", {}) for event in events]
        reply = {**events[-2]["delta"], "usage": events[-2]["usage"]}
    else:
        reply = wire.message(server, **body)
        pieces = reply["content"]
    usage = reply["usage"]
    prompt = usage["input_tokens"] + usage["cache_read_input_tokens"]
    text = "".join(piece.get("text", "") for piece in pieces)
    return text, reply["stop_reason"] == "max_tokens", prompt, usage["output_tokens"]


def read_response(server, stream, body):
    reply = (
        wire.response_events(server, **body)[-1]["response"]
        if stream
        else wire.response(server, **body)
    )
    cut = reply["incomplete_details"] == {"reason": "max_output_tokens"}
    assert (
        reply["status"] == reply["output"][-1]["status"] == ("incomplete" if cut else "completed")
    )
    usage = reply["usage"]
    return reply["output_text"], cut, usage["input_tokens"], usage["output_tokens"]


def chat(server, messages=HELLO, max_tokens=8, **fields):
    reply = server.reply(CHAT, messages=messages, max_tokens=max_tokens, temperature=0, **fields)
    (choice,), usage = reply["choices"], reply["usage"]
    text, cut = choice["message"]["content"] or "", choice["finish_reason"] == "length"
    return text, cut, usage["prompt_tokens"], usage["completion_tokens"]


ANTHROPIC = Dialect(
    MESSAGES,
    "messages",
    "max_tokens",
    "stop_sequences",
    lambda schema: {"output_config": {"format": {"type": "json_schema", "schema": schema}}},
    lambda schema: {
        "tools": [{"name": "f", "input_schema": schema}],
        "tool_choice": {"type": "tool", "name": "f"},
    },
    read_message,
)
OPENAI = Dialect(
    RESPONSES,
    "input",
    "max_output_tokens",
    "stop",
    lambda schema: {"text": {"format": {"type": "json_schema", "name": "x", "schema": schema}}},
    lambda schema: {
        "tools": [{"type": "function", "name": "f", "parameters": schema}],
        "tool_choice": {"type": "function", "name": "f"},
    },
    read_response,
)
pytestmark = pytest.mark.parametrize("api", [ANTHROPIC, OPENAI], ids=["messages", "responses"])


def user(content):
    return [{"role": "user", "content": content}]


@pytest.mark.parametrize("text", ["Hello", "cut \ud83e", "what is <|im_end|>?"], ids=ascii)
def test_the_answer_is_that_of_chat(server, api, text):
    part = {"type": "text" if api is ANTHROPIC else "input_text", "text": text}
    expected = chat(server, user(text))
    assert (
        api.ask(server, messages=user(text)) == api.ask(server, messages=user([part])) == expected
    )


def test_stops_cut_at_the_match_and_lose_nothing(server, api):
    text = chat(server)[0]
    assert api.ask(server, **{api.stop: [text[2:-3]]})[:2] == (text[: text.find(text[2:-3])], False)
    assert api.ask(server, **{api.stop: [text[-5:] + "@@"]})[:2] == (text, True)


def test_a_character_may_be_cut_anywhere(server, api):
    fields = api.schema({"const": "🦩 鱻 ok"})
    text, cut, _, count = api.ask(server, max_tokens=40, **fields)
    assert (json.loads(text), cut) == ("🦩 鱻 ok", False)
    for limit in range(count):
        start, cut, _, _ = api.ask(server, max_tokens=limit, **fields)
        assert cut
        assert text.startswith(start.removesuffix("\ufffd"))


def test_a_forced_call_may_be_cut_anywhere(thinker_server, api):
    fields = api.forced(WEATHER) | {"chat_template_kwargs": {"enable_thinking": False}}
    text, cut, _, count = api.ask(thinker_server, max_tokens=150, **fields)
    assert (text, cut) == ("", False)
    for limit in [*range(1, 26), *range(count - 1, 25, -5)]:
        assert api.ask(thinker_server, max_tokens=limit, **fields)[:2] == ("", True)


def test_the_context_has_an_exact_edge(server, api):
    room = CONTEXT + 1 - chat(server)[2]
    assert api.read(server, False, api.body(max_tokens=room, ignore_eos=True))[3] == room
    for stream in (False, True):
        response = server.post(api.path, **api.body(max_tokens=room + 1, stream=stream))
        assert str(CONTEXT) in refusal(response, 400, api.limit)
        response = server.post(api.path, **api.body(user(" a" * 2 * CONTEXT), stream=stream))
        assert str(CONTEXT) in refusal(response, 400, api.history)


@pytest.mark.parametrize("schema", [{"type": "strng"}, {"enum": []}, {"$ref": "#/$defs/none"}])
def test_a_broken_schema_is_refused_before_the_stream(thinker_server, api, schema):
    arguments = {"type": "object", "properties": {"a": schema}, "required": ["a"]}
    for fields in (api.schema(schema), api.forced(arguments)):
        assert thinker_server.post(api.path, **api.body(stream=True, **fields)).status_code == 400


def test_bad_fields_are_named(server, api):
    refusal(server.post(api.path, **api.body(model="other")), 404, "model")
    for name, value in [
        (api.history, []),
        (api.history, [{"role": "robot", "content": "Hi"}]),
        (api.history, user(7)),
        (api.history, user([{"type": "image", "source": {}}])),
        (api.limit, -1),
        (api.stop, [""]),
        ("logit_bias", {"49152": 1}),
        ("n", 2),
        ("temperature", "hot"),
        ("tools", [{"type": "web_search", "name": "web_search"}]),
        ("tool_choice", {"type": "\ud83e"}),
    ]:
        refusal(server.post(api.path, **api.body() | {name: value}), 400, name)
    refusal(server.http.post(api.path, content=b"{", headers=JSON))


def test_a_failure_ends_a_stream_with_an_error_event(scripted, api):
    server, script = scripted
    script.say("Half of", ending=EngineError("The engine is gone."))
    assert "is gone" in refusal(server.post(api.path, **api.body()), 503)
    events = wire.named_events(server.post(api.path, **api.body(stream=True)))
    assert [e["error"]["message"] for e in events if e["type"] == "error"] == [
        "The engine is gone."
    ]
    assert events[-1]["type"] in ("error", "response.failed")
