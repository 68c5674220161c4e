"""The public surface as lines of text, each a promise of its own.

A compatible change only adds lines. Record those with:

    .venv/bin/python -m tests.api.surface

That never removes a line. To break a promise on purpose, delete its line by hand.
"""

import argparse
import dataclasses
import inspect
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import saltern
from saltern.contracts.options import EngineOptions, ModelOptions, ProcessOptions
from saltern.frontends import http
from saltern.launch.cli import build_parser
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
    for option in ProcessOptions.describe() + ModelOptions.describe() + EngineOptions.describe():
        yield f"saltern.LLM option {option.name} = {option.default!r}"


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


class RecordingFormatter(argparse.HelpFormatter):
    """argparse shows its arguments to a formatter, and to no other public hook."""

    def __init__(self, prog: str, actions: list[argparse.Action]) -> None:
        super().__init__(prog)
        self.actions = actions

    def add_argument(self, action: argparse.Action) -> None:
        self.actions.append(action)


def flag_lines(parser: argparse.ArgumentParser | None = None) -> Iterator[str]:
    parser = parser or build_parser()
    actions: list[argparse.Action] = []
    parser.formatter_class = lambda prog, **_: RecordingFormatter(prog, actions)
    parser.format_help()
    for action in actions:
        if isinstance(action.choices, dict):
            for command in action.choices.values():
                yield from flag_lines(command)
            continue
        default = "" if action.default == argparse.SUPPRESS else f" = {action.default!r}"
        shape = f"({'required, ' if action.required else ''}nargs {action.nargs})"
        for name in action.option_strings or [action.metavar]:
            yield f"{parser.prog} {name} {shape}{default}"
            yield from (f"{parser.prog} {name} {choice}" for choice in action.choices or ())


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
