"""A decoder's sizes and features, read from config.json before any weight is fetched."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from saltern.backends.ops import Activation, Clamped, Gating, Rope
from saltern.models.config import Config
from saltern.models.rope import read_context, read_rope

# Tables are built from these before the weights can confirm them, so absurd values stop here.
MAX_LAYERS = 1024
MAX_WIDTH = 2**16
MAX_EXPERTS = 1024
FULL, SLIDING = "full_attention", "sliding_attention"

_GATINGS: Mapping[str, Gating] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
ACTIVATIONS: Mapping[str, Activation] = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "relu": "relu",
    **_GATINGS,
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Mixture:
    """Experts, in place of the feed-forward block."""

    experts: int
    chosen: int
    inner: int  # of each expert
    renormalize: bool = True
    dense_layers: frozenset[int] = frozenset()  # those that keep the plain block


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
    tied_embeddings: bool
    ropes: tuple[Rope | None, ...]  # one per layer
    windows: tuple[int | None, ...]  # one per layer; None sees every earlier token
    score_scales: tuple[float | None, ...]  # one per layer; see `Attention.scale`
    gating: Gating | Clamped = "silu"
    activation: Activation = "identity"  # of a feed-forward block that has no gate
    mixture: Mixture | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    feed_forward_bias: bool = False
    head_norms: bool = False  # on each query and key head
    post_norms: bool = False  # on each block's output too, before it joins the residual
    norm_offset: float = 0.0
    sinks: bool = False
    embedding_scale: float = 1.0
    score_cap: float | None = None
    logit_cap: float | None = None

    @property
    def layers(self) -> int:
        return len(self.windows)


def read_width(config: Config, hidden_key: str, heads_key: str) -> tuple[int, int]:
    """The hidden size and the number of heads, for a family whose heads share it out evenly."""
    hidden, heads = config.integer(hidden_key, most=MAX_WIDTH), config.integer(heads_key)
    if hidden % heads:
        raise config.refuse(heads_key, f"a divisor of {hidden_key} ({hidden})")
    return hidden, heads


def read_architecture(
    config: Config, *, gating_key: str = "hidden_act", partial_rope: bool = False
) -> Architecture:
    """Read the keys that the families share. A family then replaces what is its own."""
    config = config.with_defaults(
        {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
        | {gating_key: "silu", "rms_norm_eps": 1e-6}
    )
    gating = _GATINGS[config.choice(gating_key, _GATINGS)]
    hidden = config.integer("hidden_size", most=MAX_WIDTH)
    heads = config.integer("num_attention_heads")
    kv_heads = config.integer("num_key_value_heads") if config.has("num_key_value_heads") else heads
    if heads % kv_heads:
        raise config.refuse("num_key_value_heads", f"a divisor of num_attention_heads ({heads})")
    head_dim = hidden // heads
    if config.has("head_dim"):
        head_dim = config.integer("head_dim", most=MAX_WIDTH)
    if head_dim % 2 or not head_dim:
        raise config.with_values({"head_dim": head_dim}).refuse(
            "head_dim", "even and positive (by default hidden_size / num_attention_heads)"
        )
    layers = config.integer("num_hidden_layers", most=MAX_LAYERS)
    return Architecture(
        vocab_size=config.integer("vocab_size"),
        hidden=hidden,
        inner=config.integer("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        epsilon=config.number("rms_norm_eps"),
        tied_embeddings=config.flag("tie_word_embeddings"),
        ropes=(read_rope(config, head_dim, partial=partial_rope),) * layers,
        max_positions=read_context(config),
        windows=(None,) * layers,
        score_scales=(None,) * layers,
        gating=gating,
    )


def read_windows(config: Config, sliding: Sequence[bool]) -> tuple[int | None, ...]:
    """Give each layer its window. `sliding` says which layers have one, unless layer_types does."""
    if config.has("layer_types"):
        types = config.values["layer_types"]
        if not (
            isinstance(types, list)
            and len(types) == len(sliding)
            and all(kind in (FULL, SLIDING) for kind in types)
        ):
            raise config.refuse("layer_types", f"{len(sliding)} of {FULL} or {SLIDING}")
        sliding = [kind == SLIDING for kind in types]
    return tuple(config.integer("sliding_window") if slides else None for slides in sliding)


def read_shared_window(config: Config, base: Architecture) -> tuple[int | None, ...]:
    """For a family whose layers are all alike. A window that holds the whole context is none."""
    window = config.integer("sliding_window") if config.has("sliding_window") else None
    return (window if window and window < base.max_positions else None,) * base.layers


def read_mixture(config: Config, *, default_experts: int, inner: int) -> Mixture:
    """transformers takes either name for the number of experts."""
    key = "num_local_experts" if config.has("num_local_experts") else "num_experts"
    experts = config.with_defaults({key: default_experts}).integer(key, most=MAX_EXPERTS)
    chosen = config.integer("num_experts_per_tok", most=experts)
    return Mixture(experts=experts, chosen=chosen, inner=inner)
