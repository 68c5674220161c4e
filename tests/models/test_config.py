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
from saltern.models.config import Config
from saltern.models.llama import read_llama, read_mistral
from saltern.models.qwen2 import read_qwen2
from saltern.models.qwen3 import read_qwen3
from saltern.models.registry import build_model, check_supported
from tests.tiny import make_tiny

READERS = {"llama": read_llama, "mistral": read_mistral, "qwen2": read_qwen2, "qwen3": read_qwen3}
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
TRAINED = {"original_max_position_embeddings": 8192}


@pytest.mark.parametrize("family", READERS)
@pytest.mark.parametrize("values", [{}, {"use_sliding_window": True, "hidden_size": 2048}])
def test_absent_keys_take_the_defaults_of_transformers(family, values):
    spelled_out = AutoConfig.for_model(family, **values).to_dict()
    assert READERS[family](Config(values)) == READERS[family](Config(spelled_out))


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
    ],
)
def test_rope_frequencies_match_transformers(values):
    values = {"max_position_embeddings": 131072} | values
    expected = LlamaRotaryEmbedding(AutoConfig.for_model("llama", **copy.deepcopy(values))).inv_freq
    np.testing.assert_allclose(read_llama(Config(values)).ropes[0].frequencies, expected, rtol=5e-7)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model_type": "gpt2"}, "'gpt2'.*llama, mistral, qwen2, qwen3"),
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
        ({"rope_scaling": {"type": "yarn"}}, r"rope_scaling\.type.*linear, llama3.*'yarn'"),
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
KEYS = sorted(AutoConfig.for_model("qwen3").to_dict().keys() | {"rope_theta", "rope_scaling"})
rope_objects = st.dictionaries(st.sampled_from([*LLAMA3, *TRAINED, "rope_theta"]), scalars)


@pytest.mark.filterwarnings("error")
@settings(derandomize=True, deadline=None, database=None, max_examples=400)
@given(
    family=st.sampled_from(sorted(READERS)),
    rope=rope_objects,
    values=st.dictionaries(
        st.sampled_from(KEYS), scalars | st.lists(scalars, max_size=2) | rope_objects, max_size=2
    ),
)
def test_any_config_is_usable_or_a_model_error(family, rope, values):
    try:
        architecture = READERS[family](Config({"rope_parameters": LLAMA3 | rope} | values))
    except ModelError as error:
        assert "config.json" in str(error)
    else:
        assert np.isfinite(architecture.rope.frequencies).all()
        assert 2 * len(architecture.rope.frequencies) == architecture.head_dim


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
