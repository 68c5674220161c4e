"""Splits a multipart/form-data body into its fields and its one file."""

import logging
from typing import Any

from saltern.contracts.errors import InvalidRequest
from saltern.frontends.wording import quote

FORM = "multipart/form-data"
MAX_PARTS = 256
MAX_FIELD_BYTES = 64 * 1024

_SILENT = logging.Logger(__name__, logging.CRITICAL)  # the parser warns of every caller's mistake


def boundary_of(content_type: str) -> bytes:
    try:
        from python_multipart.multipart import parse_options_header
    except ModuleNotFoundError:
        message = (
            'Uploads need python-multipart. In a clone of saltern, run: pip install ".[media]"'
        )
        raise InvalidRequest(message, param="file") from None
    kind, options = parse_options_header(content_type)
    if kind != FORM.encode() or not options.get(b"boundary"):
        got = quote(content_type)
        raise InvalidRequest(f"Content-Type must be {FORM} with a boundary, got {got}")
    return options[b"boundary"]


def parse_form(data: bytearray, boundary: bytes, *, lists: frozenset[str]) -> dict[str, Any]:
    """`file` is bytes, the names in `lists` give lists of text, and the rest text.

    Of a name such as `include[]` only the stem counts. An empty field is left out.
    """
    fields: dict[str, Any] = {}
    for full_name, content in _parts(data, boundary):
        name, _, key = full_name.partition("[")
        if name in fields and name not in lists and not key:
            raise InvalidRequest(f"{quote(name)} is given twice", param=name)
        if name == "file":
            fields[name] = content
        elif len(content) > MAX_FIELD_BYTES:
            rule = f"at most {MAX_FIELD_BYTES} bytes, got {len(content)}"
            raise InvalidRequest(f"{quote(name)} may have {rule}", param=name)
        elif content:
            try:
                text = content.decode()
            except UnicodeDecodeError:
                raise InvalidRequest(f"{quote(name)} must be UTF-8", param=name) from None
            if name in lists:
                fields.setdefault(name, []).append(text)
            else:
                fields[name] = {key.rstrip("]"): text} if key else text
    return fields


def _parts(data: bytearray, boundary: bytes) -> list[tuple[str, bytes]]:
    from python_multipart import MultipartParser
    from python_multipart.exceptions import FormParserError
    from python_multipart.multipart import parse_options_header

    parts: list[tuple[str, bytes]] = []
    header, value, content = bytearray(), bytearray(), list[memoryview]()
    name, ended = b"", False

    def end_header() -> None:
        nonlocal name
        if header.lower() == b"content-disposition":
            name = parse_options_header(bytes(value))[1].get(b"name", b"")
        header.clear()
        value.clear()

    def end_part() -> None:
        nonlocal name
        if len(parts) == MAX_PARTS:
            raise InvalidRequest(f"the form may have at most {MAX_PARTS} parts")
        if not name:
            raise InvalidRequest(f"part {len(parts) + 1} of the form has no name")
        parts.append((name.decode(errors="replace"), b"".join(content)))
        name = b""
        content.clear()

    def end() -> None:
        nonlocal ended
        ended = True

    try:
        parser = MultipartParser(
            boundary,
            {
                "on_header_field": lambda chunk, start, stop: header.extend(chunk[start:stop]),
                "on_header_value": lambda chunk, start, stop: value.extend(chunk[start:stop]),
                "on_header_end": end_header,
                "on_part_data": lambda chunk, i, j: content.append(memoryview(chunk)[i:j]),
                "on_part_end": end_part,
                "on_end": end,
            },
        )
        parser.logger = _SILENT
        parser.write(data)  # type: ignore[arg-type]
    except FormParserError as error:
        raise InvalidRequest(f"the body is not valid {FORM}: {error}") from None
    if not ended:
        raise InvalidRequest(f"the body is not valid {FORM}: its closing boundary is missing")
    return parts
