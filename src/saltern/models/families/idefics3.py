"""Idefics3, SmolVLM and SmolVLM2: a Llama that reads SigLIP's patches, several to a token."""

from dataclasses import dataclass, replace

import numpy as np
import numpy.typing as npt

from saltern.backends.ops import Gather, Matrix, Rows, TowerOps
from saltern.contracts.media import MediaShape
from saltern.models.architecture import Architecture
from saltern.models.config import Config
from saltern.models.decoder import Decoder
from saltern.models.families.llama import read_llama
from saltern.models.vision.siglip import Siglip, VisionArchitecture, assemble_siglip, read_vision
from saltern.models.weights import Weights, last_is_fragile


def read_idefics3(config: Config) -> Architecture:
    _read_tower(config)  # so that it is refused before any download
    text = config.section("text_config").with_defaults({"model_type": "llama"})
    text.choice("model_type", ("llama",))
    return replace(read_llama(text), tied_embeddings=config.flag("tie_word_embeddings"))


def _read_tower(config: Config) -> tuple[VisionArchitecture, int]:
    """Also returns the side of the square of patches that makes one token."""
    vision = read_vision(config.section("vision_config"))
    config = config.with_defaults({"scale_factor": 2})
    if vision.side % (square := config.integer("scale_factor")):
        raise config.refuse("scale_factor", f"a divisor of a tile's {vision.side} patches a side")
    return vision, square


@dataclass(frozen=True, slots=True)
class Idefics3Tower:
    vision: Siglip
    square: int
    connector: Matrix

    @property
    def shape(self) -> MediaShape:
        arch = self.vision.arch
        return MediaShape(
            modalities=("image", "video"),
            tile_bytes=3 * arch.edge**2,
            tile_tokens=(arch.side // self.square) ** 2,
        )

    @property
    def settings(self) -> tuple[object, ...]:
        return (self.vision.normalization,)

    def inputs(self, tile: bytes) -> npt.NDArray[np.float32]:
        return self.vision.inputs(tile)

    def __call__(self, ops: TowerOps[Rows]) -> Rows:
        side, square = self.vision.arch.side, self.square
        patches = np.arange(side**2).reshape(side // square, square, side // square, square)
        squares = patches.swapaxes(1, 2).reshape(-1, square**2).tolist()
        x = ops.gather(self.vision(ops), Gather(tuple(map(tuple, squares))))
        return ops.linear(x, self.connector)


class Idefics3Weights(Weights):
    SPELLINGS = (("model.text_model.", "lm_head"),)

    def decoder(self) -> Decoder:
        vision, square = _read_tower(Config(self.checkpoint.config))
        outputs = {"model.connector.modality_projection.proj": self.arch.hidden}
        connector = last_is_fragile(self.matrix(outputs, vision.hidden * square**2, bias=False))
        siglip = assemble_siglip(vision, self, "model.vision_model.")
        return replace(super().decoder(), tower=Idefics3Tower(siglip, square, connector))
