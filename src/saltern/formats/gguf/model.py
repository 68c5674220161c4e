"""A GGUF model in transformers' terms: its config, its tensors' names and its sampling defaults."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from saltern.contracts.errors import ModelError
from saltern.formats.gguf.header import Metadata
from saltern.formats.tensor import Tensor

ARCHITECTURES = ("llama", "qwen2", "qwen3")
_ROPE_DIVISORS = "rope_freqs.weight"
_MAX_HEAD_DIM = 2**16

_SIZES = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "max_position_embeddings": "context_length",
}
# Keys that would change what the model computes, each with the one value that does not.
_NEUTRAL: Mapping[str, Any] = {
    "expert_count": 0,
    "pooling_type": 0,
    "attention.causal": True,
    "rope.scaling.attn_factor": 1.0,
}
_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
_OTHER_SAMPLING = ("mirostat", "xtc_probability", "penalty_last_n", "sequence")

_LAYER_NORMS = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
_HEAD_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
_QKV = {f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"}
_ATTENTION = _QKV | {"attn_output": "self_attn.o_proj"}
_FEED_FORWARD = {f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")}


def read_config(metadata: Metadata, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Return the config.json that would describe this model."""
    arch = _architecture(metadata)
    config: dict[str, Any] = {name: _size(metadata, f"{arch}.{_SIZES[name]}") for name in _SIZES}
    heads = config["num_attention_heads"]
    head_dim = _size(metadata, f"{arch}.attention.key_length", config["hidden_size"] // heads)
    for key in (f"{arch}.attention.value_length", f"{arch}.rope.dimension_count"):
        if metadata.get(key, int, head_dim) != head_dim:
            raise metadata.refuse(key, f"the width of a key, {head_dim}")
    if "token_embd.weight" not in tensors:
        raise _lacks(metadata, "token_embd.weight")
    return config | {
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "num_key_value_heads": _size(metadata, f"{arch}.attention.head_count_kv", heads),
        "head_dim": head_dim,
        "rms_norm_eps": metadata.get(f"{arch}.attention.layer_norm_rms_epsilon", float),
        "tie_word_embeddings": "output.weight" not in tensors,
        "rope_parameters": _rope(metadata, arch, tensors.get(_ROPE_DIVISORS), head_dim),
        **_family(metadata, arch, tensors, config["max_position_embeddings"]),
    }


def rename_tensors(
    metadata: Metadata, tensors: Mapping[str, Tensor], config: Mapping[str, Any]
) -> dict[str, Tensor]:
    """The file must hold just the tensors that the config calls for: any other has a purpose."""
    names = _tensor_names(config, layers=min(config["num_hidden_layers"], len(tensors)))
    for name, tensor in tensors.items():
        if name not in names and name != _ROPE_DIVISORS:
            raise ModelError(
                f"This model is not supported: {tensor.path} has tensor {name!r}, "
                f"which a {config['model_type']} model of its description does not use."
            )
    if missing := next((name for name in names if name not in tensors), None):
        raise _lacks(metadata, missing)
    # For this architecture llama.cpp rotates adjacent rows, where transformers pairs two halves.
    run = config["head_dim"] if _architecture(metadata) == "llama" else 0
    return {
        new: replace(
            tensors[old],
            name=new,
            interleaved_rows=run if ".attn_q." in old or ".attn_k." in old else 0,
        )
        for old, new in names.items()
    }


def read_generation_config(metadata: Metadata) -> dict[str, Any]:
    """The values are not checked here, since the user may choose to ignore them."""
    return {
        name: metadata.values[key]
        for name in _SAMPLING
        if metadata.has(key := f"general.sampling.{_SAMPLING[name]}")
    }


def unapplied_sampling_keys(metadata: Metadata) -> tuple[str, ...]:
    return tuple(
        key
        for key in (f"general.sampling.{name}" for name in _OTHER_SAMPLING)
        if isinstance(value := metadata.values.get(key), int | float | str) and value
    )


def _architecture(metadata: Metadata) -> str:
    if metadata.get("general.type", str, "model") in ("adapter", "imatrix", "mmproj"):
        raise metadata.refuse("general.type", "a whole language model")
    arch = metadata.get("general.architecture", str)
    if arch not in ARCHITECTURES:
        raise ModelError(
            f"This model is not supported: {metadata.path} has the architecture {arch[:80]!r}. "
            f"Supported GGUF architectures are {', '.join(ARCHITECTURES)}. "
            "More families are served from their safetensors weights."
        )
    for name, neutral in _NEUTRAL.items():
        if metadata.get(f"{arch}.{name}", type(neutral), neutral) != neutral:
            raise metadata.refuse(f"{arch}.{name}", f"{neutral} for the model to be supported")
    return arch


def _size(metadata: Metadata, key: str, default: int | None = None) -> int:
    size = metadata.get(key, int, default)
    if size < 1:
        raise metadata.refuse(key, "positive")
    return size


def _rope(metadata: Metadata, arch: str, divisors: Tensor | None, head_dim: int) -> dict[str, Any]:
    rope: dict[str, Any] = {
        "rope_type": "default",
        "rope_theta": metadata.get(f"{arch}.rope.freq_base", float, 10_000.0),
    }
    scaling = metadata.get(f"{arch}.rope.scaling.type", str, "linear")
    if scaling not in ("none", "linear"):
        raise metadata.refuse(f"{arch}.rope.scaling.type", "a supported type (none, linear)")
    older_factor = metadata.get(f"{arch}.rope.scale_linear", float, 0.0)
    factor = metadata.get(f"{arch}.rope.scaling.factor", float, older_factor)
    if scaling == "linear" and factor not in (0, 1):
        rope |= {"rope_type": "linear", "factor": factor}
    if divisors is not None:  # Llama 3's scaling, of which the file keeps only the outcome
        if divisors.shape != (head_dim // 2,) or head_dim > _MAX_HEAD_DIM:
            raise ModelError(
                f"Tensor {divisors.name} in {divisors.path} has shape {list(divisors.shape)}, "
                f"which does not fit heads of width {head_dim}. Download the file again."
            )
        rope["frequency_divisors"] = divisors.read().tolist()
    return rope


def _family(
    metadata: Metadata, arch: str, tensors: Mapping[str, Tensor], positions: int
) -> dict[str, Any]:
    """No key says which biases exist, so the tensors decide."""
    qkv_bias, output_bias, mlp_bias = (
        any(name.endswith(f".{module}.bias") for name in tensors)
        for module in ("attn_q", "attn_output", "ffn_up")
    )
    window_key = f"{arch}.attention.sliding_window"
    if 0 < (window := metadata.get(window_key, int, 0)) < positions:
        plain = arch == "llama" and not (qkv_bias or output_bias or mlp_bias)
        if not plain or metadata.has(f"{window_key}_pattern"):
            raise metadata.refuse(window_key, "0, except on all layers of a Mistral model")
        return {"model_type": "mistral", "sliding_window": window}
    if arch == "qwen3":
        return {"model_type": "qwen3", "attention_bias": qkv_bias}
    if qkv_bias and not output_bias:
        return {"model_type": "qwen2"}
    return {"model_type": "llama", "attention_bias": qkv_bias, "mlp_bias": mlp_bias}


def _tensor_names(config: Mapping[str, Any], layers: int) -> dict[str, str]:
    """Map the file's names to transformers'."""
    family = config["model_type"]
    weights = _LAYER_NORMS | _ATTENTION | _FEED_FORWARD | (_HEAD_NORMS if family == "qwen3" else {})
    biases = _ATTENTION if config.get("attention_bias") else _QKV if family == "qwen2" else {}
    if config.get("mlp_bias"):
        biases = biases | _FEED_FORWARD
    names = {
        "token_embd.weight": "model.embed_tokens.weight",
        "output_norm.weight": "model.norm.weight",
    }
    if not config["tie_word_embeddings"]:
        names["output.weight"] = "lm_head.weight"
    return names | {
        f"blk.{layer}.{old}.{kind}": f"model.layers.{layer}.{new}.{kind}"
        for layer in range(layers)
        for kind, modules in (("weight", weights), ("bias", biases))
        for old, new in modules.items()
    }


def _lacks(metadata: Metadata, name: str) -> ModelError:
    return ModelError(f"{metadata.path} lacks tensor {name}, so it is not a whole model.")
