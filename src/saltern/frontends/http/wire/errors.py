"""The shape of an error: OpenAI's with LMDeploy's flat keys beside it, or else Anthropic's."""

import re
from collections.abc import Mapping
from typing import Any

from fastapi import Response
from starlette.types import Scope

from saltern.contracts.errors import InvalidRequest, Overloaded, SalternError, UnknownAdapter
from saltern.frontends.http.wire.replies import json_response

MAX_MESSAGE_CHARACTERS = 1000

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}
_ANTHROPIC_TYPES = {**_TYPES, 413: "request_too_large", 500: "api_error", 503: "overloaded_error"}
# Not anchored, since the routes may be mounted under a prefix.
_ANTHROPIC_PATH = re.compile(r"/v1/messages(/|$)|/anthropic/v1(/|$)")


class HttpError(SalternError):
    """A refusal that only HTTP has, with its status."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.headers = headers


def unavailable(message: str) -> HttpError:
    """Closing the connection sends the caller's next try through its load balancer again."""
    return HttpError(503, message, headers={"Retry-After": "1", "Connection": "close"})


def error_body(error: SalternError) -> dict[str, Any]:
    if isinstance(error, HttpError):
        status, param = error.status, error.param
    elif isinstance(error, InvalidRequest):
        status, param = 404 if isinstance(error, UnknownAdapter) else 400, error.param
    else:
        status, param = 429 if isinstance(error, Overloaded) else 503, None
    fields = {
        "message": _sendable(str(error)),
        "type": _TYPES.get(status, "invalid_request_error"),
        "param": param and _sendable(param),
        "code": status,
    }
    return {"error": fields, "object": "error", **fields}


def anthropic_error_body(error: SalternError) -> dict[str, Any]:
    fields = error_body(error)
    kind = _ANTHROPIC_TYPES.get(fields["code"], "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": fields["message"]}}


def speaks_anthropic(scope: Scope) -> bool:
    """By the path, as some errors precede routing. Both vendors' clients call /v1/models."""
    path = scope["path"]
    if _ANTHROPIC_PATH.search(path):
        return True
    return "/v1/models" in path and b"anthropic-version" in dict(scope["headers"])


def error_response(error: SalternError, scope: Scope) -> Response:
    """In the shape of the route that `scope` asks for."""
    body = error_body(error)
    status = body["code"]
    if speaks_anthropic(scope):
        body = anthropic_error_body(error)
    headers = error.headers if isinstance(error, HttpError) else None
    if isinstance(error, Overloaded):
        headers = {"Retry-After": str(error.retry_after_s)}
    return json_response(body, status=status, headers=headers)


def forget_frames(error: SalternError) -> SalternError:
    """A task's error and its frames form a cycle, which would keep the request's body in memory."""
    error.__traceback__ = error.__context__ = None
    return error


def _sendable(text: str) -> str:
    """Messages may quote the caller, whose text can be huge or hold half a surrogate pair."""
    if len(text) > MAX_MESSAGE_CHARACTERS:
        text = text[:MAX_MESSAGE_CHARACTERS] + "..."
    return text.encode(errors="backslashreplace").decode()
