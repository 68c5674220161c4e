"""Anthropic's content blocks, as chat messages."""

import json
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from saltern.contracts.errors import InvalidRequest
from saltern.frontends.http.dialects.turns import Piece, Turn, open_turn
from saltern.text.vision.parts import MediaPart

# Claude Code's first system block. It differs between requests, so it would defeat the cache.
_BILLING = "x-anthropic-billing-header"
_FORMS = {
    "document": "a source of type text or content, since this server reads no PDF",
    "image": "a source of type base64 with data, or of type url with a url",
    "search_result": "a source, a title and content",
    "text": "a string as its text",
    "thinking": "a string as its thinking, and be in an assistant message",
    "tool_reference": "a tool_name",
    "tool_result": "a tool_use_id, and be in a user message",
    "tool_use": "an id, a name and an object as its input, and be in an assistant message",
}


def read_history(system: object, messages: Sequence[Mapping[str, Any]]) -> list[Turn]:
    """Messages in a row that have one role make one turn."""
    turns: list[Turn] = []
    _add_instructions(turns, system, "system")
    for index, message in enumerate(messages):
        role, content, where = message.get("role"), message.get("content"), f"messages[{index}]"
        if role == "system":
            _add_instructions(turns, content, f"{where}.content")
        elif role in ("user", "assistant"):
            for number, block in enumerate(_blocks(content, f"{where}.content") or [""]):
                _add_block(turns, role, block, f"{where}.content[{number}]")
        else:
            raise _invalid(f"{where}.role", "must be user, assistant or system")
    for turn in turns:
        if turn.role == "system":
            turn.pieces = _lines(turn.pieces)
    return turns


def _add_instructions(turns: list[Turn], content: object, where: str) -> None:
    for piece in _pieces(content, where):
        if isinstance(piece, str) and piece.startswith(_BILLING):
            piece = piece.partition("\n")[2].lstrip("\n")  # a proxy may have joined the blocks
        if piece:
            open_turn(turns, "system").pieces.append(piece)


def _add_block(turns: list[Turn], role: str, block: object, where: str) -> None:
    match role, block:
        case "assistant", {"type": "thinking", "thinking": str(text)}:
            open_turn(turns, role).reasoning.append(text)
        case _, {"type": "redacted_thinking"}:
            open_turn(turns, role)  # only Anthropic can read it
        case "assistant", {
            "type": "tool_use",
            "id": str(call_id),
            "name": str(name),
            "input": dict(given),
        }:
            open_turn(turns, role).add_call(call_id, name, given)
        case "user", {"type": "tool_result", "tool_use_id": str(call_id), **result}:
            pieces = _lines(_pieces(result.get("content"), f"{where}.content")) or [""]
            if result.get("is_error") is True or result.get("status") == "failed":
                first = pieces.pop(0) if isinstance(pieces[0], str) else ""
                pieces.insert(0, f"Error: {first}")  # templates have no other way to say so
            turns.append(Turn("tool", pieces, answers=call_id))
        case _:
            open_turn(turns, role).pieces.extend(_read_block(block, where))


def _blocks(content: object, where: str) -> list[object]:
    if isinstance(content, str):
        return [content]
    if not isinstance(content, list):
        raise _invalid(where, "must be a string or a list of blocks")
    return content


def _pieces(content: object, where: str) -> list[Piece]:
    blocks = enumerate([] if content is None else _blocks(content, where))
    return [piece for number, block in blocks for piece in _read_block(block, f"{where}[{number}]")]


def _lines(pieces: list[Piece]) -> list[Piece]:
    """Each run of texts as one, a line apart."""
    runs = groupby(pieces, key=lambda piece: isinstance(piece, str))
    return [each for text, run in runs for each in (["\n".join(map(str, run))] if text else run)]


def _read_block(block: object, where: str) -> list[Piece]:
    match block:
        case str(text) | {"type": "text", "text": str(text)}:
            return [text]
        case {"type": "tool_reference", "tool_name": str(name)}:
            return [name]
        case {"type": "document" | "search_result", "citations": {"enabled": True}}:
            raise _invalid(where, "asks for citations, which are not supported by this server")
        case {
            "type": "document",
            "source": {"type": "text", "data": content} | {"type": "content", "content": content},
            **rest,
        }:
            return _under_headings([rest.get("title"), rest.get("context")], content, where)
        case {"type": "search_result", "title": title, "source": source, "content": content}:
            return _under_headings([title, source], content, where)
        case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
            return [MediaPart(modality="image", source=f"data:;base64,{data}", where=where)]
        case {"type": "image", "source": {"type": "url", "url": str(url)}}:
            return [MediaPart(modality="image", source=url, where=where)]
        case {"type": str(kind)} if kind in _FORMS:
            raise _invalid(where, f"has type {kind}, so it must have {_FORMS[kind]}")
        case {"type": str()}:  # what a hosted tool left in a history that began elsewhere
            return [json.dumps(block, ensure_ascii=False)]
    raise _invalid(where, "must be an object with a type")


def _under_headings(headings: list[object], content: object, where: str) -> list[Piece]:
    pieces = _pieces(list(filter(None, headings)), where) + _pieces(content, where)
    return _lines(pieces) or [""]


def _invalid(where: str, rule: str) -> InvalidRequest:
    return InvalidRequest(f"{where} {rule}", param=where.partition("[")[0])
