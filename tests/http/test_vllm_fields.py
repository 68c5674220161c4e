"""vLLM's fields that cut the prompt, narrow the vocabulary and name the request."""

import pytest

from tests.http.serving import CHAT, COMPLETIONS, CONTEXT, HELLO, refusal, streamed, whole

EOS = 2
LONG = " ".join(map(str, range(CONTEXT)))


def prompt_used(server, path, **ask):
    reply = server.reply(path, return_token_ids=True, **{"max_tokens": 1} | ask)
    return reply.get("prompt_token_ids") or reply["choices"][0]["prompt_token_ids"]


@pytest.mark.parametrize(
    ("path", "given"),
    [(COMPLETIONS, {"prompt": LONG}), (CHAT, {"messages": [{"role": "user", "content": LONG}]})],
)
def test_a_long_prompt_is_cut_only_if_asked(server, path, given):
    def used(keep, **ask):
        return prompt_used(server, path, **given, truncate_prompt_tokens=keep, **ask)

    tokens = server.reply("/tokenize", **given)["tokens"]
    refusal(server.post(path, **given), 400, *given)
    assert used(5) == used(5, truncation_side="left") == tokens[-5:]
    assert used(5, truncation_side="right") == tokens[:5]
    assert used(-1) == used(CONTEXT) == tokens[-CONTEXT:]
    assert used(-1, max_tokens=7) == tokens[-(CONTEXT + 1 - 7) :]


def test_echo_shows_the_prompt_that_was_used(server):
    ask = {"truncate_prompt_tokens": 3, "echo": True, "max_tokens": 0}
    reply = server.reply(COMPLETIONS, prompt=["one two three four five", "one"], **ask)
    assert whole(reply) == [(" three four five", "length"), ("one", "length")]
    assert reply["usage"]["prompt_tokens"] == 4
    assert prompt_used(server, COMPLETIONS, prompt=list(range(999)), **ask) == [996, 997, 998]
    refusal(server.post(COMPLETIONS, prompt="", **ask), 400, "prompt")


def test_only_allowed_tokens_are_drawn(server):
    allowed = [31, 32, 5000, 49151]
    ask = {"prompt": "Hi", "allowed_token_ids": allowed, "n": 2, "seed": 1, "temperature": 50}
    reply = server.reply(COMPLETIONS, return_token_ids=True, logit_bias={"9": 100}, **ask)

    assert {token for choice in reply["choices"] for token in choice["token_ids"]} == set(allowed)
    assert streamed(server.chunks(COMPLETIONS, **ask)) == whole(reply)


@pytest.mark.parametrize(
    "conflict",
    [
        {"allowed_token_ids": [EOS], "min_tokens": 1},
        {"allowed_token_ids": [9], "guided_regex": "a"},
    ],
)
def test_allowed_tokens_that_may_leave_no_choice_are_refused(server, conflict):
    refusal(server.post(COMPLETIONS, prompt="Hi", **conflict), 400, "allowed_token_ids")


def test_request_id_names_the_reply(server):
    ask = {"request_id": "mine", "max_tokens": 2}
    assert server.reply(CHAT, messages=HELLO, **ask)["id"] == "chatcmpl-mine"
    assert {chunk["id"] for chunk in server.chunks(COMPLETIONS, prompt="Hi", **ask)} == {
        "cmpl-mine"
    }
