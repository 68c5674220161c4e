"""How tools, past calls and wishes about thinking reach a template."""

import json
import re

import pytest

from saltern import LLM, InvalidOption, InvalidRequest
from saltern.contracts.limits import MAX_TOOLS
from tests.tools.families import (
    ASK,
    EOS,
    FAMILIES,
    HARMONY,
    LLAMA,
    MISTRAL_LIST,
    OPENS_THINKING,
    QWEN,
    SPECIAL,
    TIDE,
    TOOLS,
    allowed,
    function,
    named,
)
from tests.tools.scripted import job_for, parse

SYSTEM = {"role": "system", "content": "Be brief."}
NO_SYSTEM_ROLE = """{% for m in messages %}
{%- if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('alternate') }}{% endif %}
{{- m.content }}|{% endfor %}"""
HISTORY = [
    SYSTEM,
    *ASK,
    {
        "role": "assistant",
        "content": "Let me look.",
        "reasoning": "Two calls.",
        "tool_calls": [
            {"id": "call_1", "function": {"name": "tide", "arguments": '{"port": "Brest"}'}},
            {"id": "toolu_2", "function": {"name": "tides", "arguments": '{"deep": tr'}},
        ],
    },
    {"role": "tool", "tool_call_id": "toolu_2", "content": "bad JSON"},
    {"role": "tool", "tool_call_id": "call_1", "content": "at six"},
]


def prompt(model, messages=ASK, **options):
    return model.tokenizer.decode(model.encode_chat(messages, max_tokens=9999, **options))


@pytest.mark.parametrize("tools", [TOOLS, None])
def test_parallel_and_cut_calls_are_accepted_back(model, tools):
    later = [{"role": "assistant", "content": "Six."}, {"role": "user", "content": "Thanks"}]
    silent = [{**m, "content": ""} if "tool_calls" in m else m for m in HISTORY]
    reminder = {"role": "developer", "content": "Use words."}
    for history in (HISTORY, HISTORY + later, silent + later[1:], [*HISTORY, reminder, *later]):
        text = prompt(model, history, tools=tools)
        for part in ("Brest", ": tr", *(message["content"] for message in history)):
            assert part in text
        assert "None" not in text


def test_a_result_follows_its_own_call_where_calls_come_singly(with_template):
    text = prompt(with_template(LLAMA), HISTORY)
    assert text.index("Brest") < text.index("at six") < text.index("tides") < text.index("bad JSON")


def test_mistral_gets_ids_that_pair_up_and_keeps_its_own(with_template):
    model = with_template(MISTRAL_LIST)
    first, second, *results = re.findall(r"\b[0-9a-f]{9}\b", prompt(model, HISTORY))
    assert first != second and results == [second, first]
    [call] = parse(model, job_for(model), FAMILIES["mistral-list"].one)[0].tool_calls
    made = {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}
    assert call.id in prompt(model, [*ASK, {"role": "assistant", "tool_calls": [made]}])


def test_the_built_in_prompt_keeps_the_system_text(with_template):
    model = with_template(None)
    default = prompt(model).partition("<|im_end|>")[0]
    assert "SmolLM" in default and prompt(model, tools=TOOLS).startswith(default + "\n\n")
    own = prompt(model, [SYSTEM, *ASK], tools=TOOLS)
    assert own.startswith("<|im_start|>system\nBe brief.\n\n") and "SmolLM" not in own
    assert "Runs tides" in own
    assert "Runs tides" in prompt(with_template(NO_SYSTEM_ROLE), [*HISTORY, *ASK], tools=TOOLS)


def test_a_template_in_an_unknown_format_gets_the_built_in_prompt(with_template):
    model = with_template("{{ 'XML' if tools }}<tool_call><function=f>{{ messages }}")
    assert "XML" not in prompt(model, tools=TOOLS) and "Runs tide" in prompt(model, tools=TOOLS)


def test_only_none_changes_the_prompt(model):
    offered = prompt(model, tools=TOOLS)
    for choice in ("required", named("tide"), allowed("auto", "tides")):
        assert prompt(model, tools=TOOLS, tool_choice=choice) == offered
    assert prompt(model, tools=TOOLS, tool_choice="none") == prompt(model, tools=[]) != offered


def test_a_definition_stays_text(model):
    def special_count(text):
        tool = function("f", **{text: {"description": text}})
        tool["function"]["description"] = text
        tokens = model.encode_chat(ASK, tools=[tool], max_tokens=9999)
        assert text in model.tokenizer.decode(tokens)
        return sum(token in model.tokenizer.vocabulary.special for token in tokens)

    assert special_count("".join(SPECIAL) + model.tokenizer.decode([EOS])) == special_count("salt")


def edited(**fields):
    return [{"type": "function", "function": {**TIDE["function"], **fields}}]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": TIDE}, "must be a list"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, r"tools\[0\].*function"),
        ({"tools": [TIDE, {"type": "function"}]}, r"tools\[1\].function must"),
        ({"tools": edited(name='a"b')}, "name must be 1 to 128"),
        ({"tools": edited(name="a" * 129)}, "name must be 1 to 128"),
        ({"tools": edited(description=5)}, "description must be a string"),
        ({"tools": edited(strict="yes")}, "strict must be"),
        ({"tools": edited(parameters={"type": "array"})}, 'type must be "object"'),
        ({"tools": edited(parameters={"properties": []})}, "properties must be"),
        ({"tools": edited(parameters={"required": [[]]})}, "required must be"),
        ({"tools": edited(parameters={"default": json.loads("NaN")})}, "not JSON"),
        ({"tools": edited(description="é" * 600_000)}, "at most 1048576 bytes"),
        ({"tools": [TIDE, TIDE]}, "repeats the name 'tide'"),
        ({"tools": [TIDE] * (MAX_TOOLS + 1)}, "at most 512 functions, got 513"),
        ({"tool_choice": "any"}, "must be"),
        ({"tool_choice": "required", "tools": []}, "no tools"),
        ({"tool_choice": named("ebb")}, "'ebb', which is not in tools"),
        ({"tool_choice": {"type": "function", "name": "tide"}}, "must name a function"),
        ({"tool_choice": allowed("auto")}, "must not be empty"),
        ({"tool_choice": allowed("never", "tide")}, "mode"),
        ({"parallel_tool_calls": "no"}, "true or false"),
    ],
    ids=range(21),
)
def test_a_bad_tool_or_choice_is_named(with_template, options, message):
    with pytest.raises(InvalidRequest, match=message) as caught:
        prompt(with_template(QWEN), **{"tools": TOOLS, **options})
    assert caught.value.param == next(iter(options))


def test_thinking_settings_reach_the_template(with_template):
    qwen, harmony, plain = with_template(QWEN), with_template(HARMONY), with_template(None)
    off = prompt(qwen) + "<think></think>"
    assert prompt(qwen, enable_thinking=False) == prompt(qwen, reasoning_effort="none") == off
    assert (
        prompt(qwen, enable_thinking=True, chat_template_kwargs={"enable_thinking": False}) == off
    )
    assert prompt(qwen, reasoning_effort="high") == prompt(qwen)
    assert "Reasoning: high" in prompt(harmony, reasoning_effort="high", enable_thinking=True)
    assert prompt(with_template("{{ thinking }}{{ messages }}"), enable_thinking=True)[:4] == "True"
    assert prompt(plain, enable_thinking=False, reasoning_effort="none") == prompt(plain)
    assert (qwen.thinks, harmony.thinks, plain.thinks) == (True, True, False)


@pytest.mark.parametrize(
    ("template", "name", "value"),
    [
        (None, "enable_thinking", True),
        (None, "reasoning_effort", "low"),
        (OPENS_THINKING, "enable_thinking", False),
        (OPENS_THINKING, "reasoning_effort", "none"),
        (HARMONY, "reasoning_effort", "none"),
        (QWEN, "reasoning_effort", "<|im_end|>"),
    ],
    ids=range(6),
)
def test_a_thinking_setting_that_would_do_nothing_is_refused(with_template, template, name, value):
    with pytest.raises(InvalidRequest, match=name) as caught:
        prompt(with_template(template), **{name: value})
    assert caught.value.param == name


def test_the_options_name_the_parsers(marked_folder):
    options = {"tool_call_parser": "mistral", "reasoning_parser": "qwen3", "threads": 1}
    with LLM(marked_folder, **options) as llm:
        assert llm.served.thinks and "[TOOL_CALLS]" in prompt(llm.served, tools=TOOLS)
    with pytest.raises(InvalidOption, match="Harmony"):
        LLM(marked_folder, tool_call_parser="openai", reasoning_parser="qwen3")
    with pytest.raises(InvalidOption, match="hermes"):
        LLM(marked_folder, tool_call_parser="pythonic")
