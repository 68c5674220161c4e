"""Replies and streams: their shapes, their choices and their usage."""

import json

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.http.serving import CHAT, COMPLETIONS, HELLO, NAME, SLOTS, parse_events, streamed, whole

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on completions

USAGE = {"include_usage": True}


def test_official_client_chats(trained):
    ask = {
        "model": "smol",
        "messages": [{"role": "user", "content": "What is the capital of France?"}],
        "temperature": 0,
        "max_completion_tokens": 30,
    }
    reply = trained.openai.chat.completions.create(**ask)
    with trained.openai.chat.completions.stream(**ask, stream_options=USAGE) as stream:
        gathered = stream.get_final_completion()

    assert "Paris" in reply.choices[0].message.content
    assert gathered.choices[0].message.content == reply.choices[0].message.content
    assert gathered.choices[0].message.role == "assistant"
    assert gathered.choices[0].finish_reason == reply.choices[0].finish_reason == "stop"
    assert gathered.usage.total_tokens == reply.usage.total_tokens


def test_official_client_completes(server):
    ask = {"model": NAME, "prompt": "Once", "seed": 1, "extra_body": {"ignore_eos": True}}
    reply = server.openai.completions.create(**ask)
    chunks = server.openai.completions.create(**ask, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == reply.choices[0].text
    assert reply.usage.completion_tokens == 16


def test_official_client_gathers_interleaved_choices(server):
    ask = {"model": NAME, "messages": HELLO, "n": 6, "seed": 3, "max_tokens": 8, "logprobs": True}
    ask["stop"] = [f"{letter}@" for letter in "adenrst"]  # holds some first tokens back
    with server.openai.chat.completions.stream(**ask) as stream:
        gathered = stream.until_done().current_completion_snapshot
    reply = server.openai.chat.completions.create(**ask)
    for choice, expected in zip(gathered.choices, reply.choices, strict=True):
        assert (choice.index, choice.message.content) == (expected.index, expected.message.content)
        assert choice.logprobs.content == expected.logprobs.content


def test_replies_fit_the_official_types(server, tiny_served):
    ask = {"messages": HELLO, "max_tokens": 3, "n": 2, "logprobs": True, "top_logprobs": 2}
    chunks = server.chunks(CHAT, **ask, stream_options=USAGE)
    replies = [
        ChatCompletion.model_validate(server.reply(CHAT, **ask), strict=True),
        Completion.model_validate(server.reply(COMPLETIONS, prompt="A", logprobs=1), strict=True),
        *(ChatCompletionChunk.model_validate(chunk, strict=True) for chunk in chunks),
    ]
    assert {reply.system_fingerprint for reply in replies} == {tiny_served.info.fingerprint}
    assert len({chunk["id"] for chunk in chunks}) == 1
    assert [chunk["usage"] is None for chunk in chunks] == [True] * (len(chunks) - 1) + [False]
    deltas = [choice["delta"] for chunk in chunks for choice in chunk["choices"]]
    assert sum("role" in delta for delta in deltas) == 2


def test_choices_differ_and_repeat(server):
    ask = {"messages": HELLO, "seed": 7, "temperature": 1, "max_tokens": 30}
    first = whole(server.reply(CHAT, **ask, n=4))
    assert len(set(first)) == 4
    assert whole(server.reply(CHAT, **ask, n=4)) == first
    assert whole(server.reply(CHAT, **ask, n=2)) == first[:2]


def test_choices_that_end_at_different_times_reach_a_late_reader(server):
    ask = {"prompt": "Hi", "n": 6, "seed": 3, "stop": [".", "ar", "es"], "max_tokens": 12}
    with server.http.stream("POST", COMPLETIONS, json={**ask, "stream": True}) as response:
        reply = server.reply(COMPLETIONS, **ask, return_token_ids=True)
        chunks = parse_events(response.read())
    assert streamed(chunks) == whole(reply)
    assert len({len(choice["token_ids"]) for choice in reply["choices"]}) > 1


def test_usage_counts_the_prompt_once(server):
    ask = {"prompt": list(range(1000, 1100)), "n": 5, "max_tokens": 2, "ignore_eos": True}
    cold = server.reply(COMPLETIONS, **ask)["usage"]
    warm = server.reply(COMPLETIONS, **ask)["usage"]
    last = server.chunks(COMPLETIONS, **ask, stream_options=USAGE)[-1]
    assert cold == {
        "prompt_tokens": 100,
        "completion_tokens": 10,
        "total_tokens": 110,
        "prompt_tokens_details": {"cached_tokens": 0},
        "completion_tokens_details": {
            "reasoning_tokens": 0,
            "accepted_prediction_tokens": 0,
            "rejected_prediction_tokens": 0,
        },
    }
    assert warm == cold | {"prompt_tokens_details": {"cached_tokens": 96}}
    assert (last["choices"], last["usage"]) == ([], warm)


def test_continuous_usage(server):
    options = {"continuous_usage_stats": True}
    ask = {"prompt": "Hi", "max_tokens": 3, "ignore_eos": True, "stream_options": options}
    chunks = server.chunks(COMPLETIONS, **ask)
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [1, 2, 3]


@pytest.mark.parametrize("as_ids", [False, True])
def test_prompt_list_is_answered_in_order(server, as_ids):
    texts = ["A long story. " * 30, "Short"]
    tokens = [server.tokens(text) for text in texts]
    ask = {"prompt": tokens if as_ids else texts, "n": 2, "echo": True, "seed": 1, "max_tokens": 4}
    reply = server.reply(COMPLETIONS, **ask)
    chunks = server.chunks(COMPLETIONS, **ask, stream_options=USAGE)
    assert [text.startswith(texts[i // 2]) for i, (text, _) in enumerate(whole(reply))] == [
        True
    ] * 4
    assert streamed(chunks) == whole(reply)
    assert reply["usage"]["prompt_tokens"] == sum(map(len, tokens))
    assert chunks[-1]["usage"]["total_tokens"] == reply["usage"]["total_tokens"]


def test_more_choices_than_slots_are_served_in_waves(server):
    reply = server.reply(CHAT, messages=HELLO, n=SLOTS + 1, max_tokens=2)
    assert len(whole(reply)) == SLOTS + 1


def test_best_of_returns_the_likeliest_and_bills_all(server):
    ask = {"prompt": ["Hi", "Ho"], "seed": 5, "max_tokens": 4, "ignore_eos": True}
    every = server.reply(COMPLETIONS, **ask, n=4, logprobs=0)["choices"]
    best = server.reply(COMPLETIONS, **ask, best_of=4)
    expected = [
        max(group, key=lambda choice: sum(choice["logprobs"]["token_logprobs"]))["text"]
        for group in (every[:4], every[4:])
    ]
    assert [text for text, _ in whole(best)] == expected
    assert best["usage"]["completion_tokens"] == 32
    assert best["choices"][0]["logprobs"] is None


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_only_the_same_salt_shares_the_cache(server, path):
    text = f"{path} " + "salt " * 90
    ask = {"prompt": text, "messages": [{"role": "user", "content": text}], "max_tokens": 1}
    replies = [server.reply(path, **ask, cache_salt=f"{path}{salt}") for salt in "abca"]
    cached = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies]
    assert [count > 0 for count in cached] == [False, False, False, True]


def test_token_ids_come_back_whole_or_as_deltas(server):
    ask = {"messages": HELLO, "seed": 2, "max_tokens": 5, "return_token_ids": True}
    reply, chunks = server.reply(CHAT, **ask), server.chunks(CHAT, **ask)
    deltas = [token for chunk in chunks[1:] for token in chunk["choices"][0]["token_ids"]]
    assert deltas == reply["choices"][0]["token_ids"]
    assert [chunk.get("prompt_token_ids") for chunk in chunks[:2]] == [
        reply["prompt_token_ids"],
        None,
    ]


@pytest.mark.parametrize(
    "field",
    [
        {"seed": 2},
        {"temperature": 0.3},
        {"top_p": 0.01},
        {"top_k": 1},
        {"min_p": 1.0},
        {"presence_penalty": 2},
        {"frequency_penalty": 2},
        {"repetition_penalty": 0.1},
        {"logit_bias": {"500": 100}},
    ],
    ids=json.dumps,
)
def test_each_sampling_field_reaches_the_engine(server, field):
    few_tokens = {str(token): 30 for token in range(500, 520)}  # so that penalties have repeats
    ask = {"prompt": "Hi", "seed": 1, "max_tokens": 30, "n": 4, "logit_bias": few_tokens}
    plain = whole(server.reply(COMPLETIONS, **ask))
    assert whole(server.reply(COMPLETIONS, **ask | field)) != plain
