"""Writes the line of a request, whatever its protocol."""

import json
import logging
import re
import traceback

logger = logging.getLogger("saltern.requests")

_PLAIN = re.compile(r"[\w./:%@+-]+", re.ASCII)

Fields = dict[str, str | int | float]


def log_line(
    level: int, method: str, path: str, status: int | str, duration_s: float, fields: Fields
) -> None:
    line = " ".join(f"{name}={_spelled(value)}" for name, value in fields.items())
    duration_s = round(duration_s, 3)
    fields |= {"method": method, "path": path, "status": status, "duration_s": duration_s}
    logger.log(
        level, "%s %s %s %.3fs %s", method, path, status, duration_s, line, extra={"fields": fields}
    )


def log_fault(error: Exception, request_id: str) -> None:
    """Where it happened, but not its message, which may quote a prompt."""
    logger.error(
        "%s in request_id=%s\n%s",
        type(error).__name__,
        _spelled(request_id),
        "".join(traceback.format_tb(error.__traceback__)).rstrip(),
        extra={"fields": {"request_id": request_id}},
    )


def _spelled(value: str | int | float) -> str:
    """Quoted if need be, so that a caller's text cannot pose as another field."""
    return value if isinstance(value, str) and _PLAIN.fullmatch(value) else json.dumps(value)
