"""Parses YAML so that a fault can be shown by its line, and never by its text.

Every scalar stays text, for its option to read: `no` is a name, and `0123` a key.
Nothing is constructed from a tag.
"""

import re
from collections.abc import Mapping

import yaml

from saltern.frontends.callers.toml_lines import BadLine, Place, syntax_fault

MAX_VALUES = 10_000  # with every alias written out
_MAX_DEPTH = 8
_PLAIN = "tag:yaml.org,2002:"
_TYPES = ("map", "seq", "str", "int", "float", "bool", "null", "timestamp", "merge", "value")


def parse(text: str) -> tuple[object, Mapping[Place, int]]:
    """The content, and the line of each key."""
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        line = text.rstrip().count("\n", 0, mark.index if mark else 0) + 1
        raise syntax_fault("YAML", text, line, _reason(error, line)) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise syntax_fault("YAML", text, line, "it holds a control character") from None
    except (RecursionError, ValueError, OverflowError):
        raise syntax_fault("YAML", text, 1, "a value is too deep or out of range") from None
    reader = _Reader()
    return None if root is None else reader.read(root, ()), reader.lines


def _reason(error: yaml.MarkedYAMLError, line: int) -> str:
    problem = error.problem or ""
    if "'\\t'" in problem:
        return "indent with spaces, not tabs"
    if "cannot start any token" in problem:
        return "text that begins with `, @ or % needs quotes"
    if "another document" in problem:
        return "a config file holds one document"
    # PyYAML quotes what it found, and only its own marks are safe to repeat.
    reason = re.sub(r"""(['"])(?![:,\]}]\1|<[a-z ]+>\1).*""", "", problem.partition(", but")[0])
    if error.context_mark and error.context_mark.line + 1 < line:
        return f"{reason.strip()}, in what begins on line {error.context_mark.line + 1}"
    return reason.strip()


class _Reader:
    def __init__(self) -> None:
        self.lines: dict[Place, int] = {}
        self._values = 0

    def read(self, node: yaml.Node, place: Place) -> object:
        line = node.start_mark.line + 1
        self._values += 1
        if self._values > MAX_VALUES or len(place) > _MAX_DEPTH:
            limits = f"{MAX_VALUES} values and {_MAX_DEPTH} levels"
            raise BadLine(line, f"a config file holds at most {limits}, counting each alias")
        if node.tag.removeprefix(_PLAIN) not in _TYPES:
            raise BadLine(line, "tags are not read; quote a value that begins with !")
        if isinstance(node, yaml.SequenceNode):
            return [self.read(item, (*place, "")) for item in node.value]
        if not isinstance(node, yaml.MappingNode):
            return None if node.tag == f"{_PLAIN}null" else node.value
        table: dict[str, object] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise BadLine(line, "expected a name; quote a value that begins with {")
            if key.tag == f"{_PLAIN}merge":
                raise BadLine(line, "<< is not read; keys at the top apply to every command")
            inner = (*place, key.value)
            if key.value in table:
                raise BadLine(line, f"this name is also on line {self.lines[inner]}")
            self.lines[inner] = line
            table[key.value] = self.read(value, inner)
        return table
