"""Calls any OpenAI-style server, for the commands that are its client."""

import http.client
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from saltern.contracts.errors import InvalidOption, SalternError

_SILENCE_S = 900  # a slow server may say nothing until it has read every prompt
_MAX_ERROR_BYTES = 2**14

Event = dict[str, Any]


class ServerError(SalternError):
    """The server was out of reach, refused a request, or broke off its answer."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Target:
    url: str  # with or without its /v1
    model: str | None = None
    api_key: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        try:
            parts = urlsplit(self.url)
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid:
            raise InvalidOption(f"URL must look like http://HOST:PORT, got {self.url!r}")


def listed_models(target: Target) -> list[str]:
    """Empty if the server has no such route."""
    with _call(target, "/v1/models", None) as response:
        if response.status == http.HTTPStatus.NOT_FOUND:
            return []
        _check_status(response)
        return [str(model["id"]) for model in json.load(response)["data"]]


@contextmanager
def streaming(target: Target, path: str, body: Mapping[str, object]) -> Iterator[Iterator[Event]]:
    """Leaving hangs up. A field that the caller misses in an event is blamed on the server."""
    fields = {"stream": True, "stream_options": {"include_usage": True}}
    named = {} if target.model is None else {"model": target.model}
    with _call(target, path, {**body, **fields, **named}) as response:
        _check_status(response)
        yield _events(response)


def _events(lines: Iterable[bytes]) -> Iterator[Event]:
    for line in lines:
        kind, _, data = line.partition(b":")
        if kind == b"data" and data.strip() != b"[DONE]":
            event = dict(json.loads(data))
            if event.get("error") is not None:
                raise ServerError(f"the stream ended in an error: {_reason(data)}")
            yield event


def _check_status(response: http.client.HTTPResponse) -> None:
    if response.status != http.HTTPStatus.OK:
        reason = _reason(response.read(_MAX_ERROR_BYTES))
        hint = " (--api-key gives the key)" if response.status == 401 else ""
        raise ServerError(f"the server answered {response.status}: {reason}{hint}")


def _reason(body: bytes) -> str:
    """An error's message, or else the start of its body, as one printable line."""
    text = body.decode(errors="replace")
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        text = str(json.loads(text)["error"]["message"])
    return "".join(filter(str.isprintable, " ".join(text[:400].split())))


@contextmanager
def _call(target: Target, path: str, body: object) -> Iterator[http.client.HTTPResponse]:
    """Connects directly and follows no redirect: a proxy would be timed too, and see the key."""
    url = urlsplit(target.url)
    connect = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
    headers = {"Content-Type": "application/json"}
    if target.api_key is not None:
        headers["Authorization"] = f"Bearer {target.api_key}"
    try:
        with closing(connect(url.netloc, timeout=_SILENCE_S)) as connection:
            connection.request(
                "GET" if body is None else "POST",
                url.path.rstrip("/").removesuffix("/v1") + path,
                None if body is None else json.dumps(body).encode(),
                headers,
            )
            with connection.getresponse() as response:
                yield response
    except (OSError, http.client.HTTPException) as error:
        raise ServerError(f"no answer from {target.url}: {error}") from error
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ServerError(f"the reply to {path} is not in OpenAI's format: {error!r}") from error
