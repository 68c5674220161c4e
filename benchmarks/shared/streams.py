"""Streams a request from a server, and notes when each piece of the answer arrives."""

import json
import time
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from benchmarks.shared.process import Server
from saltern.launch.commands.bench.timing import BenchError
from saltern.launch.commands.bench.workloads import Workload


@dataclass(frozen=True, slots=True, kw_only=True)
class Reply:
    text: str
    usage: Mapping[str, Any]
    first_token_s: float
    wall_s: float

    @property
    def decode_rate(self) -> float:
        """Tokens per second, after the first."""
        return (int(self.usage["completion_tokens"]) - 1) / (self.wall_s - self.first_token_s)


def random_request(prompt_tokens: int, new_tokens: int) -> dict[str, Any]:
    (prompt,) = Workload(prompt_tokens=prompt_tokens, new_tokens=new_tokens).draw_prompts()
    return {"prompt": prompt, "max_tokens": new_tokens, "ignore_eos": True, "temperature": 0}


def route_of(body: Mapping[str, Any]) -> str:
    return "/v1/chat/completions" if "messages" in body else "/v1/completions"


def payloads(lines: Iterable[bytes]) -> Iterator[bytes]:
    """Each server-sent event's JSON, as it was sent. A stream that lacks its end is an error."""
    done = False
    for line in lines:
        if line.startswith(b"data: {"):
            yield line.removeprefix(b"data: ")
        done |= line.startswith(b"data: [DONE]")
    if not done:
        raise BenchError("the stream was cut short")


def events(server: Server, body: Mapping[str, Any]) -> Generator[dict[str, Any], None, None]:
    """Closing the generator aborts the request."""
    streamed = {**body, "stream": True, "stream_options": {"include_usage": True}}
    try:
        with server.open(route_of(body), streamed) as response:
            for event in map(json.loads, payloads(response)):
                if "error" in event:
                    raise BenchError(f"the stream ended in an error: {event['error']}")
                yield event
    except OSError as error:
        raise BenchError(f"{route_of(body)} failed: {error}") from error


def complete(server: Server, body: Mapping[str, Any]) -> Reply:
    pieces, arrivals_s, usage = [], [], None
    started = time.perf_counter()
    for event in events(server, body):
        usage = event.get("usage") or usage
        for choice in event["choices"]:
            # A chat opens with an empty delta, before the prompt has been read.
            piece = choice["text"] if "text" in choice else choice["delta"].get("content") or None
            if piece is not None:
                pieces.append(piece)
                arrivals_s.append(time.perf_counter() - started)
    wall_s = time.perf_counter() - started
    if not pieces or usage is None:
        raise BenchError("the stream ended without tokens or without usage")
    if body.get("ignore_eos") and usage["completion_tokens"] != body["max_tokens"]:
        raise BenchError(f"asked for {body['max_tokens']} new tokens, but the usage is {usage}")
    if "prompt" in body and usage["prompt_tokens"] != len(body["prompt"]):
        raise BenchError(f"sent {len(body['prompt'])} prompt tokens, but the usage is {usage}")
    return Reply(text="".join(pieces), usage=usage, first_token_s=arrivals_s[0], wall_s=wall_s)
