"""Qwen3-MoE: Qwen3 with experts, in every layer or in some."""

from dataclasses import replace

from saltern.models.architecture import (
    Architecture,
    read_architecture,
    read_mixture,
    read_shared_window,
)
from saltern.models.config import Config

_DEFAULTS = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "moe_intermediate_size": 768,
    "num_experts_per_tok": 8,
    "decoder_sparse_step": 1,
}


def read_qwen3_moe(config: Config) -> Architecture:
    config = config.with_defaults(_DEFAULTS)
    base = read_architecture(config)
    if config.flag("use_sliding_window"):
        base = replace(base, windows=read_shared_window(config, base))
    inner = config.integer("moe_intermediate_size")
    return replace(
        base,
        qkv_bias=config.flag("attention_bias"),
        output_bias=config.flag("attention_bias"),
        head_norms=True,
        mixture=replace(
            read_mixture(config, default_experts=128, inner=inner),
            renormalize=config.flag("norm_topk_prob"),
            dense_layers=_dense_layers(config, base.layers),
        ),
    )


def _dense_layers(config: Config, layers: int) -> frozenset[int]:
    listed = config.values["mlp_only_layers"] if config.has("mlp_only_layers") else []
    if not (isinstance(listed, list) and all(type(index) is int for index in listed)):
        raise config.refuse("mlp_only_layers", "a list of layer numbers")
    step = config.integer("decoder_sparse_step")
    return frozenset(listed) | {index for index in range(layers) if (index + 1) % step}
