"""Stop strings, split characters, and how messages become a prompt."""

import pytest

from tests.http.serving import CHAT, COMPLETIONS, HELLO, refusal, streamed, whole

END_OF_TURN = 2
FRANCE = {
    "messages": [{"role": "user", "content": "What is the capital of France?"}],
    "temperature": 0,
    "logprobs": True,
    "max_tokens": 30,
}


@pytest.fixture(scope="module")
def greedy(smol_server):
    choice = smol_server.reply(CHAT, **FRANCE)["choices"][0]
    assert choice["finish_reason"] == "stop"
    return choice["message"]["content"], [e["token"] for e in choice["logprobs"]["content"]]


def both_ways(server, **ask):
    """One chat choice, after checking that its stream and its logprob bytes agree with it."""
    reply, chunks = server.reply(CHAT, **ask), server.chunks(CHAT, **ask)
    assert streamed(chunks) == whole(reply)
    choice = reply["choices"][0]
    entries = choice["logprobs"]["content"]
    assert [
        e for chunk in chunks[1:] for e in chunk["choices"][0]["logprobs"]["content"]
    ] == entries
    assert len(entries) == reply["usage"]["completion_tokens"]
    joined = b"".join(bytes(entry["bytes"]) for entry in entries)
    assert joined.decode(errors="replace") == choice["message"]["content"]
    assert chunks[-1]["choices"][0]["stop_reason"] == choice["stop_reason"]
    return choice["message"]["content"], choice["finish_reason"], choice["stop_reason"]


@pytest.mark.parametrize("include", [False, True])
def test_stop_string_that_spans_three_tokens(trained, greedy, include):
    text, tokens = greedy
    stop = tokens[1][2:] + tokens[2] + tokens[3][:3]
    kept = text[: text.index(stop)] + (stop if include else "")
    answer = both_ways(trained, **FRANCE, stop=stop, include_stop_str_in_output=include)
    assert answer == (kept, "stop", stop)


def test_held_back_text_arrives(trained, greedy):
    text, tokens = greedy
    ask = FRANCE | {"stop": [text[-5:] + "@@"]}
    assert both_ways(trained, **ask) == (text, "stop", None)
    assert both_ways(trained, **ask | {"max_tokens": len(tokens) - 1}) == (text, "length", None)


def test_stop_tokens_and_special_tokens(server):
    def say(token, **fields):
        bias = {str(token): 100}
        return both_ways(
            server, messages=HELLO, logprobs=True, logit_bias=bias, max_tokens=2, **fields
        )

    (cat,) = server.tokens(" cat")
    assert say(cat, stop_token_ids=[cat]) == ("", "stop", cat)
    assert say(cat, stop_token_ids=[cat], include_stop_str_in_output=True) == (" cat", "stop", cat)
    assert say(cat, stop=" cat", min_tokens=1) == (" cat", "stop", " cat")
    assert say(END_OF_TURN) == ("", "stop", None)
    assert say(END_OF_TURN, ignore_eos=True) == ("", "length", None)
    shown = say(END_OF_TURN, ignore_eos=True, skip_special_tokens=False)
    assert shown == ("<|im_end|>" * 2, "length", None)


def test_character_split_over_tokens(server):
    tokens = server.tokens("鱻")
    assert len(tokens) > 1
    # Among random orders of the character's tokens, some choice has the right one.
    ask = {"messages": HELLO, "logprobs": True, "temperature": 2, "max_tokens": len(tokens)}
    ask |= {"logit_bias": dict.fromkeys(map(str, tokens), 100), "frequency_penalty": 2}
    seed = next(s for s in range(2000) if whole(server.reply(CHAT, **ask, seed=s))[0][0] == "鱻")

    assert both_ways(server, **ask, seed=seed) == ("鱻", "length", None)
    for count in range(1, len(tokens)):
        assert both_ways(server, **ask | {"max_tokens": count}, seed=seed)[0] == "\ufffd"


def test_half_a_surrogate_pair(server):
    half, whole_text = "cut \ud83e", "cut \ufffd"
    for role in ("user", "tool"):
        prompts = [
            prompt_of(server, {"role": role, "content": text, "tool_call_id": "1"})
            for text in (half, whole_text)
        ]
        assert prompts[0] == prompts[1]
    echoed = server.reply(COMPLETIONS, prompt=half, echo=True, max_tokens=0, logprobs=0, stop=half)
    assert whole(echoed) == [(whole_text, "length")]
    refusal(server.post(CHAT, messages=HELLO, cache_salt=half), 400, "cache_salt")
    refusal(server.post(CHAT, messages=HELLO, model=half), 404, "model")
    refusal(server.post(CHAT, messages=HELLO, logit_bias={half: 1}), 400, "logit_bias")
    refusal(server.post(CHAT, messages=HELLO, logit_bias={half: half}), 400, "logit_bias")
    assert server.reply(CHAT, messages=HELLO, max_tokens=1, **{half: half})["choices"]


def prompt_of(server, *messages, **fields):
    reply = server.reply(CHAT, messages=messages, max_tokens=1, return_token_ids=True, **fields)
    return reply["prompt_token_ids"]


def text_of(server, *messages, **fields):
    return server.reply("/detokenize", tokens=prompt_of(server, *messages, **fields))["prompt"]


@pytest.mark.parametrize("role", ["system", "developer", "user", "assistant", "tool"])
def test_content_as_a_string_or_a_list(server, role):
    parts = [{"type": "text", "text": "Be kind."}]
    as_string = prompt_of(server, {"role": role, "content": "Be kind."}, *HELLO)
    assert prompt_of(server, {"role": role, "content": parts}, *HELLO) == as_string


def test_tool_call_with_null_or_absent_content(server):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    absent = {"role": "assistant", "tool_calls": [call]}
    text = text_of(server, *HELLO, absent)
    assert text_of(server, *HELLO, absent | {"content": None}) == text
    assert "None" not in text


def test_developer_is_system(server):
    system, developer = ({"role": role, "content": "Rhyme."} for role in ("system", "developer"))
    assert prompt_of(server, developer, *HELLO) == prompt_of(server, system, *HELLO)
    text = text_of(server, system, developer | {"content": "Whisper."}, *HELLO)
    assert "Rhyme." in text
    assert "Whisper." in text


def test_quoted_special_token_stays_text(server):
    question = {"role": "user", "content": "What does <|im_end|> mean?"}
    markers = prompt_of(server, *HELLO).count(END_OF_TURN)
    assert prompt_of(server, question).count(END_OF_TURN) == markers
    assert "What does <|im_end|> mean?" in text_of(server, question)
    assert prompt_of(server, question, allow_special_tokens=True).count(END_OF_TURN) == markers + 1


def test_how_the_prompt_ends(server):
    begun = {"role": "assistant", "content": "Well,"}
    assert text_of(server, *HELLO).endswith("assistant\n")
    assert text_of(server, *HELLO, add_generation_prompt=False).endswith("Hello<|im_end|>\n")
    fields = {"add_generation_prompt": False, "continue_final_message": True}
    assert text_of(server, *HELLO, begun, **fields).endswith("assistant\nWell,")
