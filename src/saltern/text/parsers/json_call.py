"""Reads and constrains the JSON that the formats have in common."""

import json
from collections.abc import Callable

from saltern.contracts.grammar.lark import text_fragment
from saltern.text.parsers.reply import END, Reply

_ARGUMENT_KEYS = ("arguments", "parameters")
_OTHER_KEYS = ("name", "id", "type")


def call_object(name: str, arguments: str, key: str = "arguments") -> str:
    return f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{key}": {arguments}}}'


def call_opening(name: str) -> str:
    """`call_object` up to its arguments, as a fragment of a grammar."""
    return text_fragment(call_object(name, "")[:-1])


async def read_call_object(reply: Reply) -> bool:
    """Read a call with its members in any order. On failure, what was taken is still held.

    The call is announced once its name is known and its arguments have begun.
    """
    calls = reply.calls
    members: dict[str, str] = {}
    more = await reply.accept("{")
    while more:
        key = await _read_string(reply)
        key = "arguments" if key in _ARGUMENT_KEYS else key if key in _OTHER_KEYS else None
        if key is None or key in members or not await reply.accept(":"):
            return False
        if key != "arguments":
            value = await _read_string(reply)
        elif "name" in members and await reply.after_space() == "{":
            value = "" if await read_arguments(reply, members["name"]) else None
        else:
            value = await _read_whole_arguments(reply)
        if value is None or (key == "name" and not reply.may_call(value)):
            return False
        members[key] = value
        more = await reply.accept(",")
    if "name" not in members or not await reply.accept("}"):
        return False
    if reply.calls == calls:
        add_call(reply, members["name"], members.get("arguments", "{}"))
    reply.drop()
    return True


async def read_call_list(reply: Reply) -> bool:
    if not await reply.accept("["):
        return False
    while await read_call_object(reply):
        if await reply.accept("]"):
            reply.drop()
            return True
        if not await reply.accept(","):
            break
    return False


async def read_arguments(reply: Reply, name: str) -> bool:
    """Announce a call if an object comes next, and stream that. Return whether it closed."""
    if not reply.may_call(name) or await reply.after_space() != "{":
        return False
    reply.open_call(name)
    reply.call_open = not await _read_object(reply, reply.add_arguments)
    return not reply.call_open


def add_call(reply: Reply, name: str, arguments: str) -> None:
    reply.open_call(name)
    reply.add_arguments(arguments)
    reply.call_open = False


async def _read_whole_arguments(reply: Reply) -> str | None:
    """Arguments that come before the name, or that are an object's text inside a string."""
    if await reply.after_space() != "{":
        text = await _read_string(reply)
        return text if text is not None and text.lstrip().startswith("{") else None
    pieces: list[str] = []
    return "".join(pieces) if await _read_object(reply, pieces.append) else None


async def _read_object(reply: Reply, write: Callable[[str], None]) -> bool:
    depth = 0
    while len(symbol := await reply.peek()) == 1:  # a marker outside a string ends it
        if symbol == '"':
            if not await _copy_string(reply, write):
                return False
            continue
        write(reply.take())
        depth += (symbol == "{") - (symbol == "}")
        if depth == 0:
            return True
    return False


async def _read_string(reply: Reply) -> str | None:
    pieces: list[str] = []
    if await reply.after_space() != '"' or not await _copy_string(reply, pieces.append):
        return None
    try:
        text: str = json.loads("".join(pieces), strict=False)
        text.encode()  # an escape may spell half a surrogate pair
    except ValueError:
        return None
    return text


async def _copy_string(reply: Reply, write: Callable[[str], None]) -> bool:
    """In a string, text that spells a marker is text."""
    write(reply.take())
    escaped = False
    while (symbol := await reply.peek()) != END and symbol not in reply.expected.special:
        write(reply.take())
        if symbol == '"' and not escaped:
            return True
        escaped = symbol == "\\" and not escaped
    return False
