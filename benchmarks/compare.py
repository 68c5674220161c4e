"""Time saltern and its peers, one at a time and with speculation off, and print the ratios.

They take turns in rounds, so that a change in the machine's speed falls on them all.
"""

import argparse
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from fnmatch import fnmatch
from pathlib import Path

from benchmarks.shared.arguments import DEFAULT, common_parser, count, exit_with
from benchmarks.shared.contenders import (
    CONTENDERS,
    LLAMA_CPP,
    OURS,
    QUANTIZATIONS,
    Contender,
    Setup,
)
from benchmarks.shared.results import DEFAULT_FILE, Results, latest_runs
from saltern.backends.machine import cpu_name
from saltern.contracts.errors import SalternError
from saltern.launch.commands.bench.timing import BenchError
from saltern.launch.commands.bench.workloads import WARM_UP, WORKLOADS

_LAG = 1.3


def parse_arguments() -> argparse.Namespace:
    parser = common_parser("compare", __doc__, bits=list(QUANTIZATIONS))
    add = parser.add_argument
    names = " ".join(contender.name for contender in CONTENDERS)
    add("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    add("--contenders", nargs="+", default=["*"], metavar="GLOB", help=f"matched against: {names}")
    add("--rounds", type=count, default=2, help=DEFAULT)
    add("--avx2", action="store_true", help="our AVX2 tier against llama.cpp built for AVX2")
    add(
        "--drop-slow",
        action="store_true",
        help=f"after round one, skip a setting's workload if it took over {_LAG}x the best peer's",
    )
    add(
        "--output",
        type=Path,
        default=DEFAULT_FILE,
        help="each result is appended here as it comes (default: %(default)s)",
    )
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--resume", action="store_true", help="add what is missing to this setup's last run")
    mode("--redo", action="store_true", help="replace the selected timings of that run")
    mode("--report", action="store_true", help="only print the tables of each setup's last run")
    return parser.parse_args()


def select(arguments: argparse.Namespace) -> list[Contender]:
    possible = [
        each
        for each in CONTENDERS
        if each.bits in arguments.bits and (not arguments.avx2 or each.server in (OURS, LLAMA_CPP))
    ]
    for glob in arguments.contenders:
        if not any(fnmatch(each.name, glob) for each in possible):
            raise BenchError(f"{glob} matches none of: {' '.join(each.name for each in possible)}")
    return [
        each for each in possible if any(fnmatch(each.name, glob) for glob in arguments.contenders)
    ]


def open_run(arguments: argparse.Namespace) -> Results:
    setup = Setup(model=arguments.model, threads=arguments.threads, avx2=arguments.avx2)
    new = Results(datetime.now(UTC).isoformat(timespec="seconds"), cpu_name(), setup)
    if (arguments.resume or arguments.redo) and arguments.output.exists():
        return latest_runs(arguments.output).get((new.cpu, setup), new)
    return new


def lags(results: Results, contender: Contender, workload: str) -> bool:
    """Whether a peer's setting is so far behind the best peer that it will not win."""
    peers = (each for each in CONTENDERS if each.server != OURS and each.bits == contender.bits)
    own, best = results.fastest([contender], workload), results.fastest(peers, workload)
    return bool(contender.server != OURS and own and best and own[0] > _LAG * best[0])


def take_turn(
    contender: Contender, setup: Setup, workloads: Sequence[str]
) -> Iterator[Mapping[str, object]]:
    """A failure is a result too: one setting that does not work must not end a long run."""
    if not workloads:
        return
    try:
        with contender.start(contender.prepare(setup)) as time:
            time(WARM_UP)
            for name in workloads:
                try:
                    yield {"workload": name, "wall_s": round(time(WORKLOADS[name]), 4)}
                except SalternError as error:
                    yield {"workload": name, "error": str(error)}
    except SalternError as error:
        yield from ({"workload": name, "error": str(error)} for name in workloads)


def compare(arguments: argparse.Namespace, results: Results) -> bool:
    """Return whether every timing was taken."""
    succeeded = True
    for number in range(1, arguments.rounds + 1):
        for contender in select(arguments):
            due = [
                name
                for name in arguments.workloads
                if not (arguments.resume and results.has(contender, name, number))
                and not (arguments.drop_slow and number > 1 and lags(results, contender, name))
            ]
            for outcome in take_turn(contender, results.setup, due):
                record = {"round": number, "contender": contender.name, **outcome}
                results.add(record)
                results.save(record, arguments.output)
                print(json.dumps(record), file=sys.stderr, flush=True)
                succeeded &= "error" not in record
    return succeeded


def print_tables(results: Results, contenders: Sequence[Contender], names: Sequence[str]) -> None:
    tables = results.ratio_table(contenders, names), results.time_table(contenders, names)
    print(results.title, *tables, sep="\n\n", end="\n\n")


def main() -> int:
    arguments = parse_arguments()
    if arguments.report:
        for results in latest_runs(arguments.output).values():
            print_tables(results, select(arguments), arguments.workloads)
        return 0
    results = open_run(arguments)
    succeeded = compare(arguments, results)
    shown = [each for each in CONTENDERS if each.bits in arguments.bits]
    print_tables(results, shown, arguments.workloads)
    return 0 if succeeded else 1


if __name__ == "__main__":
    exit_with(main)
