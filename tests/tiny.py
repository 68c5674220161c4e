"""Small random models, built by transformers, for the families that are too large to download."""

import json
import shutil
from copy import deepcopy
from pathlib import Path
from typing import Any

from saltern.formats.hub import find_model

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_VOCAB_SIZE = 49152
SIZES = {
    "vocab_size": SMOL_VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MINILM_VOCAB_SIZE = 30522
_ENCODER_SIZES = {
    "vocab_size": MINILM_VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
}


def make_tiny(
    folder: Path,
    family: str = "llama",
    *,
    dtype: str = "bfloat16",
    max_shard_size: str = "1GB",
    seed: int = 0,
    **config: Any,
) -> Path:
    """Save a seeded model. Given room for SmolLM2's vocabulary, it gets that tokenizer too."""
    import torch  # slow, and many tests never build a model
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = AutoConfig.for_model(family, **deepcopy(SIZES | config))  # it edits them
    model = AutoModelForCausalLM.from_config(settings, dtype=torch.float32)
    randomize(model, seed)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=max_shard_size)
    if settings.vocab_size >= SMOL_VOCAB_SIZE:
        _copy_tokenizer(SMOL, folder)
    return folder


def make_tiny_encoder(
    folder: Path,
    family: str = "bert",
    *,
    labels: int = 0,
    pooling: str | None = None,
    normalize: bool = False,
    max_seq_length: int | None = None,
    seed: int = 0,
    **config: Any,
) -> Path:
    """Save a seeded encoder: with `labels` a cross-encoder, with `pooling` a sentence model.

    Given room for MiniLM's vocabulary, it gets that tokenizer too.
    """
    from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification

    settings = AutoConfig.for_model(family, **_ENCODER_SIZES | config, num_labels=labels or 2)
    model = (AutoModelForSequenceClassification if labels else AutoModel).from_config(settings)
    randomize(model, seed)
    model.save_pretrained(folder)
    if settings.vocab_size >= MINILM_VOCAB_SIZE:
        _copy_tokenizer(MINILM, folder)
    if pooling or normalize or max_seq_length:
        mode = {"embedding_dimension": settings.hidden_size, "pooling_mode": pooling or "mean"}
        stages = [("Pooling", mode), ("Normalize", {})][: 1 + normalize]
        write_modules(folder, [] if labels else stages, max_seq_length=max_seq_length)
    return folder


def write_modules(folder: Path, stages: list[tuple[str, dict]], **transformer: Any) -> None:
    """Write sentence-transformers' files, given the class and config of each later module."""
    listing = []
    for index, (kind, config) in enumerate([("Transformer", transformer), *stages]):
        path = f"{index}_{kind}" if index else ""
        (folder / path).mkdir(exist_ok=True)
        name = "config.json" if index else "sentence_bert_config.json"
        (folder / path / name).write_text(json.dumps(config))
        kind = f"sentence_transformers.models.{kind}"
        listing.append({"idx": index, "name": str(index), "path": path, "type": kind})
    (folder / "modules.json").write_text(json.dumps(listing))


def edit_json(path: Path, **changes: Any) -> None:
    """Set keys of a JSON file, and remove those given as `...`."""
    data = (json.loads(path.read_bytes()) if path.exists() else {}) | changes
    path.write_text(json.dumps({key: value for key, value in data.items() if value is not ...}))


def _copy_tokenizer(model: str, folder: Path) -> None:
    source = find_model(model, weights=False)
    for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        shutil.copyfile(source / name, folder / name)


def randomize(model: Any, seed: int) -> None:
    """transformers' own initial values give flat attention and logits, which hide mistakes."""
    import torch

    generator, family = torch.Generator().manual_seed(seed), model.config.model_type
    with torch.no_grad():
        for name, weight in model.named_parameters():
            noise = torch.randn(weight.shape, generator=generator)
            if name.endswith("bias"):
                weight.copy_(0.5 * noise)
            elif name.endswith(".sinks"):
                weight.copy_(4 + noise)
            elif "gemma" in family and ".post_" in name:  # or its embedding drowns the layers
                weight.copy_(5 + noise)
            elif weight.ndim == 1:  # a norm's, to which Gemma adds 1
                weight.copy_(("gemma" not in family) + 0.2 * noise)
            else:
                transposed = ".c_" in name or (family == "gpt_oss" and weight.ndim == 3)
                inputs = weight.shape[-2 if transposed else -1]
                weight.copy_(_gain(name) * noise / inputs**0.5)


def _gain(name: str) -> float:
    """Spread logits and attention scores over a few units, as in a trained model."""
    module = name.split(".")[-2]
    if module in ("embed_tokens", "lm_head", "wte", "wpe"):
        return 3.0
    return 1.5 if module in ("q_proj", "k_proj", "qkv_proj", "c_attn") else 1.0
