"""The weights that a recorded model needs, and how each gets from its file to the device."""

import hashlib
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from saltern.backends.torch.kernels import Kernels, Linear
from saltern.contracts.errors import ModelError
from saltern.contracts.progress import Progress
from saltern.formats.mxfp4 import BLOCK_WEIGHTS, MXFP4
from saltern.formats.tensor import Tensor

DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_CHUNK_ITEMS = 1 << 22  # at a time, so that loading needs little memory
_MAX_READERS = 8


@dataclass(frozen=True, slots=True)
class Vector:
    """A norm's weights, sinks, or a table of positions or token types. Loads as float32."""

    tensor: Tensor
    offset: float = 0.0


@dataclass(frozen=True, slots=True)
class Product:
    """Matrices joined along their outputs. Loads as a `Linear`."""

    parts: tuple[Tensor, ...]
    biases: tuple[Tensor, ...] = ()
    experts: int = 0  # if not 0, the parts are those of this many equal matrices, to be stacked
    wide: bool = False  # stays float32, and is not prepared


@dataclass(frozen=True, slots=True)
class Table:
    """An embedding, which is not prepared. Loads as a `Linear`, to be shared with a tied head."""

    parts: tuple[Tensor, ...]


Weight = Vector | Product | Table
Loaded = dict[Weight, torch.Tensor | Linear]


def tensors_of(weight: Weight) -> tuple[Tensor, ...]:
    if isinstance(weight, Vector):
        return (weight.tensor,)
    return weight.parts + (weight.biases if isinstance(weight, Product) else ())


@dataclass(frozen=True, slots=True)
class Loader:
    kernels: Kernels
    device: torch.device
    packed_bytes: int | None  # per weight, if the kernels keep a copy in a layout of their own

    def size_bytes(self, weights: Sequence[Weight]) -> int:
        return sum(self._size_bytes(weight) for weight in self._distinct(weights))

    def load(
        self, weights: Sequence[Weight], threads: int, progress: Progress
    ) -> tuple[Loaded, bytes]:
        """Return the weights, and a digest of what the files held."""
        distinct = self._distinct(weights)
        loaded, digest = {}, hashlib.sha256()
        readers = ThreadPoolExecutor(min(threads, _MAX_READERS), "saltern-load")
        try:
            with progress("Loading weights", self.size_bytes(weights)) as advance:
                results = readers.map(self._load, distinct)
                for weight, (value, part) in zip(distinct, results, strict=True):
                    loaded[weight] = value
                    digest.update(part)
                    advance(self._size_bytes(weight))
        finally:
            readers.shutdown(cancel_futures=True)
        return {weight: loaded[self._key(weight)] for weight in weights}, digest.digest()

    def _key(self, weight: Weight) -> Weight:
        if isinstance(weight, Table) and self.packed_bytes is None:
            return Product(weight.parts)
        return weight

    def _distinct(self, weights: Sequence[Weight]) -> list[Weight]:
        return list(dict.fromkeys(map(self._key, weights)))

    def _dtype(self, weight: Product | Table) -> torch.dtype:
        if isinstance(weight, Product) and weight.wide:
            return torch.float32
        if self.packed_bytes is None:
            return self.kernels.dtype
        stored = {DTYPES.get(part.dtype, torch.float32) for part in weight.parts}
        return stored.pop() if len(stored) == 1 else torch.float32

    def _size_bytes(self, weight: Weight) -> int:
        if isinstance(weight, Vector):
            return 4 * math.prod(weight.tensor.shape)
        items = sum(math.prod(part.shape) for part in weight.parts)
        if isinstance(weight, Table):
            return items * int(self._dtype(weight).itemsize)
        bias_bytes = 4 * sum(bias.shape[0] for bias in weight.biases)
        if _is_mxfp4(weight):
            return items // 2 + items // BLOCK_WEIGHTS + bias_bytes
        item_bytes = 4 if weight.wide else self.packed_bytes or int(self.kernels.dtype.itemsize)
        return items * item_bytes + bias_bytes

    def _load(self, weight: Weight) -> tuple[torch.Tensor | Linear, bytes]:
        reader = _Reader(self.device)
        value = self._read(weight, reader)
        return value, reader.digest.digest()

    def _read(self, weight: Weight, reader: "_Reader") -> torch.Tensor | Linear:
        if isinstance(weight, Vector):
            return reader.floats([weight.tensor], torch.float32).add_(weight.offset)
        if isinstance(weight, Table):
            return Linear(reader.floats(weight.parts, self._dtype(weight)))
        bias = reader.floats(weight.biases, torch.float32) if weight.biases else None
        if _is_mxfp4(weight):
            values, scales = reader.mxfp4(weight.parts)
        else:
            values, scales = reader.floats(weight.parts, self._dtype(weight)), None
        if weight.experts:
            values, bias, scales = (
                None if each is None else each.unflatten(0, (weight.experts, -1))
                for each in (values, bias, scales)
            )
        matrix = Linear(values, bias, scales)
        return matrix if weight.wide else self.kernels.prepare(matrix)


def _is_mxfp4(weight: Product) -> bool:
    return bool(weight.experts) and all(part.dtype == MXFP4 for part in weight.parts)


class _Reader:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.digest = hashlib.sha256()

    def floats(self, parts: Sequence[Tensor], dtype: torch.dtype) -> torch.Tensor:
        rows, shape = [part.shape[0] for part in parts], parts[0].shape[1:]
        out = torch.empty((sum(rows), *shape), dtype=dtype, device=self._device)
        most = max(1, _CHUNK_ITEMS // math.prod(shape))
        for part, target in zip(parts, out.split(rows), strict=True):
            self.digest.update(repr((part.dtype, part.shape)).encode())
            for start in range(0, len(target), most):
                stop = min(start + most, len(target))
                stored = DTYPES.get(part.dtype)
                data = part.read(start, stop) if stored is None else part.read_bytes(start, stop)
                self.digest.update(data.data)
                values = torch.from_numpy(data).view(stored or torch.float32).view(-1, *shape)
                if not _is_finite(target[start:stop].copy_(values)):
                    raise _unusable(part, dtype if _is_finite(values) else None)
        return out

    def mxfp4(self, parts: Sequence[Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        rows, inputs = [part.shape[0] for part in parts], parts[0].shape[1]
        codes, scales = (
            torch.empty((sum(rows), inputs // run), dtype=torch.uint8, device=self._device)
            for run in (2, BLOCK_WEIGHTS)
        )
        for part, *targets in zip(parts, codes.split(rows), scales.split(rows), strict=True):
            read = part.read_mxfp4(0, part.shape[0])
            for target, data in zip(targets, (read.codes, read.exponents), strict=True):
                self.digest.update(data.data)
                target.copy_(torch.from_numpy(data))
        return codes, scales


def _is_finite(values: torch.Tensor) -> bool:
    return all(map(math.isfinite, values.aminmax()))


def _unusable(tensor: Tensor, too_narrow: torch.dtype | None) -> ModelError:
    if too_narrow is not None:
        return ModelError(
            f"{tensor.path}: tensor {tensor.name} holds values too large for {too_narrow}, the "
            "type of the model's other weights. Save them all in one type, or use --backend native."
        )
    return ModelError(
        f"{tensor.path}: tensor {tensor.name} holds NaN or infinity, so the file is damaged. "
        "Download or export it again."
    )
