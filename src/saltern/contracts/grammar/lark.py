"""Spells constraints in llguidance's dialect of Lark.

A fragment is one item of a rule's right-hand side. Only the engine can tell if it compiles.
"""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from saltern.contracts.errors import InvalidRequest
from saltern.contracts.grammar.schemas import hidden_fault
from saltern.contracts.limits import MAX_GBNF_BYTES
from saltern.contracts.unicode import well_formed

BOUNDED_WHITESPACE = r"\x20|\n[\x20\t]{0,24}"
"""What may stand between two JSON tokens. Unbounded, a model can loop on it until `max_tokens`."""

_LARK_START = re.compile(r"^[ \t]*(%llguidance\b|[?!]?start[ \t]*:)", re.MULTILINE)
_GBNF_PART = re.compile(r'"(?:\\.|[^"\\])*"?|\[(?:\\.|[^]\\])*]?|(?:\s|#.*)+\|?')
_ESCAPE = re.compile(r"\\(?:u([0-9A-Fa-f]{4})|U([0-9A-Fa-f]{8})|.)")


def json_fragment(
    schema: Mapping[str, Any] | bool, *, param: str, whitespace: str | None = BOUNDED_WHITESPACE
) -> str:
    """One JSON value that fits `schema`. `whitespace` is a regex, or None for none at all."""
    root: dict[str, Any] = {"allOf": [schema]} if isinstance(schema, bool) else dict(schema)
    options = root.get("x-guidance", {})
    if not isinstance(options, Mapping):
        raise InvalidRequest(f"{param}: x-guidance must be an object", param=param)
    if not {"whitespace_flexible", "whitespace_pattern"} & options.keys():
        spacing = {"whitespace_flexible": False, "whitespace_pattern": whitespace}
        root["x-guidance"] = {**spacing, **options}
    text = json_text(root, param=param)
    if fault := hidden_fault(root):
        raise InvalidRequest(f"{param} cannot be enforced: {fault}", param=param)
    return f"%json {text}"


def text_fragment(text: str) -> str:
    """Exactly this text."""
    return json.dumps(well_formed(text), ensure_ascii=False).replace("\x7f", r"\u007f")


def choice_fragment(texts: Iterable[str]) -> str:
    # As a single lexeme. The parser would take each text for a branch, and allows only 2,000.
    return lark_fragment(f"start: CHOICE\nCHOICE: {' | '.join(map(text_fragment, texts))}")


def regex_fragment(pattern: str, *, param: str = "regex") -> str:
    r"""A text that matches as a whole. `\d` and `\w` are ASCII, as in JSON Schema."""
    from llguidance import regex_to_lark

    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:  # it would drop that without a word
        raise InvalidRequest(f"{param}: the regex ends in a lone backslash", param=param)
    return f"/{regex_to_lark(pattern, 'dw')}/" if pattern else '""'


def lark_fragment(lark: str) -> str:
    """A whole grammar, whose names stay its own."""
    return f"%lark {{\n{lark}\n}}"


def as_lark(grammar: str, *, param: str) -> str:
    """Return a grammar in Lark as it is, and translate one in GBNF."""
    if _LARK_START.search(grammar):
        return grammar
    if (size := len(grammar.encode())) > MAX_GBNF_BYTES:
        message = f"{param}: a GBNF grammar may have at most {MAX_GBNF_BYTES} bytes, got {size}"
        raise InvalidRequest(message, param=param)
    from llguidance.gbnf_to_lark import gbnf_to_lark

    try:
        return gbnf_to_lark(_GBNF_PART.sub(_plain_gbnf, grammar))
    except Exception as error:  # it raises the base class itself
        message = f"{param} is neither Lark with a start rule nor valid GBNF: {error!s:.200}"
        raise InvalidRequest(message, param=param) from None


def json_text(value: object, *, param: str) -> str:
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"{param} is not JSON: {error!s:.200}", param=param) from None
    return well_formed(text)


def _plain_gbnf(part: re.Match[str]) -> str:
    r"""Avoid what the translator gets wrong: a line that begins with `|`, and `\u00e9`."""
    text = part[0]
    if text[0] in '"[':
        return _ESCAPE.sub(_plain_escape, text)
    return " |" if text.endswith("|") and "#" not in text.rpartition("\n")[2] else text


def _plain_escape(escape: re.Match[str]) -> str:
    if (digits := escape[1] or escape[2]) is None:
        return escape[0]
    code = int(digits, 16)
    return rf"\x{code:02x}" if code < 0x80 else chr(code)
