"""Checks that a tenant can neither see another's cache in its timings, nor be drowned by a flood.

Under each flood, a light tenant's median latency may be twice that beside a full batch, at most.
"""

import json
import random
import secrets
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

from benchmarks.shared.arguments import DEFAULT, SMALL_MODEL, count, exit_with, model_parser
from benchmarks.shared.process import Server, running, serve_on_cpu, wait_for
from benchmarks.shared.streams import Reply, complete, random_request
from benchmarks.shared.tables import print_header, print_row
from saltern.launch.commands.bench.timing import BenchError
from saltern.launch.commands.bench.workloads import Workload

MOST_SLOWDOWN = 2.0

_SECRET_TOKENS = 256
_LIGHT_PROMPT_TOKENS, _LIGHT_NEW_TOKENS = 32, 16
_LONGEST_PAUSE_S = 0.4  # before a light request, so that it arrives at any moment of a step
_wait_for = partial(wait_for, patience_s=60)
_FLOODS = {
    "300 long outputs": Workload(requests=300, prompt_tokens=8, new_tokens=2000),
    "300 long prompts": Workload(requests=300, prompt_tokens=1000, new_tokens=1),
    "300 prompts of 128, outputs of 64": Workload(requests=300, prompt_tokens=128, new_tokens=64),
    "8 with n=128": Workload(requests=8, prompt_tokens=8, n=128, new_tokens=2000),
}


def privacy(owner: Server, other: Server, rounds: int) -> list[str]:
    """Print the times to the first token, and return what does not hold."""
    unseen, foreign, own = "Cached for nobody", "Cached for another tenant", "Its own cache hit"
    replies = defaultdict(list)
    for number in range(rounds):
        secret, fresh = (random_request(_SECRET_TOKENS, 1) | {"cache_salt": "s"} for _ in range(2))
        complete(owner, secret)
        for name, body in [(unseen, fresh), (foreign, secret)][:: 1 if number % 2 else -1]:
            replies[name].append(complete(other, body))
        replies[own].append(complete(owner, secret))

    print_header("Prompt", "Cached tokens", "First token, ms")
    waits = {name: [reply.first_token_s for reply in replies[name]] for name in replies}
    cached = {name: max(map(_cached_tokens, replies[name])) for name in replies}
    for name in (unseen, foreign, own):
        print_row(name, cached[name], _spread(waits[name]))
    gaps_ms = [1000 * (a - b) for a, b in zip(waits[foreign], waits[unseen], strict=True)]
    gap_ms, error_ms = statistics.mean(gaps_ms), statistics.stdev(gaps_ms) / rounds**0.5
    print(f"\nAnother tenant's cache changes it by {gap_ms:+.1f} ± {error_ms:.1f} ms.\n")
    checks = {
        "another tenant got a cache hit": not cached[foreign],
        "the owner got no cache hit": cached[own],
        "another tenant's cache shows in the timings": abs(gap_ms) < 4 * error_ms,
    }
    return [failure for failure, passed in checks.items() if not passed]


def fairness(admin: Server, flooder: Server, light: Server, rounds: int) -> list[str]:
    """Print the light tenant's latency beside each load, and return what does not hold."""
    others = admin.ask("/server_info")["max_num_seqs"] - 1
    full_batch = Workload(requests=others, prompt_tokens=8, new_tokens=2000)
    print_header("The other tenant sends", "First token, ms", "Ratio", "Whole request, ms", "Ratio")
    failures, baseline = [], None
    for name, workload in {f"{others} long outputs: a full batch": full_batch, **_FLOODS}.items():
        with _flooding(admin, flooder, workload):
            replies = [_light_request(light) for _ in range(rounds)]
        times = [r.first_token_s for r in replies], [r.wall_s for r in replies]
        medians = [statistics.median(each) for each in times]
        baseline = baseline or medians
        ratios = [median / usual for median, usual in zip(medians, baseline, strict=True)]
        print_row(
            name, _spread(times[0]), f"{ratios[0]:.2f}", _spread(times[1]), f"{ratios[1]:.2f}"
        )
        if max(ratios) > MOST_SLOWDOWN:
            failures.append(f"{name} slow a light tenant {max(ratios):.2f} times")
    return failures


def _light_request(server: Server) -> Reply:
    time.sleep(random.uniform(0, _LONGEST_PAUSE_S))
    return complete(server, random_request(_LIGHT_PROMPT_TOKENS, _LIGHT_NEW_TOKENS))


@contextmanager
def _flooding(admin: Server, flooder: Server, workload: Workload) -> Iterator[None]:
    """The answers are never read, so the flood's client takes no time from the server."""
    body = {"n": workload.n, "max_tokens": workload.new_tokens, "ignore_eos": True}
    with ExitStack() as connections:
        for prompt in workload.draw_prompts():
            connection = HTTPConnection(urlsplit(flooder.url).netloc)
            connections.enter_context(closing(connection))
            data = json.dumps(body | {"prompt": prompt, "temperature": 0})
            connection.request("POST", "/v1/completions", data, flooder.headers)
        _wait_for(lambda: admin.open_requests() > workload.requests * 0.9, "the flood to arrive")
        time.sleep(1.5)  # the slots fill
        yield
        if admin.open_requests() <= workload.requests / 2:
            raise BenchError("the flood ebbed before the light tenant was done; use fewer --rounds")
    _wait_for(lambda: not admin.open_requests(), "the flood to end")


def _cached_tokens(reply: Reply) -> int:
    return int(reply.usage["prompt_tokens_details"]["cached_tokens"])


def _spread(seconds: Sequence[float]) -> str:
    low, median, high = (1000 * of(seconds) for of in (min, statistics.median, max))
    return f"{median:,.0f} ({low:,.0f} to {high:,.0f})"


def main() -> int:
    parser = model_parser("tenants", __doc__, model=SMALL_MODEL)
    about = f"light requests under each load; the cache gets twice as many; {DEFAULT}"
    parser.add_argument("--rounds", type=count, default=9, help=about)
    arguments = parser.parse_args()

    keys = {name: secrets.token_hex(16) for name in ("admin", "heavy", "light")}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "tenants.toml")
        file.write_text("".join(f'[tenants.{n}]\nkey = "{keys[n]}"\n' for n in ("heavy", "light")))
        command = serve_on_cpu(arguments.model)
        with running([*command, "--tenants", str(file), "--admin-key", keys["admin"]]) as server:
            admin, heavy, light = (replace(server, key=key) for key in keys.values())
            complete(light, random_request(_SECRET_TOKENS, _LIGHT_NEW_TOKENS))  # warms up
            failures = privacy(heavy, light, 2 * arguments.rounds)
            failures += fairness(admin, heavy, light, arguments.rounds)
    print("\nFAILED: " + "; ".join(failures) if failures else "\nAll checks hold.")
    return 1 if failures else 0


if __name__ == "__main__":
    exit_with(main)
