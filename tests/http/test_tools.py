"""Tool calls and reasoning on the chat route, through OpenAI's own clients."""

import asyncio
import json
from dataclasses import replace

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from saltern.text.chat import ChatTemplate
from tests.frontends.replay import ReplayEngine
from tests.http.serving import CHAT, HELLO, refusal, serve
from tests.tools.families import ASK, DEEP, FAMILIES, QWEN, RE, TIDE, TOOLS, is_valid, named
from tests.tools.scripted import deltas_of

FORCED = {"messages": ASK, "tools": [TIDE], "seed": 3, "tool_choice": named("tide")}


def both_ways(server, **body):
    """The reply, once the client's accumulator has made the same of its stream."""
    reply = ChatCompletion.model_validate(server.reply(CHAT, **body))
    state = ChatCompletionStreamState()
    announced = set()
    for data in server.chunks(CHAT, stream_options={"include_usage": True}, **body):
        chunk = ChatCompletionChunk.model_validate(data)
        state.handle_chunk(chunk)
        for choice in chunk.choices:
            for call in choice.delta.tool_calls or ():
                first = (choice.index, call.index) not in announced
                assert [bool(call.id), bool(call.type), bool(call.function.name)] == [first] * 3
                announced.add((choice.index, call.index))
    gathered = state.current_completion_snapshot
    assert list(map(summary, gathered.choices)) == list(map(summary, reply.choices))
    details = (each.usage.completion_tokens_details for each in (gathered, reply))
    assert len({each.reasoning_tokens for each in details}) == 1
    return reply


def summary(choice):
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    reasoning = message.model_extra.get("reasoning")
    assert message.model_extra.get("reasoning_content") == reasoning
    return reasoning, message.content, calls, choice.finish_reason


@pytest.mark.parametrize("cuts", [None, []], ids=["token by token", "at once"])
def test_reasoning_text_and_two_calls(tiny_served, cuts):
    qwen, tokenizer = FAMILIES["qwen"], tiny_served.tokenizer
    replies = [qwen.thought + qwen.text_first + qwen.two, qwen.thought + "At noon", ""]
    deltas = [
        deltas_of(tiny_served, tokenizer.encode(text), cuts, choice=index)
        for index, text in enumerate(replies)
    ]
    mixed = sorted((item for each in deltas for item in enumerate(each)), key=lambda item: item[0])
    engine = ReplayEngine([delta for _, delta in mixed])
    model = replace(tiny_served, engine=engine, chat_template=ChatTemplate(QWEN, tokenizer))
    with serve(model) as server:
        reply = both_ways(server, messages=ASK, tools=TOOLS, n=3)
    assert list(map(summary, reply.choices)) == [
        ("Hmm", "Wait", [("tide", RE), ("tides", DEEP)], "tool_calls"),
        ("Hmm", "At noon", [], "stop"),
        (None, "", [], "stop"),
    ]
    thought = len(tokenizer.encode(qwen.thought.strip()))
    assert (
        2 * (thought - 2) <= reply.usage.completion_tokens_details.reasoning_tokens <= 2 * thought
    )


def test_each_choice_makes_its_own_call(trained):
    body = FORCED | {"tool_choice": "required", "n": 3, "max_tokens": 100, "logprobs": True}
    reply = both_ways(trained, **body)
    calls = [call for choice in reply.choices for call in choice.message.tool_calls]
    assert len({call.id for call in calls}) == len(calls) >= 3
    assert all(is_valid(call.function.name, call.function.arguments) for call in calls)
    assert {(c.message.content, c.finish_reason) for c in reply.choices} == {(None, "tool_calls")}


def test_a_call_that_is_cut_ends_well_and_is_accepted_back(tiny_served):
    template = ChatTemplate("{{ tools | length }}<tool_call>{{ messages }}", tiny_served.tokenizer)
    with serve(replace(tiny_served, chat_template=template)) as server:
        whole = both_ways(server, **FORCED)
        arguments = whole.choices[0].message.tool_calls[0].function.arguments
        cut_inside = 0
        for limit in range(1, whole.usage.completion_tokens, 3):
            [choice] = both_ways(server, **FORCED, max_tokens=limit).choices
            assert choice.finish_reason == "length" and not choice.message.content
            for call in choice.message.tool_calls or ():
                assert arguments.startswith(call.function.arguments.rstrip("\ufffd"))
                cut_inside += call.function.arguments != arguments
            history = [*ASK, choice.message.model_dump(), {"role": "tool", "content": "?"}]
            server.reply(CHAT, messages=history, tools=[TIDE], max_tokens=1)
    assert cut_inside


@pytest.mark.parametrize("schema", [{"type": "strng"}, {"enum": []}, {"$ref": "#/$defs/lost"}])
@pytest.mark.parametrize("nested", [False, True])
def test_a_broken_schema_is_refused_before_the_stream(server, schema, nested):
    parameters = {"properties": {"a": schema}, "required": ["a"]} if nested else schema
    tool = {"type": "function", "function": {"name": "tide", "parameters": parameters}}
    refusal(server.post(CHAT, **FORCED | {"tools": [tool]}, stream=True), param="tools")


def test_an_empty_schema_is_accepted(server):
    for parameters in ({}, None):
        tool = {"type": "function", "function": {"name": "tide", "parameters": parameters}}
        [choice] = server.reply(CHAT, **FORCED | {"tools": [tool]}, max_tokens=70)["choices"]
        arguments = choice["message"]["tool_calls"][0]["function"]["arguments"]
        assert arguments.startswith("{") and (parameters == {} or json.loads(arguments) == {})


def test_tokenize_and_truncate_render_the_prompt_of_chat(server):
    conversation = {"messages": ASK, "tools": [TIDE], "cache_salt": "tools"}
    ask = conversation | {"max_tokens": 1, "return_token_ids": True}
    tokens = server.reply(CHAT, **ask)["prompt_token_ids"]
    assert server.reply("/tokenize", **conversation)["tokens"] == tokens
    assert server.reply(CHAT, **ask)["usage"]["prompt_tokens_details"]["cached_tokens"] > 100
    assert server.post("/_control/kv_cache/truncate", **conversation).status_code == 200
    assert server.reply(CHAT, **ask)["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


def test_lmdeploys_ways_around_the_template(server):
    tokens = server.tokens("Hello salt")
    ways = [
        {"messages": "Hello salt"},
        {"messages": [], "input_ids": tokens},
        {"messages": [*HELLO, {"role": "user", "content": " salt"}], "do_preprocess": False},
    ]
    for way in ways:
        reply = server.reply(CHAT, **way, max_tokens=2, return_token_ids=True, return_logprob=True)
        [choice] = reply["choices"]
        assert reply["prompt_token_ids"] == tokens
        assert [token for _, token in choice["output_token_logprobs"]] == choice["output_ids"]
        refusal(server.post(CHAT, **way, tools=TOOLS), param="tools")
        refusal(server.post(CHAT, **way, enable_thinking=False), param="enable_thinking")
    refusal(server.post(CHAT, messages=HELLO, input_ids=tokens), param="input_ids")
    refusal(server.post(CHAT, messages=[], input_ids=[-3]), param="input_ids")


def test_an_agent_calls_a_tool_and_answers(trained):
    import agents

    asked = []

    @agents.function_tool
    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        asked.append(city)
        return "sunny, 21 degrees"

    async def run():
        http = openai.DefaultAsyncHttpxClient(trust_env=False)
        url = trained.openai.base_url
        async with openai.AsyncOpenAI(base_url=url, api_key="none", http_client=http) as client:
            agent = agents.Agent(
                name="forecaster",
                model=agents.OpenAIChatCompletionsModel("smol", client),
                model_settings=agents.ModelSettings(temperature=0, max_tokens=60),
                tools=[get_weather],
            )
            return await agents.Runner.run(agent, "What is the weather in Paris?", max_turns=3)

    agents.set_tracing_disabled(True)
    answer = asyncio.run(run()).final_output
    assert asked == ["Paris"] and "sunny" in answer
