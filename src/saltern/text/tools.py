"""Checks a conversation's tools and tool choice."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from saltern.contracts.errors import InvalidRequest
from saltern.contracts.grammar.lark import json_text
from saltern.contracts.limits import MAX_GRAMMAR_BYTES, MAX_TOOL_NAME_CHARACTERS, MAX_TOOLS
from saltern.contracts.unicode import well_formed
from saltern.text.conversation import Conversation
from saltern.text.messages import holds_more_than, map_strings

_NAME = re.compile(rf"[\w.:-]{{1,{MAX_TOOL_NAME_CHARACTERS}}}", re.ASCII)
_FIELDS = {
    "description": (str, "a string"),
    "parameters": (dict, "a JSON schema, as an object"),
    "strict": (bool, "true or false"),
}


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str
    parameters: Mapping[str, Any]
    strict: bool

    def definition(self) -> dict[str, Any]:
        """What the model is shown. Templates count on all three fields."""
        return {"name": self.name, "description": self.description, "parameters": self.parameters}


@dataclass(frozen=True, slots=True, kw_only=True)
class Offer:
    """The tools in one request, and what the model may do with them."""

    shown: Sequence[Tool] = ()
    allowed: Sequence[Tool] = ()  # a choice narrows these only, so the prompt stays cached
    required: bool = False
    parallel: bool = True


def read_offer(conversation: Conversation) -> Offer:
    choice, parallel = conversation.tool_choice, conversation.parallel_tool_calls
    if not isinstance(parallel, bool):
        message = "parallel_tool_calls must be true or false"
        raise InvalidRequest(message, param="parallel_tool_calls")
    tools = _read_tools(conversation.tools)
    match choice:
        case "none":
            return Offer()
        case "auto" | "required":
            mode, allowed = choice, list(tools.values())
        case {"type": "function"}:
            mode, allowed, parallel = "required", [_chosen(choice, tools)], False
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*entries]},
        }:
            names = {_chosen(entry, tools).name for entry in entries}
            allowed = [tool for tool in tools.values() if tool.name in names]
            if not allowed:
                raise _bad_choice("allowed_tools.tools must not be empty")
        case _:
            raise _bad_choice(
                'must be "auto", "none", "required", a function with its name, or allowed_tools '
                'with a mode of "auto" or "required" and a list of tools'
            )
    if mode == "required" and not allowed:
        raise _bad_choice('is "required", but there are no tools')
    shown = list(tools.values())
    return Offer(shown=shown, allowed=allowed, required=mode == "required", parallel=parallel)


def _read_tools(entries: object) -> dict[str, Tool]:
    if entries is None:
        return {}
    if not isinstance(entries, list | tuple):
        raise _bad_tools("tools must be a list")
    if len(entries) > MAX_TOOLS:
        raise _bad_tools(f"tools may hold at most {MAX_TOOLS} functions, got {len(entries)}")
    too_large = f"tools may have at most {MAX_GRAMMAR_BYTES} bytes as JSON, got "
    if holds_more_than(entries, MAX_GRAMMAR_BYTES):
        raise _bad_tools(too_large + "more")
    entries = map_strings(entries, well_formed, param="tools")
    if (size_bytes := len(json_text(entries, param="tools").encode())) > MAX_GRAMMAR_BYTES:
        raise _bad_tools(too_large + str(size_bytes))
    tools: dict[str, Tool] = {}
    for index, entry in enumerate(entries):
        tool = _read_tool(entry, f"tools[{index}]")
        if tools.setdefault(tool.name, tool) is not tool:
            raise _bad_tools(f"tools[{index}] repeats the name {tool.name!r}")
    return tools


def _read_tool(entry: object, where: str) -> Tool:
    if not isinstance(entry, dict) or entry.get("type", "function") != "function":
        raise _bad_tools(f'{where} must be an object of type "function", the only kind supported')
    if not isinstance(entry.get("function"), dict):
        raise _bad_tools(f"{where}.function must be an object")
    function = {key: value for key, value in entry["function"].items() if value is not None}
    name = function.get("name")
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise _bad_tools(
            f"{where}.function.name must be 1 to {MAX_TOOL_NAME_CHARACTERS} ASCII letters, "
            "digits, or any of _ . : -"
        )
    for field, (kind, form) in _FIELDS.items():
        if field in function and not isinstance(function[field], kind):
            raise _bad_tools(f"{where}.function.{field} must be {form}")
    parameters = function.get("parameters", {"type": "object", "properties": {}})
    _check_parameters(parameters, f"{where}.function.parameters")
    return Tool(name, function.get("description", ""), parameters, function.get("strict", False))


def _check_parameters(schema: Mapping[str, Any], where: str) -> None:
    """Only what templates and grammars rely on. The rest is checked if it has to be enforced."""
    if schema.get("type", "object") not in ("object", ["object"]):
        raise _bad_tools(f'{where}.type must be "object", got {schema["type"]!a:.60}')
    if not isinstance(schema.get("properties", {}), dict):
        raise _bad_tools(f"{where}.properties must be an object")
    required = schema.get("required") or []
    if not isinstance(required, list) or not all(isinstance(name, str) for name in required):
        raise _bad_tools(f"{where}.required must be a list of names")


def _chosen(entry: object, tools: Mapping[str, Tool]) -> Tool:
    match entry:
        case {"function": {"name": str(name)}}:
            if name in tools:
                return tools[name]
            raise _bad_choice(f"names the function {name[:80]!a}, which is not in tools")
    raise _bad_choice('must name a function as {"type": "function", "function": {"name": ...}}')


def _bad_tools(message: str) -> InvalidRequest:
    return InvalidRequest(message, param="tools")


def _bad_choice(rule: str) -> InvalidRequest:
    return InvalidRequest(f"tool_choice {rule}", param="tool_choice")
