"""Times a peer that runs in a worker, which takes a job per line and answers with a line."""

import json
import os
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from saltern.launch.commands.bench.timing import BenchError
from saltern.launch.commands.bench.workloads import Workload

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "NNCF_CI": "1", "CI": "true"}


@contextmanager
def piped(peer: str, command: Sequence[str]) -> Iterator[Callable[[Workload], float]]:
    """Yield a function that runs a workload in the worker and returns its wall time."""
    pipe = subprocess.PIPE
    variables = os.environ | OFFLINE
    with subprocess.Popen(command, bufsize=0, stdin=pipe, stdout=pipe, env=variables) as child:
        try:
            yield partial(_time, peer, child)
        finally:
            child.kill()


def _time(peer: str, child: subprocess.Popen[bytes], workload: Workload) -> float:
    assert child.stdin and child.stdout
    job = {"prompts": workload.draw_prompts(), "n": workload.n, "new_tokens": workload.new_tokens}
    try:
        child.stdin.write(json.dumps(job).encode() + b"\n")
        reply = json.loads(child.stdout.readline())
    except (OSError, ValueError) as error:
        raise BenchError(f"{peer} gave no result; its messages are above") from error
    wanted = workload.requests * workload.n * workload.new_tokens
    if reply["tokens"] != wanted:
        raise BenchError(f"asked for {wanted} new tokens, but {peer} made {reply['tokens']}")
    return float(reply["wall_s"])
