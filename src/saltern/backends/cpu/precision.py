"""Which format each weight is packed in."""

from collections.abc import Sequence
from dataclasses import dataclass

from saltern.backends.cpu.abi import Format
from saltern.backends.ops import Matrix
from saltern.contracts.errors import InvalidOption, ModelError
from saltern.formats.blocks import BLOCK_TYPES
from saltern.formats.mxfp4 import MXFP4
from saltern.formats.tensor import Tensor


@dataclass(frozen=True, slots=True)
class Precision:
    quantization: str
    tier: str
    portable: bool  # if so, the BF16 dot instructions, with their own roundings, are not used

    def format_of(self, part: Tensor, matrix: Matrix) -> Format:
        if part.dtype == MXFP4:  # its values stay, and the option rounds only its activations
            return Format.MXFP4_A16 if self.quantization == "none" else Format.MXFP4_A8
        if part.dtype in BLOCK_TYPES:
            if self.quantization != "none":
                raise InvalidOption(
                    f"--quantization {self.quantization} needs 16-bit or 32-bit weights, but "
                    f"{part.path} is already quantized ({part.name} is {part.dtype}). Omit the "
                    "option to serve the file as it is."
                )
            return Format[part.dtype]
        if self.quantization == "int8":
            return Format.INT8
        if self.quantization == "int4":
            return Format.INT6 if part in matrix.fragile else Format.INT4
        # On Zen 5 fixed point is faster than its instruction, so it only stands in for float32.
        bf16_dot = self.tier in ("avx512_bf16", "amx") or (
            self.tier == "avx512_zen5" and part.keep_values
        )
        if bf16_dot and not self.portable and part.dtype == "BF16":
            return Format.BF16_DOT
        return Format[part.dtype] if part.keep_values else Format.FIXED16

    def shared(self, sides: Sequence[Matrix]) -> Format:
        """The format of matrices that run as one product, such as a layer's experts."""
        found: dict[Format, Tensor] = {}
        for side in sides:
            for part in side.parts:
                found.setdefault(self.format_of(part, side), part)
        if len(found) > 1:
            one, other, *_ = found.values()
            raise ModelError(
                f"{one.path}: tensor {one.name} is {one.dtype}, but {other.name} is {other.dtype}. "
                "They are multiplied together, so export them in one type."
            )
        return next(iter(found))
