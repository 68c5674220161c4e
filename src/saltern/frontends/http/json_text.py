"""Parses JSON from a stranger, in time and memory linear in its size."""

import json
from typing import Any

import numpy as np

from saltern.contracts.errors import InvalidRequest
from saltern.contracts.limits import MAX_JSON_DEPTH

# Three bytes of `[],` become about seventy in memory, built without releasing the GIL.
MAX_JSON_CONTAINERS = 1_000_000

_MAX_INTEGER_DIGITS = 24  # room for any 64-bit value
_NOT_STRUCTURE = bytes(byte for byte in range(256) if byte not in b'"[]{}')
_AS_SQUARE = bytes.maketrans(b"{}", b"[]")


def parse_object(data: bytes) -> dict[str, Any]:
    """NaN, infinities and outsize integers come back as floats, for their field to refuse."""
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidRequest(f"the body is not valid UTF-8, at byte {error.start}") from None
    _check_structure(data)
    try:
        # The standard parser, because the faster ones refuse half a surrogate pair. Hooks
        # written in Python let the event loop take the GIL in the middle of a long list of numbers.
        document = json.loads(text, parse_int=_integer, parse_float=lambda digits: float(digits))
    except json.JSONDecodeError as error:
        raise InvalidRequest(f"the body is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise InvalidRequest("the body must be a JSON object")
    return document


def _integer(digits: str) -> int | float:
    return int(digits) if len(digits) <= _MAX_INTEGER_DIGITS else float(digits)


def _check_structure(data: bytes) -> None:
    if data.count(b"[") + data.count(b"{") <= MAX_JSON_DEPTH:
        return
    # With the escapes gone, every quote opens or closes a string.
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(_AS_SQUARE, _NOT_STRUCTURE), np.uint8)
    quotes = marks == ord('"')
    opens = marks[~(np.logical_xor.accumulate(quotes) | quotes)] == ord("[")
    steps = np.where(opens[: 2 * MAX_JSON_CONTAINERS], 1, -1)
    depth = int(steps.cumsum().max(initial=0))
    if depth > MAX_JSON_DEPTH:
        raise InvalidRequest(f"JSON may nest at most {MAX_JSON_DEPTH} levels deep, got {depth}")
    count = np.count_nonzero(opens)
    if count > MAX_JSON_CONTAINERS:
        raise InvalidRequest(
            f"JSON may hold at most {MAX_JSON_CONTAINERS} arrays and objects, got {count}"
        )
