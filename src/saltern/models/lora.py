"""Fits a PEFT adapter to a model, checking each tensor's name and shape."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import numpy.typing as npt

from saltern.backends.lora import MAX_RANK, Lora, Target, Update
from saltern.backends.ops import Matrix
from saltern.contracts.errors import ModelError
from saltern.formats.blocks import BLOCK_TYPES
from saltern.formats.checkpoint import Checkpoint
from saltern.formats.peft import (
    ADAPTER_CONFIG,
    Factors,
    PeftFolder,
    misfit,
    not_a_factor,
    open_peft,
)
from saltern.formats.tensor import Tensor
from saltern.models.decoder import Decoder, GatedFeedForward, PlainFeedForward
from saltern.models.registry import find_weights

Floats = npt.NDArray[np.float32]
Modules = dict[str, list[Tensor]]  # the parts that each weight is cut into, in order

_OTHER_MODEL = "Check that the adapter was trained on this model"
_ROWS_AT_ONCE = 1024
_TOP_EXPONENT = 15  # float16 ends just below 2**16


def read_lora(folder: Path, checkpoint: Checkpoint) -> Lora:
    """Any thread may call this. Raises ModelError, which names the setting or tensor at fault."""
    peft, weights = open_peft(folder), find_weights(checkpoint)
    decoder = weights.decoder()
    embedding, head = weights.embedding_and_head
    layers = _layer_modules(decoder)
    ends = {embedding: list(decoder.embedding.parts), head: list(decoder.head.parts)}
    modules = layers | ends
    spelled: dict[str, str] = {}  # the adapter's name for each weight
    for module, factors in peft.factors.items():
        if weights.NEVER_RUN.intersection(module.split(".")):
            continue
        name = weights.respelled(f"{module}.weight")
        if name not in modules:
            raise _unplaced(factors.down, module, exists=weights.has(name))
        if spelled.setdefault(name, module) != module:
            raise misfit(factors.down, "is given twice, under two spellings of its name")
        outputs, inputs = sum(part.shape[0] for part in modules[name]), modules[name][0].shape[1]
        _check(peft, module, *((inputs, outputs) if name == embedding else (outputs, inputs)))
    if not spelled:
        module, factors = next(iter(peft.factors.items()))
        raise _unplaced(factors.down, module, exists=True)
    _check_complete(peft, layers, spelled, f"{weights.prefix}{weights.LAYERS}.")
    for module, copy in peft.copies.items():
        if (name := weights.respelled(f"{module}.weight")) not in ends:
            raise not_a_factor(copy)
        _check_unchanged(copy, ends[name][0])

    digest, updates = hashlib.sha256(), {}
    for name, module in sorted(spelled.items()):
        factors, scale = peft.factors[module], peft.config.scale(module)
        down, up = _finite(factors.down), _finite(factors.up)
        digest.update(repr((name, down.shape, up.shape, scale)).encode())
        digest.update(down.data)
        digest.update(up.data)
        updates[name] = _update(factors, down, up, scale, modules[name])
    looked_up = updates.pop(embedding, None)
    return Lora(digest=digest.hexdigest(), updates=tuple(updates.values()), embedding=looked_up)


def _layer_modules(decoder: Decoder) -> Modules:
    modules: Modules = {}
    for matrix in _layer_matrices(decoder):
        for part in matrix.parts:  # a view's name begins with its tensor's
            modules.setdefault("".join(part.name.rpartition(".weight")[:2]), []).append(part)
    return modules


def _layer_matrices(decoder: Decoder) -> Iterator[Matrix]:
    for attention, feed_forward in decoder.layers:
        yield from (attention.qkv, attention.output)
        if isinstance(feed_forward, GatedFeedForward):
            yield feed_forward.gate
        if isinstance(feed_forward, GatedFeedForward | PlainFeedForward):
            yield from (feed_forward.up, feed_forward.down)


def _unplaced(tensor: Tensor, module: str, *, exists: bool) -> ModelError:
    if exists or ".experts" in module:
        return misfit(
            tensor,
            "is for a module that takes no adapter. Those that do are the language model's "
            "attention, dense feed-forward layers, token embedding and head",
        )
    return misfit(tensor, f"is for {module}, which this model does not have. {_OTHER_MODEL}")


def _check(peft: PeftFolder, module: str, outputs: int, inputs: int) -> None:
    factors, rank = peft.factors[module], peft.config.rank(module)
    for tensor, shape in ((factors.down, (rank, inputs)), (factors.up, (outputs, rank))):
        if tensor.shape != shape:
            raise misfit(
                tensor,
                f"has shape {list(tensor.shape)}, but the model and a rank of {rank} in "
                f"{ADAPTER_CONFIG} call for {list(shape)}. {_OTHER_MODEL}",
            )
    if rank > MAX_RANK:
        raise misfit(factors.down, f"has rank {rank}; the limit is {MAX_RANK}")
    if peft.config.selects(module) is False:
        raise misfit(
            factors.down,
            f"is for a module that {ADAPTER_CONFIG} leaves out. Correct its target_modules, "
            "exclude_modules or layers_to_transform",
        )


def _check_complete(peft: PeftFolder, layers: Modules, spelled: dict[str, str], start: str) -> None:
    """Otherwise an adapter would pass for that of a deeper model of the same width."""
    name = next((name for name in spelled if name in layers), None)
    if name is None:
        return
    own_start = f"{spelled[name]}.weight".removesuffix(name.removeprefix(start))
    for name in layers:
        module = own_start + name.removeprefix(start).removesuffix(".weight")
        if name not in spelled and peft.config.selects(module):
            raise ModelError(
                f"The adapter in {peft.config.path.parent} lacks tensor {module}.lora_A.weight, "
                f"which {ADAPTER_CONFIG} calls for. {_OTHER_MODEL}. If it adapts only some "
                "layers, list them in layers_to_transform."
            )


def _check_unchanged(copy: Tensor, own: Tensor) -> None:
    """Each row may differ by as much as rounding to BF16, or to a GGUF file's blocks, explains."""
    if copy.shape != own.shape:
        raise misfit(
            copy,
            f"has shape {list(copy.shape)}, but the model's has {list(own.shape)}. "
            "An adapter cannot add tokens",
        )
    tolerance, rows = 0.25 if own.dtype in BLOCK_TYPES else 2**-7, own.shape[0]
    for start in range(0, rows, _ROWS_AT_ONCE):
        theirs, ours = (each.read(start, min(start + _ROWS_AT_ONCE, rows)) for each in (copy, own))
        allowed = tolerance * np.linalg.norm(ours, axis=1) + 1e-5
        with np.errstate(over="ignore"):
            if not (np.linalg.norm(theirs - ours, axis=1) <= allowed).all():
                problem = f"differs from the model's {own.name}, which an adapter cannot replace"
                raise misfit(copy, f"{problem}. {_OTHER_MODEL}")


def _finite(tensor: Tensor) -> Floats:
    values = tensor.read()
    if not np.isfinite(values).all():
        raise misfit(tensor, "holds NaN or infinity")
    return values


def _update(
    factors: Factors, down: Floats, up: Floats, scale: float, parts: list[Tensor]
) -> Update:
    """A power of two moves each rank to the top of float16's range, where BF16 fits unrounded."""
    down_shift = _TOP_EXPONENT - np.frexp(np.abs(down).max(axis=1))[1]
    up_shift = _TOP_EXPONENT - np.frexp(np.abs(up).max(axis=0))[1]
    scales = np.ldexp(np.float64(scale), -down_shift - up_shift)
    if np.abs(scales).max() > np.finfo(np.float32).max:
        raise misfit(factors.up, "overflows float32 when it is multiplied by its lora_A")
    starts = np.cumsum([0, *(part.shape[0] for part in parts[:-1])]).tolist()
    return Update(
        down=np.ldexp(down, down_shift[:, None]).astype(np.float16),
        up=np.ldexp(up, up_shift).astype(np.float16),
        scales=scales.astype(np.float32),
        targets=tuple(Target(part.name, start) for part, start in zip(parts, starts, strict=True)),
    )
