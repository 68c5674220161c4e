"""Llama 2 and 3, SmolLM2, and Mistral, which adds a sliding window."""

from dataclasses import replace

from saltern.models.architecture import Architecture, read_architecture, read_windows
from saltern.models.config import Config

_LLAMA_DEFAULTS = {"vocab_size": 32000, "intermediate_size": 11008, "max_position_embeddings": 2048}
_MISTRAL_DEFAULTS = {
    "vocab_size": 32000,
    "intermediate_size": 14336,
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "sliding_window": 4096,
}


def read_llama(config: Config) -> Architecture:
    return replace(
        read_architecture(config.with_defaults(_LLAMA_DEFAULTS)),
        qkv_bias=config.flag("attention_bias"),
        output_bias=config.flag("attention_bias"),
        feed_forward_bias=config.flag("mlp_bias"),
    )


def read_mistral(config: Config) -> Architecture:
    config = config.with_defaults(_MISTRAL_DEFAULTS)
    base = read_architecture(config)
    sliding = [config.has("sliding_window")] * base.layers
    return replace(base, windows=read_windows(config, sliding))
