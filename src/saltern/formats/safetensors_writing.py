"""Gathers tensors from any files into one safetensors file, without holding them in memory."""

import json
import math
import os
from collections.abc import Callable, Collection
from pathlib import Path

from saltern.contracts.errors import ModelError
from saltern.formats.tensor import STORED_BYTES, Tensor

_CHUNK_BYTES = 16 * 2**20


def write_tensors(path: Path, tensors: Collection[Tensor], on_chunk: Callable[[], None]) -> None:
    """Their types must be in STORED_BYTES. Raises OSError, or ModelError for a source cut short."""
    header, end = {}, 0
    for tensor in tensors:
        span = [end, end := end + _size_bytes(tensor)]
        header[tensor.name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    with path.open("xb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.flush()
        for tensor in tensors:
            _copy(tensor, file.fileno(), on_chunk)


def _size_bytes(tensor: Tensor) -> int:
    return math.prod(tensor.shape) * STORED_BYTES[tensor.dtype]


def _copy(tensor: Tensor, target: int, on_chunk: Callable[[], None]) -> None:
    at, end = tensor.offset_bytes, tensor.offset_bytes + _size_bytes(tensor)
    with tensor.path.open("rb") as source:
        while at < end:
            on_chunk()
            if not (sent := os.sendfile(target, source.fileno(), at, min(end - at, _CHUNK_BYTES))):
                raise ModelError(f"{tensor.path} ends inside tensor {tensor.name}.")
            at += sent
