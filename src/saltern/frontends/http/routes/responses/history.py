"""The input items of a Responses request, as chat messages."""

from collections.abc import Mapping, Sequence
from typing import Any

from saltern.contracts.errors import InvalidRequest
from saltern.frontends.http.dialects.turns import Piece, Turn, open_turn
from saltern.frontends.wording import quote
from saltern.text.vision.parts import names_media, read_part

_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text")
_FORMS = {
    "message": "content, and a role of user, assistant, system or developer",
    "function_call": "a call_id, a name and arguments, as strings",
    "function_call_output": "a call_id and an output",
}


def read_history(instructions: str | None, items: str | Sequence[Mapping[str, Any]]) -> list[Turn]:
    """The reasoning, text and calls of one reply are items of their own, and make one turn."""
    turns = [Turn("system", [instructions])] if instructions else []
    if isinstance(items, str):
        return [*turns, Turn("user", [items])]
    for index, item in enumerate(items):
        kind = item.get("type") or ("message" if "role" in item else "item_reference")
        _add_item(turns, kind, item, f"input[{index}]")
    return turns


def _add_item(turns: list[Turn], kind: object, item: Mapping[str, Any], where: str) -> None:
    match kind, item:
        case "message", {"role": "assistant", "content": content}:
            open_turn(turns, "assistant").pieces += _pieces(content, f"{where}.content")
        case "message", {"role": "user" | "system" | "developer" as role, "content": content}:
            turns.append(Turn(role, _pieces(content, f"{where}.content")))
        case "function_call", {"call_id": str(call_id), "name": str(name), "arguments": str(text)}:
            open_turn(turns, "assistant").add_call(call_id, name, text)
        case "function_call_output", {"call_id": str(call_id), "output": output}:
            turns.append(Turn("tool", _pieces(output, f"{where}.output"), answers=call_id))
        case "reasoning", _:
            name = "content" if item.get("content") else "summary"
            pieces = _pieces(item.get(name) or [], f"{where}.{name}")
            texts = [piece for piece in pieces if isinstance(piece, str)]
            if texts != pieces:
                raise _invalid(f"{where}.{name} may hold only text")
            if texts:
                open_turn(turns, "assistant").reasoning += texts
        case "item_reference", _:
            rule = "but this server stores nothing: send the whole item, with its type or role"
            raise _invalid(f"{where} is an item_reference, {rule}")
        case str(), _ if kind in _FORMS:
            raise _invalid(f"{where} has type {kind}, so it must have {_FORMS[kind]}")
        case _:
            raise _invalid(f"{where} has type {quote(kind)}, which this server does not support")


def _pieces(content: object, where: str) -> list[Piece]:
    if isinstance(content, str):
        return [content]
    if not isinstance(content, list):
        raise _invalid(f"{where} must be a string or a list of parts")
    return [_piece(part, f"{where}[{index}]") for index, part in enumerate(content)]


def _piece(part: object, where: str) -> Piece:
    match part:
        case dict() if names_media(part):
            return read_part(part, where)
        case {"type": kind, "text": str(text)} if kind in _TEXT_PARTS:
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": kind} if kind in (*_TEXT_PARTS, "refusal"):
            raise _invalid(f"{where} must have a string as its text")
        case {"type": kind}:
            raise _invalid(f"{where} has type {quote(kind)}, which this server does not support")
    raise _invalid(f"{where} must be an object with a type")


def _invalid(message: str) -> InvalidRequest:
    return InvalidRequest(message, param="input")
