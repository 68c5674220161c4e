"""Gemma 3's text model: Gemma 2 with head norms for caps, and a second RoPE for sliding layers."""

from dataclasses import replace

from saltern.models.architecture import FULL, SLIDING, Architecture
from saltern.models.config import Config
from saltern.models.families.gemma2 import read_gemma2
from saltern.models.rope import read_rope
from saltern.models.weights import Weights

_DEFAULTS = {
    "vocab_size": 262208,
    "max_position_embeddings": 131072,
    "sliding_window_pattern": 6,
    "rope_theta": 1_000_000.0,
    "rope_local_base_freq": 10_000.0,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
}


def read_gemma3_text(config: Config) -> Architecture:
    config = config.with_defaults(_DEFAULTS)
    _refuse_cap(config, "attn_logit_softcapping")
    # transformers 5 gives each layer type an object. Before, rope_scaling was the full layers'.
    ropes = config.section("rope_parameters")
    if ropes.values and not (ropes.has(FULL) or ropes.has(SLIDING)):
        raise config.refuse("rope_parameters", f"an object for each of {FULL} and {SLIDING}")
    key = "rope_scaling" if config.has("rope_scaling") else "rope_parameters"
    full = {**ropes.section(FULL).values, **config.section("rope_scaling").values}
    base = read_gemma2(config.with_values({key: full}), config.integer("sliding_window_pattern"))
    local = {
        "rope_theta": config.number("rope_local_base_freq"),
        SLIDING: ropes.values.get(SLIDING),
    }
    sliding = read_rope(config.with_values(local), base.head_dim, key=SLIDING)
    return replace(
        base,
        ropes=tuple(sliding if window else base.ropes[0] for window in base.windows),
        head_norms=True,
    )


def read_gemma3(config: Config) -> Architecture:
    """The text part of a checkpoint that also has a vision tower, which is not read."""
    text = config.section("text_config")
    _refuse_cap(text, "final_logit_softcapping")
    tied = config.with_defaults({"tie_word_embeddings": True}).flag("tie_word_embeddings")
    return replace(read_gemma3_text(text), tied_embeddings=tied)


def _refuse_cap(config: Config, key: str) -> None:
    if config.has(key):
        raise config.refuse(key, "null, since transformers does not apply it to this model")


class Gemma3Weights(Weights):
    SPELLINGS = (
        ("model.", "lm_head"),
        ("language_model.model.", "language_model.lm_head"),
        ("model.language_model.", "lm_head"),
        ("", "lm_head"),
    )
    NEVER_RUN = frozenset({"vision_tower", "multi_modal_projector"})
