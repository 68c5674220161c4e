"""Generate, and each capability that GetModelInfo advertises or denies."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from saltern.contracts.openengine import schema
from tests.fleet.nodes import NAME
from tests.grpc_api.client import ENDLESS, PROMPT, Client, Code, collect, refused
from tests.launch.commands import wait_for

Reason, Mode = schema.FinishReason, schema.GuidedDecodingMode
GREEDY = {"prompt": PROMPT, "sampling": {"temperature": 0}}
MANUAL = (Path(__file__).parents[2] / "docs/reference/grpc.md").read_text()


@pytest.fixture(scope="module")
def node(fleet):
    return fleet.serve("--max-num-seqs", 1, "--max-queued-requests", 2).ready()


@pytest.fixture(scope="module")
def client(node):
    return Client(node.grpc)


@pytest.fixture(scope="module")
def model(client):
    return client("GetModelInfo", model=NAME)


def test_tokens_text_and_logprob_bits_are_those_of_http(client, node):
    sampling = {"temperature": 0.9, "top_p": 0.95, "top_k": 40, "min_p": 0.01, "seed": 2**63 + 5}
    sampling |= {"frequency_penalty": 0.5, "presence_penalty": 0.3, "repetition_penalty": 1.2}
    result = client.generate(
        request_id="same",
        model=NAME,
        prompt=PROMPT,
        sampling=sampling | {"num_sequences": 3},
        stopping={"max_tokens": 12},
        response={"return_output_logprobs": True, "return_prompt_logprobs": True},
    )
    body = {"prompt": PROMPT, "n": 3, "max_tokens": 12, "logprobs": 0, "prompt_logprobs": 0}
    reply = node.http.post("/v1/completions", json=body | sampling | {"return_token_ids": True})
    choices = reply.json()["choices"]
    assert len({choice["text"] for choice in choices}) == 3
    for index, choice in enumerate(choices):
        assert (result.ids(index), result.text(index)) == (choice["token_ids"], choice["text"])
        assert [t.logprob for t in result.tokens(index)] == choice["logprobs"]["token_logprobs"]
        assert result.finished(index).reason == Reason.LENGTH
    first, *rest = result.responses[0].prompt.tokens
    assert not (first.HasField("logprob") or first.HasField("rank") or first.candidates)
    scores = [
        entry[str(t.token_id)]
        for t, entry in zip(rest, choices[0]["prompt_logprobs"][1:], strict=True)
    ]
    assert [(t.logprob, t.rank) for t in rest] == [(s["logprob"], s["rank"]) for s in scores]
    assert result.last.request_id == "same"
    assert result.last.usage.prompt_tokens == reply.json()["usage"]["prompt_tokens"]


def test_bytes_written_without_our_schema_are_understood(client):
    # request_id "r", token_ids [5, 6], sampling.temperature 0, stopping.max_tokens 1
    request = bytes.fromhex("0a0172 2204 0a020506 2a09 090000000000000000 3202 0801")
    call = client.channel.unary_stream("/openengine.v1.Inference/Generate")
    token, last = call(request, timeout=90)
    assert token.startswith(bytes.fromhex("0a0172 1a")) and token[5:7] == bytes.fromhex("0800")
    # finished: output_index 0 and LENGTH. usage: 2, 1, 3, and 0 cached.
    assert last == bytes.fromhex("0a0172 2a04 0800 1002 5208 0802 1001 1803 2000")
    with refused(Code.INVALID_ARGUMENT, "not a valid GenerateRequest"):
        list(call(b"\xff\xff", timeout=90))
    with refused(Code.RESOURCE_EXHAUSTED, "67108864"):
        list(call(bytes(2**26 + 1), timeout=90))


def test_no_capability_goes_untried(model):
    """A new one needs a test in this file."""
    flags = {
        field.name: value
        for message in (model, model.generation)
        for field, value in message.ListFields()
        if field.name.startswith("supports_")
    }
    assert flags == {
        "supports_text_input": True,
        "supports_token_ids_input": True,
        "supports_priority": True,
        "supports_stop_in_output": True,
        "supports_cache_salt": True,
        "supports_prefix_cache_bypass": True,
        "supports_lora": True,
        "supports_multimodal": False,
    }


def test_text_and_its_token_ids_give_one_answer(client, node):
    ids = node.http.post("/tokenize", json={"prompt": PROMPT}).json()["tokens"]
    by_text = client.generate(**GREEDY)
    by_ids = client.generate(token_ids={"ids": ids}, sampling={"temperature": 0})
    assert by_ids.ids() == by_text.ids() and len(by_ids.ids()) == 16
    assert "".join(token.token for token in by_ids.tokens()) == by_ids.text()
    assert not any(token.HasField("logprob") for token in by_ids.tokens())


@pytest.mark.parametrize("part", ["prompt", "output"])
def test_candidates_are_given_in_the_advertised_modes_alone(client, model, part):
    able = getattr(model.generation, f"{part}_logprobs")

    def ask(**selection):
        result = client.generate(prompt="a b c", response={f"{part}_candidates": selection})
        return result.tokens() if part == "output" else result.events("prompt")[0].tokens[1:]

    assert able.supported
    assert able.candidate_selection_modes == [schema.CandidateTokenSelectionMode.TOP_N]
    tokens = ask(top_n=able.max_top_n)
    assert tokens
    for token in tokens:
        assert [each.rank for each in token.candidates] == list(range(1, able.max_top_n + 1))
        assert token.logprob <= token.candidates[0].logprob
    with refused(Code.INVALID_ARGUMENT, f"response.{part}_candidates.top_n"):
        ask(top_n=able.max_top_n + 1)
    for selection in ({"all": {}}, {"token_ids": {"ids": [1]}}):
        with refused(Code.UNIMPLEMENTED, f"{part}_candidates"):
            ask(**selection)


def test_scoring_starts_at_the_offset(client):
    asked = {"return_prompt_logprobs": True, "prompt_logprob_start": 3}
    result = client.generate(
        token_ids={"ids": range(9, 14)}, response=asked, stopping={"max_tokens": 0}
    )
    tokens = result.events("prompt")[0].tokens
    assert [token.token_id for token in tokens] == list(range(9, 14))
    assert [token.HasField("logprob") for token in tokens] == [False] * 3 + [True] * 2


GUIDES = {
    Mode.JSON_SCHEMA: ({"json_schema": json.dumps({"enum": [[1], [2]]})}, r"\[\s*[12]\s*\]"),
    Mode.REGEX: ({"regex": "[0-9]{4}", "backend": "llguidance"}, "[0-9]{4}"),
    Mode.EBNF_GRAMMAR: ({"ebnf_grammar": 'root ::= "x" ("y" | "z")'}, "x[yz]"),
    Mode.CHOICE: ({"choice": {"choices": ["salt", "brine"]}}, "salt|brine"),
    Mode.JSON_OBJECT: ({"json_object": {}}, r'\{\s*["}].*'),
    Mode.STRUCTURAL_TAG: ({"structural_tag": "{}"}, None),
}


@pytest.mark.parametrize("mode", [mode for mode in Mode if mode], ids=lambda mode: mode.name)
def test_a_guide_works_if_it_is_advertised(client, model, mode):
    guide, pattern = GUIDES[mode]
    request = GREEDY | {"guided": guide, "stopping": {"max_tokens": 100}}
    assert model.generation.guided_decoding.supported
    if mode not in model.generation.guided_decoding.modes:
        with refused(Code.UNIMPLEMENTED, "guided.structural_tag"):
            client.generate(**request)
        return
    result = client.generate(**request)
    assert re.fullmatch(pattern, result.text(), re.DOTALL)
    if mode != Mode.JSON_OBJECT:
        # The protocol gives every STOP a match. The message tells this from a token that was drawn.
        assert result.finished().stop_match.eos_token_id == 2 != result.ids()[-1]
        assert result.finished().message == "The guide is complete."


def test_the_models_own_end_is_named(client):
    # The guide could go on, and the end is one of very few tokens that it allows.
    guide = {"ebnf_grammar": 'start: "a" <[7]>*'}
    result = client.generate(prompt="a", guided=guide, sampling={"temperature": 50, "seed": 1})
    assert result.ids()[-1] == result.finished().stop_match.eos_token_id == 2
    assert not result.finished().message


def test_a_stop_says_what_matched_and_may_stay_in_the_text(client):
    whole = client.generate(**GREEDY).tokens()
    at = next(
        at for at in range(1, 16) if whole[at].token not in "".join(t.token for t in whole[:at])
    )
    before, stop = "".join(token.token for token in whole[:at]), whole[at]
    for condition in ({"stop_text": stop.token}, {"stop_token_id": stop.token_id}):
        for kept in (False, True):
            stopping = {"conditions": [condition], "include_stop_in_output": kept}
            result = client.generate(**GREEDY, stopping=stopping)
            assert result.text() == before + stop.token * kept
            assert result.finished().stop_match == schema.StopMatch(**condition)
    stopping = {"conditions": [{"stop_token_id": stop.token_id}], "min_tokens": at + 2}
    assert len(client.generate(**GREEDY, stopping=stopping).ids()) >= at + 2


def test_a_salt_has_a_cache_of_its_own(client):
    def cached(salt):
        return client.generate(**GREEDY, kv={"cache_salt": salt}).last.usage.cached_prompt_tokens

    assert [cached(salt) for salt in ("one", "one", "two")] == [0, 16, 0]


def test_a_bypass_reads_nothing_from_the_cache_and_still_fills_it(client):
    def ask(bypass):
        return client.generate(**GREEDY, kv={"cache_salt": "by", "bypass_prefix_cache": bypass})

    results = [ask(bypass) for bypass in (True, False, True)]
    assert [each.last.usage.cached_prompt_tokens for each in results] == [0, 16, 0]
    assert results[0].ids() == results[1].ids() == results[2].ids()


def test_the_advertised_limits_are_reached_and_not_passed(client, model):
    most, context = model.generation.max_num_sequences, model.max_context_length

    def ask(n=1, length=1, max_tokens=1):
        stopping = {"max_tokens": max_tokens, "ignore_eos": True}
        return client.generate(
            token_ids={"ids": [7] * length}, sampling={"num_sequences": n}, stopping=stopping
        ).last.usage

    assert ask(n=most).completion_tokens == most
    assert ask(length=context).prompt_tokens == context
    assert ask(max_tokens=model.max_output_tokens).completion_tokens == model.max_output_tokens
    for over in ({"n": most + 1}, {"length": context + 1}, {"max_tokens": context + 1}):
        with refused(Code.INVALID_ARGUMENT):
            ask(**over)


def test_a_larger_priority_goes_first_and_a_full_queue_refuses(client):
    def start(priority):
        headers = [("openengine-priority", str(priority))]
        return client.accepted(request_id=f"p{priority}", headers=headers, **ENDLESS)

    first = start(9)
    next(first)
    low, high = start(-1), start(5)
    with refused(Code.RESOURCE_EXHAUSTED) as caught:
        client.generate(prompt="More")
    assert int(dict(caught.value.trailing_metadata())["grpc-retry-pushback-ms"]) >= 1000
    first.cancel()
    next(high)
    client("Abort", request_id="p-1")
    assert collect(low).last.usage.completion_tokens == 0
    high.cancel()
    wait_for(client.is_idle)


BAD = Code.INVALID_ARGUMENT
REFUSALS = [
    ({"prompt": None}, BAD, "prompt or token_ids"),
    ({"prompt": ""}, BAD, "prompt must not be empty"),
    ({"prompt": None, "token_ids": {"ids": [2**32 - 1]}}, BAD, "token_ids"),
    ({"prompt": "a " * 2**20}, BAD, "512"),
    ({"model": "é" * 9999}, Code.NOT_FOUND, NAME),
    ({"request_id": "x" * 257}, BAD, "request_id"),
    ({"sampling": {"num_sequences": 0}}, BAD, "sampling.num_sequences"),
    ({"sampling": {"temperature": float("nan")}}, BAD, "temperature"),
    ({"stopping": {"conditions": [{}]}}, BAD, "stopping.conditions"),
    ({"stopping": {"conditions": [{"stop_text": "a"}] * 65}}, BAD, "64"),
    ({"stopping": {"conditions": [{"stop_token_id": 10**6}]}}, BAD, "stopping.conditions"),
    ({"response": {"prompt_logprob_start": 1}}, BAD, "return_prompt_logprobs"),
    ({"response": {"prompt_logprob_start": 9, "return_prompt_logprobs": True}}, BAD, "at most"),
    (
        {"response": {"return_output_logprobs": False, "output_candidates": {"top_n": 1}}},
        BAD,
        "contradicts",
    ),
    ({"kv": {"cache_salt": ""}}, BAD, "cache_salt"),
    ({"kv": {"session": {"session_id": "x"}}}, Code.FAILED_PRECONDITION, "role"),
    ({"guided": {"regex": "("}}, BAD, "guided.regex"),
    ({"guided": {"json_schema": "{"}}, BAD, "guided.json_schema"),
    ({"guided": {"choice": {}}}, BAD, "guided.choice"),
    ({"guided": {"regex": "a", "backend": "xgrammar"}}, Code.UNIMPLEMENTED, "guided.backend"),
    ({"media": [{"raw_bytes": b"x"}]}, Code.UNIMPLEMENTED, "media"),
    ({"lora_name": "pirate"}, Code.NOT_FOUND, "pirate"),
    ({"headers": [("openengine-priority", "1")] * 2}, BAD, "only once"),
    ({"headers": [("openengine-priority", "1.5")]}, BAD, "openengine-priority"),
    ({"headers": [("openengine-priority", str(2**31))]}, BAD, "openengine-priority"),
    ({"headers": [("openengine-routing-key", "")]}, BAD, "openengine-routing-key"),
    ({"headers": [("openengine-target-dp-rank", "-0")]}, BAD, "integer"),
    ({"headers": [("openengine-target-dp-rank", "1")]}, BAD, "only rank 0"),
]


@pytest.mark.parametrize(("fields", "code", "words"), REFUSALS, ids=range(len(REFUSALS)))
def test_a_refusal_is_a_status_with_no_message(client, fields, code, words):
    with refused(code, words):
        next(client("Generate", **{"prompt": "Hello"} | fields))


def test_what_changes_no_answer_passes_and_the_trace_is_logged(client, node):
    trace = "4bf92f3577b34da6a3ce929d0e0e4736"
    headers = [("openengine-routing-key", "k"), ("openengine-target-dp-rank", "0")]
    headers += [("traceparent", f"00-{trace}-00f067aa0ba902b7-01"), ("blob-bin", b"\xff")]
    result = client.generate(**GREEDY, request_id="a\nb", headers=headers, extra={"unknown": 1})
    assert result.ids() == client.generate(**GREEDY).ids()
    wait_for(lambda: f'trace_id={trace} request_id="a\\nb"' in node.log)
    assert "salt pans" not in node.log


def test_the_manuals_program(node, capsys):
    (program,) = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)
    exec(program.replace("127.0.0.1:50051", node.grpc), {})
    assert re.fullmatch(r"(yes|no)\n", capsys.readouterr().out)


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="needs grpcurl")
def test_the_manuals_grpcurl_commands(node):
    commands = "\n".join(re.findall(r"^grpcurl (?:.*\\\n)*.*", MANUAL, re.MULTILINE))
    script = commands.replace("127.0.0.1:50051", node.grpc)
    output = subprocess.check_output(
        ["sh", "-ec", script], text=True, env={"PATH": os.environ["PATH"]}
    )
    for words in ("openengine.v1.Control", "SERVING", '"engineName": "saltern"', '"usage"'):
        assert words in output
