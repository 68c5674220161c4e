"""A small random checkpoint of each family, with settings that make each of its features matter."""

import json
from pathlib import Path
from typing import Any

from tests.tiny import make_tiny

WINDOW = 40
_BOTH_KINDS = ["sliding_attention", "full_attention"]
GEMMA = {"sliding_window": WINDOW, "query_pre_attn_scalar": 9, "layer_types": _BOTH_KINDS}
GEMMA3 = GEMMA | {
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
    }
}
LONGROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.3, 1.6, 2.0, 2.5],
    "long_factor": [1.0, 1.5, 2.5, 4.0, 6.0, 8.0],
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
_GPT_OSS = {
    "sliding_window": WINDOW,
    "num_local_experts": 6,
    "num_experts_per_tok": 3,
    "swiglu_limit": 1.5,
    "rope_parameters": YARN | {"truncate": False},
}

# Each name's model type and settings. All serve 512 positions.
FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 4.0, "final_logit_softcapping": 6.0}),
    "gemma3": ("gemma3_text", GEMMA3),
    "phi3": ("phi3", {"sliding_window": WINDOW, "pad_token_id": 0}),
    "phi4": (
        "phi3",
        {"rope_parameters": LONGROPE, "tie_word_embeddings": True, "pad_token_id": 0}
        | {"original_max_position_embeddings": 512, "max_position_embeddings": 4096},
    ),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2, "pad_token_id": 0}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen3_moe": (
        "qwen3_moe",
        {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 48},
    ),
    "gpt_oss": ("gpt_oss", _GPT_OSS),
    "gpt_oss_mxfp4": ("gpt_oss", _GPT_OSS),
    "gpt2": ("gpt2", {}),
}


def make_family(name: str, folder: Path, **settings: Any) -> Path:
    """`settings` are `make_tiny`'s. With the default vocabulary it has SmolLM2's tokenizer."""
    family, own = FAMILIES[name]
    make_tiny(folder, family, **own | settings)
    if name == "gpt_oss_mxfp4":
        _store_experts_in_mxfp4(folder, settings.get("seed", 0))
    return folder


def _store_experts_in_mxfp4(folder: Path, seed: int) -> None:
    """Put random codes and exponents, laid out as OpenAI's are, in place of the experts."""
    import torch
    from safetensors.torch import load_file, save_file

    generator = torch.Generator().manual_seed(seed)
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        shape = (experts, outputs, inputs // 32)
        options = {"dtype": torch.uint8, "generator": generator}
        tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), **options)
        tensors[f"{name}_scales"] = torch.randint(120, 124, shape, **options)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    kept = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    config["quantization_config"] = {"modules_to_not_convert": kept, "quant_method": "mxfp4"}
    (folder / "config.json").write_text(json.dumps(config))
