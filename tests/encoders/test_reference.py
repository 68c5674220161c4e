"""Tokens, vectors and scores are those of sentence-transformers."""

import json
import shutil
from array import array

import numpy as np
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer

from saltern import LLM
from saltern.text.encoder_inputs import Cut
from tests.encoders.samples import QUERY, TEXTS, words


def inputs_of(request):
    """Each input's token ids and token types."""
    tokens, start = array("i", request.tokens).tolist(), 0
    for length in request.lengths:
        yield tokens[start : start + length], list(request.types[start : start + length])
        start += length


def cosines(ours, theirs):
    norms = np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1)
    return (ours * theirs).sum(axis=1) / norms


@pytest.mark.parametrize("name", ["minilm", "e5"])
def test_embeddings_match(name, request):
    llm = request.getfixturevalue(name)
    reference = SentenceTransformer(str(llm.hf_model_dir), device="cpu")
    texts = [QUERY, *TEXTS, words(600)]
    assert llm.encode_limits.max_seq_len == reference.max_seq_length

    prepared = llm.served.encoder.prepare(texts, Cut(tokens=-1), request_id="r", param="texts")
    expected = reference.tokenizer(texts, truncation=True)["input_ids"]
    assert [tokens for tokens, _ in inputs_of(prepared)] == expected

    ours = llm.encode(texts, truncate_prompt_tokens=-1)
    theirs = reference.encode(texts, batch_size=1)
    assert (ours.dtype, ours.shape) == (np.float32, theirs.shape)
    assert cosines(ours, theirs).min() >= 0.999
    assert np.linalg.norm(ours, axis=1) == pytest.approx(np.linalg.norm(theirs, axis=1), abs=1e-5)
    ranking = np.argsort(theirs[1:-1] @ theirs[0]).tolist()
    assert np.argsort(llm.score(QUERY, TEXTS)).tolist() == ranking


def test_cross_encoder_matches(marco):
    reference = CrossEncoder(str(marco.hf_model_dir), device="cpu")
    ours = marco.score(QUERY, TEXTS)
    theirs = reference.predict([(QUERY, text) for text in TEXTS], batch_size=1)
    assert ours == pytest.approx(theirs, abs=0.1)
    assert np.argsort(ours).tolist() == np.argsort(theirs).tolist()

    sizes = [(3, 4), (3, 40), (40, 3), (20, 20), (30, 21), (21, 30), (9, 9), (10, 9), (5, 5000)]
    queries, documents = ([words(size) for size in side] for side in zip(*sizes, strict=True))
    for most in (20, 21):
        scoring = marco.served.encoder.prepare_scores(
            queries, documents, Cut(tokens=most), request_id="r", params=("a", "b")
        )
        expected = reference.tokenizer(queries, documents, truncation=True, max_length=most)
        pairs = zip(expected["input_ids"], expected["token_type_ids"], strict=True)
        assert list(inputs_of(scoring.request)) == list(pairs)


def test_lower_case_and_default_prompt_follow_the_models_files(tiny_encoder, tmp_path):
    folder = shutil.copytree(tiny_encoder, tmp_path / "model")
    for name, changes in {
        "tokenizer_config.json": {"do_lower_case": False},  # so that accents stay
        "sentence_bert_config.json": {"do_lower_case": True},
        "config_sentence_transformers.json": {
            "prompts": {"query": "Query: "},
            "default_prompt_name": "query",
        },
    }.items():
        path = folder / name
        settings = json.loads(path.read_text()) if path.exists() else {}
        path.unlink(missing_ok=True)
        path.write_text(json.dumps(settings | changes))
    reference = SentenceTransformer(str(folder), device="cpu")
    expected = reference.tokenizer(["Query: " + text for text in TEXTS[:6]])["input_ids"]
    with LLM(folder, threads=1) as llm:
        ours = llm.encode(TEXTS[:6])
        assert ours.tobytes() == llm.encode(expected).tobytes()
    assert cosines(ours, reference.encode(TEXTS[:6])).min() >= 0.999
