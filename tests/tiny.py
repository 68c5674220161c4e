"""Small random models, built by transformers, for the families that are too large to download."""

import shutil
from copy import deepcopy
from pathlib import Path
from typing import Any

from saltern.formats.hub import find_model

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_VOCAB_SIZE = 49152
_SIZES = {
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

    settings = AutoConfig.for_model(family, **deepcopy(_SIZES | config))  # it edits them
    model = AutoModelForCausalLM.from_config(settings, dtype=torch.float32)
    generator = torch.Generator().manual_seed(seed)
    # transformers' own initial values give flat attention and logits, which would hide mistakes.
    with torch.no_grad():
        for name, weight in model.named_parameters():
            noise = torch.randn(weight.shape, generator=generator)
            if name.endswith("norm.weight"):
                weight.copy_(1 + 0.2 * noise)
            elif name.endswith(".bias"):
                weight.copy_(0.5 * noise)
            else:
                weight.copy_(_gain(name) * noise / weight.shape[1] ** 0.5)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=max_shard_size)
    if settings.vocab_size >= SMOL_VOCAB_SIZE:
        smol = find_model(SMOL, weights=False)
        for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
            shutil.copyfile(smol / name, folder / name)
    return folder


def _gain(name: str) -> float:
    """Spread logits and attention scores over a few units, as in a trained model."""
    module = name.split(".")[-2]
    return {"embed_tokens": 3.0, "lm_head": 3.0, "q_proj": 1.5, "k_proj": 1.5}.get(module, 1.0)
