"""GPT-2: learned positions, LayerNorm, no gate, and matrices stored as [inputs, outputs]."""

from dataclasses import replace

from saltern.backends.ops import LayerNorm, Matrix, Positions
from saltern.models.architecture import ACTIVATIONS, MAX_LAYERS, Architecture, read_width
from saltern.models.config import Config
from saltern.models.decoder import Decoder, PlainFeedForward, SelfAttention
from saltern.models.weights import Weights, last_is_fragile, split

_DEFAULTS = {
    "vocab_size": 50257,
    "n_positions": 1024,
    "n_embd": 768,
    "n_layer": 12,
    "n_head": 12,
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "tie_word_embeddings": True,
}


def read_gpt2(config: Config) -> Architecture:
    config = config.with_defaults(_DEFAULTS)
    config.forbid("add_cross_attention")

    def key(usual: str, own: str) -> str:
        return usual if config.has(usual) else own  # transformers takes either

    hidden, heads = read_width(
        config, key("hidden_size", "n_embd"), key("num_attention_heads", "n_head")
    )
    layers = config.integer(key("num_hidden_layers", "n_layer"), most=MAX_LAYERS)
    scale = (hidden // heads) ** -0.5 if config.flag("scale_attn_weights") else 1.0
    by_depth = config.flag("scale_attn_by_inverse_layer_idx")
    return Architecture(
        vocab_size=config.integer("vocab_size"),
        max_positions=config.integer(key("max_position_embeddings", "n_positions")),
        hidden=hidden,
        inner=config.integer("n_inner") if config.has("n_inner") else 4 * hidden,
        heads=heads,
        kv_heads=heads,
        head_dim=hidden // heads,
        epsilon=config.number("layer_norm_epsilon"),
        tied_embeddings=config.flag("tie_word_embeddings"),
        ropes=(None,) * layers,
        windows=(None,) * layers,
        score_scales=tuple(scale / (index + 1 if by_depth else 1) for index in range(layers)),
        activation=ACTIVATIONS[config.choice("activation_function", ACTIVATIONS)],
    )


class Gpt2Weights(Weights):
    SPELLINGS = (("transformer.", "lm_head"), ("", "lm_head"))
    EMBEDDING, LAYERS, FINAL_NORM = "wte", "h", "ln_f"

    def decoder(self) -> Decoder:
        table = self.tensor(f"{self.prefix}wpe.weight", self.arch.max_positions, self.arch.hidden)
        return replace(super().decoder(), positions=Positions(table))

    def self_attention(self, layer: str, index: int) -> SelfAttention:
        hidden = self.arch.hidden
        return SelfAttention(
            norm=self.block_norm(f"{layer}.ln_1"),
            qkv=last_is_fragile(self._dense(f"{layer}.attn.c_attn", hidden, *[hidden] * 3)),
            attention=self.attention(f"{layer}.attn", index),
            output=self._dense(f"{layer}.attn.c_proj", hidden, hidden),
        )

    def feed_forward(self, layer: str, index: int) -> PlainFeedForward:
        hidden, inner = self.arch.hidden, self.arch.inner
        return PlainFeedForward(
            norm=self.block_norm(f"{layer}.ln_2"),
            up=self._dense(f"{layer}.mlp.c_fc", hidden, inner),
            down=self.as_down(self._dense(f"{layer}.mlp.c_proj", inner, hidden), index),
            activation=self.arch.activation,
        )

    def block_norm(self, name: str) -> LayerNorm:
        return self.layer_norm(name, self.arch.hidden, self.arch.epsilon)

    def _dense(self, name: str, inputs: int, *outputs: int) -> Matrix:
        weight = self.tensor(f"{name}.weight", inputs, sum(outputs)).transposed()
        bias = self.tensor(f"{name}.bias", sum(outputs))
        return Matrix(split(weight, *outputs), split(bias, *outputs))
