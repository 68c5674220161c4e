"""The little that is done to a JSON schema before llguidance has it."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

_Schema = dict[str, Any]

# The keywords under which schemas stand: by name, and alone or in a list.
_NAMED = ("properties", "patternProperties", "$defs", "definitions")
_INNER = ("items", "prefixItems", "additionalProperties", "anyOf", "allOf", "oneOf")


def closed(schema: object) -> Any:
    """A copy in which an object that lists properties has no others, unless it says so."""
    root = json.loads(json.dumps(schema))
    for node in _nodes(root):
        if "properties" in node or "patternProperties" in node:
            node.setdefault("additionalProperties", False)
    return root


def hidden_fault(root: _Schema) -> str | None:
    """Find what llguidance would accept, and then not hold an answer to."""
    nodes = list(_nodes(root))
    for number in _integers([[node.get("const"), node.get("enum")] for node in nodes]):
        if abs(number) > 2**53:  # it would be rounded to a double
            return "an integer in const or enum must be from -2**53 to 2**53"
    if _endless(root, nodes):
        return "the schema requires itself without end, so no value fits it"
    return None


def _nodes(root: object) -> Iterator[_Schema]:
    pending = [root]
    while pending:
        node = pending.pop()
        if isinstance(node, list):
            pending.extend(node)
        elif isinstance(node, dict):
            yield node
            pending.extend(node[key] for key in _INNER if key in node)
            for named in map(node.get, _NAMED):
                pending.extend(named.values() if isinstance(named, dict) else ())


def _integers(pending: list[Any]) -> Iterator[int]:
    while pending:
        value = pending.pop()
        if isinstance(value, int):
            yield value
        elif isinstance(value, list | dict):
            pending.extend(value.values() if isinstance(value, dict) else value)


def _endless(root: _Schema, nodes: list[_Schema]) -> bool:
    """A node can end once, in each of its needs, some schema can. In doubt, it can."""
    by_id = {id(node): node for node in nodes}
    unmet: Counter[int] = Counter()
    waiting: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
    for key, node in by_id.items():
        for number, need in enumerate(_needs(node, root)):
            if need and all(id(each) in by_id for each in need):
                unmet[key] += 1
                for each in need:
                    waiting[id(each)].append((key, number))
    ending, met = [key for key in by_id if not unmet[key]], set()
    while ending:
        for key, number in waiting[ending.pop()]:
            if (key, number) not in met:
                met.add((key, number))
                unmet[key] -= 1
                if not unmet[key]:
                    ending.append(key)
    return unmet[id(root)] > 0


def _needs(node: _Schema, root: _Schema) -> Iterator[list[object]]:
    yield [_target(node.get("$ref"), root)]
    yield from ([each] for each in _listed(node, "allOf"))
    yield from (_listed(node, key) for key in ("anyOf", "oneOf"))
    match node:
        case {"type": "object", "properties": dict(properties), "required": list(names)}:
            yield from ([properties.get(name)] for name in names if isinstance(name, str))
        case {"type": "array", "minItems": int(least)} if least > 0 and "prefixItems" not in node:
            yield [node.get("items")]


def _listed(node: _Schema, key: str) -> list[object]:
    value = node.get(key)
    return value if isinstance(value, list) else []


def _target(reference: object, root: _Schema) -> object:
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    node: object = root
    for step in unquote(reference).split("/")[1:]:
        name = step.replace("~1", "/").replace("~0", "~")
        node = node.get(name) if isinstance(node, dict) else None
    return node
