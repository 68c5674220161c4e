"""Reads a batch's input, a line at a time. What is inside a body is for its route to check."""

import codecs
import io
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from saltern.contracts.errors import InvalidRequest, SalternError
from saltern.contracts.limits import MAX_BODY_BYTES
from saltern.frontends.http.wire.json_text import Outline
from saltern.frontends.wording import quote

ROUTES = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/messages",
    "/v1/embeddings",
    "/pooling",
    "/v1/score",
    "/v1/rerank",
    "/v2/rerank",
)
"""All that a file can reach. Each may be named without its /v1."""

_ROUTE_OF = {name: route for route in ROUTES for name in (route, route.removeprefix("/v1"))}
_GZIP = b"\x1f\x8b"
_CHUNK = 1 << 20
_NOT_AN_OBJECT = "not a JSON object"
_ONE_A_LINE = "A batch has one JSON object on each line, with custom_id, method, url and body."

# No decoded text holds half a surrogate pair, so one marks bad bytes and spoils only their line.
codecs.register_error("saltern.mark", lambda error: ("\udcff", error.end))


@dataclass(frozen=True, slots=True, kw_only=True)
class Call:
    number: int  # of its line, as an editor counts
    custom_id: str
    route: str
    body: dict[str, Any]


@dataclass(frozen=True, slots=True, kw_only=True)
class BadLine:
    number: int
    custom_id: str | None = None
    code: str
    message: str
    meant_as_call: bool = False  # it is an object with a url or a body


def read_lines(stream: io.BufferedReader, name: str) -> Iterator[Call | BadLine]:
    """If the whole file has another form, it raises SalternError, at the latest after the end."""
    head = stream.peek(4)[:4]
    if head.startswith(_GZIP):
        raise SalternError(
            f"{name} is compressed. Unpack it with gunzip, or pipe in zcat's output."
        )
    # Only CR and LF end a line here, unlike in str.splitlines.
    text = io.TextIOWrapper(stream, json.detect_encoding(head), errors="saltern.mark")
    first: Call | BadLine | None = None
    opening, closing, calls = "", "", 0
    for number, content in enumerate(_cut_lines(text), 1):
        if content is not None and not content.strip():
            continue
        line = _too_large(number) if content is None else _parse(number, content)
        ends = "" if content is None else content.strip()
        if first is None:
            first, opening = line, ends[:2]
        closing = ends[-1:]
        calls += isinstance(line, Call) or line.meant_as_call
        yield line
    if isinstance(first, BadLine):
        _check_form(name, first, opening, closing, calls)


def _cut_lines(text: io.TextIOWrapper) -> Iterator[str | None]:
    """None stands for a line that is too long to hold."""
    while line := text.readline(MAX_BODY_BYTES + 1):
        if len(line) <= MAX_BODY_BYTES or line.endswith("\n"):
            yield line.removesuffix("\n").removeprefix("\ufeff")  # joined files have several marks
            continue
        while line and not line.endswith("\n"):
            line = text.readline(_CHUNK)
        yield None


def _check_form(name: str, first: BadLine, opening: str, closing: str, calls: int) -> None:
    # Of an array that has an item a line, the last item alone parses, since it has no comma.
    most_calls = 0 if first.message == _NOT_AN_OBJECT else 1
    if opening.startswith("[") and closing == "]" and calls <= most_calls:
        raise SalternError(f"{name} is a JSON array. {_ONE_A_LINE} Convert it with jq -c '.[]'.")
    if calls:
        return
    if opening == "{":
        raise SalternError(f"{name} is indented JSON. {_ONE_A_LINE} Convert it with jq -c.")
    raise SalternError(
        f"No line of {name} is a batch request (line {first.number}: {first.message}). "
        + _ONE_A_LINE
    )


def _too_large(number: int) -> BadLine:
    message = f"a line may be at most {MAX_BODY_BYTES} bytes ({MAX_BODY_BYTES >> 20} MiB) of UTF-8"
    return BadLine(number=number, code="line_too_large", message=message)


def _parse(number: int, content: str) -> Call | BadLine:
    data = content.encode(errors="replace")
    if len(data) > MAX_BODY_BYTES:
        return _too_large(number)
    fields, fault = {}, None
    try:
        fields = _object(content, data)
    except ValueError as error:
        fault = "invalid_json", str(error)
    if (column := _first_unwritable(content)) is not None:
        fault = "invalid_encoding", f"column {column} has bytes that are not text; save it as UTF-8"
    custom_id = fields.get("custom_id")
    if not (isinstance(custom_id, str) and custom_id and _first_unwritable(custom_id) is None):
        custom_id = None
    if fault := fault or _fault_of(fields, custom_id):
        code, message = fault
        meant = "url" in fields or "body" in fields
        return BadLine(
            number=number, custom_id=custom_id, code=code, message=message, meant_as_call=meant
        )
    assert custom_id is not None
    route = _ROUTE_OF[fields["url"]]
    return Call(number=number, custom_id=custom_id, route=route, body=fields["body"])


def _object(content: str, data: bytes) -> dict[str, Any]:
    outline = Outline()
    for start in range(0, len(data), _CHUNK):
        outline.feed(data[start : start + _CHUNK])
    try:
        fields = json.loads(content)
    except json.JSONDecodeError as error:
        reason = error.msg.removesuffix(" at")
        raise InvalidRequest(f"not valid JSON: {reason} at column {error.colno}") from None
    except ValueError:
        raise InvalidRequest("a number has too many digits") from None
    if not isinstance(fields, dict):
        raise InvalidRequest(_NOT_AN_OBJECT)
    return fields


def _first_unwritable(text: str) -> int | None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return error.start + 1
    return None


def _fault_of(fields: dict[str, Any], custom_id: str | None) -> tuple[str, str] | None:
    method, url, body = fields.get("method", "POST"), fields.get("url"), fields.get("body")

    def broken(name: str, rule: str) -> tuple[str, str]:
        given = f"got {quote(fields[name])}" if name in fields else "and is missing"
        return f"invalid_{name}", f"{name} must be {rule}, {given}"

    if custom_id is None:
        return broken("custom_id", "a string that is not empty")
    if not (isinstance(method, str) and method.upper() == "POST"):
        return broken("method", "POST")
    if not (isinstance(url, str) and url in _ROUTE_OF):
        return broken("url", f"one of {', '.join(ROUTES)}")
    if not isinstance(body, dict):
        return "invalid_body", "body must be a JSON object"
    if body.get("stream") is True:
        return "invalid_body", "stream must be false in a batch, whose replies are whole"
    return None
