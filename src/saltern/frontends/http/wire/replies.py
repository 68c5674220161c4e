"""Encodes replies with msgspec, which costs a fraction of FastAPI's own encoder."""

from collections.abc import Mapping

import msgspec
from fastapi import Response

DONE = b"data: [DONE]\n\n"
KEEP_ALIVE = b": keep-alive\n\n"  # a comment, which every SSE client skips


def json_response(
    content: object, *, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(msgspec.json.encode(content), status, headers, media_type="application/json")


def event(content: object) -> bytes:
    """One server-sent event."""
    return b"data: %b\n\n" % msgspec.json.encode(content)


def named_event(kind: str, **fields: object) -> bytes:
    """An event that has its kind twice: as its name, and as the `type` of its data."""
    return b"event: %b\n%b" % (kind.encode(), event({"type": kind, **fields}))
