"""Qwen2 and Qwen2.5: biased queries, keys and values, and an optional window in late layers."""

from dataclasses import replace

from saltern.models.architecture import Architecture, read_architecture, read_windows
from saltern.models.config import Config

_DEFAULTS = {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}


def read_qwen2(config: Config) -> Architecture:
    config = config.with_defaults(_DEFAULTS)
    base = read_architecture(config)
    layers = base.layers
    enabled = config.flag("use_sliding_window") and config.has("sliding_window")
    first_sliding = config.integer("max_window_layers", least=0) if enabled else layers
    windows = read_windows(config, [index >= first_sliding for index in range(layers)])
    if any(windows) and not enabled:
        raise config.refuse("use_sliding_window", "true when layer_types has sliding layers")
    return replace(base, windows=windows, qkv_bias=True)
