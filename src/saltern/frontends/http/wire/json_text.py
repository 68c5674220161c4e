"""Parses JSON from a stranger, in time and memory linear in its size."""

import json
from itertools import accumulate
from typing import Any

from saltern.contracts.errors import InvalidRequest
from saltern.contracts.limits import MAX_JSON_DEPTH

# Three bytes of `[],` become about seventy in memory. All but numbers are built, checked and freed
# without releasing the GIL, so these bound how long one body can delay everyone else.
MAX_JSON_OBJECTS = 500_000  # strings, arrays and objects
MAX_JSON_VALUES = 4_000_000

_MAX_INTEGER_DIGITS = 24  # room for any 64-bit value
_NOT_STRUCTURE = bytes(byte for byte in range(256) if byte not in b'"[]{},')
_OPEN, _CLOSE = b"\x01", b"\xff"  # as signed bytes, the change in depth
_AS_STEPS = bytes.maketrans(b"[{]}", 2 * _OPEN + 2 * _CLOSE)


class Outline:
    """Follows the structure of a text as it arrives, and refuses it once it passes a limit."""

    def __init__(self) -> None:
        self.values = 1  # never an overcount
        self._containers = 0
        self._quotes = 0
        self._depth = 0
        self._open_escape = b""

    def feed(self, chunk: bytes) -> None:
        chunk = self._open_escape + chunk
        if b"\\" in chunk:  # with the escapes gone, every quote opens or closes a string
            chunk = chunk.replace(b"\\\\", b"").replace(b'\\"', b"")
            self._open_escape = b"\\" if chunk.endswith(b"\\") else b""
        pieces = chunk.translate(_AS_STEPS, _NOT_STRUCTURE).split(b'"')
        marks = b"".join(pieces[self._quotes % 2 :: 2])
        steps = marks.replace(b",", b"")
        deepest = max(accumulate(memoryview(steps).cast("b"), initial=self._depth))
        opened = steps.count(_OPEN)
        self._quotes += len(pieces) - 1
        self._containers += opened
        self._depth += 2 * opened - len(steps)
        self.values += len(marks) - len(steps)

        if deepest > MAX_JSON_DEPTH:
            rule = f"nest at most {MAX_JSON_DEPTH} levels deep, got {deepest}"
        elif (objects := self._containers + self._quotes // 2) > MAX_JSON_OBJECTS:
            rule = f"hold at most {MAX_JSON_OBJECTS} strings, arrays and objects, got {objects}"
        elif self.values > MAX_JSON_VALUES:
            rule = f"hold at most {MAX_JSON_VALUES} values, got {self.values}"
        else:
            return
        raise InvalidRequest(f"JSON may {rule} or more")


def parse_object(data: bytearray) -> dict[str, Any]:
    """Parse a text that `Outline` has passed.

    NaN, infinities and outsize integers come back as floats, for their field to refuse.
    """
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidRequest(f"the body is not valid UTF-8, at byte {error.start}") from None
    try:
        document = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise InvalidRequest(f"the body is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise InvalidRequest("the body must be a JSON object")
    return document


def _integer(digits: str) -> int | float:
    return int(digits) if len(digits) <= _MAX_INTEGER_DIGITS else float(digits)


# The standard parser, because the faster ones refuse half a surrogate pair. Hooks written in
# Python let the event loop take the GIL in the middle of a long list of numbers.
_DECODER = json.JSONDecoder(parse_int=_integer, parse_float=lambda digits: float(digits))
