"""Encoders agree with transformers and sentence-transformers, and refuse the rest by name."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Dense, Normalize
from sentence_transformers.sentence_transformer.modules import Pooling
from transformers import AutoModel, AutoModelForSequenceClassification

from saltern.backends.cpu.abi import POOLINGS
from saltern.contracts.errors import ModelError
from saltern.formats.checkpoint import open_checkpoint
from saltern.models.registry import build_encoder, build_model, check_supported
from tests.backends.driving import VOCAB, load_encoder, random_input
from tests.models.reference import edit_config
from tests.tiny import make_tiny_encoder, write_modules

FAMILIES = ["bert", "roberta", "xlm-roberta"]
INPUTS = [random_input(length) for length in (1, 9, 40, 300)]
INPUTS[2].tokens[5] = 1  # RoBERTa's padding, which takes no position
MEAN = ("Pooling", {"pooling_mode": "mean"})
OLD_FLAGS = ["lasttoken", "mean_tokens", "cls_token", "weightedmean_tokens", "max_tokens"]


def features(each):
    ids, types = (torch.tensor([values.tolist()]) for values in (each.tokens, each.types))
    return {"input_ids": ids, "token_type_ids": types, "attention_mask": torch.ones_like(ids)}


def served(folder, **options):
    with load_encoder(folder, **options) as runner:
        return runner.encode(INPUTS)


def described(folder):
    return build_encoder(open_checkpoint(folder))


@torch.no_grad()
def mean_pooled(folder):
    model = AutoModel.from_pretrained(folder)
    return torch.cat([model(**features(each)).last_hidden_state.mean(1) for each in INPUTS])


@torch.no_grad()
def assert_matches_sentence_transformers(folder):
    model = SentenceTransformer(str(folder), device="cpu").eval()
    expected = torch.cat([model(features(each))["sentence_embedding"] for each in INPUTS])
    encoder, got = described(folder), served(folder)
    assert_close(got / np.linalg.norm(got, axis=1)[:, None] if encoder.normalize else got, expected)
    assert (encoder.width, encoder.max_seq_length) == (expected.shape[1], model.max_seq_length)


def assert_close(got, expected, most=1e-3):
    expected = np.asarray(expected)
    assert got.shape == expected.shape
    assert (
        np.linalg.norm(got - expected, axis=1).max()
        < most * np.linalg.norm(expected, axis=1).mean()
    )


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return make_tiny_encoder(tmp_path_factory.mktemp("bert"))


@pytest.fixture
def bert(original, tmp_path):
    return shutil.copytree(original, tmp_path / "bert")


@pytest.mark.parametrize(
    ("family", "config"),
    [(family, {}) for family in FAMILIES]
    + [("bert", {"hidden_act": name}) for name in ("gelu_new", "relu", "silu")]
    + [("roberta", {"hidden_size": 57, "num_attention_heads": 3, "layer_norm_eps": 0.01})]
    + [("xlm-roberta", {"pad_token_id": 7, "max_position_embeddings": 308})],
)
def test_a_plain_checkpoint_is_mean_pooled(tmp_path, family, config):
    folder = make_tiny_encoder(tmp_path, family, vocab_size=VOCAB, **config)
    assert_close(served(folder), mean_pooled(folder))


def test_the_two_gelus_are_told_apart(tmp_path):
    def only_the_activation(folder):
        """Inputs near -2.7, where they differ most, and nothing that would drown that."""
        tensors = load_file(folder / "model.safetensors")
        tensors["encoder.layer.0.intermediate.dense.weight"] *= 0.3
        tensors["encoder.layer.0.intermediate.dense.bias"].fill_(-2.7)
        tensors["encoder.layer.0.output.dense.weight"] *= 100
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})

    only_the_activation(make_tiny_encoder(tmp_path, vocab_size=VOCAB))
    exact = mean_pooled(tmp_path)
    assert_close(served(tmp_path), exact)
    edit_config(tmp_path, hidden_act="gelu_pytorch_tanh")
    assert_close(served(tmp_path), mean_pooled(tmp_path))
    with pytest.raises(AssertionError):
        assert_close(served(tmp_path), exact)


@pytest.mark.parametrize(("family", "labels"), list(zip(FAMILIES, (1, 3, 2), strict=True)))
def test_a_classifier_gives_its_logits(tmp_path, family, labels):
    folder = make_tiny_encoder(tmp_path, family, labels=labels, vocab_size=VOCAB)
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    with torch.no_grad():
        expected = torch.cat([model(**features(each)).logits for each in INPUTS])
    np.testing.assert_allclose(served(folder), expected, atol=1e-3)
    encoder = described(folder)
    assert encoder.labels == tuple(model.config.id2label.values())
    assert encoder.max_positions == (512 if family == "bert" else 510)
    assert encoder.score_activation == ("sigmoid" if labels == 1 else "identity")


def test_a_score_activation_is_found_wherever_it_was_saved(tmp_path):
    def assert_activation(name):
        assert type(CrossEncoder(str(folder)).activation_fn).__name__.lower() == name
        assert described(folder).score_activation == name

    folder = make_tiny_encoder(tmp_path / "old", labels=1)
    edit_config(folder, sbert_ce_default_activation_function="torch.nn.modules.linear.Identity")
    assert_activation("identity")
    edit_config(folder, sentence_transformers={"activation_fn": "torch.nn.Sigmoid"})
    assert_activation("sigmoid")
    expected = served(folder)
    CrossEncoder(str(folder), activation_fn=torch.nn.Identity()).save(
        str(folder := tmp_path / "new")
    )
    assert_activation("identity")
    assert served(folder).tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    "modes",
    [{"pooling_mode": mode} for mode in (*POOLINGS, ["lasttoken", "mean", "cls"])]
    + [{f"pooling_mode_{flag}": True for flag in OLD_FLAGS}]
    + [{"pooling_mode_mean_sqrt_len_tokens": True}, {"pooling_mode_cls_token": False}],
    ids=str,
)
def test_pooling_matches_sentence_transformers(bert, modes):
    write_modules(bert, [("Pooling", {"word_embedding_dimension": 64} | modes)], max_seq_length=77)
    assert_matches_sentence_transformers(bert)


def test_dense_and_normalize_modules_match_sentence_transformers(original, tmp_path):
    torch.manual_seed(0)
    stages = [
        SentenceTransformer(str(original), device="cpu")[0],
        Pooling(64, ("cls", "max")),
        Dense(128, 50),
        Dense(50, 70, activation_function=torch.nn.GELU()),
        Dense(70, 21, bias=False, activation_function=None),
        Normalize(),
    ]
    model = SentenceTransformer(modules=stages, prompts={"q": "ask: "}, default_prompt_name="q")
    model.max_seq_length = 99
    model.save(str(tmp_path), create_model_card=False)
    assert_matches_sentence_transformers(tmp_path)
    assert (described(tmp_path).normalize, described(tmp_path).prompt) == (True, "ask: ")

    (tmp_path / "2_Dense/model.safetensors").rename(tmp_path / "2_Dense/pytorch_model.bin")
    with pytest.raises(ModelError, match=r"2_Dense.*pickle"):
        described(tmp_path)


def test_tensors_may_have_a_prefix_and_old_names(bert):
    expected, tensors = served(bert), load_file(bert / "model.safetensors")
    old = {
        "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): value
        for name, value in tensors.items()
    }
    save_file(old | {"bert.embeddings.position_ids": torch.arange(512)}, bert / "model.safetensors")
    edit_config(bert, architectures=["BertForMaskedLM"])
    assert served(bert).tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("quantization", "least", "most"), [("int8", 1e-3, 0.03), ("int4", 0.03, 0.3)]
)
def test_quantization_stays_close(original, quantization, least, most):
    exact, rounded = served(original), served(original, quantization=quantization)
    assert least < np.linalg.norm(rounded - exact) / np.linalg.norm(exact) < most


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"position_embedding_type": "relative_key"}, "position_embedding_type.*relative_key"),
        ({"is_decoder": True}, "is_decoder"),
        ({"architectures": ["BertForTokenClassification"]}, "architectures.*Classification"),
        ({"hidden_act": "mish"}, "hidden_act.*mish"),
        ({"num_attention_heads": 5}, "num_attention_heads.*divisor"),
        ({"model_type": "roberta", "pad_token_id": 511}, "pad_token_id"),
        ({"architectures": ["BertForSequenceClassification"], "id2label": {"1": "a"}}, "id2label"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"model_type": "mpnet"}, "mpnet.*bert, roberta, xlm-roberta"),
        (
            {"sentence_transformers": {"activation_fn": "torch.nn.Softmax"}},
            "activation_fn.*Softmax",
        ),
    ],
)
def test_a_config_that_cannot_be_honoured_is_named(tmp_path, values, message):
    with pytest.raises(ModelError, match=message):
        check_supported({"model_type": "bert"} | values, tmp_path)


@pytest.mark.parametrize(
    ("stages", "files", "message"),
    [
        ([("WeightedLayerPooling", {}), MEAN], {}, "WeightedLayerPooling"),
        ([MEAN, ("Normalize", {}), ("Dense", {})], {}, "'Normalize', 'Dense'"),
        ([("Pooling", {"pooling_mode": "median"})], {}, "pooling_mode in 1_Pooling.*median"),
        ([MEAN, ("Dense", {"use_residual": True})], {}, "use_residual in 2_Dense"),
        ([MEAN, ("Dense", {"out_features": 8, "activation_function": "my.Tanh"})], {}, "my.Tanh"),
        ([MEAN, ("Normalize", {"module_input_name": "token_embeddings"})], {}, "token_embeddings"),
        ([MEAN], {"sentence_bert_config.json": {"max_seq_length": 0}}, "max_seq_length"),
        ([MEAN], {"config_sentence_transformers.json": {"truncate_dim": 8}}, "truncate_dim"),
        (
            [MEAN],
            {"config_sentence_transformers.json": {"default_prompt_name": "x"}},
            "prompt_name",
        ),
        ([MEAN], {"modules.json": {}}, "not a JSON list"),
        ([MEAN], {"modules.json": [{"type": "x", "path": "../x"}]}, "inside the model's folder"),
        ([MEAN], {"modules.json": [{"type": "mine.Transformer", "path": ""}]}, "mine.Transformer"),
    ],
)
def test_a_module_that_cannot_be_honoured_is_named(tmp_path, stages, files, message):
    write_modules(tmp_path, stages)
    for name, contents in files.items():
        (tmp_path / name).write_text(json.dumps(contents))
    with pytest.raises(ModelError, match=message):
        check_supported({"model_type": "bert"}, tmp_path)


def test_an_encoder_is_no_generator(original):
    with pytest.raises(ModelError, match="bert is an encoder"):
        build_model(open_checkpoint(original))
