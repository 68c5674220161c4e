"""Whisper against transformers, and what its launch refuses."""

import shutil

import numpy as np
import pytest
from transformers import WhisperConfig

from saltern import LLM
from saltern.contracts.errors import InvalidOption, InvalidRequest, ModelError
from saltern.formats.checkpoint import open_checkpoint
from saltern.formats.hub import find_model
from saltern.launch.cli import main
from saltern.models.registry import build_model, check_supported, read_family
from tests.models.reference import MAX_MEAN_KL, edit_config, mean_kl
from tests.models.whisper_reference import reference_logprobs, saltern_logprobs, spoken
from tests.tiny_whisper import WHISPER, make_tiny_whisper


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return make_tiny_whisper(tmp_path_factory.mktemp("whisper"))


def test_whisper_tiny_matches_transformers_on_speech():
    folder = find_model(WHISPER)
    mel, tokens = spoken(folder)
    expected = reference_logprobs(folder, mel, tokens)
    found = saltern_logprobs(folder, mel, tokens)

    print(f"mean KL {mean_kl(expected, found):.1e}")
    assert mean_kl(expected, found) < MAX_MEAN_KL
    assert (found.argmax(-1)[:-1] == tokens[1:]).mean() > 0.7  # so it has heard the words


@pytest.mark.parametrize(
    ("settings", "quantization", "most_kl"),
    [
        ({"scale_embedding": True, "activation_function": "relu"}, "none", 1e-5),
        ({"tie_word_embeddings": False, "dtype": "float16"}, "none", 1e-5),
        ({}, "int8", 0.01),
        ({}, "int4", 0.5),
    ],
)
def test_a_random_model_matches_transformers(tmp_path, settings, quantization, most_kl):
    """Its window is short, so that the stem's padding at each end shows."""
    sizes = {"vocab_size": 301, "num_mel_bins": 128, "max_source_positions": 9, "d_model": 64}
    folder = make_tiny_whisper(tmp_path, encoder_attention_heads=4, **sizes, **settings)
    draw = np.random.default_rng(0)
    mel, tokens = draw.standard_normal((18, 128), np.float32), draw.integers(301, size=70).tolist()
    expected = reference_logprobs(folder, mel, tokens)

    found = saltern_logprobs(folder, mel, tokens, quantization=quantization)
    backwards = saltern_logprobs(folder, mel[::-1], tokens, quantization=quantization)

    print(f"mean KL {mean_kl(expected, found):.1e}, backwards {mean_kl(expected, backwards):.1e}")
    assert mean_kl(expected, found) < min(most_kl, mean_kl(expected, backwards))


def test_absent_keys_take_the_defaults_of_transformers(tiny, tmp_path):
    assert read_family({"model_type": "whisper"}) == read_family(WhisperConfig().to_dict())
    folder = shutil.copytree(tiny, tmp_path / "model")
    spelled_out = build_model(open_checkpoint(folder))
    edit_config(folder, remove=["num_mel_bins", "max_source_positions", "tie_word_embeddings"])
    assert build_model(open_checkpoint(folder)) == spelled_out


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("encoder_attention_heads", 5),
        ("decoder_layers", 0),
        ("num_mel_bins", "80"),
        ("max_source_positions", 10**9),
        ("activation_function", "mish"),
        ("architectures", ["WhisperForAudioClassification"]),
    ],
)
def test_a_bad_config_is_refused_by_name(key, value):
    with pytest.raises(ModelError, match=key):
        check_supported({"model_type": "whisper", key: value})


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"max_model_len": 448}, "Leave --max-model-len unset"),
        ({"kv_cache_size": 100_000}, "Raise --kv-cache-size to 571392"),
        ({"backend": "torch"}, "needs the native backend"),
        ({"chat_template": "{{ messages }}"}, "is a speech recognition model"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(tiny, options, remedy):
    with pytest.raises(InvalidOption, match=remedy):
        LLM(str(tiny), **options)


def test_text_calls_say_what_they_need(tiny):
    needs = "needs a text generation model, but the loaded model is a speech recognition model"
    with LLM(str(tiny), threads=1) as llm:
        with pytest.raises(InvalidRequest, match=needs):
            llm.generate("Hello")
        with pytest.raises(InvalidRequest, match=needs):
            llm.chat([{"role": "user", "content": "Hello"}])
        with pytest.raises(InvalidRequest, match="needs an embedding model"):
            llm.encode(["Hello"])


def test_doctor_names_the_kind(tiny, capsys):
    assert main(["doctor", str(tiny)]) == 0
    shown = capsys.readouterr().out
    assert "a speech recognition model" in shown and "1984 tokens" in shown
    assert "Chat template" not in shown
