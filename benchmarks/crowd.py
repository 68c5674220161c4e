"""Send a crowd of clients at once, a fifth of whom hang up, and check what the server makes of it.

Every client that stays must get a full answer or a 429, /health must stay prompt, and afterwards
the server must hold no request, no more descriptors than before, and at most a tenth more memory.
Linux only.
"""

import argparse
import asyncio
import io
import json
import random
import re
import resource
import select
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException, HTTPResponse
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import uvloop

from benchmarks.shared.arguments import DEFAULT, SMALL_MODEL, count, exit_with, model_parser
from benchmarks.shared.process import Server, running, serve_on_cpu
from benchmarks.shared.streams import payloads, route_of
from saltern.contracts.errors import SalternError

HEALTH_LIMIT_S = 0.1
MEMORY_SLACK = 1.1  # a heap never gives back a page on which one object lives on

_NEW_TOKENS = 8
_LEAVER_TOKENS = 200  # so that there is work left to abandon
_PROBE_EVERY_S = 0.02
_ANSWER_S = 900
_TIDY_S = 1.5  # a frontend gives memory back a second after its requests end
_SETTLE_S = 20


@dataclass(frozen=True, slots=True)
class Client:
    message: bytes
    patience_s: float | None  # when it hangs up, if it does


@dataclass(frozen=True, slots=True)
class Level:
    """What the server's processes hold, all together."""

    requests: int
    kv_blocks: int
    descriptors: int
    memory_mib: float  # resident, and not backed by a file

    def checks(self, before: "Level") -> dict[str, bool]:
        """Each way of not being back at that level, and whether it was avoided."""
        return {
            "/load is not zero": self.requests == self.kv_blocks == 0,
            "descriptors are left": self.descriptors <= before.descriptors,
            "memory is left": self.memory_mib <= before.memory_mib * MEMORY_SLACK,
        }


@dataclass(frozen=True, slots=True, kw_only=True)
class Outcome:
    endings: Counter[str]  # "answered", "refused", "hung up", or what went wrong
    wall_s: float
    probes: list[tuple[int, float]]  # the status and seconds of each /health, slowest last
    before: Level
    after: Level

    def failures(self) -> list[str]:
        checks = {
            "a client got neither a full answer nor a 429": (
                self.endings.keys() <= {"answered", "refused", "hung up"}
            ),
            "/health was not 200": all(status == 200 for status, _ in self.probes),
            "/health was slow": self.probes[-1][1] <= HEALTH_LIMIT_S,
            **self.after.checks(self.before),
        }
        return [failure for failure, passed in checks.items() if not passed]

    def describe(self) -> str:
        endings = ", ".join(f"{number} {ending}" for ending, number in self.endings.most_common())
        times_ms = [1000 * seconds for _, seconds in self.probes]
        median, p99 = (times_ms[int(share * len(times_ms))] for share in (0.5, 0.99))
        before, after = self.before, self.after
        return (
            f"  {self.endings.total()} clients in {self.wall_s:.1f} s: {endings}\n"
            f"  /health, {len(times_ms)} times on new connections: median {median:.1f} ms, "
            f"99th percentile {p99:.1f} ms, slowest {times_ms[-1]:.1f} ms\n"
            f"  afterwards: {after.requests} requests, {after.kv_blocks} KV blocks in use, "
            f"descriptors {before.descriptors} -> {after.descriptors}, "
            f"memory {before.memory_mib:.0f} -> {after.memory_mib:.0f} MiB"
        )


def run_crowd(server: Server, size: int, *, seed: int = 0, longest_stay_s: float = 10) -> Outcome:
    clients = _draw_clients(size, random.Random(seed), longest_stay_s)
    before = _level(server)
    with _probing(server) as probes:
        started = time.perf_counter()
        replies = uvloop.run(_visit_all(server, clients))
        wall_s = time.perf_counter() - started
    time.sleep(_TIDY_S)
    deadline = time.monotonic() + _SETTLE_S
    while (
        not all((after := _level(server)).checks(before).values()) and time.monotonic() < deadline
    ):
        time.sleep(0.25)
    return Outcome(
        endings=Counter(each if isinstance(each, str) else _judge(each) for each in replies),
        wall_s=wall_s,
        probes=sorted(probes, key=lambda probe: probe[1]),
        before=before,
        after=after,
    )


def warm_up(server: Server) -> None:
    """Use every slot and every KV block once, since memory is taken when it is first touched."""
    server.ask("/v1/chat/completions", {"messages": _question(0), "max_tokens": 1})
    load, info = server.ask("/load"), server.ask("/server_info")
    slots, longest = info["max_num_seqs"], info["options"]["max_model_len"] - _NEW_TOKENS
    share = load["total_kv_blocks"] * load["kv_block_size"] // slots
    for tokens in (min(share, longest), 1):
        prompts = [[100 + number] * tokens for number in range(slots)]
        server.ask("/v1/completions", {"prompt": prompts, "max_tokens": _NEW_TOKENS})


def _question(number: int) -> list[dict[str, str]]:
    return [{"role": "user", "content": f"Why {number}?"}]


def _draw_clients(size: int, rng: random.Random, longest_stay_s: float) -> list[Client]:
    leavers = set(rng.sample(range(size), size // 5))
    clients = []
    for number in range(size):
        body: dict[str, Any] = {
            "max_tokens": _LEAVER_TOKENS if number in leavers else _NEW_TOKENS,
            "ignore_eos": True,
            "stream": rng.random() < 0.5,
            "stream_options": {"include_usage": True},
        }
        chat = rng.random() < 0.5
        body |= {"messages": _question(number)} if chat else {"prompt": f"Rule {number}:"}
        data = json.dumps(body)
        message = (
            f"POST {route_of(body)} HTTP/1.1\r\nHost: localhost\r\n"
            f"Connection: close\r\nContent-Length: {len(data)}\r\n\r\n{data}"
        ).encode()
        if number not in leavers:
            clients.append(Client(message, None))
            continue
        if rng.random() < 0.2:  # it never finishes sending
            message = message[: rng.randrange(len(message))]
        clients.append(Client(message, longest_stay_s * rng.random() ** 3))
    return clients


async def _visit_all(server: Server, clients: list[Client]) -> list[bytes | str]:
    address = urlsplit(server.url)

    async def visit(client: Client) -> bytes | str:
        try:
            reader, writer = await asyncio.open_connection(address.hostname, address.port)
            with closing(writer):
                writer.write(client.message)
                if client.patience_s is None:
                    return await asyncio.wait_for(reader.read(), _ANSWER_S)
                await asyncio.sleep(client.patience_s)
                return "hung up"
        except OSError as error:
            return type(error).__name__

    return await asyncio.gather(*map(visit, clients))


class _Recording(io.BytesIO):
    """Stands in for the socket that `HTTPResponse` reads."""

    def makefile(self, mode: str) -> io.BytesIO:
        return self


def _judge(reply: bytes) -> str:
    response = HTTPResponse(_Recording(reply))  # type: ignore[arg-type]
    try:
        response.begin()
        body = response.read()
    except HTTPException:
        return "cut off"
    if response.status == 429 and response.getheader("Retry-After", "").isdecimal():
        return "refused"
    if response.status != 200:
        return f"status {response.status}"
    streamed = response.getheader("Content-Type", "").startswith("text/event-stream")
    try:
        parts = list(map(json.loads, payloads(body.splitlines()) if streamed else [body]))
    except SalternError:
        return "cut off"
    reasons = [choice["finish_reason"] for part in parts for choice in part.get("choices", ())]
    tokens = (parts[-1].get("usage") or {}).get("completion_tokens")
    return "answered" if (reasons[-1:], tokens) == (["length"], _NEW_TOKENS) else "incomplete"


def _level(server: Server) -> Level:
    load = server.ask("/load")
    time.sleep(0.1)  # the server closes that connection
    descriptors = memory_kib = 0
    for pid in server.pids():
        descriptors += len(list(Path(f"/proc/{pid}/fd").iterdir()))
        status = Path(f"/proc/{pid}/status").read_text()
        memory_kib += sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+) kB", status)))
    requests = load["running_requests"] + load["queued_requests"]
    return Level(requests, load["used_kv_blocks"], descriptors, memory_kib / 1024)


@contextmanager
def _probing(server: Server) -> Iterator[list[tuple[int, float]]]:
    """The list fills on exit. A process of its own probes, so the crowd's work is not timed."""
    command = [sys.executable, "-m", "benchmarks.crowd", "--probe", server.url]
    root, pipe = Path(__file__).parent.parent, subprocess.PIPE
    with subprocess.Popen(command, cwd=root, stdin=pipe, stdout=pipe) as child:
        assert child.stdin is not None and child.stdout is not None
        child.stdout.readline()
        probes: list[tuple[int, float]] = []
        yield probes
        child.stdin.close()
        probes += map(tuple, json.load(child.stdout))


def _probe_until_input_ends(url: str) -> None:
    probes = [_probe(url)]
    print("ready", flush=True)
    while not select.select([sys.stdin], [], [], _PROBE_EVERY_S)[0]:
        probes.append(_probe(url))
    print(json.dumps(probes))


def _probe(url: str) -> tuple[int, float]:
    status, started = 0, time.perf_counter()
    connection = HTTPConnection(urlsplit(url).netloc, timeout=60)
    with suppress(OSError, HTTPException), closing(connection):
        connection.request("GET", "/health")
        response = connection.getresponse()
        response.read()
        status = response.status
    return status, time.perf_counter() - started


def main() -> int:
    parser = model_parser("crowd", __doc__, model=SMALL_MODEL)
    parser.add_argument("--clients", type=count, default=1000, help=DEFAULT)
    parser.add_argument("--frontends", type=count, default=1, help=DEFAULT)
    parser.add_argument("--seed", type=int, default=0, help=DEFAULT)
    about = f"--max-queued-requests of the server, one run for each; {DEFAULT}"
    parser.add_argument("--queue", nargs="+", type=count, default=[1024, 256], help=about)
    parser.add_argument("--probe", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.probe:
        _probe_until_input_ends(arguments.probe)
        return 0

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = min(max(soft, arguments.clients + 100), hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    failures = []
    for queue in arguments.queue:
        command = serve_on_cpu(arguments.model)
        command += ["--frontends", str(arguments.frontends), "--max-queued-requests", str(queue)]
        with running([*command, "--max-model-len", "512", "--kv-cache-size", "96MiB"]) as server:
            warm_up(server)
            outcome = run_crowd(server, arguments.clients, seed=arguments.seed)
        print(f"A queue of {queue}:\n{outcome.describe()}", flush=True)
        failures += outcome.failures()
    print("FAILED: " + "; ".join(dict.fromkeys(failures)) if failures else "All checks hold.")
    return 1 if failures else 0


if __name__ == "__main__":
    exit_with(main)
