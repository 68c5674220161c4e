"""The weights of a recorded model, and how each is packed for the kernels."""

import ctypes
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from saltern.backends.cpu.abi import LANES, WIDTH_UNIT, Format, padded
from saltern.backends.cpu.library import ThreadPool
from saltern.contracts.errors import ModelError
from saltern.formats.tensor import Tensor

Floats = npt.NDArray[np.float32]

_CHUNK_BYTES = 4 << 20  # of float32 at a time, so that packing needs little memory


@dataclass(frozen=True, slots=True)
class Stack:
    """Tensors joined along their first axis, and padded with zeros to whole units."""

    parts: tuple[Tensor, ...]
    up: tuple[Tensor, ...] = ()  # for SwiGLU: 16 rows of `parts` alternate with 16 of these

    @property
    def rows(self) -> int:
        rows = sum(part.shape[0] for part in self.parts)
        return 2 * padded(rows, LANES) if self.up else padded(rows)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.parts + self.up

    def read(self, start: int, stop: int) -> Floats:
        """Both bounds are multiples of 32."""
        if not self.up:
            return _read_joined(self.parts, start, stop)
        halves = [_read_joined(side, start // 2, stop // 2) for side in (self.parts, self.up)]
        rest = halves[0].shape[1:]
        panels = [half.reshape(-1, LANES, *rest) for half in halves]
        return np.stack(panels, axis=1).reshape(-1, *rest)


def _read_joined(parts: Sequence[Tensor], start: int, stop: int) -> Floats:
    joined = np.zeros((stop - start, *parts[0].shape[1:]), np.float32)
    offset = 0
    for part in parts:
        first, last = max(start, offset), min(stop, offset + part.shape[0])
        if first < last:
            values = joined[first - start : last - start] = part.read(first - offset, last - offset)
            if not np.isfinite(values).all():
                raise ModelError(
                    f"{part.path}: tensor {part.name} holds NaN or infinity, so the file is "
                    "damaged. Download or export it again."
                )
        offset += part.shape[0]
    return joined


@dataclass(frozen=True, slots=True)
class PackedMatrix:
    stack: Stack
    format: Format

    @property
    def inputs(self) -> int:
        return self.stack.parts[0].shape[1]

    def size_bytes(self, kernels: ctypes.CDLL) -> int:
        return int(kernels.saltern_packed_bytes(self.format, self.stack.rows, self.inputs))

    def chunks(self, pool: ThreadPool) -> Iterator[bytes]:
        kernels, rows = pool.kernels, self.stack.rows
        chunk_rows = padded(max(WIDTH_UNIT, _CHUNK_BYTES // (4 * self.inputs)))
        for start in range(0, rows, chunk_rows):
            values = self.stack.read(start, min(start + chunk_rows, rows))
            size = (len(values), self.inputs)
            packed = ctypes.create_string_buffer(kernels.saltern_packed_bytes(self.format, *size))
            kernels.saltern_pack(pool.address, self.format, values.ctypes.data, *size, packed)
            yield packed.raw


@dataclass(frozen=True, slots=True)
class PackedVector:
    """A norm's weight or a bias, kept as float32."""

    stack: Stack

    def size_bytes(self, kernels: ctypes.CDLL) -> int:
        return 4 * self.stack.rows

    def chunks(self, pool: ThreadPool) -> Iterator[bytes]:
        yield self.stack.read(0, self.stack.rows).tobytes()


Weight = PackedMatrix | PackedVector
