"""The public surface as lines of text, each a promise of its own.

A compatible change only adds lines. Record those with:

    .venv/bin/python -m tests.api.surface

That never removes a line. To break a promise on purpose, delete its line by hand.
"""

import dataclasses
import inspect
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import saltern
from saltern.contracts.option_kinds import OneOf, Several, SomeOf, Switch
from saltern.contracts.option_sets import Option
from saltern.frontends import http
from saltern.launch.options.commands import COMMANDS
from saltern.launch.options.peers import ALIASES
from tests.tiny import SMOL

FOLDER = Path(__file__).parent
PUBLIC_DUNDERS = ("__init__", "__enter__", "__exit__")
INTERNAL = ("saltern.CompletionOutput.extend", "saltern.SamplingParams.resolve")


def python_lines() -> Iterator[str]:
    for module in (saltern, http):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            yield path
            if inspect.isclass(value):
                yield from class_lines(path, value)
            elif callable(value):
                yield from signature_lines(path, value)
    for name, option in COMMANDS["serve"].options.items():
        yield f"saltern.LLM option {name} = {None if name == 'port' else option.default!r}"


def class_lines(path: str, kind: type) -> Iterator[str]:
    if issubclass(kind, Exception):
        yield from (f"{path} is a {base.__name__}" for base in kind.__mro__[1:-2])
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    yield from (f"{path}.{field.name}" for field in fields if not field.name.startswith("_"))
    parts = kind.__mro__[-2::-1] if kind is saltern.LLM else [kind]  # it is written in parts
    for name, member in {k: v for part in parts for k, v in vars(part).items()}.items():
        if (name.startswith("_") and name not in PUBLIC_DUNDERS) or f"{path}.{name}" in INTERNAL:
            continue
        if isinstance(member, property):
            yield f"{path}.{name}"
        elif inspect.isfunction(member) and member.__module__.startswith("saltern"):
            yield from signature_lines(f"{path}.{name}", member)


def signature_lines(path: str, function: Callable[..., Any]) -> Iterator[str]:
    """Parameters' types are left out: widening one breaks nobody."""
    signature = inspect.signature(function)
    parameters = [each for each in signature.parameters.values() if each.name != "self"]
    required = [
        each.name
        for each in parameters
        if each.default is each.empty and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    ]
    style = "async " if inspect.iscoroutinefunction(function) else ""
    yield f"{path} {style}({', '.join(required)}) -> {spell(signature.return_annotation)}"
    for position, each in enumerate(parameters):
        place = "keyword" if each.kind in (each.KEYWORD_ONLY, each.VAR_KEYWORD) else position
        default = "" if each.default is each.empty else f" = {each.default!r}"
        yield f"{path} [{place}] {each.name}{default}"


def spell(annotation: object) -> str:
    """Without module names, which a user does not depend on."""
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    return re.sub(r"(\w+\.)+(?=\w)", "", text)


def route_lines(llm: saltern.LLM) -> Iterator[str]:
    document = http.create_app(http.ServerContext(model=llm.served)).openapi()
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            route = f"{method.upper()} {path}"
            yield route
            for content in operation.get("requestBody", {}).get("content", {}).values():
                yield from schema_lines(f"{route} body", content["schema"])


def schema_lines(path: str, schema: dict[str, Any]) -> Iterator[str]:
    """A line for each form that a value may take, so that accepting another is an addition."""
    if schema.get("default") is not None:
        yield f"{path} = {json.dumps(schema['default'])}"
    if "type" in schema:
        rules = ("minimum", "maximum", "exclusiveMinimum", "minItems", "maxItems", "required")
        limits = "".join(f" {rule}={json.dumps(schema[rule])}" for rule in rules if rule in schema)
        yield f"{path}: {schema['type']}{limits}"
    yield from (f"{path}: {json.dumps(value)}" for value in schema.get("enum", ()))
    for form in schema.get("anyOf", ()):
        yield from schema_lines(path, form)
    for name, inner in schema.get("properties", {}).items():
        yield f"{path}.{name}"
        yield from schema_lines(f"{path}.{name}", inner)
    if "items" in schema:
        yield from schema_lines(f"{path}[]", schema["items"])


def flag_lines() -> Iterator[str]:
    yield from (f"saltern {flag} (nargs 0)" for flag in ("--help", "-h", "--version"))
    for command in COMMANDS.values():
        start = f"saltern {command.name}"
        yield from (f"{start} {flag} (nargs 0)" for flag in ("--help", "-h", "--help-all"))
        for name in command.arguments:
            shape = "required, nargs None" if name in command.required else "nargs ?"
            yield f"{start} {name.upper()} ({shape}) = {command.options[name].default!r}"
        for option in command.options.values():
            yield from (f"{start} {line}" for line in option_lines(option))
    yield from (f"saltern alias {name} = {ours}" for name, ours in ALIASES.items())


def option_lines(option: Option) -> Iterator[str]:
    kind = option.kind
    count = 0 if isinstance(kind, Switch) else "+" if isinstance(kind, Several) else None
    yield f"{option.flag} (nargs {count}) = {option.default!r}"
    if isinstance(kind, Switch):
        yield f"--no-{option.flag[2:]} (nargs 0) = {option.default!r}"
    if isinstance(kind, OneOf | SomeOf):
        yield from (f"{option.flag} {choice}" for choice in kind.values)


def current(llm: saltern.LLM) -> dict[str, set[str]]:
    return {
        "python": set(python_lines()),
        "routes": set(route_lines(llm)),
        "flags": set(flag_lines()),
    }


def recorded(part: str) -> set[str]:
    return set((FOLDER / f"{part}.txt").read_text().splitlines())


if __name__ == "__main__":
    with saltern.LLM(SMOL) as llm:
        for part, lines in current(llm).items():
            text = "".join(f"{line}\n" for line in sorted(lines | recorded(part)))
            (FOLDER / f"{part}.txt").write_text(text)
