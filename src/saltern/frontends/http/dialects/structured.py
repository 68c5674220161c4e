"""The ways in which OpenAI's, vLLM's and LMDeploy's clients ask for structured output."""

from collections.abc import Mapping
from typing import Annotated, Any

from saltern.contracts.errors import InvalidRequest
from saltern.contracts.grammar.structured import StructuredOutputs
from saltern.frontends.http.wire.body import Body, Items, described
from saltern.frontends.wording import quote

_Schema = Annotated[dict[str, Any] | str | bool, described("a JSON schema, or its text")]


class StructuredFields(Body):
    response_format: dict[str, Any] | None = None
    structured_outputs: dict[str, Any] | None = None
    # vLLM's older names
    guided_json: _Schema | None = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None

    def constraint(self) -> StructuredOutputs | None:
        """What the body asks for, for `SamplingParams.structured_outputs`."""
        asked: dict[str, Mapping[str, Any]] = {
            "response_format": _read_format(self.response_format),
            "guided_json": {"json": self.guided_json},
            "guided_regex": {"regex": self.guided_regex},
            "guided_choice": {"choice": self.guided_choice},
            "guided_grammar": {"grammar": self.guided_grammar},
            "structured_outputs": self.structured_outputs or {},
            "guided_whitespace_pattern": {"whitespace_pattern": self.guided_whitespace_pattern},
        }
        # One field may give the schema and another its options, so they are merged.
        merged: dict[str, Any] = {}
        first = None
        for param, values in asked.items():
            given = {name: value for name, value in values.items() if _is_set(name, value)}
            if given.keys() & merged.keys():
                raise InvalidRequest(f"{param} cannot be combined with {first}", param=param)
            merged |= given
            first = first or (param if given else None)
        return None if first is None else StructuredOutputs.from_dict(merged, param=first)


def _is_set(name: str, value: object) -> bool:
    return value is not None and (value is not False or name == "json")  # false is a schema


def _read_format(value: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return the same in the form of `structured_outputs`."""
    match value:
        case None | {"type": "text"}:
            return {}
        case {"type": "json_object", "schema": dict(schema)}:  # llama.cpp's
            return {"json": schema}
        case {"type": "json_object"}:
            return {"json_object": True}
        case {"type": "json_schema", "json_schema": {"schema": schema}} if schema is not None:
            return {"json": schema}
        case {"type": "regex_schema", "regex_schema": str(pattern)}:
            return {"regex": pattern}
        case {"type": "json_schema"}:
            rule = "json_schema.schema is required"
        case {"type": "regex_schema"}:
            rule = "regex_schema must be a string"
        case _:
            kinds = "text, json_object, json_schema or regex_schema"
            rule = f"type must be {kinds}, got {quote(value.get('type'))}"
    raise InvalidRequest(f"response_format.{rule}", param="response_format")
