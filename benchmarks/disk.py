"""Time a long prompt's first token after a server restart: cold, and from the disk tier."""

import os
import random
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from benchmarks.shared.arguments import DEFAULT, count, exit_with, model_parser
from benchmarks.shared.process import running, serve_on_cpu
from benchmarks.shared.tables import print_header, print_row
from saltern.launch.commands.bench.timing import BenchError

_PLAIN, _WRITING = "cold, without a disk", "cold, writing to disk"
_WARM, _DROPPED = "from disk, page cache warm", "from disk, pages dropped"


def main() -> None:
    parser = model_parser("disk", __doc__)
    parser.add_argument("--tokens", type=count, default=4000, help=DEFAULT)
    parser.add_argument("--rounds", type=count, default=3, help=DEFAULT)
    parser.add_argument("--under", type=Path, default=Path(), help="a folder on the disk to time")
    arguments = parser.parse_args()
    times_s = defaultdict(list)
    for seed in range(arguments.rounds):
        prompt = random.Random(seed).choices(range(100, 30_000), k=arguments.tokens)
        with tempfile.TemporaryDirectory(dir=arguments.under) as folder:
            for case, seconds in _round(arguments.model, prompt, Path(folder)):
                times_s[case].append(seconds)
    cold_s = statistics.median(times_s[_PLAIN])
    print_header("First token", "Median", "Each round", "Sooner than cold")
    for case, each in times_s.items():
        median_s, rounds = statistics.median(each), ", ".join(f"{s:.3f}" for s in each)
        print_row(case, f"{median_s:.3f} s", rounds, f"{cold_s / median_s:.2f}x")
    print("Every answer had the same token and logprob bits.")


def _round(model: str, prompt: list[int], folder: Path) -> Iterator[tuple[str, float]]:
    """Each case has a server of its own."""
    choices = []
    for case in (_PLAIN, _WRITING, _WARM, _DROPPED):
        if case == _DROPPED:
            _drop_pages(folder)
        flags = () if case == _PLAIN else ("--kv-disk", str(folder))
        with running([*serve_on_cpu(model), *flags]) as server:
            body = {"prompt": prompt, "max_tokens": 1, "temperature": 0, "logprobs": 5}
            started_s = time.perf_counter()
            reply = server.ask("/v1/completions", body)
            yield case, time.perf_counter() - started_s
        cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        if cached != ((len(prompt) - 1) // 16 * 16 if case in (_WARM, _DROPPED) else 0):
            raise BenchError(f"{case}: {cached} tokens were cached.")
        choices.append(reply["choices"])
        if choices[-1] != choices[0]:
            raise BenchError(f"{case}: the answer differs from the cold one.")


def _drop_pages(folder: Path) -> None:
    for path in folder.glob("*/*"):
        with path.open("rb") as file:
            os.fsync(file.fileno())  # only clean pages can be dropped
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


if __name__ == "__main__":
    exit_with(main)
