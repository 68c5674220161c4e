"""Measure a long context, a stream's pauses, speculation, and growth at ten times the work."""

import argparse
import itertools
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager

from benchmarks.scenarios.speculation import speculation
from benchmarks.shared.arguments import common_parser, count
from benchmarks.shared.contenders import GGUF_TYPES, Setup, llama_command, saltern_command
from benchmarks.shared.process import Server, running
from benchmarks.shared.streams import Reply, complete, events, random_request
from saltern.backends.machine import cpu_name
from saltern.contracts.errors import SalternError
from saltern.formats.checkpoint import open_checkpoint
from saltern.formats.hub import find_model
from saltern.launch.commands.api_client import Target
from saltern.launch.commands.bench.timing import BenchError, time_workload
from saltern.launch.commands.bench.workloads import WARM_UP, Workload

_DEEP_TOKENS = 64  # decoded after the long prompt
_CALM_GAPS = 48  # seen before the long prompt is sent


@contextmanager
def _warm(command: Sequence[str]) -> Iterator[Server]:
    with running(command) as server:
        time_workload(Target(url=server.url), WARM_UP)
        yield server


def long_context(setup: Setup, bits: int, tokens: int, flash: Sequence[str]) -> Iterator[str]:
    commands = {"saltern": saltern_command(setup, bits=bits)}
    precision = GGUF_TYPES[bits][0]
    for setting in flash:
        flags = ["-np", "1", "-c", str(tokens + 2 * _DEEP_TOKENS), "--flash-attn", setting]
        name = f"llama.cpp {precision}, flash attention {setting}"
        commands[name] = llama_command(setup, precision=precision, flags=flags)
    replies = []
    for name, command in commands.items():
        with _warm(command) as server:
            reply = complete(server, random_request(tokens, _DEEP_TOKENS))
        replies.append(reply)
        yield (
            f"{name}: {tokens} tokens read in {reply.first_token_s:.2f} s, "
            f"then {reply.decode_rate:.2f} tokens/s"
        )
    ours, *peers = replies
    if peers:
        prefill = min(peer.first_token_s for peer in peers) / ours.first_token_s
        decode = ours.decode_rate / max(peer.decode_rate for peer in peers)
        yield f"against llama.cpp's best of each: prefill {prefill:.2f}x, decoding {decode:.2f}x"


def pause(setup: Setup, bits: int, tokens: int) -> Iterator[str]:
    with _warm(saltern_command(setup, bits=bits)) as server, ThreadPoolExecutor(1) as client:
        # With token ids, a token that adds no text still makes an event.
        body = random_request(32, 2 * _CALM_GAPS + tokens) | {"return_token_ids": True}
        times_s: list[float] = []
        arrival: Future[Reply] | None = None
        with closing(events(server, body)) as stream:
            for _ in stream:
                times_s.append(time.perf_counter())
                if len(times_s) == _CALM_GAPS + 1:
                    arrival = client.submit(complete, server, random_request(tokens, 1))
                elif arrival and arrival.done():
                    break
        if not (arrival and arrival.done()):
            raise BenchError("The stream ended before the long prompt had been read.")
    gaps_ms = [1000 * (later - earlier) for earlier, later in itertools.pairwise(times_s)]
    usual, during = statistics.median(gaps_ms[:_CALM_GAPS]), gaps_ms[_CALM_GAPS:]
    yield (
        f"usual gap {usual:.1f} ms; while {tokens} tokens were read in "
        f"{arrival.result().wall_s:.2f} s, median {statistics.median(during):.1f} ms and "
        f"longest {max(during):.1f} ms, {max(during) / usual:.1f}x the usual"
    )


def growth(setup: Setup, bits: int, requests: int, tokens: int) -> Iterator[str]:
    """Memory is the peak above that of a warm, idle server."""
    sizes = requests, 10 * requests
    few, many = (Workload(requests=size, prompt_tokens=16, new_tokens=16) for size in sizes)
    yield f"{sizes[0]} to {sizes[1]} requests: work 10.0x, {_grow(setup, bits, few, many)}"
    sizes = tokens, 10 * tokens
    short, long = (Workload(prompt_tokens=size, new_tokens=1) for size in sizes)
    work = _prefill_products(setup.model, sizes[1]) / _prefill_products(setup.model, sizes[0])
    figures = _grow(setup, bits, short, long)
    yield f"{sizes[0]} to {sizes[1]} prompt tokens: arithmetic {work:.1f}x, {figures}"


def _grow(setup: Setup, bits: int, small: Workload, large: Workload) -> str:
    walls_s, added_mib = [], []
    for workload in (small, large):
        with _warm(saltern_command(setup, bits=bits)) as server:
            server.reset_peak()
            idle_mib = server.peak_mib()
            walls_s.append(time_workload(Target(url=server.url), workload).wall_s)
            added_mib.append(server.peak_mib() - idle_mib)
    memory = f"{added_mib[1] / added_mib[0]:.1f}x" if added_mib[0] > 0 else "no ratio"
    return (
        f"time {walls_s[0]:.2f} to {walls_s[1]:.2f} s, {walls_s[1] / walls_s[0]:.1f}x; "
        f"memory {added_mib[0]:.1f} to {added_mib[1]:.1f} MiB, {memory}"
    )


def _prefill_products(model: str, tokens: int) -> int:
    """Multiply-adds in the layers. Attention's share grows with the square of the length."""
    tensors = open_checkpoint(find_model(model)).tensors
    weights = sum(math.prod(each.shape) for name, each in tensors.items() if ".layers." in name)
    width = sum(each.shape[0] for name, each in tensors.items() if name.endswith("q_proj.weight"))
    return weights * tokens + width * tokens**2


def scenarios(options: argparse.Namespace, bits: int) -> dict[str, Callable[[], Iterator[str]]]:
    setup = Setup(model=options.model, threads=options.threads)
    return {
        "long": lambda: long_context(setup, bits, options.context, options.flash),
        "pause": lambda: pause(setup, bits, options.arrival),
        "speculation": lambda: speculation(setup, bits, options.rounds),
        "growth": lambda: growth(setup, bits, options.requests, options.prompt),
    }


def main() -> int:
    parser = common_parser("scenarios", __doc__, bits=[16])
    add = parser.add_argument
    names = ["long", "pause", "speculation", "growth"]
    add("--only", nargs="+", choices=names, default=names)
    add(
        "--flash",
        nargs="*",
        choices=["on", "off"],
        default=["on", "off"],
        help="long: llama.cpp's flash attention settings to try; none leaves llama.cpp out",
    )
    for flag, default, meaning in (
        ("--context", 8000, "long: the prompt's tokens"),
        ("--arrival", 4000, "pause: the arriving prompt's tokens"),
        ("--rounds", 3, "speculation: the best of this many counts"),
        ("--requests", 16, "growth: the smaller number of requests"),
        ("--prompt", 400, "growth: the shorter prompt's tokens"),
    ):
        add(flag, type=count, default=default, help=f"{meaning} (default: {default})")
    options = parser.parse_args()
    print(f"{options.model} on {cpu_name()}, {options.threads} threads", flush=True)
    status = 0
    for bits, name in itertools.product(options.bits, options.only):
        try:
            for line in scenarios(options, bits)[name]():
                print(f"{name}, {bits} bits: {line}", flush=True)
        except SalternError as error:
            print(f"{name}, {bits} bits: error: {error}", flush=True)
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
