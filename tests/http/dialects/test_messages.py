"""Anthropic's Messages API, through its own client and on the wire."""

import dataclasses

import anthropic
import pydantic
import pytest
from anthropic.types import ModelInfo

from saltern.contracts.errors import Overloaded
from saltern.frontends.http.gate import Gate
from tests.http.dialects import wire
from tests.http.dialects.script import WEATHER, call
from tests.http.serving import CHAT, CONTEXT, HELLO, MESSAGES, NAME, refusal, run_app, serve

COUNT = f"{MESSAGES}/count_tokens"
ASK = {"model": NAME, "max_tokens": 100, "messages": HELLO}
TOOLS = [{"name": "weather", "description": "The weather now.", "input_schema": WEATHER}]
USE = {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {"city": "Oslo"}}


def text(words):
    return {"type": "text", "text": words}


def use(**arguments):
    return {"type": "tool_use", "name": "weather", "input": arguments}


def both_ways(server, **fields):
    """The reply, which the client must also make of its stream."""
    body = ASK | fields
    whole = wire.message(server, **body)
    wire.message_events(server, **body)
    extra = {name: body.pop(name) for name in body.keys() - ASK.keys()}
    with wire.anthropic_client(server) as client:
        created = client.messages.create(**body, extra_body=extra).to_dict()
        with client.messages.stream(**body, extra_body=extra) as stream:
            gathered = stream.get_final_message().to_dict(exclude_none=True)
    for other in (created, gathered):
        assert wire.without_ids(other["content"]) == wire.without_ids(whole["content"])
        assert other["stop_reason"] == whole["stop_reason"]
        assert other.get("stop_sequence") == whole["stop_sequence"]
        assert other["usage"]["output_tokens"] == whole["usage"]["output_tokens"]
    return whole


@pytest.mark.parametrize(
    ("said", "ending", "content", "reason"),
    [
        ("", "stop", [text("")], "end_turn"),
        ("Hi", "abort", [text("Hi")], "stop_sequence"),
        (
            "Looking.\n" + call('{"city": "Oslo"}') + "\n" + call("{}"),
            "stop",
            [text("Looking."), use(city="Oslo"), use()],
            "tool_use",
        ),
        (call('{"city": Oslo}'), "stop", [use(INVALID_JSON='{"city": Oslo}')], "tool_use"),
        (call('{"a": 1, "city": "Oslo"}')[:-18], "length", [use(a=1)], "max_tokens"),
        (
            "<think>Hm.</think>\n\nYes.",
            "stop",
            [{"type": "thinking", "thinking": "Hm.", "signature": "saltern"}, text("Yes.")],
            "end_turn",
        ),
    ],
)
def test_blocks(scripted, said, ending, content, reason):
    server, script = scripted
    script.say(said, ending=ending)
    reply = both_ways(server, tools=TOOLS)
    assert (wire.without_ids(reply["content"]), reply["stop_reason"]) == (content, reason)
    assert bool(reply["usage"]["output_tokens_details"]["thinking_tokens"]) == ("<think>" in said)


def test_the_client_gathers_a_call_that_is_cut_anywhere(scripted):
    server, script = scripted
    said = call('{"city": "Oslo", "days": [1, true]}')
    body = ASK | {"tools": TOOLS, "tool_choice": {"type": "any"}}
    with wire.anthropic_client(server) as client:
        for end in range(said.index("arguments"), len(said)):
            script.say(said[:end], ending="length")
            with client.messages.stream(**body) as stream:
                gathered = stream.get_final_message().to_dict(exclude_none=True)
            whole = wire.message(server, **body)
            assert wire.without_ids(gathered["content"]) == wire.without_ids(whole["content"])


def test_thinking_settings(scripted):
    server, script = scripted
    script.say("<think>Hm.</think>Yes.")
    hidden = both_ways(server, thinking={"type": "adaptive", "display": "omitted"})
    assert [block.get("thinking") for block in hidden["content"]] == ["", None]
    wire.message(server, **ASK, thinking={"type": "enabled", "budget_tokens": 99})
    assert script.prompt.endswith("assistant\n") and script.grammar is None
    wire.message(server, **ASK, thinking={"type": "enabled", "budget_tokens": 50})
    assert "max_tokens=50" in script.grammar.lark
    wire.message(server, **ASK, thinking={"type": "disabled"}, output_config={"effort": "high"})
    assert script.prompt.endswith("<think></think>")


def test_pings_follow_message_start(scripted):
    server, script = scripted
    script.say("Hi", pause_s=0.25)
    response = server.post(MESSAGES, **ASK, stream=True)
    kinds = [event["type"] for event in wire.named_events(response)]
    assert response.content.startswith(b": keep-alive")
    assert kinds[0] == "message_start"
    assert "ping" in kinds


def test_a_history_gives_the_prompt_of_chat_and_is_counted(scripted):
    server, script = scripted
    script.say("Hi")
    thinking = {"type": "thinking", "thinking": "Hm.", "signature": "x"}
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": [text("rain \ud83e")]}
    note = {"type": "document", "title": "Note", "source": {"type": "text", "data": "Go."}}
    body = {
        "system": [text("x-anthropic-billing-header: cch=1;"), text("Be brief."), text("Be kind.")],
        "tools": TOOLS,
        "messages": [
            {"role": "user", "content": "Oslo?"},
            {"role": "user", "content": [note]},
            {"role": "assistant", "content": [thinking, {"type": "redacted_thinking"}, USE]},
            {"role": "user", "content": [result | {"is_error": True}, text("And?")]},
            {"role": "system", "content": "Hurry."},
        ],
    }
    usage = wire.message(server, max_tokens=1, **body)["usage"]
    prompt = script.prompt
    assert server.reply(COUNT, **body) == {"input_tokens": usage["input_tokens"]}
    function = {"name": "weather", "description": "The weather now.", "parameters": WEATHER}
    called = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    calls = [{"id": "toolu_1", "type": "function", "function": called}]
    messages = [
        {"role": "system", "content": "Be brief.\nBe kind."},
        {"role": "user", "content": "Oslo?\nNote\nGo."},
        {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "toolu_1", "content": "Error: rain \ufffd"},
        {"role": "user", "content": "And?"},
        {"role": "system", "content": "Hurry."},
    ]
    server.reply(CHAT, messages=messages, tools=[{"type": "function", "function": function}])
    assert prompt == script.prompt
    assert "The weather now." in prompt


@pytest.mark.parametrize("start", ["", "It is ("])
def test_a_final_assistant_message_is_continued(scripted, start):
    server, script = scripted
    script.say("B)")
    reply = wire.message(
        server, max_tokens=9, messages=[*HELLO, {"role": "assistant", "content": start}]
    )
    assert script.prompt.endswith(f"<|im_start|>assistant\n{start}")
    assert reply["content"] == [text("B)")]


def test_tool_choices_with_a_trained_model(trained):
    ask = {"model": "smol", "max_tokens": 60, "tools": TOOLS, "extra_body": {"temperature": 0}}
    ask["messages"] = [{"role": "user", "content": "What is the weather in Lima?"}]
    with wire.anthropic_client(trained) as client:
        for choice in ({"type": "any"}, {"type": "tool", "name": "weather"}):
            reply = client.messages.create(
                **ask, tool_choice=choice | {"disable_parallel_tool_use": True}
            )
            assert reply.stop_reason == "tool_use"
            assert [block.input["city"] in ("Oslo", "Lima") for block in reply.content] == [True]
        reply = client.messages.create(**ask | {"max_tokens": 4}, tool_choice={"type": "none"})
        assert [block.type for block in reply.content] == ["text"]


def test_the_client_parses_structured_output(server):
    class Verdict(pydantic.BaseModel):
        salty: bool

    with wire.anthropic_client(server) as client:
        assert type(client.messages.parse(**ASK, output_format=Verdict).parsed_output) is Verdict


def test_the_stop_sequence_is_named(server):
    (block,) = wire.message(server, **ASK | {"max_tokens": 8, "temperature": 0})["content"]
    stop = block["text"][4:-2]
    reply = both_ways(server, temperature=0, stop_sequences=["@@", stop])
    assert (reply["stop_reason"], reply["stop_sequence"]) == ("stop_sequence", stop)


def test_cached_tokens_are_not_input_tokens(server):
    body = ASK | {"system": [text("cached " * 90) | {"cache_control": {"type": "ephemeral"}}]}
    with wire.anthropic_client(server) as client:
        count = client.messages.count_tokens(model=NAME, messages=HELLO, system=body["system"])
        cold = client.messages.create(**body | {"max_tokens": 0}).usage
    warm = wire.message_events(server, **body)[0]["message"]["usage"]
    assert (cold.input_tokens, cold.cache_read_input_tokens) == (count.input_tokens, 0)
    assert warm["input_tokens"] == count.input_tokens - warm["cache_read_input_tokens"] < 64
    assert server.reply(COUNT, messages=HELLO, system=" a" * 999)["input_tokens"] > CONTEXT


def test_what_claude_code_sends(server):
    body = ASK | {
        "stream": True,
        "metadata": {"user_id": "someone"},
        "thinking": {"type": "enabled", "budget_tokens": 31999},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    }
    path = f"{MESSAGES}?beta=true"
    assert wire.named_events(server.post(path, **body))[-1] == {"type": "message_stop"}
    length = server.reply(COUNT, **body)["input_tokens"]
    words = refusal(server.post(path, **body | {"max_tokens": 32000}))
    assert f"`max_tokens` exceed context limit: {length} + 32000 > {CONTEXT}" in words
    assert "prompt is too long" in refusal(server.post(path, **body, system=" a" * CONTEXT))


def test_lmdeploys_extras(server):
    prompt = server.reply("/tokenize", messages=HELLO)["tokens"]
    body = {"max_tokens": 6, "temperature": 0, "return_token_ids": True, "return_logprob": True}
    reply = wire.message(server, input_ids=prompt, messages=[], **body)
    events = wire.message_events(server, messages=HELLO, **body)
    assert [token for _, token in reply["output_token_logprobs"]] == reply["output_ids"]
    for name in ("output_ids", "output_token_logprobs"):
        assert [value for event in events for value in event.get(name, ())] == reply[name] != []


@pytest.mark.parametrize(
    "fields",
    [
        {"container": "c"},
        {"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}},
        {"input_ids": [1]},
        {"max_tokens": None},
        {"mcp_servers": [{}]},
        {"messages": [*HELLO, {"role": "assistant", "content": [USE]}]},
        {"messages": [{"role": "user", "content": [USE]}]},
        {"messages": [{"role": "user", "content": [{"type": "document", "source": {}}]}]},
        {"system": [{"type": "text"}]},
        {"thinking": {"type": "deep"}},
        {"tool_choice": {"type": "tool"}},
        {"tools": [{"name": "f"}]},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_refusals_name_the_field(server, fields):
    refusal(server.post(MESSAGES, **ASK | fields), 400, *fields)


def test_models(server):
    page = server.http.get("/anthropic/v1/models")
    assert page.json()["first_id"] == ModelInfo.model_validate(page.json()["data"][0]).id == NAME
    with wire.anthropic_client(server) as client:
        assert [model.display_name for model in client.models.list()] == [NAME]
        assert client.models.retrieve(NAME).max_input_tokens == CONTEXT
        with pytest.raises(anthropic.NotFoundError) as missing:
            client.models.retrieve("other")
    assert wire.anthropic_error(missing.value.response).type == "not_found_error"


def test_every_error_has_anthropics_shape(tiny_served, monkeypatch):
    class Full:
        async def generate(self, request):
            raise Overloaded("The queue is full.")
            yield

    def kind(response):
        return response.status_code, wire.anthropic_error(response).type

    monkeypatch.setattr("gc.set_threshold", lambda *_: None)  # the gate thinks it owns the process
    with run_app(Gate()) as loading:
        assert kind(loading.post(MESSAGES, **ASK)) == (503, "overloaded_error")
    with serve(dataclasses.replace(tiny_served, engine=Full()), api_key="key") as server:
        assert kind(server.http.get("/anthropic/v1/models")) == (401, "authentication_error")
        server.http.headers["x-api-key"] = "key"
        assert kind(server.post(f"{MESSAGES}/batches")) == (404, "not_found_error")
        assert kind(server.http.get(COUNT)) == (405, "invalid_request_error")
        assert kind(server.post(MESSAGES, **ASK, stream=True)) == (429, "rate_limit_error")
        with server.open(MESSAGES, b"", f"x-api-key: key\r\nContent-Length: {1 << 30}") as socket:
            data = b""
            while not data.endswith(b"}}"):
                data += socket.recv(4096)
        assert b'{"type":"error","error":{"type":"request_too_large"' in data
