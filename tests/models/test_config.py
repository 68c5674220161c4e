"""A config means what it means to transformers, or it is refused with the key named."""

import copy
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from saltern.contracts.errors import ModelError
from saltern.formats.checkpoint import open_checkpoint
from saltern.models.registry import build_model, check_supported, read_family
from tests.tiny import make_tiny

TYPES = ["llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "mixtral", "gemma2", "gemma3"]
TYPES += ["gemma3_text", "phi3", "smollm3", "gpt_oss", "gpt2"]
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
TRAINED = {"original_max_position_embeddings": 8192}
YARN = {"type": "yarn", "factor": 4.0} | TRAINED
LONGROPE = {"type": "longrope", "short_factor": [1.5] * 64, "long_factor": [3] * 64} | TRAINED


@pytest.mark.parametrize("family", TYPES)
@pytest.mark.parametrize("values", [{}, {"use_sliding_window": True, "hidden_size": 3072}])
def test_absent_keys_take_the_defaults_of_transformers(family, values):
    spelled_out = AutoConfig.for_model(family, **values).to_dict()
    assert read_family({"model_type": family} | values) == read_family(spelled_out)


@pytest.mark.parametrize(
    "values",
    [
        {},
        {"rope_theta": 1_000_000, "head_dim": 80},
        {"rope_theta": 5e5, "rope_scaling": LLAMA3 | TRAINED},
        {"rope_parameters": LLAMA3},
        {"rope_theta": 7, "rope_parameters": {"rope_type": "default", "rope_theta": 5e5}},
        {"rope_scaling": {"type": "linear", "factor": 3.0}, "rope_parameters": {"rope_theta": 7}},
        {"rope_scaling": {"type": "dynamic", "factor": 2.0}},
        {"rope_theta": 1e6, "rope_scaling": YARN},
        {"rope_scaling": YARN | {"truncate": False, "beta_fast": 16, "beta_slow": 2}},
        {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
        {"rope_scaling": YARN | {"mscale": 0.7, "mscale_all_dim": 0}},
        {"rope_scaling": YARN | {"attention_factor": 0.9, "factor": 16.0}},
        {"rope_scaling": LONGROPE},
        {"rope_scaling": LONGROPE | {"factor": 2.0}},
    ],
)
def test_rope_frequencies_match_transformers(values):
    values = {"max_position_embeddings": 131072} | values
    expected = LlamaRotaryEmbedding(AutoConfig.for_model("llama", **copy.deepcopy(values)))
    rope = read_family({"model_type": "llama"} | values).ropes[0]
    np.testing.assert_allclose(rope.frequencies, expected.inv_freq, rtol=1e-6)
    assert rope.scale == pytest.approx(expected.attention_scaling)


def test_yarn_stretches_a_context_that_the_config_leaves_short():
    config = {"model_type": "qwen3", "max_position_embeddings": 10240, "rope_scaling": YARN}
    assert read_family(config).max_positions == 4 * 8192


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model_type": "mamba"}, "'mamba'.*llama, mistral, qwen2, qwen3"),
        ({"model_type": None}, "no model_type.*llama, mistral, qwen2, qwen3"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config.*gptq"),
        ({"hidden_act": "gelu"}, "hidden_act.*silu.*'gelu'"),
        ({"hidden_size": "576"}, "hidden_size.*integer.*'576'"),
        ({"vocab_size": None}, "vocab_size.*not set"),
        ({"num_attention_heads": 0}, "num_attention_heads.*got 0"),
        ({"num_key_value_heads": 5}, "num_key_value_heads.*divisor"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers.*1,024"),
        ({"head_dim": 63}, "head_dim.*even"),
        ({"head_dim": 2**30}, "head_dim.*65,536"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings.*true or false"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"rope_scaling": {"type": "mrope"}}, r"rope_scaling\.type.*linear, llama3.*'mrope'"),
        ({"rope_scaling": YARN, "rope_theta": 1}, "rope_theta.*above 1"),
        ({"rope_scaling": LONGROPE | {"long_factor": [1]}}, "long_factor.*64 positive"),
        ({"model_type": "phi3", "partial_rotary_factor": 2}, "partial_rotary_factor"),
        ({"model_type": "gemma2", "hidden_activation": "gelu"}, "hidden_activation"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "bidirectional"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 50.0}, "softcapping.*null"),
        ({"model_type": "gemma3", "text_config": {"head_dim": 0}}, r"text_config\.head_dim"),
        ({"model_type": "gemma3_text", "rope_parameters": LLAMA3}, "rope_parameters.*each of"),
        ({"model_type": "smollm3", "no_rope_layers": [1]}, "no_rope_layers.*36"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "num_experts_per_tok.* to 8"),
        ({"model_type": "qwen3_moe", "mlp_only_layers": [[0]]}, "mlp_only_layers"),
        ({"model_type": "gpt_oss", "quantization_config": {"quant_method": "fp8"}}, "fp8"),
        ({"model_type": "gpt2", "n_head": 7}, "n_head.*divisor"),
        ({"model_type": "gpt2", "architectures": ["GPT2ForTokenClassification"]}, "ForToken"),
        ({"rope_scaling": {"type": "linear"}}, r"rope_scaling\.factor.*not set"),
        ({"rope_scaling": LLAMA3 | {"low_freq_factor": 5}}, "high_freq_factor.*at least"),
        ({"rope_parameters": {"full_attention": LLAMA3}}, "rope_parameters.*every layer"),
        ({"rope_theta": 1e-30, "rope_scaling": {"type": "linear", "factor": 1e-30}}, "rope_theta"),
        ({"model_type": "mistral", "sliding_window": 0}, "sliding_window"),
        ({"model_type": "qwen3", "layer_types": ["linear_attention"] * 32}, "layer_types"),
        ({"model_type": "qwen2", "layer_types": ["sliding_attention"] * 32}, "use_sliding_window"),
    ],
)
def test_what_cannot_be_honoured_is_named(values, message):
    with pytest.raises(ModelError, match=message):
        check_supported({"model_type": "llama"} | values)


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "linear"])
OLDER_KEYS = {"rope_theta", "rope_scaling", "partial_rotary_factor", "sliding_window_pattern"}
ROPE_KEYS = [*LLAMA3, *LONGROPE, "rope_theta", "beta_fast", "mscale", "mscale_all_dim"]
rope_objects = st.dictionaries(st.sampled_from(ROPE_KEYS), scalars, max_size=2)
anything = scalars | st.lists(scalars, max_size=2) | rope_objects


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("family", TYPES)
def test_any_config_is_usable_or_a_model_error(family):
    keys = sorted(AutoConfig.for_model(family).to_dict().keys() | OLDER_KEYS)

    @settings(derandomize=True, deadline=None, database=None, max_examples=50)
    @given(
        scaling=st.sampled_from([LLAMA3, YARN, LONGROPE]),
        rope=rope_objects,
        values=st.dictionaries(st.sampled_from(keys), anything, max_size=2),
    )
    def check(scaling, rope, values):
        try:
            found = read_family({"rope_scaling": scaling | rope} | values | {"model_type": family})
        except ModelError as error:
            assert "config.json" in str(error)
        else:
            for each in filter(None, found.ropes):
                assert np.isfinite([*each.frequencies, each.scale]).all()
                assert 0 < 2 * len(each.frequencies) <= found.head_dim

    check()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"intermediate_size": 256}, r"down_proj\.weight .* \[64, 128\], but .* \[64, 256\]"),
        ({"num_hidden_layers": 3}, r"lack tensor model\.layers\.2\."),
        ({"attention_bias": True}, r"lack tensor model\.layers\.0\.self_attn\.q_proj\.bias"),
        ({"tie_word_embeddings": False}, r"lack tensor lm_head\.weight"),
    ],
)
def test_weights_must_match_the_config(tmp_path, values, message):
    checkpoint = open_checkpoint(make_tiny(tmp_path, vocab_size=100, tie_word_embeddings=True))
    with pytest.raises(ModelError, match=message):
        build_model(replace(checkpoint, config={**checkpoint.config, **values}))
