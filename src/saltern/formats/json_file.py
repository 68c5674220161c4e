"""Open a model's files, read the JSON ones, and say what is wrong with a damaged one."""

import json
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from saltern.contracts.errors import ModelError

MAX_JSON_BYTES = 64 * 2**20
_LFS_POINTER = b"version https://git-lfs"


@contextmanager
def open_model_file(path: Path) -> Iterator[tuple[BinaryIO, int]]:
    """Yield the open file and its size, or refuse a file that never finished arriving."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would block
            raise ModelError(f"{path} is not a regular file. Download it again.")
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
            if not start:
                raise ModelError(f"{path} is empty. Download it again.")
            if start == _LFS_POINTER:
                raise ModelError(
                    f"{path} is a Git LFS pointer, not the file itself. "
                    f"Run `git lfs pull` in {path.parent}, or download the file again."
                )
            file.seek(0)
            yield file, os.fstat(file.fileno()).st_size
    except FileNotFoundError:
        raise ModelError(f"{path} is missing. Download the model again.") from None
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {error.strerror}.") from None


def is_inner_path(name: str) -> bool:
    """Judged by name alone: in the hub cache every file is a link that leads out of the folder."""
    path = PurePosixPath(name)
    return name.isprintable() and not (path.is_absolute() or ".." in path.parts or "\\" in name)


def cut_short(path: Path, size_bytes: int, needed_bytes: int) -> ModelError:
    return ModelError(
        f"{path} is cut short: it has {size_bytes:,} bytes and needs at least {needed_bytes:,}. "
        "Download it again."
    )


def damaged(path: Path, cause: str) -> ModelError:
    return ModelError(f"{path} is damaged: {cause}. Download it again.")


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that holds one JSON object, in UTF-8 or UTF-16, with or without a BOM."""
    return parse_object(_read_bounded(path), source=str(path))


def read_json_list(path: Path) -> list[Any]:
    value = _parse(_read_bounded(path), str(path))
    if not isinstance(value, list):
        raise ModelError(f"{path} is not a JSON list. Correct it, or download the file again.")
    return value


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def parse_object(data: bytes, *, source: str) -> dict[str, Any]:
    value = _parse(data, source)
    if not isinstance(value, dict):
        raise ModelError(f"{source} is not a JSON object. Correct it, or download the file again.")
    return value


def _read_bounded(path: Path) -> bytes:
    with open_model_file(path) as (file, size_bytes):
        if size_bytes > MAX_JSON_BYTES:
            raise ModelError(f"{path} has {size_bytes:,} bytes; the limit is {MAX_JSON_BYTES:,}.")
        return file.read()


def _parse(data: bytes, source: str) -> Any:
    try:
        return json.loads(data)  # given bytes, it detects the encoding and skips a BOM
    except (ValueError, RecursionError) as error:
        raise ModelError(
            f"{source} is not valid JSON ({error}). Correct it, or download the file again."
        ) from None
