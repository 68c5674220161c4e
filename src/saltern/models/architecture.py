"""A decoder's sizes and features, read from config.json before any weight is fetched."""

from collections.abc import Sequence
from dataclasses import dataclass

from saltern.backends.ops import Rope
from saltern.models.config import Config
from saltern.models.rope import read_rope

# Tables are built from these before the weights can confirm them, so absurd values stop here.
MAX_LAYERS = 1024
MAX_WIDTH = 2**16
_FULL, _SLIDING = "full_attention", "sliding_attention"


@dataclass(frozen=True, slots=True, kw_only=True)
class Architecture:
    vocab_size: int
    max_positions: int
    hidden: int
    inner: int  # of the feed-forward block
    heads: int
    kv_heads: int
    head_dim: int
    epsilon: float
    rope: Rope
    tied_embeddings: bool
    windows: tuple[int | None, ...]  # one per layer; None sees every earlier token
    qkv_bias: bool = False
    output_bias: bool = False
    feed_forward_bias: bool = False
    head_norms: bool = False  # on each query and key head


def read_architecture(config: Config) -> Architecture:
    """Read the keys that every family shares. A family then replaces what is its own."""
    config = config.with_defaults(
        {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
        | {"hidden_act": "silu", "rms_norm_eps": 1e-6}
    )
    config.choice("hidden_act", ("silu", "swish"))  # two names for one function
    hidden = config.integer("hidden_size", most=MAX_WIDTH)
    heads = config.integer("num_attention_heads")
    kv_heads = config.integer("num_key_value_heads") if config.has("num_key_value_heads") else heads
    if heads % kv_heads:
        raise config.refuse("num_key_value_heads", f"a divisor of num_attention_heads ({heads})")
    head_dim = hidden // heads
    if config.has("head_dim"):
        head_dim = config.integer("head_dim", most=MAX_WIDTH)
    if head_dim % 2 or not head_dim:
        raise Config({"head_dim": head_dim}, source=config.source).refuse(
            "head_dim", "even and positive (by default hidden_size / num_attention_heads)"
        )
    return Architecture(
        vocab_size=config.integer("vocab_size"),
        max_positions=config.integer("max_position_embeddings"),
        hidden=hidden,
        inner=config.integer("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        epsilon=config.number("rms_norm_eps"),
        rope=read_rope(config, head_dim),
        tied_embeddings=config.flag("tie_word_embeddings"),
        windows=(None,) * config.integer("num_hidden_layers", most=MAX_LAYERS),
    )


def read_windows(config: Config, sliding: Sequence[bool]) -> tuple[int | None, ...]:
    """Give each layer its window. `sliding` says which layers have one, unless layer_types does."""
    if config.has("layer_types"):
        types = config.values["layer_types"]
        if not (
            isinstance(types, list)
            and len(types) == len(sliding)
            and all(kind in (_FULL, _SLIDING) for kind in types)
        ):
            raise config.refuse("layer_types", f"{len(sliding)} of {_FULL} or {_SLIDING}")
        sliding = [kind == _SLIDING for kind in types]
    return tuple(config.integer("sliding_window") if slides else None for slides in sliding)
