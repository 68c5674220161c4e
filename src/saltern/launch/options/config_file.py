"""Reads a `--config` file. Keys at its top serve every command, and those in a table serve one."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from saltern.contracts.errors import InvalidOption
from saltern.frontends.callers import toml_lines
from saltern.frontends.callers.toml_lines import BadLine, Place
from saltern.launch.options.commands import COMMANDS
from saltern.launch.options.given import Given

MAX_FILE_BYTES = 256 * 1024
MAX_KEYS = 100

_NAME = re.compile(r"[a-zA-Z][\w.-]{0,47}", re.ASCII)


def read_config(path: Path) -> tuple[list[Given], dict[str, list[Given]]]:
    """The keys at the top, and those of each command's table. An error names file and line."""

    def keys(table: dict[str, object], *place: str) -> list[Given]:
        return [
            Given(key, value, "file", path, line_of((*place, key)), shared=not place)
            for key, value in table.items()
        ]

    try:
        content, line_of = _parse(path, toml_lines.decode(_read(path)))
        top = _table(content, (), line_of)
        tables = {name: _table(top.pop(name, None), (name,), line_of) for name in COMMANDS}
    except BadLine as fault:
        raise InvalidOption(f"{path}, line {fault.line}: {fault}") from None
    return keys(top), {name: keys(table, name) for name, table in tables.items()}


def _read(path: Path) -> bytes:
    if path.suffix.lower() not in (".toml", ".yaml", ".yml"):
        raise InvalidOption(f"The name of the config file {path} must end in .toml, .yaml or .yml")
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InvalidOption(f"Cannot read the config file {path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise InvalidOption(f"The config file {path} is over the limit of {MAX_FILE_BYTES} bytes")
    return data


def _parse(path: Path, text: str) -> tuple[object, Callable[[Place], int]]:
    if path.suffix.lower() == ".toml":
        return toml_lines.parse(text), partial(toml_lines.line_of, text)
    from saltern.launch.options import yaml_lines  # PyYAML is slow to import

    content, lines = yaml_lines.parse(text)
    return content, lambda place: lines.get(place, 1)


def _table(content: object, place: Place, line_of: Callable[[Place], int]) -> dict[str, object]:
    if content is None:
        return {}
    if not isinstance(content, dict):
        raise BadLine(line_of(place), "expected options, each a name and its value")
    if len(content) > MAX_KEYS:
        raise BadLine(line_of(place), f"expected at most {MAX_KEYS} options, got {len(content)}")
    for key in content:
        if not _NAME.fullmatch(key):  # it is not shown: it may hold a key
            raise BadLine(line_of((*place, key)), "expected an option's name, such as max-num-seqs")
    return content
