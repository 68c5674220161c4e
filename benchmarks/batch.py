"""Time `saltern batch` against a server that a client keeps full, and measure its memory."""

import asyncio
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any
from urllib.parse import urlsplit

import uvloop

from benchmarks.shared.arguments import DEFAULT, SMALL_MODEL, count, exit_with, model_parser
from benchmarks.shared.process import Server, running, serve_on_cpu
from benchmarks.shared.tables import print_header, print_row
from saltern.contracts.options import EngineOptions
from saltern.launch.commands.bench.timing import BenchError

_ROUTE = "/v1/completions"
_NEW_TOKENS = 4
_CLIENTS = 2 * EngineOptions().max_num_seqs

Body = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Run:
    working_s: float  # from the first request to the last reply
    other_s: float  # starting, reading the files, and stopping
    peak_mib: float = 0  # of the process that reads and writes the files
    engine_peak_mib: float = 0


def _questions(lines: int) -> list[Body]:
    """They are shorter than a KV block, so their order gains the batch nothing."""
    source = random.Random(0)
    asked = (f"{source.randrange(100)}+{source.randrange(100)}=" for _ in range(lines))
    settings = {"max_tokens": _NEW_TOKENS, "ignore_eos": True, "temperature": 0}
    return [{"prompt": text, **settings} for text in asked]


def _trifles(lines: int) -> Iterator[Body]:
    """A kilobyte each, and one row to compute, so that a very long file can be run to its end."""
    for number in range(lines):
        yield {"prompt": [1000 + number % 1000], "max_tokens": 1, "user": f"{number:01000}"}


def _write(path: Path, bodies: Iterable[Body]) -> Path:
    with path.open("w") as file:
        for number, body in enumerate(bodies):
            line = {"custom_id": str(number), "method": "POST", "url": _ROUTE, "body": body}
            print(json.dumps(line), file=file)
    return path


def _batch(model: str, source: Path, target: Path, *, watched: bool = False) -> Run:
    command = [sys.executable, "-m", "saltern", "batch", model, str(source), str(target)]
    started, peak_mib, all_mib = time.perf_counter(), 0.0, 0.0
    with tempfile.TemporaryFile("w+") as log:
        child = subprocess.Popen([*command, "--device", "cpu", "--fail-on-error"], stderr=log)
        while watched and child.poll() is None:
            with suppress(OSError, IndexError):  # a process has just exited
                status = Path(f"/proc/{child.pid}/status").read_text()
                peak_mib = int(re.findall(r"VmHWM:\s*(\d+) kB", status)[0]) / 1024
                all_mib = max(all_mib, Server("", child.pid).peak_mib())
            time.sleep(0.1)
        failed, wall_s = child.wait(), time.perf_counter() - started
        log.seek(0)
        said = log.read()
    if failed or not (found := re.search(r"requests? in ([\d.]+) s", said)):
        raise BenchError(f"the batch ended with status {failed}:\n{said[-2000:]}")
    return Run(float(found[1]), wall_s - float(found[1]), peak_mib, all_mib - peak_mib)


async def _keep_full(url: str, bodies: list[Body]) -> list[bytes]:
    """On bare sockets, since a client library would take a core's time from the server."""
    address, left, replies = urlsplit(url), iter(bodies), []

    async def client() -> None:
        reader, writer = await asyncio.open_connection(address.hostname, address.port)
        with closing(writer):
            for body in left:
                data = json.dumps(body)
                head = f"POST {_ROUTE} HTTP/1.1\r\nHost: {address.netloc}\r\nContent-Length: "
                writer.write(f"{head}{len(data)}\r\n\r\n{data}".encode())
                reply_head = await reader.readuntil(b"\r\n\r\n")
                (length,) = re.findall(rb"(?i)content-length: (\d+)", reply_head)
                replies.append(await reader.readexactly(int(length)))

    await asyncio.gather(*(client() for _ in range(_CLIENTS)))
    return replies


def _serve(model: str, bodies: list[Body]) -> tuple[Run, list[Body]]:
    started = time.perf_counter()
    with running([*serve_on_cpu(model), "--log-level", "warning"]) as server:
        ready = time.perf_counter()
        replies = uvloop.run(_keep_full(server.url, bodies))
        working_s = time.perf_counter() - ready
    return Run(working_s, time.perf_counter() - started - working_s), list(map(json.loads, replies))


def _answers(replies: Iterable[Body]) -> list[str]:
    return sorted(json.dumps(reply.get("choices")) for reply in replies)


def measure_speed(model: str, lines: int, rounds: int, folder: Path) -> None:
    bodies, target = _questions(lines), folder / "answers.jsonl"
    source = _write(folder / "questions.jsonl", bodies)
    _batch(model, _write(folder / "warm.jsonl", bodies[:4]), target)  # packs the weights
    print_header("Round", "Serve", "Batch", "Share", "Start and stop, serve", "The same, batch")
    shares = []
    for number in range(1, rounds + 1):
        target.unlink()
        if number % 2:
            (served, replies), batch = _serve(model, bodies), _batch(model, source, target)
        else:
            batch, (served, replies) = _batch(model, source, target), _serve(model, bodies)
        results = (
            json.loads(line)["response"]["body"] for line in target.read_bytes().splitlines()
        )
        if _answers(results) != _answers(replies):
            raise BenchError("the batch's answers are not the server's")
        shares.append(served.working_s / batch.working_s)
        rates = (f"{lines / run.working_s:.1f} requests/s" for run in (served, batch))
        rest = (f"{run.other_s:.1f} s" for run in (served, batch))
        print_row(number, *rates, f"{shares[-1]:.1%}", *rest)
    print(f"\nThe batch has {median(shares):.1%} of the server's throughput, at the median.\n")


def measure_memory(model: str, lengths: Iterable[int], folder: Path) -> None:
    print_header("Lines", "Input", "Peak", "Peak on a rerun", "Engine's peak", "Rerun's start")
    for lines in lengths:
        target = folder / f"{lines}.jsonl"
        source = _write(folder / "trifles.jsonl", _trifles(lines))
        whole = _batch(model, source, target, watched=True)
        with target.open("r+b") as file:  # as if it had been killed near its end
            file.truncate(target.stat().st_size * 99 // 100)
        rerun = _batch(model, source, target, watched=True)
        sizes = source.stat().st_size / 2**20, whole.peak_mib, rerun.peak_mib, whole.engine_peak_mib
        print_row(f"{lines:,}", *(f"{mib:.0f} MiB" for mib in sizes), f"{rerun.other_s:.1f} s")


def main() -> None:
    parser = model_parser("batch", __doc__, model=SMALL_MODEL)
    parser.add_argument("--only", choices=("speed", "memory"), help="default: both")
    parser.add_argument("--lines", type=count, default=2000, help=DEFAULT)
    parser.add_argument("--long-lines", type=count, default=50_000, help=DEFAULT)
    parser.add_argument("--rounds", type=count, default=2, help=DEFAULT)
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if asked.only != "memory":
            measure_speed(asked.model, asked.lines, asked.rounds, Path(folder))
        if asked.only != "speed":
            measure_memory(asked.model, (asked.lines, asked.long_lines), Path(folder))


if __name__ == "__main__":
    exit_with(main)
