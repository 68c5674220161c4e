"""A tensor, or a view of one, that stays in its file until its rows are asked for."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import numpy.typing as npt

from saltern.contracts.errors import ModelError
from saltern.formats.blocks import BLOCK_TYPES, Blocks, Bytes
from saltern.formats.mxfp4 import MXFP4, Mxfp4Rows

ITEM_BYTES = {"BF16": 2, "F16": 2, "F32": 4}  # the types that weights come in
STORED_BYTES = ITEM_BYTES | {"U8": 1}  # and that of MXFP4's two parts
_MAX_EXPONENT = 252  # any more overflows float32, and 255 means NaN


@dataclass(frozen=True, slots=True, kw_only=True)
class Tensor:
    """A view has a name of its own, and is read like any other tensor."""

    name: str
    dtype: str  # as the file names it; those in ITEM_BYTES and BLOCK_TYPES, and MXFP4, can be read
    shape: tuple[int, ...]
    path: Path
    offset_bytes: int
    keep_values: bool = False  # the file was made for inference, so a backend must not round it
    # If not 0, the file alternates the two halves of each run of this many rows, and reading
    # separates them again. GGUF stores the heads of Llama's queries and keys that way.
    interleaved_rows: int = 0
    row_step: int = 1  # between this view's rows, in those of the whole
    column_bytes: int = 0  # if not 0, the file holds each column in one piece, this far apart
    exponents: "Tensor | None" = None  # MXFP4's, with one row for each of these rows
    zeros: bool = False  # whatever the file holds

    @property
    def row_bytes(self) -> int:
        items = math.prod(self.shape[1:])
        if block := BLOCK_TYPES.get(self.dtype):
            return items // block.weights * block.size_bytes
        return items // 2 if self.dtype == MXFP4 else items * STORED_BYTES[self.dtype]

    @property
    def paths(self) -> set[Path]:
        """The files that reading it opens."""
        return {self.path} | (self.exponents.paths if self.exponents else set())

    def rows(self, start: int, stop: int, step: int = 1) -> "Tensor":
        """View `self[start:stop:step]`."""
        assert 0 <= start < stop <= self.shape[0] and not self.interleaved_rows
        return replace(
            self,
            name=f"{self.name}[{start}:{stop}{f':{step}' if step > 1 else ''}]",
            shape=(len(range(start, stop, step)), *self.shape[1:]),
            offset_bytes=self._offset_of(start),
            row_step=self.row_step * step,
            exponents=self.exponents and self.exponents.rows(start, stop, step),
        )

    def entry(self, index: int) -> "Tensor":
        """View `self[index]`, such as one expert of a stack."""
        assert 0 <= index < self.shape[0] and not (self.interleaved_rows or self.column_bytes)
        return replace(
            self,
            name=f"{self.name}[{index}]",
            shape=self.shape[1:],
            offset_bytes=self._offset_of(index),
            row_step=1,
            exponents=self.exponents and self.exponents.entry(index),
        )

    def flattened(self) -> "Tensor":
        """View a convolution's kernel as a matrix, with one row for each output."""
        assert not self.column_bytes
        return replace(self, shape=(self.shape[0], math.prod(self.shape[1:])))

    def zeroed(self) -> "Tensor":
        """View zeros of this shape, such as the bias that one part of a matrix lacks."""
        assert self.dtype in ITEM_BYTES
        return replace(self, name=f"0 * {self.name}", zeros=True)

    def transposed(self) -> "Tensor":
        """View a matrix that is stored as [inputs, outputs]."""
        assert len(self.shape) == 2 and self.dtype in ITEM_BYTES
        assert not (self.interleaved_rows or self.column_bytes)
        return replace(
            self,
            name=f"{self.name}.T",
            shape=self.shape[::-1],
            row_step=1,
            column_bytes=self.row_step * self.row_bytes,
        )

    def read(self, start: int = 0, stop: int | None = None) -> npt.NDArray[np.float32]:
        """Read some rows as float32."""
        stop = self.shape[0] if stop is None else stop
        if self.dtype in BLOCK_TYPES:
            return self.read_blocks(start, stop).values()
        if self.dtype == MXFP4:
            return self.read_mxfp4(start, stop).values().reshape(stop - start, *self.shape[1:])
        data = self.read_bytes(start, stop)
        if self.dtype == "BF16":  # the upper half of a float32
            values = (data.view("<u2").astype(np.uint32) << 16).view(np.float32)
        else:
            values = data.view(f"<f{ITEM_BYTES[self.dtype]}").astype(np.float32)
        return values.reshape(stop - start, *self.shape[1:])

    def read_blocks(self, start: int, stop: int) -> Blocks:
        block = BLOCK_TYPES[self.dtype]
        return block.split(self.read_bytes(start, stop).reshape(stop - start, -1, block.size_bytes))

    def read_mxfp4(self, start: int, stop: int) -> Mxfp4Rows:
        assert self.exponents is not None
        exponents = self.exponents.read_bytes(start, stop)
        if exponents.max() > _MAX_EXPONENT:
            raise ModelError(
                f"{self.exponents.path}: tensor {self.exponents.name} holds NaN or infinity, so "
                "the file is damaged. Download or export it again."
            )
        return Mxfp4Rows(self.read_bytes(start, stop), exponents)

    def read_bytes(self, start: int, stop: int) -> Bytes:
        """Read some rows in their own dtype, as a contiguous [rows, row_bytes]."""
        if self.zeros:
            return np.zeros((stop - start, self.row_bytes), np.uint8)
        if self.column_bytes:
            item_bytes = ITEM_BYTES[self.dtype]
            columns = range(self.shape[1])
            offsets = [self._offset_of(start) + index * self.column_bytes for index in columns]
            items = self._fetch(offsets, stop - start, item_bytes).view(f"u{item_bytes}")[..., 0]
            return np.ascontiguousarray(items.T).view(np.uint8)
        run = self.interleaved_rows or 1
        first, last = start - start % run, stop + -stop % run
        rows = self._fetch([self._offset_of(first)], last - first, self.row_bytes)
        if self.interleaved_rows:
            rows = rows.reshape(-1, run // 2, 2, self.row_bytes).swapaxes(1, 2)
        rows = rows.reshape(last - first, self.row_bytes)
        return np.ascontiguousarray(rows[start - first : stop - first])

    def _offset_of(self, row: int) -> int:
        unit = ITEM_BYTES[self.dtype] if self.column_bytes else self.row_bytes
        return self.offset_bytes + row * self.row_step * unit

    def _fetch(self, offsets: Sequence[int], count: int, unit_bytes: int) -> Bytes:
        """Return `count` units, `row_step` apart, from each offset.

        The file is read, not mapped, so it never counts as resident memory.
        """
        spanned = max(0, (count - 1) * self.row_step + 1)
        data = np.empty((len(offsets), spanned * unit_bytes), np.uint8)
        with self.path.open("rb", buffering=0) as file:
            for offset, piece in zip(offsets, data, strict=True):
                done = 0
                while done < len(piece):  # one call reads 2 GiB at most
                    if not (got := os.preadv(file.fileno(), [piece[done:].data], offset + done)):
                        raise ModelError(
                            f"{self.path} ends inside tensor {self.name}. Download it again."
                        )
                    done += got
        return data.reshape(len(offsets), spanned, unit_bytes)[:, :: self.row_step]
