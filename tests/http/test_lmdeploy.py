"""LMDeploy's routes and fields, as its clients use them."""

import json
import math

import pytest

from saltern.backends.cpu.library import choose_tier
from tests.http.serving import (
    CHAT,
    COMPLETIONS,
    CONTEXT,
    HELLO,
    NAME,
    refusal,
    serve,
    streamed,
    whole,
)

GENERATE, ENCODE, PPL = "/generate", "/v1/encode", "/get_ppl"
EOS, VOCAB_SIZE = 2, 49152
TEXT = "A saltern is a place where sea water is left to dry in the sun, so that its salt remains."
# What APIClient adds to every call: its own default for each argument, nulls included.
CLIENT_FIELDS = {
    "model": NAME,
    "temperature": 0.7,
    "top_p": 1.0,
    "top_k": 40,
    "n": 1,
    "stop": None,
    "user": None,
    "repetition_penalty": 1.0,
    "session_id": -1,
    "ignore_eos": False,
    "skip_special_tokens": True,
    "spaces_between_special_tokens": True,
    "stream_options": None,
    "kwargs": {},
}
CLIENT_CHAT = CLIENT_FIELDS | {
    "logprobs": False,
    "top_logprobs": 0,
    "max_completion_tokens": None,
    "max_tokens": 4,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "min_new_tokens": None,
    "min_p": 0.0,
    "logit_bias": None,
}
CLIENT_COMPLETION = CLIENT_FIELDS | {"suffix": None, "max_completion_tokens": 16, "max_tokens": 16}


def joined(chunks):
    """A /generate stream as one reply. Only its last chunk may have a finish reason."""
    assert all(chunk["meta_info"]["finish_reason"] is None for chunk in chunks[:-1])
    ids, meta = [], dict(chunks[-1]["meta_info"])
    for chunk in chunks:
        ids += chunk["output_ids"]
        assert chunk["meta_info"]["completion_tokens"] == len(ids)
    for name in ("output_token_logprobs", "output_top_logprobs"):
        if meta.get(name) is not None:
            meta[name] = [entry for chunk in chunks for entry in chunk["meta_info"][name]]
    text = "".join(chunk["text"] for chunk in chunks)
    return {"text": text, "output_ids": ids, "meta_info": meta}


def both_ways(server, **ask):
    """The reply, once it is known that a stream adds up to it."""
    ask["request_id"] = "same"
    reply = server.reply(GENERATE, **ask)
    assert joined(server.chunks(GENERATE, **ask)) == reply
    return reply


def test_generate_gives_what_completions_gives(server):
    ask = {"max_tokens": 9, "seed": 5, "top_k": 50, "return_logprob": True}
    other = server.reply(COMPLETIONS, prompt="Salt is", logprobs=2, return_token_ids=True, **ask)
    choice = other["choices"][0]

    reply = both_ways(server, prompt="Salt is", top_logprobs_num=2, **ask)

    meta, ids, scores = reply["meta_info"], choice["token_ids"], choice["logprobs"]
    assert (reply["text"], reply["output_ids"]) == (choice["text"], ids)
    assert (meta["prompt_tokens"], meta["completion_tokens"]) == (len(server.tokens("Salt is")), 9)
    assert meta["finish_reason"] == {"type": "length"}
    assert meta["system_fingerprint"] == other["system_fingerprint"]
    pairs = [list(pair) for pair in zip(scores["token_logprobs"], ids, strict=True)]
    assert meta["output_token_logprobs"] == choice["output_token_logprobs"] == pairs
    assert choice["output_ids"] == ids
    assert [[logprob for logprob, _ in top] for top in meta["output_top_logprobs"]] == [
        list(top.values())[:2] for top in scores["top_logprobs"]
    ]
    assert both_ways(server, input_ids=server.tokens("Salt is"), **ask)["output_ids"] == ids
    assert server.reply(GENERATE, prompt="Salt is", **ask | {"seed": 6})["output_ids"] != ids


def test_generate_stops_inside_a_token(server):
    ask = {"prompt": "Salt is", "temperature": 0, "max_tokens": 8}
    text = server.reply(GENERATE, **ask)["text"]
    stop = text[7:19]

    reply = both_ways(server, stop=stop, **ask)

    assert reply["text"] == text[: text.index(stop)]
    assert reply["meta_info"]["finish_reason"] == {"type": "stop"}
    assert reply["meta_info"]["output_token_logprobs"] is None
    assert both_ways(server, stop=text[-5:] + "@@", **ask)["text"] == text


def test_generate_sends_whole_characters(server):
    ask = {"prompt": "cut \ud83e", "structured_outputs": {"choice": ["🦩 鱻"]}, "seed": 1}
    assert both_ways(server, **ask)["text"] == "🦩 鱻"
    assert both_ways(server, max_tokens=1, **ask)["text"] == "\ufffd"


def test_generate_stops_at_128_tokens_or_the_context(server):
    def length(prompt_tokens):
        reply = server.reply(GENERATE, input_ids=[9] * prompt_tokens, ignore_eos=True)
        return len(reply["output_ids"])

    assert (length(1), length(CONTEXT)) == (128, 1)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("param", "ask"),
    [
        ("prompt", {}),
        ("prompt", {"prompt": ""}),
        ("prompt", {"prompt": ["Hi"]}),
        ("prompt", {"prompt": "Hi", "input_ids": [5]}),
        ("prompt", {"prompt": " word" * 2 * CONTEXT}),
        ("input_ids", {"input_ids": []}),
        ("input_ids", {"input_ids": [VOCAB_SIZE]}),
        ("input_ids", {"input_ids": [5] * (CONTEXT + 1)}),
        ("max_tokens", {"input_ids": [5] * CONTEXT, "max_tokens": 2}),
        ("min_new_tokens", {"prompt": "Hi", "min_new_tokens": 3, "max_tokens": 2}),
        ("n", {"prompt": "Hi", "n": 2}),
        ("image_data", {"prompt": "Hi", "image_data": "data:image/png;base64,AAAA"}),
        ("return_routed_experts", {"prompt": "Hi", "return_routed_experts": True}),
        ("sampling_params", {"prompt": "Hi", "sampling_params": {"temperature": 0}}),
        ("top_logprobs_num", {"prompt": "Hi", "top_logprobs_num": 2}),
    ],
)
def test_generate_names_a_bad_field(server, param, ask, stream):
    assert param in refusal(server.post(GENERATE, stream=stream, **ask), 400, param)


def test_min_new_tokens_holds_off_the_end(server):
    ask = {"prompt": "Hi", "logit_bias": {str(EOS): 100}}
    assert server.reply(GENERATE, **ask)["output_ids"] == [EOS]
    assert server.reply(GENERATE, min_new_tokens=3, **ask)["output_ids"][3:] == [EOS]
    assert server.reply(COMPLETIONS, min_new_tokens=3, **ask)["usage"]["completion_tokens"] == 4


def test_a_repeated_ngram_ends_a_choice_and_stays_in_its_text(server):
    (word,) = server.tokens(" salt")
    rule = {"repetition_ngram_size": 2, "repetition_ngram_threshold": 3}
    ask = {"logit_bias": {str(word): 100}, "max_tokens": 9, **rule}

    assert both_ways(server, prompt=" salt" * 5, **ask)["text"] == " salt" * 4
    assert streamed(server.chunks(COMPLETIONS, prompt="Hi", **ask)) == [(" salt" * 4, "stop")]
    chat = server.reply(CHAT, messages=HELLO, logprobs=True, **ask)["choices"][0]
    assert [bytes(entry["bytes"]) for entry in chat["logprobs"]["content"]] == [b" salt"] * 4


@pytest.mark.parametrize(
    ("path", "ask"),
    [
        (CHAT, CLIENT_CHAT | {"messages": HELLO}),
        (CHAT, CLIENT_CHAT | {"messages": "A raw prompt"}),
        (CHAT, CLIENT_CHAT | {"messages": HELLO, "skip_special_tokens": False, "session_id": 7}),
        (COMPLETIONS, CLIENT_COMPLETION | {"prompt": "Hi"}),
        (COMPLETIONS, CLIENT_COMPLETION | {"prompt": ["Hi", "Ho"], "session_id": 7}),
        (COMPLETIONS, CLIENT_COMPLETION | {"prompt": "Hi", "session_id": "vLLM's label"}),
    ],
)
def test_the_clients_requests_are_served(server, path, ask):
    response = server.post(path, seed=1, stream=False, **ask)
    assert b"\n" not in response.content  # it reads a whole reply as one line
    assert streamed(server.chunks(path, seed=1, **ask)) == whole(response.json())


def test_interactive_is_hidden_and_names_its_successor(server):
    path = "/v1/chat/interactive"
    assert CHAT in refusal(server.post(path, prompt="Hi", session_id=1))
    assert path not in server.http.get("/openapi.json").json()["paths"]


def test_encode(server):
    def encode(text, **ask):
        reply = server.reply(ENCODE, input=text, **ask)
        return reply["input_ids"], reply["length"]

    long, ids = " word" * 2 * CONTEXT, server.tokens(TEXT)
    assert encode(TEXT) == encode(TEXT, add_bos=False) == (ids, len(ids))
    assert encode([TEXT, "", long]) == ([ids, [], server.tokens(long)], [len(ids), 0, 2 * CONTEXT])
    assert encode([]) == ([], [])
    assert encode("\ud83e") == encode("\ufffd")
    chat = server.reply("/tokenize", messages=HELLO)["tokens"]
    assert encode("Hello", do_preprocess=True)[0] == chat
    assert encode("Hello", do_preprocess=True, add_bos=False)[0] == chat[1:]
    assert encode("<|im_end|>", do_preprocess=True)[0].count(EOS) == chat.count(EOS)


@pytest.mark.parametrize(
    ("path", "value"),
    [(ENCODE, value) for value in (None, 5, [5], ["a"] * 2049)]
    + [(PPL, v) for v in (None, "", "Hi", [5], ["a", "b"], [5, VOCAB_SIZE], [5] * (CONTEXT + 1))],
    ids=lambda value: json.dumps(value)[:20],
)
def test_a_bad_input_is_named(server, path, value):
    assert "input" in refusal(server.post(path, input=value), 400, "input")


def test_ppl_is_the_loss_that_transformers_gives(trained, smol):
    import torch
    from transformers import AutoModelForCausalLM

    ids = trained.tokens(TEXT)
    model = AutoModelForCausalLM.from_pretrained(smol, dtype=torch.float32)
    with torch.no_grad():
        loss = model(torch.tensor([ids]), labels=torch.tensor([ids])).loss.item()

    cold = trained.reply(PPL, input=TEXT)

    rounds_to_bf16 = choose_tier() in ("avx512_bf16", "amx")
    assert cold == {"ppl": pytest.approx(loss, abs=0.03 if rounds_to_bf16 else 0.005)}
    assert trained.reply(PPL, input=ids) == cold


def test_ppl_scores_a_full_context_in_its_own_namespace(tiny_served, tenants_file):
    def cached(key, salt):
        server.http.headers["x-api-key"] = key
        reply = server.reply(GENERATE, input_ids=ids, max_tokens=1, cache_salt=salt)
        return reply["meta_info"]["cached_tokens"] > 0

    ids = list(range(7000, 7000 + CONTEXT))
    with serve(tiny_served, tenants=tenants_file) as server:
        server.http.headers["x-api-key"] = "key-a"
        assert math.isfinite(server.reply(PPL, input=ids, cache_salt="s")["ppl"])
        assert cached("key-a", "s")
        assert not (cached("key-a", None) or cached("key-b", "s"))
