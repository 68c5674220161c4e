"""SigLIP's vision transformer, on one square tile of uint8 RGB, [height, width, 3]."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from saltern.backends.ops import Activation, Attention, LayerNorm, Matrix, Positions, Rows, TowerOps
from saltern.models.architecture import ACTIVATIONS, MAX_LAYERS, read_width
from saltern.models.config import Config
from saltern.models.decoder import PlainFeedForward, SelfAttention
from saltern.models.vision.pixels import Normalization, read_normalization
from saltern.models.weights import Weights, all_fragile, last_is_fragile

_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "num_channels": 3,
    "image_size": 224,
    "patch_size": 32,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}
_MAX_EDGE = 4096


@dataclass(frozen=True, slots=True, kw_only=True)
class VisionArchitecture:
    edge: int  # of a tile, in pixels
    patch: int  # likewise
    hidden: int
    inner: int
    heads: int
    layers: int
    activation: Activation
    epsilon: float

    @property
    def side(self) -> int:
        """In patches. The pixels that are left over are not seen."""
        return self.edge // self.patch


def read_vision(config: Config) -> VisionArchitecture:
    config = config.with_defaults(_DEFAULTS)
    if config.integer("num_channels") != 3:
        raise config.refuse("num_channels", "3, for RGB")
    edge = config.integer("image_size", most=_MAX_EDGE)
    hidden, heads = read_width(config, "hidden_size", "num_attention_heads")
    return VisionArchitecture(
        edge=edge,
        patch=config.integer("patch_size", most=edge),
        hidden=hidden,
        inner=config.integer("intermediate_size"),
        heads=heads,
        layers=config.integer("num_hidden_layers", most=MAX_LAYERS),
        activation=ACTIVATIONS[config.choice("hidden_act", ACTIVATIONS)],
        epsilon=config.number("layer_norm_eps"),
    )


@dataclass(frozen=True, slots=True, kw_only=True)
class Siglip:
    arch: VisionArchitecture
    normalization: Normalization
    patches: Matrix
    positions: Positions
    layers: tuple[tuple[SelfAttention, PlainFeedForward], ...]
    norm: LayerNorm

    def inputs(self, tile: bytes) -> npt.NDArray[np.float32]:
        """A row for each patch, in reading order: [channel][y][x], as the kernel is stored."""
        edge, patch, side = self.arch.edge, self.arch.patch, self.arch.side
        pixels = np.frombuffer(tile, np.uint8).reshape(edge, edge, 3)
        cut = pixels[: side * patch, : side * patch].reshape(side, patch, side, patch, 3)
        patches = cut.transpose(0, 2, 4, 1, 3).reshape(side * side, 3, patch * patch)
        return self.normalization(patches).reshape(side * side, -1)

    def __call__(self, ops: TowerOps[Rows]) -> Rows:
        x = ops.linear(ops.input(self.arch.side**2, self.patches.inputs), self.patches)
        x = ops.add_positions(x, self.positions)
        for attend, feed_forward in self.layers:
            x = feed_forward(ops, attend(ops, x, last=False))
        return ops.layer_norm(x, self.norm)


def assemble_siglip(arch: VisionArchitecture, weights: Weights, prefix: str) -> Siglip:
    hidden, tensor = arch.hidden, weights.tensor
    attention = Attention(
        heads=arch.heads, kv_heads=arch.heads, head_dim=hidden // arch.heads, causal=False
    )

    def norm(name: str) -> LayerNorm:
        return weights.layer_norm(name, hidden, arch.epsilon)

    def matrix(outputs: dict[str, int], inputs: int) -> Matrix:
        """A tower waits for arithmetic, not for memory, so its fewest bits would buy no speed."""
        return all_fragile(weights.matrix(outputs, inputs, bias=True))

    def layer(name: str) -> tuple[SelfAttention, PlainFeedForward]:
        qkv = {f"{name}.self_attn.{part}_proj": hidden for part in "qkv"}
        attend = SelfAttention(
            norm=norm(f"{name}.layer_norm1"),
            qkv=matrix(qkv, hidden),
            attention=attention,
            output=matrix({f"{name}.self_attn.out_proj": hidden}, hidden),
        )
        return attend, PlainFeedForward(
            norm=norm(f"{name}.layer_norm2"),
            up=matrix({f"{name}.mlp.fc1": arch.inner}, hidden),
            down=matrix({f"{name}.mlp.fc2": hidden}, arch.inner),
            activation=arch.activation,
        )

    stem = f"{prefix}embeddings.patch_embedding"
    kernel = tensor(f"{stem}.weight", hidden, 3, arch.patch, arch.patch).flattened()
    table = tensor(f"{prefix}embeddings.position_embedding.weight", arch.side**2, hidden)
    return Siglip(
        arch=arch,
        normalization=read_normalization(weights.checkpoint.folder),
        patches=last_is_fragile(Matrix((kernel,), (tensor(f"{stem}.bias", hidden),))),
        positions=Positions(table),
        layers=tuple(layer(f"{prefix}encoder.layers.{index}") for index in range(arch.layers)),
        norm=norm(f"{prefix}post_layernorm"),
    )
