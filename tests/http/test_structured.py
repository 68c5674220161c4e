"""Structured output, in each way that clients ask for it."""

import json
import re

import pytest
from pydantic import BaseModel

from tests.http.serving import CHAT, COMPLETIONS, HELLO, NAME, refusal, streamed, whole

FLAG = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
OPEN_FLAG = {key: value for key, value in FLAG.items() if key != "additionalProperties"}
SPACED_FLAG = r'\{\s*"ok"\s*:\s*(true|false)\s*\}'
NODE = {"type": "object", "properties": {"next": {"$ref": "#"}}, "required": ["next"]}
GBNF = """
root ::= "caf\\u00e9 " digit  # a comment with " and |
       | "th\\u00e9 " digit
digit ::= [0-9]
"""


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"response_format": schema_format(FLAG)}, SPACED_FLAG),
        ({"response_format": {"type": "regex_schema", "regex_schema": r"\d/\d"}}, "[0-9]/[0-9]"),
        ({"guided_json": json.dumps(FLAG), "guided_whitespace_pattern": ""}, r'\{"ok":\w+\}'),
        ({"guided_regex": "[ab]{3}\n", "response_format": {"type": "text"}}, "[ab]{3}\n"),
        ({"guided_choice": ['a"b', "c\\\x7f", "cut \ud83e"]}, 'a"b|c\\\\\x7f|cut \ufffd'),
        ({"guided_grammar": GBNF}, r"(café|thé) \d"),
        ({"structured_outputs": {"grammar": 'start: "(" start ")" | "x"'}}, r"\(*x\)*"),
        ({"structured_outputs": {"choice": [f"n{i}." for i in range(3000)]}}, r"n\d+\."),
        (
            {"structured_outputs": {"json": FLAG, "disable_any_whitespace": True, "regex": None}},
            r'\{"ok":(true|false)\}',
        ),
        (
            {
                "response_format": schema_format(OPEN_FLAG),
                "structured_outputs": {"disable_additional_properties": True},
            },
            SPACED_FLAG,
        ),
    ],
)
def test_every_choice_has_the_form_streamed_or_not(server, fields, pattern):
    body = {"prompt": "Hello", "n": 3, "seed": 1, "max_tokens": 120, **fields}
    choices = whole(server.reply(COMPLETIONS, **body))
    assert streamed(server.chunks(COMPLETIONS, **body)) == choices
    for text, reason in choices:
        assert re.fullmatch(pattern, text)
        assert reason == "stop"


def test_the_openai_client_parses_an_answer_into_its_model(server):
    class Inner(BaseModel):
        ok: bool

    class Outer(BaseModel):
        inner: Inner
        note: None

    reply = server.openai.chat.completions.parse(
        model=NAME, messages=HELLO, response_format=Outer, seed=1
    )
    assert isinstance(reply.choices[0].message.parsed.inner.ok, bool)


def test_json_object_and_open_schemas(server):
    closer = dict.fromkeys(server.tokens("}"), 100)
    body = {"messages": HELLO, "seed": 1, "logit_bias": closer, "max_tokens": 40}
    ((text, _),) = whole(server.reply(CHAT, response_format={"type": "json_object"}, **body))
    assert text.startswith("{")
    for schema in ({}, True, {**NODE, "required": []}, {"anyOf": [NODE, {"type": "null"}]}):
        server.reply(CHAT, messages=HELLO, max_tokens=2, response_format=schema_format(schema))


@pytest.mark.parametrize("space", ["\n", " "])
def test_whitespace_is_bounded(server, space):
    bias = {server.tokens(space)[0]: 100}
    reply = server.reply(CHAT, messages=HELLO, logit_bias=bias, response_format=schema_format(FLAG))
    ((text, reason),) = whole(reply)
    assert space in text
    assert (json.loads(text).keys(), reason) == ({"ok"}, "stop")


def test_characters_that_span_tokens_stay_whole_and_logprobs_stay_the_models(server):
    body = {"messages": HELLO, "temperature": 0, "logprobs": True, "top_logprobs": 10}
    form = {"response_format": schema_format({"const": "🦩 鱻 ok"})}
    reply = server.reply(CHAT, **body, **form)
    entries = reply["choices"][0]["logprobs"]["content"]

    assert whole(reply) == [('"🦩 鱻 ok"', "stop")]
    assert bytes(byte for entry in entries for byte in entry["bytes"]).decode() == '"🦩 鱻 ok"'
    free = server.reply(CHAT, max_tokens=1, **body)["choices"][0]["logprobs"]["content"]
    assert entries[0]["top_logprobs"] == free[0]["top_logprobs"]
    for limit in range(1, len(entries) + 1):
        cut = {**body, **form, "max_tokens": limit}
        assert streamed(server.chunks(CHAT, **cut)) == whole(server.reply(CHAT, **cut))


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "strng"}, "strng"),
        ({"enum": []}, "Unsatisfiable"),
        (False, "Unsatisfiable"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "format": "postcode"}, "postcode"),
        ({"const": [2**53 + 1]}, "2**53"),
        (NODE, "without end"),
        ({"x-guidance": 3}, "x-guidance"),
        ({"description": "x" * 2**20}, "1048576"),
        ([1], "must be an object"),
    ],
)
def test_a_broken_schema_is_refused_before_the_first_byte(server, schema, cause):
    response = server.post(CHAT, messages=HELLO, stream=True, response_format=schema_format(schema))
    assert cause in refusal(response, param="response_format")


def test_a_reference_is_never_fetched(server, tmp_path):
    (tmp_path / "flag.json").write_text(json.dumps(FLAG))
    for uri in ((tmp_path / "flag.json").as_uri(), f"http://127.0.0.1:{server.port}/openapi.json"):
        response = server.post(COMPLETIONS, prompt="Hi", guided_json={"$ref": uri})
        assert "does not fetch" in refusal(response, param="guided_json")


@pytest.mark.parametrize(
    ("param", "value", "cause"),
    [
        ("response_format", {"type": "yaml"}, "yaml"),
        ("response_format", {"type": "json_schema", "json_schema": {}}, "schema is required"),
        ("guided_json", "{", "not JSON"),
        ("guided_json", '{"const": NaN}', "not JSON"),
        ("guided_regex", "a(", "unclosed group"),
        ("guided_regex", "a\\", "backslash"),
        ("guided_regex", r"[^\s\S]", "allows no token"),
        ("guided_choice", [], "one or more"),
        ("guided_grammar", "root ::= missing", "missing"),
        ("guided_grammar", 'start: "a"\nother: (', "2("),
        ("guided_grammar", 'root ::= "a"\n' * 6000, "65536"),
        ("structured_outputs", {"regex": "a", "choice": ["a"]}, "regex and choice"),
        ("structured_outputs", {"regex": "a", "disable_any_whitespace": True}, "only to JSON"),
        ("structured_outputs", {"structural_tag": "{}"}, "structural_tag"),
        ("structured_outputs", {"regex": 3}, "must be a string"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_constraint_is_named(server, param, value, cause):
    response = server.post(COMPLETIONS, prompt=["a", "b"], max_tokens=0, **{param: value})
    assert cause in refusal(response, param=param)


def test_two_constraints_are_refused(server):
    response = server.post(
        COMPLETIONS, prompt="a", guided_json=FLAG, response_format=schema_format(FLAG)
    )
    assert "response_format" in refusal(response, param="guided_json")


def test_a_dead_end_in_mid_answer_is_the_callers_error(server):
    body = {"prompt": "Hi", "guided_grammar": 'start: "1" /[^\\s\\S]/'}
    assert "after 1 tokens" in refusal(server.post(COMPLETIONS, **body), param="guided_grammar")
    assert server.chunks(COMPLETIONS, **body)[-1]["error"]["param"] == "guided_grammar"
