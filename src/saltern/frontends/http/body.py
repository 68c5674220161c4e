"""Reads a request's body into a typed value, or refuses it and names the field.

Handlers call `read_body` themselves. FastAPI would read the body before checking the key, parse
it on the event loop, and answer 422.
"""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, TypeVar

from fastapi import Request
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from saltern.contracts.errors import InvalidRequest
from saltern.contracts.limits import MAX_BODY_BYTES
from saltern.frontends.http.access import has_foreign_origin
from saltern.frontends.http.connection import ClientLeft
from saltern.frontends.http.errors import HttpError, quote
from saltern.frontends.http.json_text import parse_object

_INLINE_BYTES = 16 * 1024  # below this, parsing costs less than handing over to a thread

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


async def read_body(request: Request, kind: type[BodyT]) -> BodyT:
    # `curl -d` labels JSON as a form. So can any web page, without the browser asking us first.
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if media_type != "application/json" and has_foreign_origin(request):
        raise InvalidRequest("Content-Type must be application/json from another origin")
    data = await _read_bytes(request)
    if len(data) < _INLINE_BYTES:
        return _parse(data, kind)
    return await run_in_threadpool(_parse, data, kind)


async def _read_bytes(request: Request) -> bytes:
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and float(declared) > MAX_BODY_BYTES:
        raise _too_large(declared)
    data = bytearray()
    try:
        async for chunk in request.stream():
            data += chunk
            if len(data) > MAX_BODY_BYTES:
                raise _too_large(f"at least {len(data)}")
    except ClientDisconnect:
        raise ClientLeft from None
    return bytes(data)


def _too_large(size: str) -> HttpError:
    limit = f"{MAX_BODY_BYTES} bytes ({MAX_BODY_BYTES >> 20} MiB)"
    return HttpError(413, f"the body may be at most {limit}, got {size}")


def _parse(data: bytes, kind: type[BodyT]) -> BodyT:
    fields = {name: value for name, value in parse_object(data).items() if value is not None}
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
    return InvalidRequest(f"{path} {rule}, got {quote(problem['input'])}", param=str(field))


def documented(kind: type[Body]) -> dict[str, Any]:
    """The `openapi_extra` of a route that reads this body."""
    schema = kind.model_json_schema()
    content = {"application/json": {"schema": _inline(schema, schema.pop("$defs", {}))}}
    return {"requestBody": {"required": True, "content": content}}


def _inline(schema: Any, definitions: Mapping[str, Any]) -> Any:
    """A router cannot add to its app's shared components, so each schema stands alone."""
    if isinstance(schema, list):
        return [_inline(item, definitions) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema:
        return _inline(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    return {key: _inline(value, definitions) for key, value in schema.items()}
