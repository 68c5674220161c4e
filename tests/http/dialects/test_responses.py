"""OpenAI's Responses API, through its own client, its agents, and on the wire."""

import asyncio
from typing import Literal

import openai
import pydantic
import pytest

from saltern.contracts.errors import EngineError
from tests.http.dialects import wire
from tests.http.dialects.script import WEATHER, call
from tests.http.serving import CHAT, NAME, RESPONSES, refusal

TOOL = {"type": "function", "name": "weather", "parameters": WEATHER}
SAID = "<think>Hm 🦩.</think>\n\nthink < 鱻\n" + call('{"city": "Oslo"}') + "\n" + call("{}")


def test_items(scripted):
    server, script = scripted
    script.say(SAID)
    body = {"model": NAME, "input": "Hi", "tools": [TOOL]}
    reply = wire.response(server, **body)
    reasoning, message, *calls = reply["output"]
    assert reasoning["content"] == [{"type": "reasoning_text", "text": "Hm 🦩."}]
    assert message["content"][0]["text"] == reply["output_text"] == "think < 鱻"
    assert [item["arguments"] for item in calls] == ['{"city": "Oslo"}', "{}"]
    assert calls[0]["call_id"] != calls[1]["call_id"]
    assert 0 < reply["usage"]["output_tokens_details"]["reasoning_tokens"] < len(script.tokens)
    streamed = wire.response_events(server, **body)[-1]["response"]
    assert wire.without_ids(streamed["output"]) == wire.without_ids(reply["output"])
    assert streamed["usage"] == reply["usage"]
    with server.openai.responses.stream(**body) as stream:
        assert stream.get_final_response().output_text == reply["output_text"]


def test_logprobs_are_those_of_the_text_alone(scripted):
    server, script = scripted
    script.say(SAID)
    body = {"input": "Hi", "tools": [TOOL], "top_logprobs": 1}
    (part,) = wire.response(server, **body)["output"][1]["content"]
    assert b"".join(bytes(entry["bytes"]) for entry in part["logprobs"]) == part["text"].encode()
    assert {len(entry["top_logprobs"]) for entry in part["logprobs"]} == {1}
    deltas = [event for event in wire.response_events(server, **body) if "delta" in event]
    assert [entry for event in deltas for entry in event.get("logprobs", ())] == part["logprobs"]


def test_logprobs_are_those_of_chat(server):
    body = {"max_tokens": 6, "temperature": 0, "top_k": 1}
    reply = wire.response(server, input="Hi", include=["message.output_text.logprobs"], **body)
    chat = server.reply(CHAT, messages=[{"role": "user", "content": "Hi"}], logprobs=True, **body)
    assert reply["output"][0]["content"][0]["logprobs"] == chat["choices"][0]["logprobs"]["content"]


def test_output_is_taken_back_as_history(scripted):
    server, script = scripted
    script.say(SAID)
    first = server.openai.responses.create(model=NAME, input="Hi", tools=[TOOL])
    calls = first.output[2:]
    results = [
        {"type": "function_call_output", "call_id": c.call_id, "output": "rain"} for c in calls
    ]
    history = [{"role": "user", "content": "Hi"}, *first.output, *results]
    server.openai.responses.create(
        model=NAME, instructions="Be brief.", input=history, tools=[TOOL]
    )
    prompt = script.prompt
    assistant = {"role": "assistant", "content": first.output_text, "reasoning": "Hm 🦩."}
    assistant["tool_calls"] = [
        {
            "id": c.call_id,
            "type": "function",
            "function": {"name": c.name, "arguments": c.arguments},
        }
        for c in calls
    ]
    messages = [{"role": "system", "content": "Be brief."}, history[0], assistant]
    messages += [{"role": "tool", "tool_call_id": c.call_id, "content": "rain"} for c in calls]
    function = {"name": "weather", "parameters": WEATHER}
    server.reply(CHAT, messages=messages, tools=[{"type": "function", "function": function}])
    assert prompt == script.prompt
    assert "<think>Hm 🦩.</think>" in prompt


def test_settings_are_applied_and_repeated(scripted):
    server, script = scripted
    script.say("Hi", ending="abort")
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [TOOL]}
    body = {"tool_choice": choice, "temperature": 0.5, "parallel_tool_calls": False}
    extras = {"metadata": {"a": "\ud83e"}, "reasoning": {"effort": "none"}, "request_id": "mine"}
    reply = wire.response(server, input="Hi", tools=[TOOL], store=True, **body, **extras)
    assert reply.items() >= (body | {"metadata": {"a": "\ufffd"}, "id": "resp_mine"}).items()
    assert (reply["status"], reply["store"]) == ("incomplete", False)
    assert script.prompt.endswith("<think></think>")


@pytest.mark.parametrize("said", ["", "Half of"])
def test_the_client_raises_when_a_stream_fails(scripted, said):
    server, script = scripted
    script.say(said, ending=EngineError("The engine is gone."))
    assert wire.response_events(server, input="Hi")[-1]["response"]["status"] == "failed"
    with pytest.raises(openai.APIError, match="is gone"):
        list(server.openai.responses.create(model=NAME, input="Hi", stream=True))


def test_the_client_parses_structured_output(server):
    class Verdict(pydantic.BaseModel):
        salty: bool

    reply = server.openai.responses.parse(model=NAME, input="Hi", text_format=Verdict)
    assert type(reply.output_parsed) is Verdict
    body = {"input": "Hi", "max_output_tokens": 4, "text": {"format": {"type": "json_object"}}}
    assert wire.response(server, **body)["output_text"].startswith("{")


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"background": True}, "background"),
        ({"prompt": {"id": "p"}}, "prompt"),
        ({"context_management": [{"type": "compaction"}]}, "context_management"),
        ({"input": [{"id": "msg_1"}]}, "item_reference"),
        ({"input": [{"type": "web_search_call"}]}, "web_search_call"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "call_id"),
        ({"tools": [{"type": "file_search"}]}, "file_search"),
        ({"tool_choice": {"type": "code_interpreter"}}, "code_interpreter"),
        ({"text": {"verbosity": "low"}}, "verbosity"),
        ({"reasoning": {"summary": "detailed"}}, "summary"),
    ],
)
def test_state_and_hosted_tools_are_refused_by_name(server, fields, named):
    assert named in refusal(server.post(RESPONSES, **{"input": "Hi"} | fields), 400, *fields)


def test_an_agent_calls_a_tool(trained):
    import agents  # takes seconds, which only this test should pay

    agents.set_tracing_disabled(True)
    asked = []

    @agents.function_tool
    def weather(city: Literal["Oslo", "Lima"]) -> str:
        """The weather in a city."""
        asked.append(city)
        return "It is raining."

    async def run():
        async with openai.AsyncOpenAI(
            base_url=trained.openai.base_url,
            api_key="none",
            max_retries=0,
            http_client=openai.DefaultAsyncHttpxClient(trust_env=False),
        ) as client:
            # The SDK goes back to "auto" once a tool has run.
            settings = agents.ModelSettings(
                tool_choice="required", parallel_tool_calls=False, temperature=0, max_tokens=60
            )
            model = agents.OpenAIResponsesModel("smol", client)
            agent = agents.Agent(
                "Forecaster", model=model, tools=[weather], model_settings=settings
            )
            return await agents.Runner.run(agent, "What is the weather in Lima?", max_turns=3)

    result = asyncio.run(run())
    assert asked[:1] == ["Lima"]
    assert "rain" in result.final_output
