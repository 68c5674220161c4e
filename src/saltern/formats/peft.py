"""A PEFT adapter's folder: its settings, and its tensors sorted by module. No weight is read."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from saltern.contracts.errors import ModelError
from saltern.formats.peft_config import PeftConfig
from saltern.formats.safetensors import read_tensors
from saltern.formats.tensor import ITEM_BYTES, Tensor

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
_PICKLE = "adapter_model.bin"
_MAX_NAME = 300
_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")


@dataclass(frozen=True, slots=True)
class Factors:
    down: Tensor  # peft's A
    up: Tensor  # and its B


@dataclass(frozen=True, slots=True, kw_only=True)
class PeftFolder:
    config: PeftConfig
    factors: Mapping[str, Factors]  # by module
    # By module. peft saves the embedding and the head whole if it adapts either.
    copies: Mapping[str, Tensor]


def open_peft(folder: Path) -> PeftFolder:
    _check_files(folder)
    config = PeftConfig(folder / ADAPTER_CONFIG)
    halves: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    copies = {}
    for name, tensor in sorted(read_tensors(folder / ADAPTER_WEIGHTS).items()):
        if len(name) > _MAX_NAME or not name.isprintable():
            raise ModelError(f"Tensor {name[:_MAX_NAME]!r} in {tensor.path} has no valid name.")
        if tensor.dtype not in ITEM_BYTES:
            types = ", ".join(ITEM_BYTES)
            raise misfit(tensor, f"has dtype {tensor.dtype[:20]!r}. Use one of: {types}")
        if match := _FACTOR.fullmatch(name := name.removeprefix(_PREFIX)):
            if halves[match[1]].setdefault(match[2] or match[3], tensor) is not tensor:
                raise misfit(tensor, "is given twice, under two spellings of its name")
        elif name.endswith(".weight") and ".lora_" not in name:
            copies[name.removesuffix(".weight").removesuffix(".base_layer")] = tensor
        else:
            raise not_a_factor(tensor)
    if not halves:
        raise ModelError(f"{folder / ADAPTER_WEIGHTS} holds no lora_A or lora_B tensor.")
    for pair in halves.values():
        if len(pair) == 1:
            ((letter, tensor),) = pair.items()
            raise misfit(tensor, f"lacks its other half, lora_{'B' if letter == 'A' else 'A'}")
    factors = {module: Factors(pair["A"], pair["B"]) for module, pair in halves.items()}
    return PeftFolder(config=config, factors=factors, copies=copies)


def misfit(tensor: Tensor, problem: str) -> ModelError:
    return ModelError(f"Tensor {tensor.name} in {tensor.path} {problem}.")


def not_a_factor(tensor: Tensor) -> ModelError:
    return misfit(
        tensor,
        "is not a lora_A or lora_B matrix, and an adapter can change nothing else. "
        "Merge it into its model, with peft's merge_and_unload, and serve that",
    )


def _check_files(folder: Path) -> None:
    try:
        names = {path.name for path in folder.iterdir()}
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise ModelError(f"{folder} cannot be read as an adapter's folder: {cause}.") from None
    if ADAPTER_WEIGHTS not in names and _PICKLE in names:
        raise ModelError(
            f"{folder} has {_PICKLE}, but such a pickle can run code and is never loaded. "
            f"Save the adapter again with peft's save_pretrained, which writes {ADAPTER_WEIGHTS}."
        )
    for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
        if name not in names:
            raise ModelError(f"{folder} lacks {name}, so it is not a PEFT adapter.")
