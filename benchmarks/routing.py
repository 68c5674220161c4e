"""Measure a router over two engines: the cache that each policy reuses, and the time it adds."""

import argparse
import random
import re
import statistics
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from benchmarks.shared.arguments import DEFAULT, SMALL_MODEL, count, exit_with, model_parser
from benchmarks.shared.process import Server, free_port, running, serve_on_cpu, wait_for
from benchmarks.shared.streams import complete, random_request
from benchmarks.shared.tables import print_header, print_row
from saltern.launch.commands.bench.timing import BenchError

_BLOCK = 16
_SYSTEM_TOKENS, _ANSWER_TOKENS = 96, 12
_WARM_UP = 5


@dataclass
class Conversation:
    tokens: list[int]  # so far
    salt: str | None
    questions: list[list[int]]  # still to be asked


@dataclass
class Tally:
    """Perfect placement is reckoned as one cache that holds all that any engine has computed.

    No router can do better, and one that spreads the load cannot quite reach it.
    """

    prompt: int = 0
    reused: int = 0
    perfect: int = 0
    _blocks: set[tuple[str | None, tuple[int, ...]]] = field(default_factory=set)

    def send(self, prompt: Sequence[int], salt: str | None) -> None:
        ends = range(_BLOCK, len(prompt), _BLOCK)  # the last token is always computed
        self.perfect += _BLOCK * sum((salt, tuple(prompt[:end])) in self._blocks for end in ends)
        self.prompt += len(prompt)
        self.computed(prompt, salt)

    def computed(self, tokens: Sequence[int], salt: str | None) -> None:
        ends = range(_BLOCK, len(tokens) + 1, _BLOCK)
        self._blocks.update((salt, tuple(tokens[:end])) for end in ends)


def main() -> None:
    parser = model_parser("routing", __doc__, model=SMALL_MODEL)
    parser.add_argument("--only", choices=("reuse", "delay"))
    for flag, default, about in (
        ("--conversations", 32, "in all"),
        ("--turns", 5, "of each conversation"),
        ("--system-prompts", 4, "that the conversations share"),
        ("--namespaces", 2, "one without a salt, and the rest with one"),
        ("--clients", 8, "requests at once"),
        ("--pairs", 100, "timings of each prompt"),
        ("--seed", 1, "of the conversations"),
    ):
        parser.add_argument(flag, type=count, default=default, help=f"{about} (default: {default})")
    parser.add_argument("--tokens", type=count, nargs="+", default=[33, 1025], help=DEFAULT)
    arguments = parser.parse_args()
    with _engines(arguments.model) as engines:
        if arguments.only != "delay":
            _compare_policies(engines, arguments)
        if arguments.only != "reuse":
            with _router(engines, arguments.model, "cache-aware") as router:
                _time_first_tokens(router, list(engines.values()), arguments)


def _compare_policies(engines: dict[str, Server], arguments: argparse.Namespace) -> None:
    print_header(
        *("Policy", "Prompt tokens", "Reused", "Perfect placement", "Share of perfect"),
        *("Computed", "Busier engine's share", "Wall time"),
    )
    transcripts = []
    for policy in ("cache-aware", "round-robin"):
        for engine in engines.values():
            engine.ask("/reset_prefix_cache", {})
        conversations = _draw(arguments)
        with _router(engines, arguments.model, policy) as router:
            before, started_s = list(map(_output_tokens, engines.values())), time.perf_counter()
            tally = _converse(router, conversations, arguments.clients, arguments.seed)
            wall_s = time.perf_counter() - started_s
        work = [_output_tokens(e) - old for e, old in zip(engines.values(), before, strict=True)]
        print_row(
            *(policy, f"{tally.prompt:,}", f"{tally.reused:,}", f"{tally.perfect:,}"),
            *(f"{tally.reused / max(1, tally.perfect):.1%}", f"{tally.prompt - tally.reused:,}"),
            *(f"{max(work) / sum(work):.0%}", f"{wall_s:.1f} s"),
        )
        transcripts.append([each.tokens for each in conversations])
    if transcripts[0] != transcripts[1]:
        raise BenchError("the two policies gave different answers.")
    print("Both policies gave the same answers.\n")


def _draw(arguments: argparse.Namespace) -> list[Conversation]:
    generator = random.Random(arguments.seed)
    salts = [None, *map(str, range(1, arguments.namespaces))]

    def words(length: int) -> list[int]:
        return generator.choices(range(100, 30_000), k=length)

    systems = [words(_SYSTEM_TOKENS) for _ in range(arguments.system_prompts)]
    return [
        Conversation(
            list(generator.choice(systems)),
            generator.choice(salts),
            [words(generator.randint(12, 60)) for _ in range(arguments.turns)],
        )
        for _ in range(arguments.conversations)
    ]


def _converse(router: Server, conversations: list[Conversation], clients: int, seed: int) -> Tally:
    """Each client takes a waiting conversation at random, and adds a turn to it."""
    tally, waiting, lock = Tally(), list(conversations), threading.Lock()
    generator = random.Random(seed)

    def client(_: int) -> None:
        while True:
            with lock:
                if not waiting:
                    return
                talk = waiting.pop(generator.randrange(len(waiting)))
                talk.tokens += talk.questions.pop()
                tally.send(talk.tokens, talk.salt)
            body = {"prompt": talk.tokens, "cache_salt": talk.salt, "max_tokens": _ANSWER_TOKENS}
            body |= {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
            reply = router.ask("/v1/completions", body)
            with lock:
                talk.tokens += reply["choices"][0]["token_ids"]
                tally.reused += reply["usage"]["prompt_tokens_details"]["cached_tokens"]
                tally.computed(talk.tokens[:-1], talk.salt)
                if talk.questions:
                    waiting.append(talk)

    with ThreadPoolExecutor(clients) as threads:
        list(threads.map(client, range(clients)))
    return tally


def _time_first_tokens(
    router: Server, engines: list[Server], arguments: argparse.Namespace
) -> None:
    """The prompt is cached on both engines, so that its computing does not drown the difference."""
    print_header("Prompt tokens", "Direct", "Routed", "Added, median of pairs", "Quartiles")
    for tokens in arguments.tokens:
        body = random_request(tokens, 1)
        with ThreadPoolExecutor() as threads:
            list(threads.map(complete, engines, [body] * len(engines)))
        pairs = []
        for number in range(_WARM_UP + max(2, arguments.pairs)):
            engine = engines[number // 2 % len(engines)]
            order = (engine, router) if number % 2 else (router, engine)
            taken_ms = {each: 1000 * complete(each, body).first_token_s for each in order}
            pairs.append((taken_ms[engine], taken_ms[router]))
        direct, routed = map(statistics.median, zip(*pairs[_WARM_UP:], strict=True))
        low, added, high = statistics.quantiles([b - a for a, b in pairs[_WARM_UP:]], n=4)
        medians = (f"{each:.1f} ms" for each in (direct, routed, added))
        print_row(f"{tokens:,}", *medians, f"{low:.1f} to {high:.1f} ms")


@contextmanager
def _engines(model: str) -> Iterator[dict[str, Server]]:
    """By gRPC address. Each has one thread."""
    with ExitStack() as stack:
        engines = {}
        for _ in range(2):
            port = free_port()
            flags = ("--grpc-port", str(port), "--threads", "1", "--block-size", str(_BLOCK))
            server = stack.enter_context(running([*serve_on_cpu(model), *flags]))
            engines[f"127.0.0.1:{port}"] = server
        yield engines


@contextmanager
def _router(engines: dict[str, Server], model: str, policy: str) -> Iterator[Server]:
    flags = ("--model", model, "--policy", policy, "--engine", *engines)
    with running([sys.executable, "-m", "saltern", "route", *flags]) as router:
        wait_for(
            lambda: all(node["up"] for node in router.ask("/nodes/status").values()),
            "the router to reach both engines",
            patience_s=30,
        )
        yield router


def _output_tokens(engine: Server) -> float:
    with engine.open("/metrics") as response:
        pattern = rb"^saltern_generation_tokens_total\{.*\} (\S+)$"
        return sum(map(float, re.findall(pattern, response.read(), re.MULTILINE)))


if __name__ == "__main__":
    exit_with(main, OSError)
