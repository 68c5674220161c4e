"""Gemma 2: norms on both sides of each block, soft caps, and a window in every other layer."""

from dataclasses import replace

from saltern.models.architecture import Architecture, read_architecture, read_windows
from saltern.models.config import Config

_DEFAULTS = {
    "vocab_size": 256000,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
}


def read_gemma2(config: Config, period: int = 2) -> Architecture:
    """The last layer of every `period` sees the whole context."""
    config = config.with_defaults(_DEFAULTS)
    config.forbid("use_bidirectional_attention")
    base = read_architecture(config, gating_key="hidden_activation")
    return replace(
        base,
        windows=read_windows(config, [(index + 1) % period > 0 for index in range(base.layers)]),
        score_scales=(config.number("query_pre_attn_scalar") ** -0.5,) * base.layers,
        qkv_bias=config.flag("attention_bias"),
        output_bias=config.flag("attention_bias"),
        post_norms=True,
        norm_offset=1.0,
        embedding_scale=base.hidden**0.5,
        score_cap=config.optional_number("attn_logit_softcapping"),
        logit_cap=config.optional_number("final_logit_softcapping"),
    )
