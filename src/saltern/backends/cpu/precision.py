"""Which format each weight is packed in."""

from dataclasses import dataclass

from saltern.backends.cpu.abi import Format
from saltern.backends.ops import Matrix
from saltern.contracts.errors import InvalidOption
from saltern.formats.blocks import BLOCK_TYPES
from saltern.formats.tensor import Tensor


@dataclass(frozen=True, slots=True)
class Precision:
    quantization: str
    tier: str
    portable: bool  # if so, the BF16 dot instruction, with its own rounding, is not used

    def format_of(self, part: Tensor, matrix: Matrix) -> Format:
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
        # On Zen 5 fixed point is faster than that instruction, so it only stands in for float32.
        bf16_dot = self.tier == "avx512_bf16" or (self.tier == "avx512_zen5" and part.keep_values)
        if bf16_dot and not self.portable and part.dtype == "BF16":
            return Format.BF16_DOT
        return Format[part.dtype] if part.keep_values else Format.FIXED16
