"""Logprobs in each spelling."""

import pytest

from tests.http.serving import CHAT, COMPLETIONS, HELLO


@pytest.mark.parametrize("count", [0, 1, 10, 20])
@pytest.mark.parametrize("top_k", [0, 1])
def test_chat_has_exactly_the_alternatives_asked_for(server, count, top_k):
    ask = {"messages": HELLO, "max_tokens": 4, "seed": 1, "top_k": top_k}
    reply = server.reply(CHAT, **ask, logprobs=True, top_logprobs=count)
    entries = reply["choices"][0]["logprobs"]["content"]
    assert len(entries) == 4
    for entry in entries:
        top = [other["logprob"] for other in entry["top_logprobs"]]
        assert len(top) == count
        assert top == sorted(top, reverse=True)
        assert all(entry["logprob"] <= best <= 0 for best in top[:1])


@pytest.mark.parametrize("fields", [{"echo": True, "logprobs": 2}, {"prompt_logprobs": 2}])
def test_a_cache_hit_changes_no_prompt_score(server, fields):
    ask = {"prompt": list(range(2000, 2100)), "max_tokens": 1, "seed": 1, "top_k": 1}
    cold = server.reply(COMPLETIONS, **ask, **fields, cache_salt=f"cold {fields}")["choices"][0]
    server.reply(COMPLETIONS, **ask)
    assert server.reply(COMPLETIONS, **ask, **fields)["choices"][0] == cold
    scores = cold.get("prompt_logprobs") or cold["logprobs"]["token_logprobs"][:-1]
    assert [score is None for score in scores] == [True] + [False] * 99


@pytest.mark.parametrize("echo", [False, True])
def test_offsets_locate_each_token_streamed_or_not(server, echo):
    words = server.tokens(" one two three")
    ask = {"prompt": "Café 🦩 menu:", "echo": echo, "logprobs": 2, "seed": 4, "max_tokens": 5}
    ask["logit_bias"] = dict.fromkeys(map(str, words), 100)
    choice = server.reply(COMPLETIONS, **ask)["choices"][0]
    scored = choice["logprobs"]
    pieces = [chunk["choices"][0]["logprobs"] for chunk in server.chunks(COMPLETIONS, **ask)]

    assert {key: [item for piece in pieces for item in piece[key]] for key in scored} == scored
    assert len(scored["tokens"]) == 5 + echo * len(server.tokens(ask["prompt"]))
    for token, logprob, top, offset in zip(*scored.values(), strict=True):
        assert token.startswith("bytes:\\x") or choice["text"].startswith(token, offset)
        assert (logprob, top) == (None, None) or (top[token] == logprob and len(top) in (2, 3))


def test_scoring_a_prompt_without_generating(server):
    reply = server.reply(COMPLETIONS, prompt="A b c", max_tokens=0, echo=True, logprobs=1)
    choice = reply["choices"][0]
    assert (choice["text"], choice["finish_reason"]) == ("A b c", "length")
    assert choice["logprobs"]["tokens"] == ["A", " b", " c"]
    assert choice["logprobs"]["text_offset"] == [0, 1, 3]
    assert reply["usage"]["completion_tokens"] == 0
    single = server.reply(COMPLETIONS, prompt="A", max_tokens=0, echo=True, logprobs=1)
    assert single["choices"][0]["logprobs"]["token_logprobs"] == [None]


def test_echo_and_prompt_logprobs_keep_their_own_counts(server):
    ask = {"prompt": [900, 901], "max_tokens": 0, "echo": True, "return_tokens_as_token_ids": True}
    for legacy, modern in ((0, 3), (3, 0)):
        choice = server.reply(COMPLETIONS, **ask, logprobs=legacy, prompt_logprobs=modern)
        choice = choice["choices"][0]
        assert choice["logprobs"]["tokens"] == ["token_id:900", "token_id:901"]
        assert len(choice["logprobs"]["top_logprobs"][1]) == legacy + 1
        assert len(choice["prompt_logprobs"][1]) == modern + 1


def test_chat_prompt_logprobs(server):
    ask = {"messages": HELLO, "max_tokens": 2, "prompt_logprobs": 1, "return_token_ids": True}
    reply = server.reply(CHAT, **ask)
    first, *rest = reply["prompt_logprobs"]
    assert first is None
    for token, scores in zip(reply["prompt_token_ids"][1:], rest, strict=True):
        assert scores[str(token)].keys() == {"logprob", "rank", "decoded_token"}
    assert server.chunks(CHAT, **ask)[0]["prompt_logprobs"] == reply["prompt_logprobs"]
