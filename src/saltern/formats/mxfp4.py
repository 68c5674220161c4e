"""MXFP4: four-bit floats, each run of 32 sharing a power of two."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from saltern.formats.blocks import Bytes

MXFP4 = "MXFP4"
BLOCK_WEIGHTS = 32
EXPONENT_BIAS = 127
CODE_VALUES = tuple(sign * size for sign in (1, -1) for size in (0.0, 0.5, 1, 1.5, 2, 3, 4, 6))


@dataclass(frozen=True, slots=True)
class Mxfp4Rows:
    """Rows of `CODE_VALUES[code] * 2 ** (exponent - EXPONENT_BIAS)`."""

    codes: Bytes  # [rows, inputs / 2]; the low four bits hold the earlier weight of a pair
    exponents: Bytes  # [rows, inputs / 32]

    def values(self) -> npt.NDArray[np.float32]:
        codes = np.stack((self.codes & 15, self.codes >> 4), axis=-1)
        blocks = np.array(CODE_VALUES, np.float32)[codes.reshape(*self.exponents.shape, -1)]
        powers = self.exponents.astype(np.int32)[..., None] - EXPONENT_BIAS
        return np.asarray(np.ldexp(blocks, powers).reshape(len(blocks), -1), np.float32)
