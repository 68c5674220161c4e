"""The weights of a recorded model, and how each is packed for the kernels."""

import ctypes
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from saltern.backends.cpu import abi
from saltern.backends.cpu.library import ThreadPool
from saltern.contracts.errors import ModelError
from saltern.formats.blocks import BLOCK_TYPES
from saltern.formats.mxfp4 import MXFP4
from saltern.formats.tensor import Tensor

_CHUNK_BYTES = 4 << 20  # of float32 at a time, so that packing needs little memory

Arrays = dict[str, npt.NDArray[Any]]  # each with one row per row of weights


@dataclass(frozen=True, slots=True)
class Stack:
    """Tensors joined along their first axis, and padded with zeros to whole panels."""

    sides: tuple[tuple[Tensor, ...], ...]  # one, or a gate and its up, each padded by itself
    matrices: int = 1  # the sides are those of so many experts, one after the other

    @property
    def rows(self) -> int:
        side_rows = sum(part.shape[0] for part in self.sides[0])
        return self.matrices * abi.padded(side_rows * len(self.sides) // self.matrices)

    @property
    def tensors(self) -> list[Tensor]:
        return [part for side in self.sides for part in side]

    def read(self, start: int, stop: int, reader: Callable[[Tensor, int, int], Arrays]) -> Arrays:
        """Read rows that are not all padding."""
        joined: Arrays = {}
        side_rows = self.rows // len(self.sides)
        for number in range(start // side_rows, -(-stop // side_rows)):
            offset = number * side_rows
            for part in self.sides[number]:
                first, last = max(start, offset), min(stop, offset + part.shape[0])
                arrays = reader(part, first - offset, last - offset) if first < last else {}
                for name, array in arrays.items():
                    _check_finite(part, array)
                    if name not in joined:
                        joined[name] = np.zeros((stop - start, *array.shape[1:]), array.dtype)
                    joined[name][first - start : last - start] = array
                offset += part.shape[0]
        return joined


def _floats(tensor: Tensor, start: int, stop: int) -> Arrays:
    return {"values": tensor.read(start, stop)}


def _blocks(tensor: Tensor, start: int, stop: int) -> Arrays:
    if tensor.dtype == MXFP4:
        rows = tensor.read_mxfp4(start, stop)
        return {"quants": rows.codes, "exponents": rows.exponents}
    blocks = tensor.read_blocks(start, stop)
    arrays: dict[str, npt.NDArray[Any] | None] = {
        "quants": blocks.quants,
        "scales": blocks.scales,
        "offsets": blocks.offsets,
        "sub_scales": blocks.sub_scales,
        "sub_offsets": blocks.sub_offsets,
    }
    return {name: array for name, array in arrays.items() if array is not None}


def _check_finite(tensor: Tensor, array: npt.NDArray[Any]) -> None:
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise ModelError(
            f"{tensor.path}: tensor {tensor.name} holds NaN or infinity, so the file is damaged. "
            "Download or export it again."
        )


@dataclass(frozen=True, slots=True)
class PackedMatrix:
    stack: Stack
    format: abi.Format

    @property
    def inputs(self) -> int:
        return self.stack.sides[0][0].shape[1]

    def size_bytes(self, kernels: ctypes.CDLL) -> int:
        return int(kernels.saltern_packed_bytes(self.format, self.stack.rows, self.inputs))

    def chunks(self, pool: ThreadPool) -> Iterator[bytes]:
        kernels, rows = pool.kernels, self.stack.rows
        chunk_rows = abi.padded(max(1, _CHUNK_BYTES // (4 * self.inputs)))
        for start in range(0, rows, chunk_rows):
            stop = min(start + chunk_rows, rows)
            size = (stop - start, self.inputs)
            packed = ctypes.create_string_buffer(kernels.saltern_packed_bytes(self.format, *size))
            if self.stack.sides[0][0].dtype in (*BLOCK_TYPES, MXFP4):
                arrays = self.stack.read(start, stop, _blocks)
                blocks = abi.Blocks(**{name: array.ctypes.data for name, array in arrays.items()})
                source = ctypes.byref(blocks)
                kernels.saltern_pack_blocks(pool.address, self.format, source, *size, packed)
            else:
                values = self.stack.read(start, stop, _floats)["values"]
                kernels.saltern_pack(pool.address, self.format, values.ctypes.data, *size, packed)
            yield packed.raw


@dataclass(frozen=True, slots=True)
class PackedVector:
    """A norm's weights, a bias, or a table of positions or token types, kept as float32."""

    stack: Stack
    offset: float = 0.0  # added to each value

    def size_bytes(self, kernels: ctypes.CDLL) -> int:
        return 4 * self.stack.rows * math.prod(self.stack.sides[0][0].shape[1:])

    def chunks(self, pool: ThreadPool) -> Iterator[bytes]:
        values = self.stack.read(0, self.stack.rows, _floats)["values"]
        yield (values + np.float32(self.offset) if self.offset else values).tobytes()


Weight = PackedMatrix | PackedVector
