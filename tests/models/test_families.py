"""Llama, Mistral and Qwen predict what transformers predicts. `-s` prints the figures."""

import random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.models.families import YARN
from tests.models.reference import (
    BACKENDS,
    LLAMA3,
    MAX_MEAN_KL,
    edit_config,
    mean_kl,
    reference_logprobs,
    saltern_logprobs,
)
from tests.tiny import make_tiny

ODD_SIZES = {"vocab_size": 1001, "intermediate_size": 172}
TOKENS = random.Random(0).choices(range(1001), k=330)
LINEAR = {"rope_type": "linear", "factor": 4.0}
LATE_WINDOW = {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}
FIRST_SLIDES = ["sliding_attention", "full_attention"]

# A family, how to build it, and a mistaken reading of its config that the comparison must notice.
VARIANTS = {
    "llama": ("llama", {}, {"rope_parameters": {"rope_theta": 12_000}}),
    "llama f16": ("llama", {"dtype": "float16"}, None),
    "llama f32": ("llama", {"dtype": "float32"}, None),
    "llama sharded": ("llama", {"max_shard_size": "40KB"}, None),
    "llama tied": ("llama", {"tie_word_embeddings": True}, None),
    "llama one layer": ("llama", {"num_hidden_layers": 1}, None),
    "llama ungrouped": ("llama", {"num_key_value_heads": 4, "head_dim": 64}, None),
    "llama one kv head": ("llama", {"num_key_value_heads": 1, "head_dim": 80}, None),
    "llama epsilon": ("llama", {"rms_norm_eps": 0.1}, {"rms_norm_eps": 1e-6}),
    "llama attention bias": ("llama", {"attention_bias": True}, {"attention_bias": False}),
    "llama mlp bias": ("llama", {"mlp_bias": True}, {"mlp_bias": False}),
    "llama linear rope": ("llama", {"rope_parameters": LINEAR}, {"rope_parameters": None}),
    "llama dynamic rope": (
        "llama",
        {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}},
        {"rope_parameters": LINEAR},
    ),
    "llama yarn": (
        "llama",
        {"rope_parameters": YARN},
        {"rope_parameters": YARN | {"attention_factor": 1.0}},
    ),
    "llama3 rope": (
        "llama",
        {"head_dim": 128, "rope_parameters": LLAMA3 | {"rope_theta": 5e5}},
        {"rope_parameters": LLAMA3 | {"rope_theta": 5e5, "high_freq_factor": 2.0}},
    ),
    "mistral": ("mistral", {"sliding_window": None}, {"sliding_window": 256}),
    "mistral window": ("mistral", {"sliding_window": 21}, {"sliding_window": 22}),
    "mistral long window": ("mistral", {"sliding_window": 270}, {"sliding_window": None}),
    "mistral layer types": (
        "mistral",
        {"sliding_window": 40, "layer_types": FIRST_SLIDES},
        {"layer_types": None},
    ),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}, {"model_type": "llama"}),
    "qwen2 seven heads": (
        "qwen2",
        {"hidden_size": 168, "num_attention_heads": 7, "num_key_value_heads": 1, "head_dim": 24},
        None,
    ),
    "qwen2 window": ("qwen2", LATE_WINDOW, {"layer_types": FIRST_SLIDES}),
    "qwen3": ("qwen3", {"head_dim": 128}, {"model_type": "llama"}),
    "qwen3 bias": ("qwen3", {"attention_bias": True}, {"attention_bias": False}),
    "qwen3 window": ("qwen3", LATE_WINDOW | {"layer_types": FIRST_SLIDES}, {"layer_types": None}),
}


def assert_matches_transformers(folder, backends=("native",)):
    expected = reference_logprobs(folder, TOKENS)
    for backend in backends:
        divergence = mean_kl(expected, saltern_logprobs(folder, TOKENS, backend, threads=1))
        print(f"on {backend}: mean KL {divergence:.1e}")
        assert divergence < MAX_MEAN_KL
    return expected


@pytest.mark.parametrize(("family", "settings", "mistake"), VARIANTS.values(), ids=VARIANTS)
def test_variant_matches_transformers(tmp_path, family, settings, mistake):
    make_tiny(tmp_path, family, **ODD_SIZES | settings)
    expected = assert_matches_transformers(tmp_path, BACKENDS)
    if mistake:
        edit_config(tmp_path, **mistake)
        assert mean_kl(expected, saltern_logprobs(tmp_path, TOKENS)) > 3 * MAX_MEAN_KL


@pytest.mark.parametrize(
    ("family", "older"),
    [
        ("llama", {"rope_theta": 500_000, "rope_scaling": LLAMA3}),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2}, "num_key_value_heads": None}),
        ("qwen2", {"rope_theta": 1e6, "rope_scaling": None} | LATE_WINDOW),
        ("qwen2", LATE_WINDOW | {"use_sliding_window": False}),
    ],
)
def test_configs_from_before_transformers_5(tmp_path, family, older):
    make_tiny(tmp_path, family, num_key_value_heads=4, **ODD_SIZES)
    edit_config(tmp_path, remove=["rope_parameters", "layer_types", "head_dim"], **older)
    assert_matches_transformers(tmp_path)


@pytest.mark.parametrize("dropped", [None, "lm_head.weight", "model.embed_tokens.weight"])
def test_a_tied_pair_may_be_stored_under_either_name_or_both(tmp_path, dropped):
    weights = make_tiny(tmp_path, **ODD_SIZES) / "model.safetensors"
    kept = {name: tensor.clone() for name, tensor in load_file(weights).items() if name != dropped}
    save_file(kept, weights, metadata={"format": "pt"})
    edit_config(tmp_path, tie_word_embeddings=True)
    assert_matches_transformers(tmp_path)


def test_sharding_stray_files_and_unused_tensors_change_no_bit(tmp_path):
    single = make_tiny(tmp_path / "single", **ODD_SIZES)
    sharded = make_tiny(tmp_path / "sharded", max_shard_size="40KB", **ODD_SIZES)
    tensors = {name: t.clone() for name, t in load_file(single / "model.safetensors").items()}
    save_file({name: -tensor for name, tensor in tensors.items()}, sharded / "model.safetensors")
    save_file(tensors | {"model.position_ids": torch.arange(8)}, single / "model.safetensors")
    (sharded / "generation_config.json").unlink()
    np.testing.assert_array_equal(
        saltern_logprobs(sharded, TOKENS[:20]), saltern_logprobs(single, TOKENS[:20])
    )
