"""Measure what it costs to run the engine in a process of its own.

Both servers stay up and take turns, each going first in every other round. The cost is a few
percent at most, which is less than a shared machine drifts, so each is judged against its pair.
"""

import math
import statistics
import sys
from collections.abc import Sequence

from benchmarks.shared.arguments import DEFAULT, common_parser, count, exit_with
from benchmarks.shared.contenders import Setup, saltern_command
from benchmarks.shared.process import running
from benchmarks.shared.tables import print_header, print_row
from saltern.launch.commands.api_client import Target
from saltern.launch.commands.bench.timing import time_workload
from saltern.launch.commands.bench.workloads import WARM_UP, WORKLOADS


def describe(ratios: Sequence[float]) -> str:
    """The geometric mean and its standard error."""
    logs = [math.log(ratio) for ratio in ratios]
    error = statistics.stdev(logs) / math.sqrt(len(logs))
    return f"{math.expm1(statistics.mean(logs)):+.1%} ± {error:.1%}"


def measure(setup: Setup, bits: int, rounds: int, names: Sequence[str]) -> None:
    whole_command = [
        *(sys.executable, "-m", "benchmarks.peers.one_process", "--model", setup.model),
        *("--threads", str(setup.threads), "--bits", str(bits)),
    ]
    with running(whole_command) as whole, running(saltern_command(setup, bits=bits)) as split:
        targets = [Target(url=whole.url), Target(url=split.url)]
        for target in targets:
            time_workload(target, WARM_UP)
        print_header(f"{bits} bits", "One process, best s", "Split, best s", "Extra time")
        every_ratio = []
        for name in names:
            workload = WORKLOADS[name]
            walls_s: list[list[float]] = [[], []]
            for number in range(rounds):
                for side in (number % 2, 1 - number % 2):
                    walls_s[side].append(time_workload(targets[side], workload).wall_s)
            ratios = [split_s / whole_s for whole_s, split_s in zip(*walls_s, strict=True)]
            every_ratio += ratios
            print_row(name, *(f"{min(side):.3f}" for side in walls_s), describe(ratios))
        print_row("all", "", "", describe(every_ratio))


def main() -> None:
    parser = common_parser("split", __doc__, bits=[16])
    parser.add_argument("--rounds", type=count, default=10, help=DEFAULT)
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    given = parser.parse_args()
    if given.rounds < 2:
        parser.error("--rounds must be at least 2")
    setup = Setup(model=given.model, threads=given.threads)
    for bits in given.bits:
        measure(setup, bits, given.rounds, given.workloads)


if __name__ == "__main__":
    exit_with(main)
