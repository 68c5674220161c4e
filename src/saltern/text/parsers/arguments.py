"""The schema that a call's arguments are held to."""

import json
import re
from collections.abc import Mapping
from typing import Any

from saltern.text.tools import Tool

_TYPES = ("string", "number", "integer", "boolean", "array", "object", "null")
# With any of these, `properties` may not be the whole list.
_WIDENING = ("additionalProperties", "patternProperties", "minProperties", "$ref")
_COMBINING = ("allOf", "anyOf", "oneOf")
_BEYOND_A_LEXER = re.compile(r"\(\?<?[=!]|\\[1-9bBk]")  # look-around, boundaries, back-references


def enforced_schema(tool: Tool) -> dict[str, Any]:
    """The tool's own, with no arguments but those that it lists, unless it says otherwise."""
    schema = {**tool.parameters, "type": "object"}
    if _lists_all(schema):
        schema["additionalProperties"] = False
    if not tool.strict:  # a keyword that cannot be enforced is then no reason to refuse
        schema = json.loads(json.dumps(schema), object_hook=_enforceable)
        schema.setdefault("x-guidance", {"lenient": True})
    return schema


def _enforceable(node: dict[str, Any]) -> dict[str, Any]:
    """Drop what llguidance refuses even when it is lenient."""
    if isinstance(pattern := node.get("pattern"), str) and _BEYOND_A_LEXER.search(pattern):
        del node["pattern"]
    if node.get("required", ()) is None:
        del node["required"]
    return node


def outline(tool: Tool) -> dict[str, Any]:
    """The arguments' names, types and choices alone. Unlike a whole schema, it always compiles."""
    if not _lists_all(tool.parameters):
        return {"type": "object"}
    return {
        "type": "object",
        "properties": {name: _kind(each) for name, each in tool.parameters["properties"].items()},
        "required": tool.parameters.get("required") or [],
        "additionalProperties": False,
    }


def _lists_all(schema: Mapping[str, Any]) -> bool:
    if "properties" not in schema or any(key in schema for key in _COMBINING):
        return False
    widened = any(schema.get(key, False) is not False for key in _WIDENING)
    return not widened and all(key in schema["properties"] for key in schema.get("required") or ())


def _kind(schema: object) -> dict[str, Any]:
    match schema:
        case {"enum": [_, *_] as values} if all(isinstance(value, str) for value in values):
            return {"enum": values}
        case {"type": str(kind)} if kind in _TYPES:
            return {"type": kind}
    return {}
