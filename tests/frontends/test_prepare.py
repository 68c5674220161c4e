from dataclasses import replace

import pytest

from saltern.contracts.errors import InvalidRequest
from saltern.contracts.sampling import SamplingParams
from tests.text.folders import load, make_sentencepiece

CONTEXT = 256


def prepare(served, prompt=(5,), *, cache_salt=None, stream=False, **params):
    return served.prepare(
        prompt, SamplingParams(**params), request_id="r", cache_salt=cache_salt, stream=stream
    )


def user(content):
    return [{"role": "user", "content": content}]


@pytest.mark.parametrize("length", [CONTEXT - 1, CONTEXT, CONTEXT + 1])
@pytest.mark.parametrize("max_tokens", [None, 0, 1, 2, 3])
def test_the_context_edge_is_exact(served, length, max_tokens):
    if length <= CONTEXT and length + (max_tokens or 0) <= CONTEXT + 1:
        job = prepare(served, [5] * length, max_tokens=max_tokens)
        rest = CONTEXT + 1 - length
        assert job.request.sampling.max_tokens == (rest if max_tokens is None else max_tokens)
        return
    with pytest.raises(InvalidRequest, match=f"{length} tokens.*length .. {CONTEXT}") as caught:
        prepare(served, [5] * length, max_tokens=max_tokens)
    assert caught.value.param == ("prompt" if length > CONTEXT else "max_tokens")


@pytest.mark.parametrize(
    ("arguments", "param"),
    [
        *(({"prompt": bad}, "prompt") for bad in ([], [49152], [-3], [[]], [True], None, b"hi")),
        *(({"cache_salt": bad}, "cache_salt") for bad in ("", "s" * 1025, "s\ud83e", 7)),
        ({"logit_bias": {49152: 1}}, "logit_bias"),
        ({"stop_token_ids": [49152]}, "stop_token_ids"),
        ({"min_tokens": CONTEXT + 1}, "min_tokens"),
        ({"best_of": 2, "stream": True}, "best_of"),
    ],
)
def test_a_bad_request_names_its_field(served, arguments, param):
    with pytest.raises(InvalidRequest, match=param) as caught:
        prepare(served, **arguments)
    assert caught.value.param == param


def test_a_salt_is_kept_whole_and_out_of_sight(served):
    job = prepare(served, cache_salt="🦩" * 1024, n=2, best_of=2, stream=True)
    assert job.request.cache_salt == "🦩" * 1024
    assert "🦩" not in repr(job)


def test_prompts_share_the_large_parts_of_their_params(served):
    params = SamplingParams(logit_bias=dict.fromkeys(range(49152), 1), stop_token_ids=range(9000))
    one, two = (served.prepare([5], params, request_id=name).request.sampling for name in "ab")
    assert len(one.logit_bias) == 49152
    assert one.logit_bias is two.logit_bias and one.stop_token_ids is two.stop_token_ids


def test_an_opening_token_does_not_hide_an_empty_prompt(served, tmp_path):
    served = replace(served, tokenizer=load(make_sentencepiece(tmp_path)))
    assert served.encode_prompt("", max_tokens=10) == [1]
    with pytest.raises(InvalidRequest, match="must not be empty"):
        prepare(served, served.encode_prompt(""))


def test_a_text_far_too_long_is_refused_without_being_counted(served):
    text = "<|im_end|> a" * 5_000_000
    with pytest.raises(InvalidRequest, match=rf"60000000 characters.*{CONTEXT} tokens"):
        served.encode_prompt(text)
    with pytest.raises(InvalidRequest, match=r"2400000 characters.*30000 tokens"):
        served.encode_prompt(text[:2_400_000], max_tokens=30_000)
    for messages in (user(text), user("a") * 100_000, user([""] * 1_000_000)):
        with pytest.raises(InvalidRequest, match=rf"(characters|0 messages).*{CONTEXT} tokens"):
            served.encode_chat(messages)
    with pytest.raises(InvalidRequest, match="chat_template_kwargs is too long"):
        served.encode_chat(user("a"), chat_template_kwargs={"note": text})


def test_a_text_of_the_longest_tokens_still_fits(served):
    longest = max(served.tokenizer.vocabulary.pieces, key=len).decode()
    text = (longest + " a") * 1000
    tokens = served.tokenizer.encode(text)
    assert served.encode_prompt(text, max_tokens=len(tokens)) == tokens


def test_max_tokens_allows_more_than_the_context(served):
    text = " a" * 600
    with pytest.raises(InvalidRequest, match=rf"600 tokens.*{CONTEXT} tokens"):
        served.encode_prompt(text)
    with pytest.raises(InvalidRequest, match=f"messages is too long.*{CONTEXT} tokens"):
        served.encode_chat(user(text))
    assert len(served.encode_prompt(text, max_tokens=600)) == 600
    assert len(served.encode_chat(user(text), max_tokens=1000)) > 600


def test_chat_needs_a_template(served):
    with pytest.raises(InvalidRequest, match="--chat-template"):
        replace(served, chat_template=None).encode_chat(user("hi"))
