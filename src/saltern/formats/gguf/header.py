"""Read one GGUF file's header: typed metadata, then a table of the tensors that follow it."""

import math
import mmap
import reprlib
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt

from saltern.contracts.errors import ModelError
from saltern.formats.blocks import BLOCK_TYPES
from saltern.formats.json_file import cut_short, damaged, open_model_file
from saltern.formats.tensor import ITEM_BYTES, Tensor

MAGIC = b"GGUF"
MAX_HEADER_BYTES = 64 * 2**20
_MAX_ENTRIES = 2**16  # keys, and tensors
_MAX_STRINGS = 2**21  # in one list
_MAX_DIMENSIONS = 4
_VERSIONS = (2, 3)
_LENGTH = struct.Struct("<Q")

_STRING, _ARRAY = 8, 9
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
# By number. Those that cannot be read are here so that a refusal can name them.
_TENSOR_TYPES = (
    *("F32", "F16", "Q4_0", "Q4_1", "Q4_2", "Q4_3", "Q5_0", "Q5_1", "Q8_0", "Q8_1"),
    *("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q8_K", "IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ1_S"),
    *("IQ4_NL", "IQ3_S", "IQ2_S", "IQ4_XS", "I8", "I16", "I32", "I64", "F64", "IQ1_M"),
    *("BF16", "Q4_0_4_4", "Q4_0_4_8", "Q4_0_8_8", "TQ1_0", "TQ2_0"),
    *("IQ4_NL_4_4", "IQ4_NL_4_8", "IQ4_NL_8_8", "MXFP4", "NVFP4", "Q1_0", "Q2_0"),
)
_KINDS = {bool: "true or false", int: "an integer", float: "a number", str: "text"}

Scalar = TypeVar("Scalar", bool, int, float, str)


@dataclass(frozen=True, slots=True)
class _Strings:
    """A list that is decoded only when asked for, since a vocabulary has a great many entries."""

    count: int
    data: bytes = field(repr=False)  # each entry's length, then its UTF-8

    def decode(self) -> list[str]:
        data, unpack, stop, texts = self.data, _LENGTH.unpack_from, 0, []
        for _ in range(self.count):
            start = stop + _LENGTH.size
            stop = start + unpack(data, stop)[0]
            texts.append(data[start:stop].decode("utf-8", "replace"))
        return texts


@dataclass(frozen=True, slots=True)
class Metadata:
    """Typed access to the keys, so that a bad value is refused by name."""

    path: Path
    values: Mapping[str, Any] = field(repr=False)

    def has(self, key: str) -> bool:
        return key in self.values

    def get(self, key: str, kind: type[Scalar], default: Scalar | None = None) -> Scalar:
        """A key without a default must be there."""
        value = self.values.get(key, default)
        if type(value) is not kind and (kind, type(value)) != (float, int):
            raise self.refuse(key, _KINDS[kind])
        return kind(value)

    def strings(self, key: str) -> list[str]:
        value = self.values.get(key)
        if not isinstance(value, _Strings):
            raise self.refuse(key, "a list of text")
        return value.decode()

    def numbers(self, key: str, count: int) -> npt.NDArray[Any]:
        value = self.values.get(key)
        if not isinstance(value, np.ndarray) or len(value) < count:
            raise self.refuse(key, f"a list of {count:,} numbers")
        return value[:count]

    def refuse(self, key: str, expected: str) -> ModelError:
        value = self.values.get(key)
        if isinstance(value, _Strings | np.ndarray):
            got = f"got a list of {value.count if isinstance(value, _Strings) else len(value):,}"
        else:
            got = "but it is not set" if value is None else f"got {reprlib.repr(value)}"
        return ModelError(f"{key} in {self.path} must be {expected}, {got}.")


def read_header(path: Path) -> tuple[Metadata, dict[str, Tensor]]:
    """List a file's tensors without reading them. Each is known to lie inside the file."""
    with (
        open_model_file(path) as (file, size_bytes),
        mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data,
    ):
        cursor = _Cursor(path, data)
        _check_start(cursor)
        tensor_count, key_count = (cursor.count(_MAX_ENTRIES, of) for of in ("tensors", "keys"))
        metadata = Metadata(path, {cursor.text(): cursor.value() for _ in range(key_count)})
        if len(metadata.values) < key_count:
            raise damaged(path, "a key appears twice")
        entries = [_read_entry(cursor) for _ in range(tensor_count)]
    alignment = metadata.get("general.alignment", int, 32)
    if alignment < 1 or alignment.bit_count() != 1:
        raise metadata.refuse("general.alignment", "a power of two")

    tensors: dict[str, Tensor] = {}
    end = cursor.position
    data_start = end + -end % alignment
    for name, dtype, shape, offset in entries:
        start = end + -end % alignment
        if data_start + offset != start:
            raise damaged(path, f"tensor {name!r} does not start where the last one ends")
        if name in tensors:
            raise damaged(path, f"tensor {name!r} appears twice")
        tensors[name] = tensor = Tensor(
            name=name, dtype=dtype, shape=shape, path=path, offset_bytes=start, keep_values=True
        )
        end = start + shape[0] * tensor.row_bytes
    if end > size_bytes:
        raise cut_short(path, size_bytes, end)
    return metadata, tensors


class _Cursor:
    """Checks every length against the file before anything is allocated for it."""

    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self.path = path
        self.position = 0
        self._data = data

    def take(self, size_bytes: int) -> bytes:
        start, stop = self.position, self.position + size_bytes
        if stop > MAX_HEADER_BYTES:
            raise damaged(self.path, f"its header claims more than {MAX_HEADER_BYTES:,} bytes")
        if stop > len(self._data):
            raise cut_short(self.path, len(self._data), stop)
        self.position = stop
        return self._data[start:stop]

    def integer(self, size_bytes: int) -> int:
        return int.from_bytes(self.take(size_bytes), "little")

    def count(self, most: int, of: str, size_bytes: int = 8) -> int:
        count = self.integer(size_bytes)
        if count > most:
            raise damaged(self.path, f"its header claims {count:,} {of}, over {most:,}")
        return count

    def text(self) -> str:
        return self.take(self.integer(8)).decode(errors="replace")

    def value(self) -> object:
        kind = self.integer(4)
        if kind == _STRING:
            return self.text()
        if kind != _ARRAY:
            number = self._numbers(kind, 1)[0]
            # The shortest decimal that gives the same float32: 0.7, not 0.699999988.
            return float(str(number)) if number.dtype == np.float32 else number.item()
        kind = self.integer(4)
        return self._strings() if kind == _STRING else self._numbers(kind, self.integer(8))

    def _numbers(self, kind: int, count: int) -> npt.NDArray[Any]:
        if kind not in _NUMBERS:
            raise damaged(self.path, f"its header has a value of type {kind}")
        dtype = np.dtype(f"<{_NUMBERS[kind]}")
        return np.frombuffer(self.take(count * dtype.itemsize), dtype)

    def _strings(self) -> _Strings:
        count = self.count(_MAX_STRINGS, "strings in a list")
        data, unpack, stop = self._data, _LENGTH.unpack_from, self.position
        try:
            for _ in range(count):
                stop += 8 + unpack(data, stop)[0]
        except (struct.error, OverflowError):  # past the end, which `take` reports
            stop += 8
        return _Strings(count, self.take(stop - self.position))


def _check_start(cursor: _Cursor) -> None:
    path = cursor.path
    if cursor.take(len(MAGIC)) != MAGIC:
        raise ModelError(f"{path} is not a GGUF file. Download it again.")
    version = cursor.take(4)
    if int.from_bytes(version, "big") in _VERSIONS:
        raise ModelError(f"{path} is a big-endian GGUF file. Use a little-endian one.")
    if (number := int.from_bytes(version, "little")) not in _VERSIONS:
        raise ModelError(f"{path} has GGUF version {number}. Supported are versions 2 and 3.")


def _read_entry(cursor: _Cursor) -> tuple[str, str, tuple[int, ...], int]:
    """Return a tensor's name, type, shape, and offset from the start of the data."""
    name = cursor.text()[:200]
    sizes = [cursor.integer(8) for _ in range(cursor.count(_MAX_DIMENSIONS, "dimensions", 4))]
    number, offset = cursor.integer(4), cursor.integer(8)
    shape = tuple(reversed(sizes))  # the file lists the fastest dimension first
    dtype = _TENSOR_TYPES[number] if number < len(_TENSOR_TYPES) else f"number {number}"
    if dtype not in ITEM_BYTES and dtype not in BLOCK_TYPES:
        # Every GGUF file of gpt-oss has that type, so there is no other to choose.
        other = ", or for gpt-oss its safetensors weights" if dtype == "MXFP4" else ""
        raise ModelError(
            f"Tensor {name!r} in {cursor.path} has type {dtype}, which is not supported. "
            f"Supported are {', '.join([*ITEM_BYTES, *BLOCK_TYPES])}. "
            f"Choose a file such as Q4_K_M, Q5_K_M or Q8_0{other}."
        )
    block = BLOCK_TYPES.get(dtype)
    if not shape or 0 in shape or (block and math.prod(shape[1:]) % block.weights):
        raise damaged(cursor.path, f"tensor {name!r} of type {dtype} has shape {list(shape)}")
    return name, dtype, shape, offset
