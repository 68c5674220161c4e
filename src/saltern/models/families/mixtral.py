"""Mixtral: Mistral with experts."""

from dataclasses import replace

from saltern.models.architecture import (
    Architecture,
    read_architecture,
    read_mixture,
    read_shared_window,
)
from saltern.models.config import Config
from saltern.models.weights import Weights

_DEFAULTS = {
    "vocab_size": 32000,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1_000_000.0,
    "num_experts_per_tok": 2,
}


def read_mixtral(config: Config) -> Architecture:
    config = config.with_defaults(_DEFAULTS)
    base = read_architecture(config)
    return replace(
        base,
        windows=read_shared_window(config, base),
        mixture=read_mixture(config, default_experts=8, inner=base.inner),
    )


class MixtralWeights(Weights):
    EXPERT_PARTS = ("w1", "w3", "w2")

    def mixture_block(self, layer: str) -> str:
        """transformers 5 renamed the block."""
        renamed = self.has(f"{layer}.mlp.gate.weight")
        return f"{layer}.mlp" if renamed else f"{layer}.block_sparse_moe"
