"""Kill the engine at random moments under mixed streams, and compare them with a calm run."""

import itertools
import os
import random
import signal
import statistics
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from http.client import HTTPException
from typing import Any

import msgspec

from benchmarks.shared.arguments import DEFAULT, count, exit_with, model_parser
from benchmarks.shared.process import Server, running, serve_on_cpu, wait_for
from benchmarks.shared.streams import payloads, route_of
from saltern.contracts.errors import SalternError
from saltern.launch.commands.bench.timing import BenchError

_wait_for = partial(wait_for, patience_s=300, poll_s=0.01)
_TOPICS = ("salt", "the tides", "a lighthouse", "潮汐", "flamingos 🦩", "an old map", "rust")
_OPENING = "You write for a magazine about the sea, in plain words and with care for the facts. "
# The last four never match, but hold back each token that ends as they begin.
_STOPS = (". The", "\n\n", "ing a", "e#", "s#", "t#", ",#")
_SETTINGS: Sequence[Mapping[str, Any]] = (
    {"n": 3},
    {"top_p": 0.9, "top_k": 40},
    {"min_p": 0.05},
    {"presence_penalty": 0.6, "frequency_penalty": 0.4},
    {"repetition_penalty": 1.2},
    {"logit_bias": {"30": 3, "198": -5}},
    {"stop": _STOPS},
    {"stop": _STOPS, "include_stop_str_in_output": True},
    {"min_tokens": 8},
    {"prompt_logprobs": 1},
    {"cache_salt": "faults"},
    {"priority": -1},
)


class _Usage(msgspec.Struct):
    """Without the counts of cached and drafted tokens, which depend on what else has run."""

    prompt_tokens: int
    completion_tokens: int


class _Chunk(msgspec.Struct):
    """All of a chunk but the reply's id and time. `Raw` keeps the bytes as they were sent."""

    choices: tuple[msgspec.Raw, ...] = ()
    prompt_logprobs: msgspec.Raw = msgspec.Raw()
    system_fingerprint: str = ""
    usage: _Usage | None = None
    error: Any = None


class _Choice(msgspec.Struct):
    index: int


@dataclass(slots=True)
class Answer:
    """The order of one choice's chunks is fixed. How the choices interleave is not."""

    choices: dict[int, list[bytes]] = field(default_factory=dict)
    fingerprints: set[str] = field(default_factory=set)
    usage: _Usage | None = None

    def add(self, chunk: _Chunk) -> None:
        if chunk.error is not None:
            raise BenchError(str(chunk.error))
        self.fingerprints.add(chunk.system_fingerprint)
        self.usage = chunk.usage or self.usage
        for choice in chunk.choices:
            index = msgspec.json.decode(choice, type=_Choice).index
            self.choices.setdefault(index, []).append(bytes(choice) + bytes(chunk.prompt_logprobs))


@dataclass(frozen=True, slots=True)
class Kill:
    open_streams: int
    ready_s: float  # until /health is 200 with a new engine


@dataclass(frozen=True, slots=True, kw_only=True)
class Report:
    streams: int
    tokens: int
    wrong: list[str]
    kills: list[Kill]
    calm_s: float
    disturbed_s: float

    def __str__(self) -> str:
        ready_s = [kill.ready_s for kill in self.kills]
        return "\n".join(
            [
                *self.wrong,
                f"{self.streams - len(self.wrong)} of {self.streams} streams equal the "
                f"undisturbed run byte for byte ({self.tokens:,} tokens)",
                f"{len(self.kills)} kills, each with at least "
                f"{min(kill.open_streams for kill in self.kills)} streams open",
                f"From kill to ready: median {statistics.median(ready_s):.2f} s, "
                f"longest {max(ready_s):.2f} s",
                f"Wall time: {self.calm_s:.1f} s undisturbed, {self.disturbed_s:.1f} s with kills",
            ]
        )


def draw_request(chance: random.Random) -> dict[str, Any]:
    def text() -> str:
        topics = chance.sample(_TOPICS, chance.randint(1, 3))
        return _OPENING * chance.randint(0, 2) + f"Tell a story about {' and '.join(topics)}."

    body: dict[str, Any] = {
        "stream": True,
        "stream_options": {"include_usage": True},
        "return_token_ids": True,
        "max_tokens": chance.randint(8, 64),
        "temperature": chance.choice([0, 0.7, 1.2]),
        "seed": chance.getrandbits(32),
    }
    for settings in chance.sample(_SETTINGS, chance.randint(0, 4)):
        body |= settings
    scored = chance.random() < 0.5
    if chance.random() < 0.5:
        logprobs = {"logprobs": True, "top_logprobs": 3} if scored else {}
        return body | logprobs | {"messages": [{"role": "user", "content": text()}]}
    prompt = chance.choice([text(), text(), [text(), text()]])
    return body | {"prompt": prompt, "echo": chance.random() < 0.2, "logprobs": 2 * scored or None}


class _Traffic:
    """Clients that each take the next request when their last has ended."""

    def __init__(self, server: Server, requests: Sequence[Mapping[str, Any]], clients: int) -> None:
        self.answers: list[tuple[int, Answer]] = []  # each after the number of its request
        self.chunks = 0
        self.open_streams = 0
        self._server = server
        self._requests = requests
        self._clients = clients
        self._turns = itertools.count()
        self._repeating = False
        self._failure = ""
        self._lock = threading.Lock()

    def run(self, meanwhile: Callable[[], None] | None = None) -> float:
        """Send every request, and start over if `meanwhile` is still busy. Return the wall time."""
        started_s, self._repeating = time.perf_counter(), meanwhile is not None
        with ThreadPoolExecutor(self._clients) as threads:
            clients = [threads.submit(self._client) for _ in range(self._clients)]
            try:
                if meanwhile is not None:
                    meanwhile()
            finally:
                self._repeating = False
        for client in clients:
            client.result()
        self._check()
        return time.perf_counter() - started_s

    def is_streaming(self, after_chunks: int) -> bool:
        self._check()
        return self.chunks >= after_chunks and self.open_streams > 0

    def _check(self) -> None:
        if self._failure:
            raise BenchError(self._failure)

    def _client(self) -> None:
        while (turn := next(self._turns)) < len(self._requests) or self._repeating:
            number, answer = turn % len(self._requests), Answer()
            try:
                self._stream(self._requests[number], answer)
            except (OSError, HTTPException, SalternError) as error:
                self._failure = self._failure or f"Request {number} failed: {error}"
            if self._failure:
                return
            self.answers.append((number, answer))

    def _stream(self, body: Mapping[str, Any], answer: Answer) -> None:
        with self._server.open(route_of(body), body) as response:
            self._count(open_streams=1)
            try:
                for payload in payloads(response):
                    answer.add(msgspec.json.decode(payload, type=_Chunk))
                    self._count(chunks=1)
            finally:
                self._count(open_streams=-1)
        if answer.usage is None:
            raise BenchError("the stream ended without usage")

    def _count(self, *, chunks: int = 0, open_streams: int = 0) -> None:
        with self._lock:
            self.chunks += chunks
            self.open_streams += open_streams


def _kill_engine(server: Server, traffic: _Traffic, after_chunks: int, delay_s: float) -> Kill:
    def engine_pid() -> int | None:
        pid: int | None = server.ask("/server_info")["engine_pid"]
        return pid

    victim = engine_pid()
    if victim is None or victim not in server.pids():
        raise BenchError(f"The engine's pid, {victim}, is not a process of the server.")
    _wait_for(lambda: traffic.is_streaming(after_chunks), "the streams to make progress")
    time.sleep(delay_s)
    open_streams, killed_s = traffic.open_streams, time.perf_counter()
    os.kill(victim, signal.SIGKILL)
    _wait_for(lambda: engine_pid() not in (None, victim), "a new engine to start")
    _wait_for(lambda: [server.ask("/health")], "the new engine to be ready")
    return Kill(open_streams, time.perf_counter() - killed_s)


def measure(server: Server, *, streams: int, kills: int, clients: int, seed: int) -> Report:
    chance = random.Random(seed)
    requests = [draw_request(chance) for _ in range(streams)]
    calm, disturbed = _Traffic(server, requests, clients), _Traffic(server, requests, clients)
    calm_s, expected = calm.run(), dict(calm.answers)
    made: list[Kill] = []

    def kill_at_random() -> None:
        for after_chunks in sorted(chance.randrange(calm.chunks * 9 // 10) for _ in range(kills)):
            # One in four waits for no progress, and so tends to strike during a recovery.
            at_once = chance.random() < 0.25
            delay_s = chance.uniform(0, 0.1)
            made.append(_kill_engine(server, disturbed, 0 if at_once else after_chunks, delay_s))

    disturbed_s = disturbed.run(kill_at_random)
    if (restarts := server.ask("/server_info")["engine_restarts"]) != kills:
        raise BenchError(f"The engine was killed {kills} times, but restarted {restarts} times.")
    return Report(
        streams=len(disturbed.answers),
        tokens=sum(each.usage.completion_tokens for _, each in disturbed.answers if each.usage),
        wrong=[
            f"Request {number} differs: {requests[number]}"
            for number, answer in disturbed.answers
            if answer != expected[number]
        ],
        kills=made,
        calm_s=calm_s,
        disturbed_s=disturbed_s,
    )


def serve_command(model: str, *, clients: int, frontends: int) -> list[str]:
    """With fewer slots than clients, every kill finds requests both running and queued."""
    options = ("--max-num-seqs", max(1, clients // 2), "--frontends", frontends)
    return [*serve_on_cpu(model), *map(str, options)]


def main() -> int:
    parser = model_parser("faults", __doc__)
    for flag, default in {"streams": 200, "kills": 20, "clients": 32, "frontends": 2}.items():
        parser.add_argument(f"--{flag}", type=count, default=default, help=DEFAULT)
    parser.add_argument("--seed", type=int, default=0, help=DEFAULT)
    given = parser.parse_args()
    command = serve_command(given.model, clients=given.clients, frontends=given.frontends)
    with running(command) as server:
        report = measure(
            server, streams=given.streams, kills=given.kills, clients=given.clients, seed=given.seed
        )
    print(report)
    return 1 if report.wrong else 0


if __name__ == "__main__":
    exit_with(main)
