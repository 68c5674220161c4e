"""Checks that an update is the served model with other values. Packing checks those values."""

import math
import reprlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from saltern.contracts.errors import ModelError
from saltern.formats.checkpoint import CONFIG, Checkpoint, open_checkpoint
from saltern.formats.json_file import read_json
from saltern.formats.safetensors import MAX_HEADER_BYTES, read_tensors
from saltern.formats.sentence_files import is_encoder
from saltern.formats.tensor import ITEM_BYTES, STORED_BYTES, Tensor
from saltern.models.registry import build_model, encoder_builder, find_weights, read_family
from saltern.models.rope import MAX_POSITIONS
from saltern.models.weights import Weights

_TOKENIZER = "tokenizer.json"
_ROWS_AT_ONCE = 1024

Build = Callable[[Checkpoint], object]
"""It checks each tensor that it uses. Two models are equal if they compute alike."""


def builder(checkpoint: Checkpoint) -> Build:
    return encoder_builder(checkpoint) if is_encoder(checkpoint.config) else _build_generator


def _build_generator(checkpoint: Checkpoint) -> object:
    """With LongRoPE, the longest context has frequencies of its own."""
    longest = read_family(checkpoint.config, max_model_len=MAX_POSITIONS)
    return build_model(checkpoint), longest.ropes


def upload_limit_bytes(base: Checkpoint) -> int:
    """Room for every tensor in float32, a tied one under both its names, and the header."""
    sizes = {name: math.prod(tensor.shape) for name, tensor in base.tensors.items()}
    pair = () if is_encoder(base.config) else find_weights(base).embedding_and_head
    tied = [sizes[name] for name in pair if name in sizes]
    return 4 * (sum(sizes.values()) + (tied[0] if len(tied) == 1 else 0)) + MAX_HEADER_BYTES


def from_upload(
    path: Path, current: Checkpoint, base: Checkpoint, build: Build
) -> dict[str, Tensor]:
    """The current tensors, with those of a safetensors file in their place."""
    sent = read_tensors(path)
    if not sent:
        raise ModelError(f"{path} holds no tensor.")
    if not is_encoder(current.config):
        weights = find_weights(current)
        sent = _respelled(sent, weights)
        _join_tied(sent, weights)
    uncopied = {name for name, each in base.tensors.items() if each.dtype not in STORED_BYTES}
    for name, tensor in sent.items():
        if (old := current.tensors.get(name)) is None and name not in uncopied:
            raise ModelError(f"The model has no tensor {_short(name)}.")
        if old is not None:
            _check_like(tensor, old)
    return _readable(replace(current, tensors={**current.tensors, **sent}), build)


def from_folder(folder: Path, base: Checkpoint, build: Build) -> dict[str, Tensor]:
    """All of a folder's tensors. The rest of it is only compared with the served model's."""
    try:
        if not folder.is_dir():
            raise ModelError(f"{folder} is not a folder on the server.")
        new = open_checkpoint(folder)
    except OSError as error:
        raise ModelError(f"{folder} cannot be read: {error.strerror}.") from None
    as_served = replace(base, tensors=new.tensors)
    own_model = builder(new)(new)
    try:
        problem = "" if build(as_served) == own_model else _differences(base, new)
    except ModelError as error:
        problem = f"{_differences(base, new)} {error}"
    if problem:
        raise ModelError(f"{folder} has another architecture than the served model. {problem}")
    _check_vocabulary(base.folder / _TOKENIZER, folder / _TOKENIZER)
    return _readable(as_served, build)


def _readable(checkpoint: Checkpoint, build: Build) -> dict[str, Tensor]:
    """A model that builds uses no tensor of another type."""
    build(checkpoint)
    return {name: each for name, each in checkpoint.tensors.items() if each.dtype in STORED_BYTES}


def _check_like(new: Tensor, old: Tensor) -> None:
    if new.dtype not in ITEM_BYTES and new.dtype != old.dtype:
        raise ModelError(
            f"Tensor {new.name} has dtype {_short(new.dtype)}. Use one of: {', '.join(ITEM_BYTES)}."
        )
    if new.shape != old.shape:
        raise ModelError(
            f"Tensor {new.name} has shape {list(new.shape)}, and the model's has {list(old.shape)}."
        )


def _respelled(sent: dict[str, Tensor], weights: Weights) -> dict[str, Tensor]:
    """A trainer's names may have another prefix than the published files'."""
    renamed: dict[str, Tensor] = {}
    for name, tensor in sent.items():
        if (own := weights.respelled(name)) in renamed:
            raise ModelError(f"Tensor {own} is given twice, under two spellings of its name.")
        renamed[own] = replace(tensor, name=own)
    return renamed


def _join_tied(sent: dict[str, Tensor], weights: Weights) -> None:
    """A trainer may send a tied pair under either name or both, and a file may store it so too."""
    pair = weights.embedding_and_head
    given = [sent[name] for name in pair if name in sent]
    stored = [weights.checkpoint.tensors[name] for name in pair if weights.has(name)]
    if not (given and stored and weights.arch.tied_embeddings):
        return
    if len(stored) == 2 and not _equal(*stored):  # untied in spite of the config
        return
    for tensor in given:
        _check_like(sent.pop(tensor.name), stored[0])
    if len(given) == 2 and not _equal(*given):
        raise ModelError(f"Tensor {given[1].name} is tied to {given[0].name}, but differs from it.")
    sent.update({old.name: replace(given[0], name=old.name) for old in stored})


def _equal(first: Tensor, second: Tensor) -> bool:
    rows = first.shape[0]
    spans = ((start, min(start + _ROWS_AT_ONCE, rows)) for start in range(0, rows, _ROWS_AT_ONCE))
    return all(np.array_equal(first.read(*s), second.read(*s), equal_nan=True) for s in spans)


def _differences(base: Checkpoint, new: Checkpoint) -> str:
    keys = sorted(k for k in {*base.config, *new.config} if base.config.get(k) != new.config.get(k))
    return f"Its {CONFIG} differs in: {', '.join(keys)}." if keys else "Its modules differ."


def _check_vocabulary(served: Path, new: Path) -> None:
    """A folder without a tokenizer is taken to mean the served one."""
    if not (new.exists() and served.exists()) or new.samefile(served):
        return
    if _vocabulary(new) != _vocabulary(served):
        raise ModelError(f"{new} has another vocabulary than the served model.")


def _vocabulary(path: Path) -> object:
    """Without the settings, whose spelling changes with the library that saved them."""
    tokenizer = read_json(path)
    try:
        added = {token["content"]: token["id"] for token in tokenizer.get("added_tokens") or ()}
        return tokenizer["model"]["vocab"], added
    except (KeyError, TypeError):
        raise ModelError(f"{path} holds no vocabulary.") from None


def _short(text: str) -> str:
    short = reprlib.Repr()
    short.maxstring = 200
    return short.repr(text)
