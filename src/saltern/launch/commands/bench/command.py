"""`saltern bench`: time a running server, and print a row for each workload."""

import dataclasses
import json
import signal
from typing import Any

from saltern.contracts.errors import SalternError
from saltern.launch.commands.api_client import Target, listed_models
from saltern.launch.commands.bench.options import BenchOptions
from saltern.launch.commands.bench.timing import time_workload
from saltern.launch.commands.bench.workloads import WARM_UP, WORKLOADS

_HEADER = (
    f"{'workload':<10}{'wall s':>9}{'output tok/s':>14}{'prompt tok/s':>14}{'first token s':>15}"
)
_ROW = (
    "{workload:<10}{wall_s:>9.3f}{output_tok_s:>14.1f}{prompt_tok_s:>14.1f}{median_ttft_s:>15.3f}"
)


def bench(url: str, options: BenchOptions) -> int:
    """A workload that fails does not stop the others, but the exit status is 1."""
    # There is nothing to clean up, and the client threads would hold a KeyboardInterrupt back.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    target = Target(url=url, model=options.model, api_key=options.api_key)
    if options.model is None:
        target = dataclasses.replace(target, model=next(iter(listed_models(target)), None))
    time_workload(target, WARM_UP)

    if not options.json:
        print(_HEADER)
    status = 0
    for name in options.workload or WORKLOADS:
        try:
            row, layout = _measure(target, name, options.repeat), _ROW
        except SalternError as error:
            row, layout = {"workload": name, "error": str(error)}, "{workload:<10}failed: {error}"
            status = 1
        print(json.dumps(row) if options.json else layout.format_map(row), flush=True)
    return status


def _measure(target: Target, name: str, repeat: int) -> dict[str, Any]:
    workload = WORKLOADS[name]
    timings = [time_workload(target, workload) for _ in range(repeat)]
    best = min(timings)
    requests_per_s = workload.requests / best.wall_s
    return {
        "workload": name,
        "wall_s": round(best.wall_s, 4),
        "output_tok_s": round(requests_per_s * workload.n * workload.new_tokens, 1),
        "prompt_tok_s": round(requests_per_s * workload.prompt_tokens, 1),
        "median_ttft_s": round(best.first_token_s, 4),
        "all_wall_s": [round(timing.wall_s, 4) for timing in timings],
    }
