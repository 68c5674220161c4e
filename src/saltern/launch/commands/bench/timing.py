"""Times a workload on any server with a streaming /v1/completions, and checks its work."""

import http.client
import json
import statistics
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from saltern.contracts.errors import InvalidOption, SalternError
from saltern.launch.commands.bench.workloads import Workload

_SILENCE_S = 900  # a slow server may say nothing until it has read every prompt


class BenchError(SalternError):
    """The server was out of reach, refused a request, or did other work than was asked."""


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


@dataclass(frozen=True, slots=True, order=True)
class Timing:
    wall_s: float
    first_token_s: float  # the median over the requests


def first_model(target: Target) -> str | None:
    """The first model that the server lists, if it lists any."""
    with _call(target, "/v1/models", None) as response:
        if response.status == http.HTTPStatus.NOT_FOUND:
            return None
        _check_status(response)
        return next((str(model["id"]) for model in json.load(response)["data"]), None)


def time_workload(target: Target, workload: Workload) -> Timing:
    prompts = workload.draw_prompts()
    with ThreadPoolExecutor(workload.requests) as clients:
        started = time.perf_counter()
        replies = [clients.submit(_complete, target, workload, prompt) for prompt in prompts]
        waits = [reply.result() - started for reply in replies]
        return Timing(time.perf_counter() - started, statistics.median(waits))


def _complete(target: Target, workload: Workload, prompt: list[int]) -> float:
    """Stream one request to its end. Return the clock's reading at its first token."""
    body = {
        "prompt": prompt,
        "n": workload.n,
        "max_tokens": workload.new_tokens,
        "ignore_eos": True,
        "temperature": 1 if workload.n > 1 else 0,  # greedy choices would be copies
        "stream": True,
        "stream_options": {"include_usage": True},
    } | ({} if target.model is None else {"model": target.model})
    first_token_at = None
    # A total for the request has the key None. llama-server gives a usage for each choice instead.
    usages: dict[int | None, dict[str, int]] = {}
    with _call(target, "/v1/completions", body) as response:
        _check_status(response)
        for event in _events(response):
            choices = event.get("choices")
            if choices and first_token_at is None:
                first_token_at = time.perf_counter()
            if event.get("usage"):
                usages[choices[0]["index"] if choices else None] = event["usage"]
        if first_token_at is None or not usages:
            raise BenchError("the stream ended without tokens or without usage")
        _check_usage([usages[None]] if None in usages else list(usages.values()), workload)
    return first_token_at


def _events(lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    for line in lines:
        kind, _, data = line.partition(b":")
        if kind == b"data" and data.strip() != b"[DONE]":
            event = dict(json.loads(data))
            if "error" in event:
                raise BenchError(f"the stream ended in an error: {event['error']}")
            yield event


def _check_usage(usages: list[dict[str, int]], workload: Workload) -> None:
    read = min(usage["prompt_tokens"] for usage in usages)
    written = sum(usage["completion_tokens"] for usage in usages)
    wanted = workload.n * workload.new_tokens
    if (read, written) != (workload.prompt_tokens, wanted):
        raise BenchError(
            f"asked for {workload.prompt_tokens} prompt and {wanted} new tokens, "
            f"but the server's usage shows {read} and {written}"
        )


def _check_status(response: http.client.HTTPResponse) -> None:
    if response.status != http.HTTPStatus.OK:
        detail = " ".join(response.read(400).decode(errors="replace").split())
        raise BenchError(f"the server answered {response.status}: {detail}")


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
            yield connection.getresponse()
    except (OSError, http.client.HTTPException) as error:
        raise BenchError(f"no answer from {target.url}: {error}") from error
    except (ValueError, LookupError, TypeError) as error:
        raise BenchError(f"the reply to {path} is not in OpenAI's format: {error!r}") from error
