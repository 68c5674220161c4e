"""A model folder or GGUF file: its configuration, and where each of its tensors lies."""

import math
import reprlib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from saltern.contracts.errors import ModelError
from saltern.formats.blocks import BLOCK_TYPES
from saltern.formats.gguf.files import choice_of, gguf_models, read_gguf
from saltern.formats.gguf.model import (
    read_config,
    read_generation_config,
    rename_tensors,
    unapplied_sampling_keys,
)
from saltern.formats.gguf.vocabulary import read_tokens
from saltern.formats.json_file import is_inner_path, read_json, read_optional_json
from saltern.formats.mxfp4 import BLOCK_WEIGHTS, MXFP4
from saltern.formats.safetensors import read_tensors
from saltern.formats.sentence_files import is_encoder, read_modules
from saltern.formats.tensor import ITEM_BYTES, Tensor

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")


@dataclass(frozen=True, slots=True, kw_only=True)
class Checkpoint:
    folder: Path
    config: Mapping[str, Any]
    generation_config: Mapping[str, Any]  # empty if the folder has none
    eos_token_ids: frozenset[int]
    tensors: Mapping[str, Tensor] = field(repr=False)
    gguf_file: Path | None = None  # if set, everything here comes from it, in transformers' terms
    unapplied_sampling_keys: tuple[str, ...] = ()  # that file's suggestions with no such term

    @property
    def config_name(self) -> str:
        """What a message calls the config."""
        return f"the metadata of {self.gguf_file}" if self.gguf_file else CONFIG

    @property
    def block_types(self) -> list[str]:
        """The quantized types among the weights, the commonest first."""
        weights = Counter[str]()
        for tensor in self.tensors.values():
            if tensor.dtype in BLOCK_TYPES:
                weights[tensor.dtype] += math.prod(tensor.shape)
            elif tensor.dtype == "U8" and tensor.name.endswith("_proj_blocks"):
                weights[MXFP4] += 2 * math.prod(tensor.shape)
        return [dtype for dtype, _ in weights.most_common()]

    def tensor(self, name: str, *shape: int) -> Tensor:
        """Return a tensor that can be read and has the shape that the config implies."""
        return self._checked(name, shape, ITEM_BYTES)

    def mxfp4(self, name: str, *shape: int) -> Tensor:
        """Join the two tensors that hold MXFP4 weights of this shape."""
        *rows, inputs = shape
        if inputs % BLOCK_WEIGHTS:
            raise ModelError(
                f"Tensor {name}_blocks holds MXFP4 blocks of {BLOCK_WEIGHTS} weights, "
                f"but {self.config_name} calls for rows of {inputs}."
            )
        blocks = (*rows, inputs // BLOCK_WEIGHTS)
        codes = self._checked(f"{name}_blocks", (*blocks, BLOCK_WEIGHTS // 2), ("U8",))
        exponents = self._checked(f"{name}_scales", blocks, ("U8",))
        return replace(codes, dtype=MXFP4, shape=shape, exponents=exponents)

    def _checked(self, name: str, shape: tuple[int, ...], dtypes: Collection[str]) -> Tensor:
        tensor = self.tensors.get(name)
        mismatch = "Check that the config and the weights belong to the same model."
        if tensor is None:
            raise ModelError(
                f"The weights in {self.folder} lack tensor {name}, "
                f"which {self.config_name} calls for. {mismatch}"
            )
        if tensor.dtype not in dtypes and not self.gguf_file:  # its reader checks every type
            raise ModelError(
                f"Tensor {name} in {tensor.path} has dtype {reprlib.repr(tensor.dtype)}. "
                f"Use weights in one of: {', '.join(dtypes)}."
            )
        if tensor.shape != shape:
            raise ModelError(
                f"Tensor {name} in {tensor.path} has shape {list(tensor.shape)}, "
                f"but {self.config_name} calls for {list(shape)}. {mismatch}"
            )
        return tensor


def open_checkpoint(source: Path, *, weights: bool = True) -> Checkpoint:
    """Read the configuration and every weight file's header. No weight is read.

    With `weights` false, a folder need have none, and no tensor is listed.
    """
    source = source.absolute()  # tensors are read later, perhaps from another directory
    return _open_gguf(source) if source.is_file() else _open_folder(source, weights)


def _open_gguf(path: Path) -> Checkpoint:
    metadata, tensors = read_gguf(path)
    config = read_config(metadata, tensors)
    return Checkpoint(
        folder=path.parent,
        config=config,
        generation_config=read_generation_config(metadata),
        eos_token_ids=frozenset(
            token for token in read_tokens(metadata).end_ids if token < config["vocab_size"]
        ),
        tensors=rename_tensors(metadata, tensors, config),
        gguf_file=path,
        unapplied_sampling_keys=unapplied_sampling_keys(metadata),
    )


def _open_folder(folder: Path, weights: bool) -> Checkpoint:
    config = read_json(folder / CONFIG)
    refuse_quantized(config)
    generation_path = folder / GENERATION_CONFIG
    generation_config = read_optional_json(generation_path)
    tensors: dict[str, Tensor] = {}
    if weights:
        tensors = _find_tensors(folder) | (_module_tensors(folder) if is_encoder(config) else {})
    return Checkpoint(
        folder=folder,
        config=config,
        generation_config=generation_config,
        eos_token_ids=_eos_ids(config, folder / CONFIG)
        | _eos_ids(generation_config, generation_path),
        tensors=tensors,
    )


def refuse_quantized(config: Mapping[str, Any]) -> None:
    quantization = config.get("quantization_config")
    method = quantization.get("quant_method") if isinstance(quantization, dict) else None
    if quantization and (method, config.get("model_type")) != ("mxfp4", "gpt_oss"):
        raise ModelError(
            f"{CONFIG} has a quantization_config{f' ({reprlib.repr(method)})' if method else ''}, "
            "and quantized safetensors are not supported, except gpt-oss in MXFP4. "
            f"Use the model's unquantized weights, in one of: {', '.join(ITEM_BYTES)}."
        )


def read_index(path: Path) -> dict[str, str]:
    """Return the shard that holds each tensor, as a path that stays inside the index's folder."""
    shards = read_json(path).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise ModelError(f"{path} has no weight_map of tensors to files. Download it again.")
    for shard in shards.values():
        if not _is_shard_name(shard):
            raise ModelError(
                f"{path} names the shard {reprlib.repr(shard)}, which is not a .safetensors file "
                "inside the model's folder. Correct it, or download it again."
            )
    return shards


def no_weights_error(source: str, names: Iterable[str]) -> ModelError:
    """Explain why a folder or repository that holds these files cannot be loaded."""
    names = sorted(names)
    lack = f"{source} has neither {WEIGHTS} nor {INDEX}."
    if models := gguf_models(names):
        return ModelError(f"{lack} {choice_of(source, models)}")
    if shard := next((name for name in names if name.endswith(".safetensors")), None):
        return ModelError(
            f"{lack} It has {shard}: shards need their index, and a single file needs "
            "that name and transformers' tensor names. Download the full model again."
        )
    if pickle := next((name for name in names if name.endswith(_PICKLE_SUFFIXES)), None):
        return ModelError(
            f"{lack} It has {pickle}, but such a pickle can run code and is never loaded. "
            "Convert the weights to safetensors, for example with transformers' save_pretrained."
        )
    return ModelError(f"{lack} Download the model's safetensors weights.")


def _is_shard_name(name: object) -> bool:
    return isinstance(name, str) and name.endswith(".safetensors") and is_inner_path(name)


def _find_tensors(folder: Path) -> dict[str, Tensor]:
    names = {path.name for path in folder.iterdir()}  # a dangling link counts, to be named later
    if INDEX not in names:
        if WEIGHTS not in names:
            raise no_weights_error(str(folder), names)
        return read_tensors(folder / WEIGHTS)
    shards = read_index(folder / INDEX)
    contents = {shard: read_tensors(folder / shard) for shard in sorted(set(shards.values()))}
    for name, shard in shards.items():
        if name not in contents[shard]:
            raise ModelError(
                f"{folder / shard} lacks tensor {name!r}, which {INDEX} places there. "
                "Download both again."
            )
    return {name: contents[shard][name] for name, shard in shards.items()}


def _module_tensors(folder: Path) -> dict[str, Tensor]:
    """The weights of an encoder's Dense modules, named like `2_Dense/linear.weight`."""
    tensors = {}
    for module in read_modules(folder):
        if module.kind == "Dense":
            if not (path := folder / module.file(WEIGHTS)).exists():
                raise no_weights_error(
                    str(path.parent), (file.name for file in path.parent.glob("*"))
                )
            for name, tensor in read_tensors(path).items():
                tensors[module.file(name)] = replace(tensor, name=module.file(name))
    return tensors


def _eos_ids(config: Mapping[str, Any], path: Path) -> frozenset[int]:
    value = config.get("eos_token_id")
    if value is None and isinstance(text := config.get("text_config"), dict):
        value = text.get("eos_token_id")
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if not all(type(token) is int and 0 <= token < 2**31 for token in ids):
        raise ModelError(
            f"eos_token_id in {path} must be a token id or a list of them, "
            f"got {reprlib.repr(value)}."
        )
    return frozenset(ids)
