"""Parses TOML so that a fault can be shown by its line, and never by its text."""

import json
import re
import tomllib
from collections.abc import Iterator
from typing import Any

Place = tuple[str, ...]
"""The names that lead to a value."""

_TOKEN = re.compile(
    r'''"""(?:\\.|[^\\])*?"{3,5}|"(?:\\.|[^\\"\n])*"'''
    r"""|'''.*?'{3,5}|'[^'\n]*'"""
    r"|#[^\n]*|[\[\]{}\n]",
    re.DOTALL,
)
_INVISIBLE = re.compile(r"[^\S \t]|[\u200b\ufeff]")  # as copying from a web page leaves
_POSITION = re.compile(r"(.*) \(at (?:line (\d+), column \d+|end of document)\)", re.DOTALL)
# These of tomllib's messages quote at most a control character. The others quote names.
_QUOTABLE = ("Escaped", "Expected", "Found", "Illegal", "Invalid", "Unclosed", "Unes", "Unterm")


class BadLine(Exception):
    def __init__(self, line: int, reason: str) -> None:
        super().__init__(reason)
        self.line = line


def decode(data: bytes) -> str:
    encoding = json.detect_encoding(data)  # UTF-8, 16 or 32, with or without a byte-order mark
    try:
        return re.sub(r"\r\n?", "\n", data.decode(encoding))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
    raise BadLine(line, "this is not Unicode text; save the file as UTF-8")


def parse(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        found = _POSITION.fullmatch(str(error))
    line = int(found[2]) if found and found[2] else _first_unreadable(text)
    raise syntax_fault("TOML", text, line, _reason(found[1] if found else ""))


def syntax_fault(language: str, text: str, line: int, reason: str) -> BadLine:
    if odd := _INVISIBLE.search(text.split("\n")[line - 1]):
        reason += f"; the line holds the invisible character U+{ord(odd[0]):04X}"
    return BadLine(line, f"this is not valid {language}: {reason}")


def line_of(text: str, place: Place) -> int:
    """Where the first statement that mentions `place` begins, in a text that parses."""
    table: Place = ()
    for line, statement in _statements(text):
        content = tomllib.loads(statement)
        if statement.lstrip().startswith("["):
            table, content = _header(content), {}
        for name in reversed(table):
            content = {name: content}
        if _holds(content, place):
            return line
    return 1


def _reason(message: str) -> str:
    if message.startswith(("Cannot", "Duplicate")):
        return "a name is given twice"
    if message == "Invalid value":
        return 'expected a number, or text in straight quotes ("...")'
    if message.startswith(_QUOTABLE):
        return message[0].lower() + message[1:]
    return "a value is too long or too deep"


def _first_unreadable(text: str) -> int:
    line = 1
    for line, statement in _statements(text):
        try:
            tomllib.loads(statement)
        except (ValueError, RecursionError):
            return line
    return line


def _statements(text: str) -> Iterator[tuple[int, str]]:
    """Cuts at each line end that is outside all strings and brackets."""
    line, start, depth = 1, 0, 0
    for token in _TOKEN.finditer(text):
        depth += (token[0] in ("[", "{")) - (token[0] in ("]", "}"))
        if token[0] == "\n" and depth <= 0:
            statement = text[start : token.end()]
            yield line, statement
            line, start = line + statement.count("\n"), token.end()
    if start < len(text):
        yield line, text[start:]


def _header(content: object) -> Place:
    names: list[str] = []
    while isinstance(content, dict) and content:
        ((name, content),) = content.items()
        names.append(name)
    return tuple(names)


def _holds(content: object, place: Place) -> bool:
    for name in place:
        if not isinstance(content, dict) or name not in content:
            return False
        content = content[name]
    return True
