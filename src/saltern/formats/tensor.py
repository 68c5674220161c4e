"""A tensor that stays in its file until its rows are asked for."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import numpy.typing as npt

from saltern.contracts.errors import ModelError
from saltern.formats.blocks import BLOCK_TYPES, Blocks, Bytes

ITEM_BYTES = {"BF16": 2, "F16": 2, "F32": 4}


@dataclass(frozen=True, slots=True, kw_only=True)
class Tensor:
    name: str
    dtype: str  # as the file names it; only those in ITEM_BYTES and BLOCK_TYPES can be read
    shape: tuple[int, ...]
    path: Path
    offset_bytes: int
    keep_values: bool = False  # the file was made for inference, so a backend must not round it
    # If not 0, the file alternates the two halves of each run of this many rows, and reading
    # separates them again. GGUF stores the heads of Llama's queries and keys that way.
    interleaved_rows: int = 0

    @property
    def row_bytes(self) -> int:
        items = math.prod(self.shape[1:])
        if block := BLOCK_TYPES.get(self.dtype):
            return items // block.weights * block.size_bytes
        return items * ITEM_BYTES[self.dtype]

    def read(self, start: int = 0, stop: int | None = None) -> npt.NDArray[np.float32]:
        """Read some rows as float32."""
        stop = self.shape[0] if stop is None else stop
        if self.dtype in BLOCK_TYPES:
            return self.read_blocks(start, stop).values()
        data = self._read_rows(start, stop)
        if self.dtype == "BF16":  # the upper half of a float32
            values = (data.view("<u2").astype(np.uint32) << 16).view(np.float32)
        else:
            values = data.view(f"<f{ITEM_BYTES[self.dtype]}").astype(np.float32)
        return values.reshape(stop - start, *self.shape[1:])

    def read_blocks(self, start: int, stop: int) -> Blocks:
        block = BLOCK_TYPES[self.dtype]
        return block.split(self._read_rows(start, stop).reshape(stop - start, -1, block.size_bytes))

    def _read_rows(self, start: int, stop: int) -> Bytes:
        """The file is read, not mapped, so it never counts as resident memory."""
        run = self.interleaved_rows or 1
        first, last = start - start % run, stop + -stop % run
        with self.path.open("rb") as file:
            file.seek(self.offset_bytes + first * self.row_bytes)
            data = file.read((last - first) * self.row_bytes)
        if len(data) != (last - first) * self.row_bytes:
            raise ModelError(f"{self.path} ends inside tensor {self.name}. Download it again.")
        rows = np.frombuffer(data, np.uint8)
        if self.interleaved_rows:
            rows = rows.reshape(-1, run // 2, 2, self.row_bytes).swapaxes(1, 2)
        return rows.reshape(last - first, self.row_bytes)[start - first : stop - first]
