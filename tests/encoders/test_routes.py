"""Embeddings, pooling, score and rerank, over HTTP."""

import base64
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from openai.types import CreateEmbeddingResponse

from saltern import LLM, InvalidRequest
from tests.encoders.samples import CLS, MINILM, QUERY, SEP, TEXTS, words
from tests.http.serving import CHAT, COMPLETIONS, HELLO, refusal, serve, wait_until

EMBEDDINGS, SCORE, RERANK = "/v1/embeddings", "/v1/score", "/v1/rerank"
ENCODER_ROUTES = [EMBEDDINGS, "/pooling", SCORE, "/score", RERANK, "/rerank", "/v2/rerank"]
FEW = TEXTS[:3]


def vectors(server, given, **fields):
    return [row["embedding"] for row in server.reply(EMBEDDINGS, input=given, **fields)["data"]]


def scores(server, **fields):
    return [row["score"] for row in server.reply(SCORE, **fields)["data"]]


def test_the_official_client_gets_the_same_bits_in_every_encoding(embedder, minilm):
    create = embedder.openai.embeddings.with_raw_response.create
    plain = create(model=MINILM, input=FEW, encoding_format="float").http_response.json()
    reply = CreateEmbeddingResponse.model_validate(plain, strict=True)
    expected = minilm.encode(FEW).tolist()
    assert [(row.index, row.embedding) for row in reply.data] == list(enumerate(expected))
    count = sum(len(embedder.tokens(text)) for text in FEW)
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (count, count)

    default = create(model=MINILM, input=FEW)  # it asks for base64, and decodes it
    encoded = default.http_response.json()["data"][1]["embedding"]
    assert list(struct.unpack("<384f", base64.b64decode(encoded))) == expected[1]
    assert [row.embedding for row in default.parse().data] == expected


def test_every_form_of_input_gives_the_same_vector(embedder):
    tokens = [embedder.tokens(text) for text in FEW]
    together = vectors(embedder, FEW)
    assert vectors(embedder, tokens) == together
    assert vectors(embedder, FEW[1]) == vectors(embedder, tokens[1]) == together[1:2]
    assert vectors(embedder, FEW[0], add_special_tokens=False) == vectors(embedder, tokens[0][1:-1])
    assert [row["data"] for row in embedder.reply("/pooling", input=FEW)["data"]] == together
    assert vectors(embedder, "cut \ud83e") == vectors(embedder, "cut \ufffd")


def test_dimensions_cuts_and_normalises(embedder):
    (whole,) = vectors(embedder, QUERY)
    assert vectors(embedder, QUERY, dimensions=384) == [whole]
    (cut,) = vectors(embedder, QUERY, dimensions=64)
    assert cut == pytest.approx(whole[:64] / np.linalg.norm(whole[:64]), abs=1e-6)
    for switch in ("normalize", "use_activation"):
        (raw,) = vectors(embedder, QUERY, **{switch: False})
        assert np.linalg.norm(raw) > 2
        assert raw / np.linalg.norm(raw) == pytest.approx(whole, abs=1e-6)


@pytest.mark.parametrize("length", [200, 256, 257, 513, 5000])
def test_a_long_input_is_whole_refused_or_cut_as_asked(embedder, length):
    text = words(length - 2)
    tokens = embedder.tokens(text)
    assert len(tokens) == length
    kept = tokens if length <= 256 else [*tokens[:255], SEP]
    expected = vectors(embedder, [[CLS, 7632, SEP], kept])
    assert vectors(embedder, ["hi", text], truncate_prompt_tokens=-1) == expected
    if length <= 256:
        assert vectors(embedder, text) == expected[1:]
        return
    for given, index in ((text, 0), (["hi", text], 1), (tokens, 0)):
        message = refusal(embedder.post(EMBEDDINGS, input=given), param="input")
        assert f"input[{index}] is too long: {length} tokens" in message and "256" in message


def test_a_cut_that_leaves_too_much_gives_the_true_length(embedder):
    response = embedder.post(EMBEDDINGS, input=words(5000), truncate_prompt_tokens=8000)
    assert "5002 tokens" in refusal(response, param="input")


def test_a_request_has_the_ids_that_its_caller_gave(embedder):
    assert embedder.reply(EMBEDDINGS, input="a", request_id="mine")["id"] == "embd-mine"
    with ThreadPoolExecutor() as pool:
        long = pool.submit(embedder.post, EMBEDDINGS, input=[[7632] * 256] * 200, session_id=7)
        wait_until(lambda: not embedder.is_idle())
        refusal(embedder.post(EMBEDDINGS, input="a", session_id=7), 409, "session_id")
        assert embedder.post("/abort_request", session_id=7).status_code == 200
        assert "aborted" in refusal(long.result(), 503)
    assert len(vectors(embedder, "a", session_id=7)) == 1


def test_a_cut_keeps_the_special_tokens_on_either_side(embedder):
    text = words(5000)
    tokens = embedder.tokens(text)
    for side, kept in (("right", [*tokens[:9], SEP]), ("left", [CLS, *tokens[-9:]])):
        for given in (text, tokens):
            cut = vectors(embedder, given, truncate_prompt_tokens=10, truncation_side=side)
            assert cut == vectors(embedder, kept)


def test_a_huge_text_is_not_read_to_its_end(embedder):
    text = "cat " * 3_000_000
    assert "12000000 characters" in refusal(embedder.post(EMBEDDINGS, input=text), param="input")
    assert vectors(embedder, text, truncate_prompt_tokens=4) == vectors(embedder, "cat cat")
    assert vectors(embedder, " " * 20_000 + "cat") == vectors(embedder, "cat")


def test_score_has_four_spellings_and_three_shapes(ranker, marco):
    expected = marco.score(QUERY, FEW).tolist()
    for first, second in [
        ("text_1", "text_2"),
        ("queries", "documents"),
        ("queries", "items"),
        ("data_1", "data_2"),
    ]:
        assert scores(ranker, **{first: QUERY, second: FEW}) == expected
    assert scores(ranker, text_1=QUERY, text_2=FEW[1]) == expected[1:2]
    other = marco.score("cats", FEW[2]).item()
    assert scores(ranker, text_1=[QUERY, "cats"], text_2=FEW[1:]) == [expected[1], other]
    reply = ranker.reply("/score", text_1="a b", text_2=["c", "d e"])
    assert [(row["index"], row["object"]) for row in reply["data"]] == [(0, "score"), (1, "score")]
    assert reply["usage"]["prompt_tokens"] == 6 + 7


def test_an_embedding_model_scores_by_cosine(embedder):
    query, *documents = np.array(vectors(embedder, [QUERY, *FEW]))
    assert scores(embedder, text_1=QUERY, text_2=FEW) == pytest.approx(documents @ query, abs=1e-6)
    paired = scores(embedder, text_1=[FEW[0], QUERY], text_2=FEW[:2])
    assert paired == pytest.approx([1, documents[1] @ query], abs=1e-6)


def test_each_side_of_a_pair_can_be_cut(embedder, ranker):
    for server in (embedder, ranker):
        cut = {"max_tokens_per_query": 2, "max_tokens_per_doc": 3}
        expected = scores(server, text_1=words(2), text_2=words(3))
        assert scores(server, text_1=words(9), text_2=words(5000), **cut) == expected


@pytest.mark.parametrize("path", ["/rerank", RERANK, "/v2/rerank"])
def test_rerank_puts_the_best_first(ranker, marco, path):
    expected = marco.score(QUERY, FEW).tolist()
    assert ranker.reply(path, query=QUERY, documents=FEW)["results"] == [
        {"index": index, "relevance_score": expected[index], "document": {"text": FEW[index]}}
        for index in (1, 0, 2)
    ]
    objects = [{"text": text, "id": 7} for text in FEW]
    best = ranker.reply(path, query=QUERY, documents=objects, top_n=1, return_documents=False)
    assert best["results"] == [{"index": 1, "relevance_score": expected[1]}]
    (odd,) = ranker.reply(path, query="\ud83e", documents=["cut \ud83e"], top_n=9)["results"]
    assert odd["document"] == {"text": "cut \ufffd"}


def test_pooling_follows_a_cross_encoders_head(ranker, marco):
    ((score,),) = marco.encode(QUERY).tolist()
    assert ranker.reply("/pooling", input=QUERY)["data"][0]["data"] == score
    assert ranker.reply("/pooling", input=QUERY, task="classify")["data"][0]["data"] == [score]


def test_tokens_go_both_ways(embedder):
    tokens = embedder.tokens("Unaffable, WORLD!")
    assert tokens == [CLS, 14477, 20961, 3468, 1010, 2088, 999, SEP]
    text = embedder.reply("/detokenize", tokens=tokens)["prompt"]
    assert text == "[CLS] unaffable, world! [SEP]"


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        *((EMBEDDINGS, {"input": bad}, "input") for bad in ("", [], [[]], ["hi", ""], ["a", [1]])),
        *((EMBEDDINGS, {"input": bad}, "input") for bad in ([90000], [[5], [-3]], 7, None, [1.5])),
        (EMBEDDINGS, {"input": ["a"] * 2049}, "input"),
        (EMBEDDINGS, {"input": " ", "add_special_tokens": False}, "input"),
        *(
            (EMBEDDINGS, {"input": "a", name: bad}, name)
            for name, values in {
                "dimensions": (0, 385, 10**30, "4"),
                "encoding_format": ("bytes",),
                "embed_dtype": ("float16",),
                "truncate_prompt_tokens": (0, -2, 2, 10**30),
                "cache_salt": ("\ud83e",),
                "priority": (2**63,),
            }.items()
            for bad in values
        ),
        ("/pooling", {"input": "a", "task": "token_embed"}, "task"),
        ("/pooling", {"input": "a", "task": "classify"}, "model"),
        (SCORE, {}, "text_1"),
        (SCORE, {"text_1": "a", "documents": "b"}, "documents"),
        (SCORE, {"text_1": ["a", "b"], "text_2": ["c"]}, "text_1"),
        (SCORE, {"queries": "a", "items": []}, "items"),
        (RERANK, {"query": "", "documents": ["a"]}, "query"),
        (RERANK, {"query": "a", "documents": [{"image": "x"}]}, "documents"),
        (RERANK, {"query": "a", "documents": [words(600)]}, "documents"),
        (RERANK, {"query": "a", "documents": ["b"], "top_n": -1}, "top_n"),
        (RERANK, {"query": "a", "documents": ["b"], "rank_fields": ["title"]}, "rank_fields"),
    ],
)
def test_a_bad_field_is_named(embedder, ranker, path, fields, param):
    for server in (embedder, ranker) if path in (SCORE, RERANK) else (embedder,):
        refusal(server.post(path, **fields), param=param)


def test_an_unknown_model_is_not_found(embedder):
    refusal(embedder.post(EMBEDDINGS, model="other", input="a"), 404, "model")


def test_an_encoder_says_what_a_route_needs(embedder, ranker):
    assert "needs an embedding model" in refusal(ranker.post(EMBEDDINGS, input="a"), param="model")
    chat = {"messages": HELLO, "max_tokens": 1, "model": MINILM}
    for path, body in {
        CHAT: chat,
        COMPLETIONS: {"prompt": "a", "stream": True},
        "/v1/messages": chat,
        "/v1/messages/count_tokens": chat,
        "/v1/responses": {"input": "a"},
        "/generate": {"prompt": "a"},
        "/get_ppl": {"input": "a b c"},
        "/tokenize": chat,
        "/v1/encode": {"input": "a", "do_preprocess": True},
        "/kv_cache_events": {},
        "/kv_cache/evict": {},
        "/reset_prefix_cache": {},
        "/_resource_governor/truncate": chat,
        "/_control/kv_cache/truncate_tokens": {"prefixes": [], "num_tokens_to_keep": []},
        "/kv_cache/usage": None,
        "/kv_cache_events/stream": None,
    }.items():
        response = embedder.http.get(path) if body is None else embedder.post(path, **body)
        assert response.status_code == 400, path
        assert "needs a text generation model" in response.json()["error"]["message"], path


def test_a_generator_says_what_a_route_needs(tiny_model):
    with LLM(tiny_model, threads=1) as llm, serve(llm.served) as server:
        for path in ENCODER_ROUTES:
            assert "needs an embedding model" in refusal(server.post(path), param="model")
        assert llm.encode_limits is None
        for call in (lambda: llm.encode("a"), lambda: llm.score("a", "b")):
            with pytest.raises(InvalidRequest, match="needs an embedding model or a cross-encoder"):
                call()


def test_status_routes_tell_the_truth(embedder, minilm):
    def metric(name):
        lines = embedder.http.get("/metrics").text.splitlines()
        return float(next(x for x in lines if x.startswith(f"saltern_{name}{{")).split()[-1])

    names = ("prompt_tokens_total", "e2e_request_latency_seconds_count", "generation_tokens_total")
    before = list(map(metric, names))
    vectors(embedder, [words(200), words(100)])
    assert [metric(name) - was for name, was in zip(names, before, strict=True)] == [304, 1, 0]

    steps = metric("iteration_tokens_count")
    assert embedder.http.get("/health_generate").json()["status"] == "healthy"
    assert metric("iteration_tokens_count") == steps + 1
    assert set(embedder.http.get("/load").json().values()) == {0}
    info = embedder.http.get("/server_info").json()
    expected = {"kind": "embedder", "output_size": 384, "max_model_len": 256, "kv_cache_bytes": 0}
    assert {name: info[name] for name in expected} == expected
