"""The options of `saltern bench`."""

from dataclasses import dataclass

from saltern.contracts.option_kinds import Count, Secret, SomeOf, Switch, Text
from saltern.contracts.option_sets import Options, option
from saltern.launch.commands.bench.workloads import WORKLOADS


@dataclass(frozen=True, kw_only=True)
class BenchOptions(Options):
    model: str | None = option(
        None, Text("NAME"), "Server", "the model to ask for (default: the first that it lists)"
    )
    api_key: str | None = option(None, Secret(), "Server", "the server's key")
    workload: tuple[str, ...] | None = option(
        None, SomeOf(tuple(WORKLOADS)), "Runs", "the workloads to run (default: all)"
    )
    repeat: int = option(2, Count(), "Runs", "runs of each workload; the fastest counts")
    json: bool = option(False, Switch(), "Runs", "print a JSON line for each workload")
