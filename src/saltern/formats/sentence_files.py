"""The files that sentence-transformers keeps beside an encoder's weights."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from saltern.contracts.errors import ModelError
from saltern.formats.json_file import is_inner_path, read_json_list

ENCODER_TYPES = ("bert", "roberta", "xlm-roberta")
MODULES = "modules.json"
SETTINGS = "config_sentence_transformers.json"
TRANSFORMER_SETTINGS = tuple(f"sentence_{name}_config.json" for name in ENCODER_TYPES)
_PACKAGE = "sentence_transformers."
_MAX_MODULES = 16


@dataclass(frozen=True, slots=True)
class Module:
    kind: str  # the class's name, with its package unless that is sentence-transformers
    folder: str  # inside the model's; empty for that folder itself

    def file(self, name: str) -> str:
        return f"{self.folder}/{name}" if self.folder else name


def is_encoder(config: Mapping[str, Any]) -> bool:
    return config.get("model_type") in ENCODER_TYPES


def read_modules(folder: Path) -> list[Module]:
    """The stages that an input passes through, in order. A plain checkpoint lists none."""
    path = folder / MODULES
    entries = read_json_list(path) if path.exists() else []
    if len(entries) > _MAX_MODULES:
        raise ModelError(f"{path} lists {len(entries):,} modules; the limit is {_MAX_MODULES}.")
    return [_read_module(entry, path) for entry in entries]


def _read_module(entry: object, path: Path) -> Module:
    fields = entry if isinstance(entry, dict) else {}
    kind, folder = fields.get("type"), fields.get("path")
    if not (isinstance(kind, str) and isinstance(folder, str) and is_inner_path(folder)):
        raise ModelError(
            f"{path} lists {reprlib.repr(entry)}, which lacks a type, or a path inside the "
            "model's folder. Correct it, or download it again."
        )
    # The classes have moved between that package's modules from one version to the next.
    return Module(kind.rpartition(".")[2] if kind.startswith(_PACKAGE) else kind, folder)
