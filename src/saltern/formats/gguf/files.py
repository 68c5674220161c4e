"""Which files make up a GGUF model: one, or the numbered parts of a split one."""

import re
from collections.abc import Iterable
from pathlib import Path

from saltern.contracts.errors import ModelError
from saltern.formats.gguf.header import MAGIC, Metadata, read_header
from saltern.formats.json_file import open_model_file
from saltern.formats.tensor import Tensor

_PART = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})(\.gguf)", re.IGNORECASE | re.DOTALL)
_MOST_LISTED = 40


def has_gguf_name(name: str) -> bool:
    return name.lower().endswith(".gguf")


def is_gguf(path: Path) -> bool:
    """Some tools store a model under its digest, with no suffix."""
    if has_gguf_name(path.name):
        return True
    with open_model_file(path) as (file, _):
        return file.read(len(MAGIC)) == MAGIC


def part_names(name: str) -> list[str]:
    """Return the names of all parts, given any one."""
    part = _PART.fullmatch(name)
    if not part or not 1 <= int(part[2]) <= int(part[3]):
        return [name]
    return [f"{part[1]}-{n:05}-of-{part[3]}{part[4]}" for n in range(1, int(part[3]) + 1)]


def gguf_models(names: Iterable[str]) -> list[str]:
    """Return one file for each GGUF model among these."""
    models: dict[str, str] = {}
    for name in sorted(names):
        if has_gguf_name(name) and not name.startswith("."):
            models.setdefault(_PART.sub(r"\1-of-\3", name), name)
    return list(models.values())


def choice_of(source: str, models: list[str]) -> str:
    """Tell the user how to name one of a folder's or a repository's GGUF models."""
    listed = ", ".join(models[:_MOST_LISTED]) + (", ..." if len(models) > _MOST_LISTED else "")
    return f"Its GGUF models are: {listed}. Name one, as in {source}/{models[0]}."


def read_gguf(path: Path) -> tuple[Metadata, dict[str, Tensor]]:
    """Return a model's metadata, which is that of its first part, and the tensors of all parts."""
    given = read_header(path)
    count = given[0].get("split.count", int, 0)
    if count <= 1:
        return given
    paths = [path.with_name(name) for name in part_names(path.name)]
    if len(paths) != count:
        number = given[0].get("split.no", int) + 1
        raise ModelError(
            f"{path} is part {number} of {count}, so its name must end in "
            f"-{number:05}-of-{count:05}.gguf for the other parts to be found. Rename it."
        )
    if missing := next((part for part in paths if not part.exists()), None):
        raise ModelError(f"{missing} is missing. Put all {count} parts of the model in one folder.")
    headers = [given if part == path else read_header(part) for part in paths]
    return headers[0][0], _join(headers)


def _join(headers: list[tuple[Metadata, dict[str, Tensor]]]) -> dict[str, Tensor]:
    first = headers[0][0]
    total = first.get("split.tensors.count", int)
    joined: dict[str, Tensor] = {}
    for index, (metadata, tensors) in enumerate(headers):
        claims = [metadata.get(f"split.{key}", int, -1) for key in ("no", "count", "tensors.count")]
        if claims != [index, len(headers), total] or not joined.keys().isdisjoint(tensors):
            raise ModelError(
                f"{metadata.path} is not part {index + 1} of the {len(headers)} that its name "
                "says, or belongs to another model. Download all parts again."
            )
        joined |= tensors
    if len(joined) != total:
        raise ModelError(
            f"The parts of {first.path} hold {len(joined)} tensors, not {total}, so they "
            "do not belong together. Download all parts again."
        )
    return joined
