"""Writes GGUF files with llama.cpp's `gguf` package, from folders in transformers' format."""

import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import tokenizers
from tokenizers import AddedToken, models, pre_tokenizers

Kind = gguf.TokenType
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_CORPUS = [
    "the tide fills the pans and the sun takes the water, leaving salt",
    "user: what is the time? assistant: it is ten past two    in the café",
]


def write_gguf(
    path: Path,
    metadata: Mapping[str, Any],
    tensors: Mapping[str, Any] | None = None,
    dtype: str = "F32",
    **options: Any,
) -> Path:
    """Keys and tensors given as `...` are left out. Only matrices take `dtype`."""
    writer = gguf.GGUFWriter(path, metadata.get("general.architecture", "llama"), **options)
    for key, value in metadata.items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        elif type(value) is int and value >= 0:
            writer.add_uint32(key, value)
        elif value is not ... and key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in (tensors or {}).items():
        if values is not ...:
            kind = gguf.GGMLQuantizationType[dtype if values.ndim > 1 else "F32"]
            writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def convert(folder: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return a folder's metadata, without its tokenizer, and its tensors."""
    from safetensors.torch import load_file  # imports torch, which is slow

    config = json.loads((folder / "config.json").read_text())
    arch = architecture(config)
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    rope = config.get("rope_parameters") or config
    values = {
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": head_dim,
        "attention.value_length": head_dim,
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "rope.freq_base": float(rope["rope_theta"]),
    }
    tensors = {}
    for name, weight in load_file(folder / "model.safetensors").items():
        rows = weight.float().numpy()
        tensors[gguf_name(name, config)] = rows[row_order(name, config, len(rows))]
    metadata = {f"{arch}.{key}": value for key, value in values.items()}
    return {"general.architecture": arch} | metadata, tensors


def architecture(config: Mapping[str, Any]) -> str:
    return "llama" if config["model_type"] == "mistral" else config["model_type"]


_name_map = cache(gguf.TensorNameMap)


def gguf_name(name: str, config: Mapping[str, Any]) -> str:
    arch = gguf.MODEL_ARCH[architecture(config).upper()]
    names = _name_map(arch, config["num_hidden_layers"])
    return names.get_name(name, try_suffixes=[".weight", ".bias"])


def row_order(name: str, config: Mapping[str, Any], rows: int) -> np.ndarray:
    """For each row in the file, its place in transformers' tensor."""
    heads = {"q_proj": "num_attention_heads", "k_proj": "num_key_value_heads"}
    module = name.split(".")[-2]
    if architecture(config) != "llama" or module not in heads:
        return np.arange(rows)
    return np.arange(rows).reshape(config[heads[module]], 2, -1).transpose(0, 2, 1).ravel()


def byte_level_metadata(pipeline: tokenizers.Tokenizer, pre: str, size: int = 0) -> dict[str, Any]:
    merges = json.loads(pipeline.to_str())["model"]["merges"]
    return _tokens(pipeline, size) | {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.merges": [" ".join(pair) for pair in merges],
    }


def small_byte_level(pre: str, size: int = 0) -> dict[str, Any]:
    pipeline = tokenizers.Tokenizer(models.BPE())
    pipeline.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    _train(pipeline, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    pipeline.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    pipeline.add_tokens([AddedToken("<é>", normalized=False)])
    return byte_level_metadata(pipeline, pre, size) | {
        "tokenizer.ggml.bos_token_id": pipeline.token_to_id("<|endoftext|>"),
        "tokenizer.ggml.eos_token_id": pipeline.token_to_id("<|im_end|>"),
        "tokenizer.chat_template": CHATML,
    }


def small_sentencepiece(size: int = 0) -> dict[str, Any]:
    pipeline = tokenizers.Tokenizer(models.BPE())
    pipeline.pre_tokenizer = pre_tokenizers.Metaspace()
    _train(pipeline)
    learned = sorted(pipeline.get_vocab(), key=pipeline.token_to_id)
    entries = [
        ("<unk>", Kind.UNKNOWN, 0),
        *((text, Kind.CONTROL, 0) for text in ("<s>", "</s>", "<|im_start|>", "<|im_end|>")),
        *((f"<0x{byte:02X}>", Kind.BYTE, 0) for byte in range(256)),
        *((piece, Kind.NORMAL, -rank) for rank, piece in enumerate(learned)),
        *(("▁" * run, Kind.NORMAL, -1e9) for run in (2, 4, 3)),  # tied, as in Llama 2
    ]
    entries += [(f"[PAD{token}]", Kind.UNUSED, 0) for token in range(len(entries), size)]
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": [text for text, _, _ in entries],
        "tokenizer.ggml.token_type": [int(kind) for _, kind, _ in entries],
        "tokenizer.ggml.scores": [float(score) for _, _, score in entries],
        "tokenizer.chat_template": "{{ bos_token }}" + CHATML,
    }


def _train(pipeline: tokenizers.Tokenizer, **options: Any) -> None:
    trainer = tokenizers.trainers.BpeTrainer(show_progress=False, **options)
    pipeline.train_from_iterator(_CORPUS, trainer)


def _tokens(pipeline: tokenizers.Tokenizer, size: int) -> dict[str, Any]:
    spellings = [pipeline.id_to_token(token) for token in range(pipeline.get_vocab_size())]
    kinds = [Kind.NORMAL] * len(spellings)
    for token, added in pipeline.get_added_tokens_decoder().items():
        kinds[token] = Kind.CONTROL if added.special else Kind.USER_DEFINED
    padding = range(len(spellings), size)
    return {
        "tokenizer.ggml.tokens": spellings + [f"[PAD{token}]" for token in padding],
        "tokenizer.ggml.token_type": [*map(int, kinds), *(int(Kind.UNUSED) for _ in padding)],
    }
