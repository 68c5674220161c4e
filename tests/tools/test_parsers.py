"""What the parsers make of a reply, however it is split, cut or damaged."""

import random
from dataclasses import replace

import pytest

from saltern import SamplingParams
from saltern.frontends.collector import Collector
from saltern.text.parsers.events import CallArguments, CallStart, merged
from tests.tools.families import (
    ASK,
    DEEP,
    FAMILIES,
    HARMONY,
    LLAMA,
    MISTRAL_LIST,
    MISTRAL_NAMED,
    QWEN,
    RE,
    SPECIAL,
    split_special,
)
from tests.tools.scripted import deltas_of, job_for, parse, summary, without_ids

ONE, TWO = [("tide", RE)], [("tide", RE), ("tides", DEEP)]
NOISE = [*SPECIAL, "<tool_call>", "</tool_call>", "<think>", "</think>", "<tool_", "</th", "to="]
NOISE += [*'{}[]",:;\\ \n', "🦩", '"name"', '"arguments"', "tide", "final", "\\ud83e"]


@pytest.fixture
def read(with_template):
    def run(template, reply, params=None, settings=None, **options):
        model = with_template(template)
        return summary(parse(model, job_for(model, params, **options), reply, **settings or {})[0])

    return run


@pytest.fixture(scope="module")
def bytewise(marked_llm):
    """Gives a text a token for each byte, and special tokens only to the markers asked for."""
    tokenizer = marked_llm.served.tokenizer
    pieces = enumerate(tokenizer.vocabulary.pieces)
    ids = {piece[0]: token for token, piece in pieces if len(piece) == 1}

    def encode(text, special=SPECIAL):
        return [
            token
            for piece in split_special(text)
            for token in (
                tokenizer.encode(piece) if piece in special else map(ids.get, piece.encode())
            )
        ]

    return encode


def test_each_family_is_found_from_its_template(family, read):
    thought = "Hmm" if family.thought else ""
    for text, expected in [
        (family.one, ("", ONE, "tool_calls")),
        (family.two or family.one, ("", TWO if family.two else ONE, "tool_calls")),
        (family.text_first + family.one, ("Wait", ONE, "tool_calls")),
        (family.answer + "At noon. \n", ("At noon. \n", [], "stop")),
    ]:
        assert read(family.template, family.thought + text) == (thought, *expected)


def test_any_split_of_any_reply_parses_the_same(family, model, bytewise):
    rng = random.Random(7)
    jobs = [job_for(model), job_for(model, tool_choice="required"), job_for(model, tools=None)]
    bodies = [family.text_first + (family.two or family.one), family.answer + "At 🦩 <b>noon"]
    for trial in range(120):
        pieces = [
            symbol
            for piece in split_special(family.thought + rng.choice(bodies))
            for symbol in ([piece] if piece in SPECIAL else piece)
        ]
        for _ in range(trial % 4):
            at = rng.randrange(len(pieces) + 1)
            pieces[at : at + rng.choice([0, 1, 5])] = rng.sample(NOISE, rng.randrange(3))
        text = "".join(pieces[: rng.choice([None, rng.randrange(len(pieces) + 1)])])
        job, reason = rng.choice(jobs), rng.choice(["stop", "length"])
        fine = bytewise(text)
        cuts = sorted(rng.sample(range(len(fine)), min(len(fine), 6)))
        whole, _ = parse(model, job, fine, [], reason=reason)
        for tokens, at in ((fine, None), (fine, cuts), (text, None)):
            choice, streamed = parse(model, job, tokens, at, reason=reason)
            assert without_ids(merged(streamed)) == without_ids(whole.events), text
            assert summary(choice) == summary(whole), text
            assert tokens is text or choice.reasoning_tokens == whole.reasoning_tokens
            assert all(isinstance(event, CallStart) or event.text for event in streamed)
        shown = whole.content + whole.reasoning + "".join(c.arguments for c in whole.tool_calls)
        if "🦩" in text and not whole.tool_calls and not family.answer and job is not jobs[1]:
            assert "🦩" in shown, text
        assert not any(marker in shown for marker in SPECIAL), text


def test_a_forced_call_can_be_cut_anywhere(family, model, bytewise):
    job = job_for(model, tool_choice="required")
    tokens = bytewise((family.thought + (family.two or family.one)).replace("é", "e"))
    for length in range(len(tokens) + 1):
        choice, _ = parse(model, job, tokens[:length], [], reason="length")
        assert (choice.content, choice.finish_reason) == ("", "length")
        for call, (name, arguments) in zip(choice.tool_calls, TWO, strict=False):
            assert call.name == name and arguments.replace("é", "e").startswith(call.arguments)


def test_arguments_stream_as_they_come(family, model):
    text = family.thought + family.one.replace("Ré", "salt and " * 50)
    _, streamed = parse(model, job_for(model), text)
    assert sum(isinstance(event, CallArguments) for event in streamed) > 100


@pytest.mark.parametrize(
    ("template", "reply", "arguments"),
    [
        (QWEN, f'<tool_call>{{"arguments": {RE}, "name": "tide"}}</tool_call>', RE),
        (QWEN, '<tool_call>{"name": "tide"}</tool_call>', "{}"),
        (QWEN, r'<tool_call>{"name":"tide","arguments":"{\"a\":1}"}', '{"a":1}'),
        (QWEN, f'<tool_call>[\n{{"name": "tide", "arguments": {RE}}}\n]</tool_call>\n', RE),
        (
            QWEN,
            r'<tool_call>{"name": "tide", "arguments": {"a": "\"}</tool_call>\\"}}</tool_call>',
            r'{"a": "\"}</tool_call>\\"}',
        ),
        (LLAMA, f'<|python_tag|>{{"type":"function","name":"tide","parameters":{RE}}}', RE),
        (MISTRAL_NAMED, f"[TOOL_CALLS]tide{RE}", RE),
        (HARMONY, f" to=functions.tide<|channel|>commentary json<|message|>{RE}<|call|>", RE),
        (HARMONY, "<|channel|>analysis to=functions.tide<|message|><|call|>", "{}"),
    ],
    ids=range(9),
)
def test_other_ways_to_write_a_call(read, template, reply, arguments):
    assert read(template, reply) == ("", "", [("tide", arguments)], "tool_calls")


@pytest.mark.parametrize(
    ("template", "reply", "text"),
    [
        (QWEN, "Use <tool_call> tags, or </think> <tool_", None),
        (QWEN, '<tool_call>\n{"name": "ebb", "arguments": {}}\n</tool_call>', None),
        (QWEN, '<tool_call>{"name": "tide", "arguments": 5}</tool_call>', None),
        (QWEN, " <thinker> and <think>late</think>", None),
        (LLAMA, '{"name": "Ann", "age": 5}', None),
        (LLAMA, "<|python_tag|>print(1)", "print(1)"),
        (MISTRAL_LIST, "[TOOL_CALLS][{oops}] more", "[{oops}] more"),
        (MISTRAL_NAMED, "[TOOL_CALLS]ebb[ARGS]{}", "ebb{}"),
        (HARMONY, "tomorrow", None),
        (HARMONY, "<|channel|>analysis to=python<|message|>1+1<|call|>", "analysis to=python1+1"),
    ],
    ids=range(10),
)
def test_malformed_markup_comes_back_as_text(read, template, reply, text):
    assert read(template, reply) == ("", text or reply, [], "stop")


def test_arguments_that_never_close_are_kept_and_are_no_finished_call(read):
    reply = '<tool_call>{"name": "tide", "arguments": {"port": 1'
    assert read(QWEN, reply) == ("", "", [("tide", '{"port": 1')], "stop")


@pytest.mark.parametrize("name", ["mistral-list", "mistral-named", "harmony"])
def test_text_that_spells_a_special_marker_is_text(with_template, bytewise, name):
    family = FAMILIES[name]
    model, text = with_template(family.template), family.thought + family.one
    choice, _ = parse(model, job_for(model), bytewise(text, special=()))
    assert summary(choice) == ("", text, [], "stop")


def test_markers_are_found_when_special_tokens_are_shown(read):
    params, family = SamplingParams(skip_special_tokens=False), FAMILIES["mistral-named"]
    reply = f"{family.thought}a<|start|>b[ARGS]{family.one}"
    parsed = read(MISTRAL_NAMED, reply, params, {"hide": False})
    assert parsed == ("Hmm", "a<|start|>b[ARGS]", ONE, "tool_calls")


def test_a_marker_past_a_stop_string_is_not_seen(with_template):
    model = with_template(MISTRAL_NAMED)
    job, tokens = job_for(model), model.tokenizer.encode("[THINK]salt pan[/THINK]s")
    [delta] = deltas_of(model, tokens, [], reason="length")
    collector = Collector(job.request, (), logprobs=False, new_parser=job.new_parser)
    stopped = replace(delta, text=b"salt p", finish_reason="stop", stop_reason="ans")
    assert summary(collector.add(stopped)) == ("salt p", "", [], "stop")


def test_a_json_answer_may_quote_a_call(read):
    reply = '["<tool_call>{", "<tool_call>{"name": "tide"}</tool_call>"]'
    params = SamplingParams(structured_outputs={"json": {}})
    assert read(QWEN, reply, params) == ("", reply, [], "stop")


def test_without_tools_a_call_is_text(read):
    reply = FAMILIES["qwen"].one
    assert read(QWEN, reply, tool_choice="none") == ("", reply, [], "stop")


def test_thinking_that_is_off_cut_or_continued(read):
    assert read(QWEN, "<think>a</think>", enable_thinking=False)[:2] == ("", "<think>a</think>")
    assert read(QWEN, "<think>a </thi", settings={"reason": "length"})[:2] == ("a </thi", "")
    assert read(QWEN, "a</think>b")[:2] == ("", "a</think>b")
    for template, begun, reply, expected in [
        (QWEN, "<think>So", "on</think>b", ("on", "b")),
        (QWEN, "At", " noon", ("", " noon")),
        (HARMONY, "At", " noon<|return|>", ("", " noon")),
    ]:
        messages = [*ASK, {"role": "assistant", "content": begun}]
        options = {"add_generation_prompt": False, "continue_final_message": True}
        assert read(template, reply, messages=messages, **options)[:2] == expected


def test_reasoning_tokens_are_those_of_the_block(with_template):
    model, thought = with_template(MISTRAL_NAMED), "[THINK]Let me see[/THINK]"
    choice, _ = parse(model, job_for(model), thought + "At noon")
    assert choice.reasoning_tokens == len(model.tokenizer.encode(thought)) == 5


@pytest.mark.parametrize(
    ("parsers", "name"),
    [
        ({"tool_call_parser": "qwen2d5", "reasoning_parser": "deepseek_r1"}, "qwen"),
        ({"tool_call_parser": "llama3_json"}, "llama"),
        ({"tool_call_parser": "mistral", "reasoning_parser": "mistral"}, "mistral-named"),
        ({"tool_call_parser": "openai"}, "harmony"),
    ],
)
def test_a_parser_can_be_named(with_template, parsers, name):
    family = FAMILIES[name]
    model = with_template("{{ tools }}{{ messages }}", **parsers)
    choice, _ = parse(model, job_for(model), family.thought + family.one)
    assert summary(choice) == ("Hmm" if family.thought else "", "", ONE, "tool_calls")
