"""SmolLM3: Llama without RoPE in every fourth layer."""

from dataclasses import replace

from saltern.models.architecture import Architecture, read_windows
from saltern.models.config import Config
from saltern.models.families.llama import read_llama

_DEFAULTS = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "rope_theta": 2_000_000.0,
    "tie_word_embeddings": True,
    "no_rope_layer_interval": 4,
}


def read_smollm3(config: Config) -> Architecture:
    config = config.with_defaults(_DEFAULTS)
    base = read_llama(config)
    rotates = _rotating_layers(config, base.layers)
    slides = config.flag("use_sliding_window") and config.has("sliding_window")
    windows = read_windows(config, [slides and not rotated for rotated in rotates])
    if any(windows) and not slides:
        raise config.refuse("use_sliding_window", "true when layer_types has sliding layers")
    ropes = tuple(base.ropes[0] if rotated else None for rotated in rotates)
    return replace(base, ropes=ropes, windows=windows)


def _rotating_layers(config: Config, layers: int) -> list[bool]:
    if not config.has("no_rope_layers"):
        interval = config.integer("no_rope_layer_interval")
        return [(index + 1) % interval > 0 for index in range(layers)]
    flags = config.values["no_rope_layers"]  # in spite of its name, 1 marks a layer with RoPE
    if not (isinstance(flags, list) and len(flags) >= layers and all(f in (0, 1) for f in flags)):
        raise config.refuse("no_rope_layers", f"{layers} of 0 or 1")
    return [bool(flag) for flag in flags[:layers]]
