"""The families beyond Llama's, on both backends. `-s` prints the figures."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from saltern.backends.cpu.backend import CpuBackend
from saltern.formats.checkpoint import open_checkpoint
from saltern.formats.vocabulary import Vocabulary
from saltern.models.registry import build_model
from tests.engine.rig import Rig
from tests.engine.variety import random_request, random_rig, repetitive_request
from tests.models.families import FAMILIES, LONGROPE, WINDOW, YARN, make_family
from tests.models.reference import (
    BACKENDS,
    MAX_BF16_KL,
    MAX_MEAN_KL,
    edit_config,
    mean_kl,
    reference_logprobs,
    saltern_logprobs,
)

VOCAB = 1001
TOKENS = random.Random(0).choices(range(VOCAB), k=270)
WIDER = {"sliding_window": WINDOW + 1}
SWAPPED = {"layer_types": ["full_attention", "sliding_attention"]}

# For each family, mistaken readings of its config that the comparison must notice.
MISTAKES = {
    "gemma2": [
        WIDER,
        SWAPPED,
        {"attn_logit_softcapping": None},
        {"final_logit_softcapping": None},
        {"query_pre_attn_scalar": 16},
        {"hidden_activation": "silu"},
    ],
    "gemma3": [
        WIDER,
        {"query_pre_attn_scalar": 16},
        {"rope_scaling": {"rope_type": "default"}},
        {"rope_parameters": {"full_attention": {"rope_type": "linear", "factor": 8.0}}},
    ],
    "phi3": [WIDER, {"partial_rotary_factor": 0.5, "rope_parameters": None}],
    "phi4": [
        {"original_max_position_embeddings": 128, "rope_parameters": LONGROPE},
        {"rope_parameters": LONGROPE | {"attention_factor": 1.0}},
        {"rope_parameters": LONGROPE | {"short_factor": [1.0] * 6}},
    ],
    "smollm3": [{"no_rope_layers": [1, 1]}],
    "mixtral": [{"num_experts_per_tok": 3}],
    "qwen3_moe": [{"norm_topk_prob": True}, {"num_experts_per_tok": 2}],
    "gpt_oss": [
        WIDER,
        {"swiglu_limit": 7.0},
        {"swiglu_alpha": 1.0},
        {"attention_bias": False},
        {"rope_parameters": YARN},
    ],
    "gpt_oss_mxfp4": [{"num_experts_per_tok": 2}],
    "gpt2": [{"scale_attn_by_inverse_layer_idx": True}, {"activation_function": "relu"}],
}
VARIANTS = {
    "gemma2 wide heads": ("gemma2", {"head_dim": 256, "query_pre_attn_scalar": 144}),
    "phi4 long": ("phi4", {"original_max_position_embeddings": 128}),
    "smollm3 window": (
        "smollm3",
        {"use_sliding_window": True, "sliding_window": WINDOW, "mlp_bias": True},
    ),
    "mixtral window": ("mixtral", {"sliding_window": WINDOW}),
    "qwen3_moe dense layer": (
        "qwen3_moe",
        {"mlp_only_layers": [0], "norm_topk_prob": True, "rope_parameters": YARN}
        | {"use_sliding_window": True, "sliding_window": WINDOW, "attention_bias": True},
    ),
    "gpt2 options": (
        "gpt2",
        {"scale_attn_by_inverse_layer_idx": True, "n_inner": 100, "tie_word_embeddings": False}
        | {"activation_function": "relu"},
    ),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    home = tmp_path_factory.mktemp("families")
    return {name: make_family(name, home / name, vocab_size=VOCAB) for name in FAMILIES}


def assert_matches_transformers(folder, backends=BACKENDS):
    expected = reference_logprobs(folder, TOKENS)
    assert -(np.exp(expected) * expected).sum(-1).mean() > 1  # a sure model would hide mistakes
    for backend in backends:
        options = {"arithmetic": "portable"} if backend == "native" else {}
        found = saltern_logprobs(folder, TOKENS, backend, threads=1, **options)
        print(f"{folder.name} on {backend}: mean KL {mean_kl(expected, found):.1e}")
        assert mean_kl(expected, found) < MAX_MEAN_KL
        assert mean_kl(expected[WINDOW:], found[WINDOW:]) < MAX_MEAN_KL
    assert mean_kl(expected, saltern_logprobs(folder, TOKENS, threads=1)) < MAX_BF16_KL
    return expected


def copy_of(folder, target, edit=lambda name, tensor: (name, tensor)):
    """`edit` gives each tensor its new name and values."""
    (target / "config.json").write_bytes((folder / "config.json").read_bytes())
    tensors = load_file(folder / "model.safetensors")
    edited = dict(edit(name, tensor.clone()) for name, tensor in tensors.items())
    save_file(edited, target / "model.safetensors", metadata={"format": "pt"})
    return target


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_matches_transformers_and_a_mistake_would_not(folders, tmp_path, name):
    expected = assert_matches_transformers(folders[name])
    for mistake in MISTAKES[name]:
        edit_config(copy_of(folders[name], tmp_path), **mistake)
        mistaken = saltern_logprobs(tmp_path, TOKENS, arithmetic="portable")
        assert mean_kl(expected, mistaken) > 2 * MAX_MEAN_KL, mistake


def test_the_sinks_matter(folders, tmp_path):
    copy_of(folders["gpt_oss"], tmp_path, lambda name, t: (name, t - 50 * name.endswith("sinks")))
    with_sinks = saltern_logprobs(folders["gpt_oss"], TOKENS)
    assert mean_kl(with_sinks[WINDOW:], saltern_logprobs(tmp_path, TOKENS)[WINDOW:]) > 0.01


@pytest.mark.parametrize(("name", "settings"), VARIANTS.values(), ids=VARIANTS)
def test_variant_matches_transformers(tmp_path, name, settings):
    assert_matches_transformers(make_family(name, tmp_path, vocab_size=VOCAB, **settings))


@pytest.mark.parametrize(
    ("name", "older"),
    [
        ("gemma2", {"hidden_act": "gelu_pytorch_tanh", "rope_theta": 5000.0}),
        (
            "gemma3",
            {"rope_theta": 1e5, "rope_local_base_freq": 500, "sliding_window_pattern": 2}
            | {"rope_scaling": {"factor": 8.0, "rope_type": "linear"}},
        ),
        (
            "phi4",
            {"partial_rotary_factor": 0.75, "sliding_window": 262144, "rope_theta": 1e4}
            | {
                "rope_scaling": {"type": "su"}
                | {key: LONGROPE[key] for key in ("short_factor", "long_factor")}
            },
        ),
        ("gpt_oss", {"rope_theta": 150000, "rope_scaling": YARN, "experts_per_token": 3}),
    ],
)
def test_configs_as_they_were_published(folders, tmp_path, name, older):
    newer = ["rope_parameters", "layer_types", "_sliding_window_pattern"]
    edit_config(copy_of(folders[name], tmp_path), remove=newer, **older)
    assert_matches_transformers(tmp_path, ["native"])


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe"])
def test_experts_may_be_stored_apart_or_stacked(folders, tmp_path, name):
    copy_of(folders[name], tmp_path)
    stacked = AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    assert "model.layers.0.mlp.experts.gate_up_proj" in stacked
    assert any(".experts.3." in name for name in open_checkpoint(folders[name]).tensors)
    save_file({name: t.clone() for name, t in stacked.items()}, tmp_path / "model.safetensors")
    np.testing.assert_array_equal(
        saltern_logprobs(tmp_path, TOKENS[:20]), saltern_logprobs(folders[name], TOKENS[:20])
    )


def test_the_text_part_of_a_multimodal_gemma3(folders, tmp_path):
    text = AutoModelForCausalLM.from_pretrained(folders["gemma3"])
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "image_size": 32}
    config = AutoConfig.for_model(
        "gemma3",
        text_config=text.config.to_dict(),
        vision_config=vision | {"num_attention_heads": 2},
        mm_tokens_per_image=4,
    )
    whole = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(tmp_path / "published")
    checkpoint = open_checkpoint(tmp_path / "published")
    assert checkpoint.config["architectures"] == ["Gemma3ForConditionalGeneration"]
    assert "language_model.model.norm.weight" in checkpoint.tensors
    assert_matches_transformers(checkpoint.folder, ["native"])

    def in_memory(name, tensor):
        return name.replace("language_model.model.", "model.language_model."), tensor

    copy_of(checkpoint.folder, tmp_path, in_memory)
    assert open_checkpoint(tmp_path).eos_token_ids == {2}
    np.testing.assert_array_equal(
        saltern_logprobs(tmp_path, TOKENS[:20]), saltern_logprobs(folders["gemma3"], TOKENS[:20])
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_nothing_around_a_request_changes_its_bits(folders, name):
    model, rigs = build_model(open_checkpoint(folders[name])), []
    vocabulary = Vocabulary([b"%d " % token for token in range(VOCAB)], frozenset())

    def make_rig(threads=1, **options):
        rigs.append(Rig(CpuBackend(model, threads=threads), vocabulary, **options))
        return rigs[-1]

    alone = make_rig(max_num_batched_tokens=512, enable_prefix_caching=False)
    for seed in range(3):
        pick = random.Random(f"{name} {seed}")
        crowd = random_rig(make_rig, pick, budgets=[1, 7, 33, 256], speculative="ngram")
        groups = []
        for make_request in [random_request, repetitive_request] * 3:
            request = make_request(pick)
            prompt = tuple(token % VOCAB for token in request.prompt)
            groups.append(crowd.add(replace(request, prompt=prompt)))
            crowd.step(pick.choice([0, 1, 15]))
        crowd.drain()
        for group in groups:
            assert crowd.answers[group].exact() == alone.run(group.request)[0].exact()
    for rig in rigs:
        rig.engine.close()
