"""Turns a request's body into a typed value, or refuses it and names the field."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Annotated, Any, ClassVar, TypeVar, cast

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from saltern.contracts.errors import InvalidRequest
from saltern.frontends.http.wire.json_text import parse_object
from saltern.frontends.wording import quote

# Callers log errors, so no error repeats what these held.
_PRIVATE = (
    "cache_salt",
    "chat_template_kwargs",
    *("data_1", "data_2", "documents", "items", "queries", "query", "text_1", "text_2"),
    "input",
    "input_ids",
    "instructions",
    "messages",
    "messages_to_retain",
    "prompt",
    "system",
)
_KINDS = {str: "a string", list: "a list", int: "a number", float: "a number"}

Item = TypeVar("Item")
Items = Annotated[list[Item], Field(fail_fast=True)]
"""A list that reports only its first bad item, and not a million of them."""

Unsupported = Mapping[str, tuple[object, ...]]
"""Known fields that we cannot honour, each with those of its values that ask for nothing."""


class Body(BaseModel):
    """The base of every body. Unknown fields pass, and a null counts as unset."""

    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False, defer_build=True)

    unsupported: ClassVar[Unsupported] = {}


BodyT = TypeVar("BodyT", bound=Body)


def described(forms: str) -> WrapValidator:
    """Gives a union one error that lists its forms, instead of an error for each."""

    def validate(value: object, handler: ValidatorFunctionWrapHandler) -> object:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"Input should be {forms}") from None

    return WrapValidator(validate)


def parse_body(data: bytearray, kind: type[BodyT]) -> BodyT:
    return checked_body(parse_object(data), kind)


def checked_body(given: Mapping[str, Any], kind: type[BodyT]) -> BodyT:
    fields = {name: value for name, value in given.items() if value is not None}
    for name, neutral in kind.unsupported.items():
        if name in fields and fields[name] not in neutral:
            raise InvalidRequest(f"{name} is not supported by this server", param=name)
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise _first_problem(error) from None


def _first_problem(error: ValidationError) -> InvalidRequest:
    problem = error.errors(include_url=False, include_context=False)[0]
    field, *inner = problem["loc"] or ("the body",)
    path = str(field) + "".join(f"[{quote(step)}]" for step in inner)
    if problem["type"] == "missing":
        return InvalidRequest(f"{path} is required", param=str(field))
    if problem["type"] in ("dict_type", "model_type"):
        rule = "must be an object"
    else:
        rule = problem["msg"].removeprefix("Value error, ").replace("Input should", "must", 1)
    given = problem["input"]
    shown = _KINDS[type(given)] if field in _PRIVATE and type(given) in _KINDS else quote(given)
    return InvalidRequest(f"{path} {rule}, got {shown}", param=str(field))


def documented(
    kind: type[Body], *, optional: bool = False, media_type: str = "application/json", **more: Any
) -> dict[str, Any]:
    """The `openapi_extra` of a route that reads this body. `more` goes beside it."""
    return cast(dict[str, Any], _Documented(kind, optional, media_type, more))  # it is only read


class _Documented(Mapping[str, Any]):
    """Built when it is first read, since the schemas of all bodies would delay every start."""

    def __init__(
        self, kind: type[Body], optional: bool, media_type: str, more: dict[str, Any]
    ) -> None:
        self._kind = kind
        self._optional = optional
        self._media_type = media_type
        self._more = more

    @cached_property
    def _fields(self) -> dict[str, Any]:
        schema = self._kind.model_json_schema()
        content = {self._media_type: {"schema": _inline(schema, schema.pop("$defs", {}))}}
        return {"requestBody": {"required": not self._optional, "content": content}, **self._more}

    def __getitem__(self, name: str) -> Any:
        return self._fields[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __or__(self, other: dict[str, Any]) -> dict[str, Any]:
        return self._fields | other


def _inline(schema: Any, definitions: Mapping[str, Any]) -> Any:
    """A router cannot add to its app's shared components, so each schema stands alone."""
    if isinstance(schema, list):
        return [_inline(item, definitions) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema:
        return _inline(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    return {key: _inline(value, definitions) for key, value in schema.items()}
