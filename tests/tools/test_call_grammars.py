"""What a reply is allowed to be, by the grammar itself and on a model that writes at random."""

import json

import pytest
from llguidance import LLMatcher, LLTokenizer

from saltern import InvalidRequest, SamplingParams
from saltern.contracts.limits import MAX_TOOLS
from saltern.launch.library.blocking import run_blocking
from saltern.text.conversation import Conversation
from tests.tools.families import (
    ASK,
    EOS,
    FAMILIES,
    HARMONY,
    LLAMA,
    QWEN,
    STRICT,
    TOOLS,
    allowed,
    function,
    is_valid,
    named,
)
from tests.tools.scripted import job_for

AS_JSON = SamplingParams(structured_outputs={"json": {"enum": [{"at": 12}]}})


@pytest.fixture(scope="module")
def accepts(marked_folder, marked_llm):
    tokenizer = LLTokenizer((marked_folder / "tokenizer.json").read_text(), eos_token=EOS)

    def check(job, text):
        matcher = LLMatcher(tokenizer, job.request.sampling.grammar.lark, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        tokens = marked_llm.served.tokenizer.encode(text)  # singly, or a budget is not counted
        taken = all(matcher.try_consume_tokens([token]) for token in tokens)
        return taken and matcher.is_accepting()

    return check


def test_the_grammar_follows_the_choice(family, model, accepts):
    replies = {
        "one": family.one,
        "two": family.two or family.one * 2,
        "text, call": family.text_first + family.one,
        "text": family.answer + "At noon <b>",
        "json": family.answer + '{"at": 12}',
        "bad argument": family.one.replace("Ré", "Oslo"),
        "text, bad argument": family.text_first + family.one.replace("Ré", "Oslo"),
        "bad name": family.one.replace("tide", "ebb"),
    }
    two = {"two"} if family.two else set()
    free = {"one", "text, call", "text"} | (set() if family is FAMILIES["llama"] else {"json"})
    for job, expected in [
        (job_for(model, tool_choice="required"), {"one"} | two),
        (job_for(model, AS_JSON, tool_choice="required", parallel_tool_calls=False), {"one"}),
        (job_for(model, tool_choice=named("tide")), {"one"}),
        (job_for(model, tool_choice=allowed("required", "tides")), set()),
        (job_for(model, tools=STRICT), free | two),
        (job_for(model, tools=STRICT, parallel_tool_calls=False), free),
        (job_for(model, tools=STRICT, tool_choice=allowed("auto", "tide")), free),
        (job_for(model, AS_JSON, tools=STRICT), {"one", "json"} | two),
        (job_for(model, AS_JSON, tools=None), {"json"}),
    ]:
        thoughts = {family.thought, "" if family is not FAMILIES["opens-thinking"] else "</think>"}
        for thought in thoughts:
            assert {k for k, text in replies.items() if accepts(job, thought + text)} == expected


def test_a_json_answer_may_begin_like_a_llama_call(with_template, accepts):
    params = SamplingParams(structured_outputs={"json_object": True})
    job = job_for(with_template(LLAMA), params, tools=STRICT)
    for answer in ('{"name": "Ann", "age": 5}', '{"name":"tide","at":6}', '{\n  "nom": 1\n}'):
        assert accepts(job, answer)


def test_a_trained_model_is_left_alone_unless_something_is_asked(with_template, accepts):
    model, call = with_template(QWEN), FAMILIES["qwen"].one.replace("Ré", "Oslo")
    assert job_for(model).request.sampling.grammar is None
    assert accepts(job_for(model, tools=[TOOLS[0], STRICT[1]]), call)
    assert accepts(job_for(model, tools=STRICT), "<think>A <tool_call> here?</think>No")
    forced = job_for(model, tool_choice="required", enable_thinking=False)
    assert not accepts(forced, "<think></think>" + FAMILIES["qwen"].one)


def test_a_token_that_ends_a_call_ends_the_reply(with_template):
    model = with_template(HARMONY)
    [ending] = model.tokenizer.encode("<|call|>")
    params = SamplingParams(logit_bias={ending: 100}, max_tokens=5)
    [choice] = complete(model, job_for(model, params)).outputs
    assert (choice.token_ids, choice.content, choice.finish_reason) == ([ending], "", "stop")


def test_a_random_model_makes_valid_calls(family, model):
    closers = model.tokenizer.encode("[/THINK]<|end|>")
    params = SamplingParams(n=3, seed=1, logit_bias=dict.fromkeys([EOS, *closers], 100))
    job = job_for(model, params, tool_choice="required")
    if family.thought.endswith("</think>\n\n"):  # chance will not spell the closing tag
        prompt = [*job.request.prompt, *model.tokenizer.encode("</think>")]
        conversation = Conversation(messages=ASK, tools=TOOLS, tool_choice="required")
        job = model.prepare_chat(conversation, params, prompt=prompt, request_id="r")
    for choice in complete(model, job).outputs:
        assert all(is_valid(call.name, call.arguments) for call in choice.tool_calls)
        assert (choice.content, choice.finish_reason) == ("", "tool_calls")


@pytest.mark.parametrize("name", ["qwen", "opens-thinking", "mistral-named", "harmony"])
def test_a_budget_closes_the_thinking(name, with_template, accepts):
    family = FAMILIES[name]
    model = with_template(family.template)
    for tools, rest in [(None, family.answer + "At noon" * 20), (TOOLS, family.one)]:
        job = job_for(model, tools=tools, thinking_budget=8)
        for words in (0, 3, 12):
            assert accepts(job, family.thought.replace("Hmm", " a" * words) + rest) == (words < 8)

    opening = model.tokenizer.encode(family.thought.partition("Hmm")[0])
    conversation = Conversation(messages=ASK, thinking_budget=8)
    prompt = [*model.encode_chat(conversation), *opening]
    for piece in (b" a", b"\xc3"):  # the second can be cut inside a character
        token = model.tokenizer.vocabulary.pieces.index(piece)
        params = SamplingParams(seed=1, max_tokens=60, logit_bias={token: 100})
        job = model.prepare_chat(conversation, params, prompt=prompt, request_id="r")
        [choice] = complete(model, job).outputs
        assert len(choice.reasoning.replace(" ", "")) == (8 if piece == b" a" else 4)
        assert choice.content


def test_the_most_tools_compile(with_template):
    tools = [function(f"f{n}", **{f"a{n}": {"const": n}}) for n in range(MAX_TOOLS)]
    model = with_template("{{ tools | length }} <tool_call> {{ messages }}")
    job = job_for(model, tools=tools, tool_choice="required", parallel_tool_calls=False)
    [call] = complete(model, job).outputs[0].tool_calls
    assert json.loads(call.arguments) == {f"a{call.name[1:]}": int(call.name[1:])}


def test_a_keyword_that_cannot_be_enforced_matters_only_if_strict(marked_llm):
    params, ports = SamplingParams(max_tokens=1), {"type": "array", "uniqueItems": True}
    marked_llm.chat(ASK, params, tools=[function("f", ports=ports)], tool_choice="required")
    patterns = ["(?=a)", "^(?<!a)b$", r"\ba\b", r"(a)\1"]
    tool = function("f", **{f"a{n}": {"pattern": each} for n, each in enumerate(patterns)})
    tool["function"]["parameters"]["required"] = None
    for choice in ("auto", "required"):
        marked_llm.chat(ASK, params, tools=[tool], tool_choice=choice)
    with pytest.raises(InvalidRequest, match="uniqueItems") as caught:
        marked_llm.chat(ASK, params, tools=[function("f", strict=True, ports=ports)])
    assert caught.value.param == "tools"


def test_the_python_api_returns_parsed_calls(marked_llm):
    [result] = marked_llm.chat(ASK, SamplingParams(seed=1), tools=TOOLS, tool_choice=named("tide"))
    [choice] = result.outputs
    [call] = choice.tool_calls
    assert call.name == "tide" and is_valid(call.name, call.arguments)
    assert call.arguments in choice.text and choice.content == choice.reasoning == ""
    assert marked_llm.resource_governor.truncate(ASK, tools=TOOLS) > 5


def complete(model, job):
    async def run():
        return [output async for output, _ in model.run(job)][-1]

    return run_blocking(run())
