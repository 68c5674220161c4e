"""Calls an operator's route on another saltern. It follows no redirect, and uses no proxy."""

import http.client
import json
import re
import ssl
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from saltern.contracts.errors import EngineError, EngineLost

_MAX_REPLY_BYTES = 2**22


@dataclass(frozen=True, slots=True)
class Reply:
    body: Any
    headers: http.client.HTTPMessage
    own_host: str  # this machine's address on the way there


def call(
    url: str,
    body: object = None,
    *,
    key: str | None,
    timeout_s: float,
    ca_file: Path | None = None,
) -> Reply:
    """GET, or POST a body. It blocks. Raises EngineLost if nobody answers, else EngineError."""
    parts = urlsplit(url)
    headers = {"Content-Type": "application/json"}
    if key is not None:
        headers["Authorization"] = f"Bearer {key}"
    try:
        connection: http.client.HTTPConnection
        if parts.scheme == "https":
            tls = ssl.create_default_context(cafile=ca_file)
            connection = http.client.HTTPSConnection(parts.netloc, timeout=timeout_s, context=tls)
        else:
            connection = http.client.HTTPConnection(parts.netloc, timeout=timeout_s)
        with closing(connection):
            data = None if body is None else json.dumps(body).encode()
            connection.request("GET" if data is None else "POST", parts.path, data, headers)
            own_host = connection.sock.getsockname()[0]
            with connection.getresponse() as response:
                text = response.read(_MAX_REPLY_BYTES)
    except (OSError, http.client.HTTPException, UnicodeError) as error:
        raise EngineLost(f"{url} does not answer: {_line(error)}") from None
    try:
        found = json.loads(text)
    except (ValueError, RecursionError):
        raise EngineError(f"{url} answered {response.status}, and not in JSON.") from None
    if response.status != http.HTTPStatus.OK:
        reason = found.get("message", "") if isinstance(found, dict) else ""
        raise EngineError(f"{url} answered {response.status}: {_line(reason)}")
    return Reply(found, response.headers, own_host)


def _line(text: object) -> str:
    """Another server's words, fit for a line of the log."""
    return re.sub(r"[^ -~]", "?", str(text)[:500])
