"""Puts a refusal in the caller's own terms."""

import re
import reprlib
from collections.abc import Mapping

from saltern.contracts.errors import InvalidRequest


def respelled(error: InvalidRequest, names: Mapping[str, str]) -> InvalidRequest:
    """The same error, about the field as the caller's dialect names it."""
    if error.param is None or error.param not in names:
        return error
    name = names[error.param]
    return InvalidRequest(re.sub(rf"\b{error.param}\b", name, str(error)), param=name)


def quote(value: object) -> str:
    """A caller's value for a message, short however large the value is."""
    if isinstance(value, dict):
        return "an object"  # reprlib would sort all of its keys
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    shortener = reprlib.Repr()
    shortener.maxlevel, shortener.maxlist, shortener.maxstring = 1, 4, 100
    return shortener.repr(value)
