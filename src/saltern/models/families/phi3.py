"""Phi-3, Phi-3.5 and Phi-4: Llama with fused projections, and RoPE on a part of each head."""

from dataclasses import replace

from saltern.backends.ops import Matrix
from saltern.models.architecture import Architecture, read_architecture, read_shared_window
from saltern.models.config import Config
from saltern.models.rope import rope_key
from saltern.models.weights import Weights, split

_DEFAULTS = {
    "vocab_size": 32064,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}


def read_phi3(config: Config) -> Architecture:
    config = config.with_defaults(_DEFAULTS)
    rope = config.section(rope_key(config)).values
    if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):  # LongRoPE's first names here
        config = config.with_values({rope_key(config): {**rope, "rope_type": "longrope"}})
    base = read_architecture(config, partial_rope=True)
    return replace(base, windows=read_shared_window(config, base))


class Phi3Weights(Weights):
    def qkv(self, block: str, queries: int, keys: int) -> Matrix:
        fused = self.tensor(f"{block}.qkv_proj.weight", queries + 2 * keys, self.arch.hidden)
        return Matrix(split(fused, queries, keys, keys))

    def gate_and_up(self, block: str) -> tuple[Matrix, Matrix]:
        inner = self.arch.inner
        fused = self.tensor(f"{block}.gate_up_proj.weight", 2 * inner, self.arch.hidden)
        gate, up = split(fused, inner, inner)
        return Matrix((gate,)), Matrix((up,))
