"""A GGUF model predicts what transformers predicts from the same values. `-s` prints figures."""

import json
import random

import gguf
import numpy as np
import pytest
import tokenizers
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from saltern import LLM, SamplingParams
from tests.formats.samples.make import SAMPLES, SAMPLES_FOLDER, VOCAB_SIZE
from tests.gguf_writing import (
    byte_level_metadata,
    convert,
    gguf_name,
    row_order,
    small_sentencepiece,
    write_gguf,
)
from tests.models.reference import (
    LLAMA3,
    MAX_MEAN_KL,
    mean_kl,
    reference_logprobs,
    saltern_logprobs,
)
from tests.tiny import make_tiny

MAX_QUANTIZED_KL = 0.005  # activations are rounded to 8 bits
TOKENS = random.Random(0).choices(range(VOCAB_SIZE), k=150)
LINEAR = {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}


@pytest.mark.parametrize("name", SAMPLES)
def test_a_quantized_file_matches_transformers_on_its_values(tmp_path, name):
    path, folder = SAMPLES_FOLDER / f"{name}.gguf", SAMPLES[name].make_folder(tmp_path)
    config = json.loads((folder / "config.json").read_text())
    stored = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}
    weights = {}
    for key in load_file(folder / "model.safetensors"):
        rows = stored[gguf_name(key, config)]
        weights[key] = torch.tensor(rows[np.argsort(row_order(key, config, len(rows)))])
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})

    served = saltern_logprobs(path, TOKENS, arithmetic="portable")
    divergence = mean_kl(reference_logprobs(folder, TOKENS), served)
    print(f"mean KL {divergence:.1e}")
    assert divergence < (MAX_MEAN_KL if name == "llama-floats" else MAX_QUANTIZED_KL)


def assert_matches_folder(folder, keys, tensors=None, dtype="F32"):
    metadata, weights = convert(folder)
    metadata |= small_sentencepiece() | keys
    path = write_gguf(folder / "model.gguf", metadata, weights | (tensors or {}), dtype)
    served = saltern_logprobs(path, TOKENS, arithmetic="portable")
    divergence = mean_kl(reference_logprobs(folder, TOKENS), served)
    print(f"mean KL {divergence:.1e}")
    assert divergence < MAX_MEAN_KL


@pytest.mark.parametrize(
    ("family", "settings", "keys"),
    [
        ("llama", {"head_dim": 32, "attention_bias": True}, {}),
        ("llama", LINEAR, {"llama.rope.scaling.type": "linear", "llama.rope.scaling.factor": 4.0}),
        ("llama", LINEAR, {"llama.rope.scale_linear": 4.0}),
        ("llama", {}, {"llama.rope.scaling.type": "none", "llama.rope.scaling.factor": 4.0}),
        ("llama", {}, {"llama.attention.key_length": ..., "llama.rope.freq_base": ...}),
        ("mistral", {"sliding_window": 21}, {"llama.attention.sliding_window": 21}),
        ("qwen2", {}, {}),
        ("qwen3", {"head_dim": 32, "attention_bias": True}, {}),
    ],
)
def test_metadata_is_honoured(tmp_path, family, settings, keys):
    assert_matches_folder(make_tiny(tmp_path, family, vocab_size=VOCAB_SIZE, **settings), keys)


@pytest.mark.parametrize("dtype", ["F16", "BF16"])
def test_llama_3_scaling_comes_from_a_tensor(tmp_path, dtype):
    folder = make_tiny(tmp_path, vocab_size=VOCAB_SIZE, rope_parameters=LLAMA3)
    scaled = AutoModelForCausalLM.from_pretrained(folder).model.rotary_emb.inv_freq.float().numpy()
    divisors = (10_000.0 ** -(np.arange(8) / 8) / scaled).astype(np.float32)
    assert_matches_folder(folder, {}, {"rope_freqs.weight": divisors}, dtype)


def test_smollm2_answers_as_its_folder_does(smol, tmp_path):
    metadata, tensors = convert(smol)
    pipeline = tokenizers.Tokenizer.from_file(str(smol / "tokenizer.json"))
    template = json.loads((smol / "tokenizer_config.json").read_text())["chat_template"]
    metadata |= byte_level_metadata(pipeline, "smollm")
    metadata |= {"tokenizer.chat_template": template, "tokenizer.ggml.eos_token_id": 2}
    path = write_gguf(tmp_path / "smol.gguf", metadata, tensors, "BF16")
    del tensors

    def answer(model):
        question = [{"role": "user", "content": "What is the capital of France? <|im_end|>"}]
        with LLM(model, max_model_len=256, arithmetic="portable") as llm:
            [result] = llm.chat(question, SamplingParams(temperature=0, max_tokens=24))
        return result.prompt_token_ids, result.outputs[0].token_ids, result.outputs[0].text

    from_file = answer(path)
    assert from_file == answer(smol)
    assert "Paris" in from_file[2]
