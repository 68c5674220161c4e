"""Brings the equivalent ways of writing a conversation to the one form that templates read."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from saltern.contracts.errors import InvalidRequest
from saltern.contracts.limits import MAX_JSON_DEPTH
from saltern.contracts.unicode import well_formed

Message = dict[str, Any]
"""Has a known `role` and a string `content`, and no field that is None."""

_ROLES = ("system", "developer", "user", "assistant", "tool")
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


def read_messages(messages: object, *, developer_role: bool) -> list[Message]:
    """Without `developer_role`, which not every template knows, such messages become `system`."""
    if not isinstance(messages, list | tuple):
        raise _invalid("messages must be a list")
    if not messages:
        raise _invalid("messages must not be empty")
    result = [_read_message(entry, f"messages[{index}]") for index, entry in enumerate(messages)]
    for message in result:
        if message["role"] == "developer" and not developer_role:
            message["role"] = "system"
    return [map_strings(message, well_formed, param="messages", depth=1) for message in result]


def map_strings(value: object, change: Callable[[str], str], *, param: str, depth: int = 0) -> Any:
    """Copy JSON data with every string changed, keys too. Other objects never reach a template."""
    if isinstance(value, str):
        return change(str.__str__(value))
    if value is None or type(value) in (bool, int, float):
        return value
    if depth > MAX_JSON_DEPTH:
        raise InvalidRequest(f"{param} nests deeper than {MAX_JSON_DEPTH} levels", param=param)

    def inner(item: object) -> Any:
        return map_strings(item, change, param=param, depth=depth + 1)

    if isinstance(value, Mapping) and all(isinstance(key, str | int) for key in value):
        return {inner(key): inner(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [inner(item) for item in value]
    raise InvalidRequest(f"{param} must hold JSON data, not a {type(value).__name__}", param=param)


def holds_more_than(value: object, limit: int) -> bool:
    """Whether JSON data has over `limit` characters and items. Looks no further than that."""
    pending = [value]
    while pending and limit >= 0:
        item = pending.pop()
        if isinstance(item, str):
            limit -= len(item)
        elif isinstance(item, Mapping | list | tuple):
            limit -= len(item)
            if limit >= 0:
                pending.extend(item)
                pending.extend(item.values() if isinstance(item, Mapping) else ())
    return limit < 0


def _read_message(entry: object, where: str) -> Message:
    if not isinstance(entry, Mapping):
        raise _invalid(f"{where} must be an object with a role and content")
    message = {key: value for key, value in entry.items() if value is not None}
    if message.get("role") not in _ROLES:
        raise _invalid(f"{where}.role must be one of {', '.join(_ROLES)}")
    for field in ("audio", "function_call"):
        if field in message:
            raise _invalid(f"{where}.{field} is not supported")
    if message.get("images"):  # Ollama's
        raise _invalid(f"{where}.images is not supported: an image is a part of the content")
    content = _read_content(message.get("content", ""), f"{where}.content")
    refusal = _read_content(message.pop("refusal", ""), f"{where}.refusal")
    message["content"] = "\n".join(filter(None, [content, refusal]))
    calls = message.pop("tool_calls", [])
    if not isinstance(calls, list | tuple):
        raise _invalid(f"{where}.tool_calls must be a list")
    if calls:  # templates test for the key, so an empty list must not stay
        message["tool_calls"] = [
            _read_call(call, f"{where}.tool_calls[{index}]") for index, call in enumerate(calls)
        ]
    reasoning = next((message[field] for field in _REASONING_FIELDS if field in message), None)
    if reasoning is not None:  # templates read it under either name
        message = {"thinking": reasoning, **message, "reasoning_content": reasoning}
    return message


def _read_content(content: Any, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise _invalid(f"{where} must be a string or a list of parts")
    return "\n".join(_read_part(part, f"{where}[{index}]") for index, part in enumerate(content))


def _read_part(part: object, where: str) -> str:
    match part:
        case str(text) | {"type": "text", "text": str(text)}:
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "text" | "refusal" as kind}:
            raise _invalid(f"{where}.{kind} must be a string")
        case {"type": str(kind)}:
            raise _invalid(f"{where} has type {kind[:40]!a}, which is not supported here")
    raise _invalid(f"{where} must be an object with a type")


def _read_call(call: Any, where: str) -> dict[str, Any]:
    match call:
        case {"function": {"name": str()} as function}:
            arguments = _read_arguments(function.get("arguments"))
            return {**call, "function": {**function, "arguments": arguments}}
    raise _invalid(f"{where} must have a function with a name")


def _read_arguments(arguments: object) -> object:
    """OpenAI's clients send JSON text, and templates expect an object."""
    if not isinstance(arguments, str):
        return {} if arguments is None else arguments
    try:
        return json.loads(arguments or "{}")
    except (ValueError, RecursionError):
        return arguments  # a call that was cut short is still part of the history


def _invalid(message: str) -> InvalidRequest:
    return InvalidRequest(message, param="messages")
