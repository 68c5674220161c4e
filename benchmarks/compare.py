"""Time saltern and its peers over HTTP, one server at a time, and print the ratios.

The servers take turns in rounds, so that a change in the machine's speed falls on them all.
"""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path

from benchmarks.contenders import CONTENDERS
from benchmarks.llama_cpp import CACHE
from benchmarks.process import running
from benchmarks.results import Results
from saltern.backends.machine import cpu_name, usable_cpus
from saltern.contracts.errors import SalternError
from saltern.contracts.options import DEFAULT_MODEL
from saltern.launch.timing import BenchError, Target, Timing, time_workload
from saltern.launch.workloads import WARM_UP, WORKLOADS

_LAG = 1.3


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    names = [contender.name for contender in CONTENDERS]
    parser.add_argument("--model", default=DEFAULT_MODEL, help="default: %(default)s")
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument(
        "--contenders",
        nargs="+",
        choices=names,
        default=names,
        metavar="NAME",
        help=" ".join(names),
    )
    parser.add_argument("--rounds", type=int, default=2, help="default: %(default)s")
    parser.add_argument("--threads", type=int, default=usable_cpus(), help="default: %(default)s")
    parser.add_argument(
        "--drop-slow",
        action="store_true",
        help=f"after round one, skip a setting's workload if it took over {_LAG}x its peer's best",
    )
    parser.add_argument(
        "--output",
        type=Path,
        default=CACHE / "results.jsonl",
        help="each result is appended here as it comes (default: %(default)s)",
    )
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.threads) < 1:
        parser.error("--rounds and --threads must be at least 1")
    return arguments


def take_turn(
    command: Sequence[str], workloads: Sequence[str]
) -> Iterator[tuple[str, Timing | BenchError]]:
    """A failure is a result too: one setting that does not work must not end a long run."""
    if not workloads:
        return
    try:
        with running(command) as server:
            target = Target(url=server.url)
            time_workload(target, WARM_UP)
            for name in workloads:
                try:
                    yield name, time_workload(target, WORKLOADS[name])
                except BenchError as error:
                    yield name, error
    except BenchError as error:
        yield from ((name, error) for name in workloads)


def compare(arguments: argparse.Namespace) -> int:
    contenders = [each for each in CONTENDERS if each.name in arguments.contenders]
    commands = {each: each.prepare(arguments.model, arguments.threads) for each in contenders}
    results = Results(contenders, arguments.workloads)
    conditions = {
        "run": datetime.now(UTC).isoformat(timespec="seconds"),
        "cpu": cpu_name(),
        "threads": arguments.threads,
        "model": arguments.model,
    }
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    due = dict.fromkeys(contenders, arguments.workloads)
    status = 0
    for number in range(1, arguments.rounds + 1):
        for contender in contenders:
            for workload, outcome in take_turn(commands[contender], due[contender]):
                record = {"round": number, "contender": contender.name, "workload": workload}
                if isinstance(outcome, Timing):
                    results.add(contender, workload, outcome.wall_s)
                    record["wall_s"] = round(outcome.wall_s, 4)
                    record["median_ttft_s"] = round(outcome.first_token_s, 4)
                else:
                    record["error"], status = str(outcome), 1
                print(json.dumps(record), file=sys.stderr, flush=True)
                with arguments.output.open("a") as output:
                    print(json.dumps(conditions | record), file=output)
        if arguments.drop_slow and number == 1:
            due = {
                each: [name for name in names if not results.lags(each, name, _LAG)]
                for each, names in due.items()
            }
    title = "{model} on {cpu}, {threads} threads".format_map(conditions)
    print(f"{title}, best of {arguments.rounds}", end="\n\n")
    print(results.ratio_table(), results.time_table(), sep="\n\n")
    return status


if __name__ == "__main__":
    try:
        sys.exit(compare(parse_arguments()))
    except SalternError as error:
        sys.exit(f"error: {error}")
