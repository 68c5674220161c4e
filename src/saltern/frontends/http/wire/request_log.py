"""Gives each request an id, and one line in the log. No line holds a body's text or a key."""

import logging
import re
import time
import urllib.parse
import uuid

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from saltern.frontends.http.wire.errors import HttpError, error_response
from saltern.frontends.log_lines import Fields, log_fault, log_line, logger
from saltern.frontends.pacing import PROBES

_FIELDS = "saltern.log_fields"
_CALLERS_ID = re.compile(r"[ -~]{1,128}")
_MAX_PATH_CHARACTERS = 200


def note(scope: Scope, **fields: str | int | float) -> None:
    """Add to the request's line, if this app keeps a log."""
    scope.get(_FIELDS, {}).update(fields)


class RequestLog:
    """Middleware. It also answers a fault of ours, which uvicorn would log with its message."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        started = time.monotonic()
        offered = Headers(scope=scope).get("x-request-id", "")
        request_id = offered if _CALLERS_ID.fullmatch(offered) else uuid.uuid4().hex
        fields: Fields = {"request_id": request_id}
        scope[_FIELDS] = fields
        status, ended = 0, False

        async def send_with_id(message: Message) -> None:
            nonlocal status, ended
            if message["type"] == "http.response.start":
                status = message["status"]
                headers = [*message.get("headers", ()), (b"x-request-id", request_id.encode())]
                message = {**message, "headers": headers}
            else:
                ended = not message.get("more_body")
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception as error:
            log_fault(error, request_id)
            if not status:
                fault = HttpError(500, f"the server failed; its log has request {request_id}")
                await error_response(fault, scope)(scope, receive, send_with_id)
        finally:
            if not ended:
                fields["ending"] = "error"
            _log_request(scope, status, time.monotonic() - started, fields)


def _log_request(scope: Scope, status: int, duration_s: float, fields: Fields) -> None:
    routine = scope["path"] in PROBES or scope["path"].startswith(("/console/", "/console.json"))
    level = logging.DEBUG if scope["method"] == "GET" and routine else logging.INFO
    if not logger.isEnabledFor(level):
        return
    # Never the query string, where some clients put their key.
    path = urllib.parse.quote(scope["path"][:_MAX_PATH_CHARACTERS], errors="replace")
    if client := scope.get("client"):
        fields["client"] = client[0]
    log_line(level, scope["method"], path, status, duration_s, fields)
