"""A tensor that stays in its file until its rows are asked for."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import numpy.typing as npt

from saltern.contracts.errors import ModelError

ITEM_BYTES = {"BF16": 2, "F16": 2, "F32": 4}


@dataclass(frozen=True, slots=True, kw_only=True)
class Tensor:
    name: str
    dtype: str  # as the file names it; only those in ITEM_BYTES can be read
    shape: tuple[int, ...]
    path: Path
    offset_bytes: int

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * ITEM_BYTES[self.dtype]

    def read(self, start: int = 0, stop: int | None = None) -> npt.NDArray[np.float32]:
        """Read some rows as float32. The file is not mapped, so it never counts as resident."""
        rows = (self.shape[0] if stop is None else stop) - start
        with self.path.open("rb") as file:
            file.seek(self.offset_bytes + start * self.row_bytes)
            data = file.read(rows * self.row_bytes)
        if len(data) != rows * self.row_bytes:
            raise ModelError(f"{self.path} ends inside tensor {self.name}. Download it again.")
        if self.dtype == "BF16":  # the upper half of a float32
            values = (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
        else:
            values = np.frombuffer(data, f"<f{ITEM_BYTES[self.dtype]}").astype(np.float32)
        return values.reshape(rows, *self.shape[1:])
