"""Read a safetensors header: an 8-byte length, that much JSON, then the tensors end to end."""

import math
import reprlib
from pathlib import Path
from typing import Any, TypeGuard

from saltern.contracts.errors import ModelError
from saltern.formats.json_file import cut_short, damaged, open_model_file, parse_object
from saltern.formats.tensor import STORED_BYTES, Tensor

MAX_HEADER_BYTES = 16 * 2**20  # room for about 100,000 tensors
_LENGTH_BYTES = 8
_MAX_DIMENSIONS = 16


def read_tensors(path: Path) -> dict[str, Tensor]:
    """List a file's tensors without reading them. Each is known to lie inside the file."""
    with open_model_file(path) as (file, size_bytes):
        start = file.read(_LENGTH_BYTES + 1)
        header_bytes = int.from_bytes(start[:_LENGTH_BYTES], "little")
        if len(start) <= _LENGTH_BYTES:
            raise cut_short(path, size_bytes, _LENGTH_BYTES + 2)
        if not start.endswith(b"{") or header_bytes >= 2**32:
            raise ModelError(f"{path} is not a safetensors file. Download it again.")
        if header_bytes > MAX_HEADER_BYTES:
            raise damaged(
                path, f"its header claims {header_bytes:,} bytes, over {MAX_HEADER_BYTES:,}"
            )
        data_start = _LENGTH_BYTES + header_bytes
        if data_start > size_bytes:
            raise cut_short(path, size_bytes, data_start)
        file.seek(_LENGTH_BYTES)
        header = parse_object(file.read(header_bytes), source=f"The header of {path}")
    header.pop("__metadata__", None)
    entries = [_read_entry(path, name, entry, data_start) for name, entry in header.items()]
    _check_layout(path, entries, data_start, size_bytes)
    return {tensor.name: tensor for tensor, _ in entries}


def _read_entry(path: Path, name: str, entry: Any, data_start: int) -> tuple[Tensor, int]:
    """Return a tensor, and the offset in the file at which it ends."""
    fields = entry if isinstance(entry, dict) else {}
    dtype, shape, span = fields.get("dtype"), fields.get("shape"), fields.get("data_offsets")
    if not (isinstance(dtype, str) and _are_sizes(shape) and _are_sizes(span) and len(span) == 2):
        raise damaged(path, f"tensor {reprlib.repr(name)} lacks a valid dtype, shape or offsets")
    span_bytes = span[1] - span[0]
    # A tensor of another dtype is never read, so only its place in the file matters.
    if span_bytes < 0 or (
        dtype in STORED_BYTES and span_bytes != math.prod(shape) * STORED_BYTES[dtype]
    ):
        raise damaged(path, f"tensor {name!r} has shape {shape} but {span_bytes:,} bytes")
    tensor = Tensor(
        name=name, dtype=dtype, shape=tuple(shape), path=path, offset_bytes=data_start + span[0]
    )
    return tensor, data_start + span[1]


def _check_layout(
    path: Path, entries: list[tuple[Tensor, int]], data_start: int, size_bytes: int
) -> None:
    """The format allows no gap, overlap or tail, so any of them is a sign of damage."""
    position = data_start
    for tensor, end in sorted(entries, key=lambda entry: (entry[0].offset_bytes, entry[1])):
        if tensor.offset_bytes != position:
            raise damaged(path, f"tensor {tensor.name!r} does not start where the last one ends")
        position = end
    if position > size_bytes:
        raise cut_short(path, size_bytes, position)
    if position < size_bytes:
        raise damaged(path, f"{size_bytes - position:,} stray bytes follow its last tensor")


def _are_sizes(value: Any) -> TypeGuard[list[int]]:
    return (
        isinstance(value, list)
        and len(value) <= _MAX_DIMENSIONS
        and all(type(item) is int and 0 <= item < 2**63 for item in value)
    )
