"""Drives a peer that runs in a worker, which takes a job per line and answers with a line."""

import io
import json
import os
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from saltern.launch.commands.bench.timing import BenchError
from saltern.launch.commands.bench.workloads import Workload

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "NNCF_CI": "1", "CI": "true"}

Ask = Callable[[object], Any]
"""Sends a job as JSON, and returns the answer."""


def script_command(python: Path, script: str, *arguments: object) -> list[str]:
    """Run one of this folder's workers in a peer's own environment, which lacks saltern."""
    return [str(python), "-I", str(Path(__file__).with_name(script)), *map(str, arguments)]


@contextmanager
def worker(peer: str, command: Sequence[str]) -> Iterator[Ask]:
    pipe, variables = subprocess.PIPE, os.environ | OFFLINE
    # Jobs are not buffered, or one that a dead worker never took would fail again on closing.
    with subprocess.Popen(command, bufsize=0, stdin=pipe, stdout=pipe, env=variables) as child:
        assert child.stdin and isinstance(child.stdout, io.RawIOBase)
        jobs, answers = child.stdin, io.BufferedReader(child.stdout)

        def ask(job: object) -> Any:
            try:
                jobs.write(json.dumps(job).encode() + b"\n")
                return json.loads(answers.readline())
            except (OSError, ValueError) as error:
                raise BenchError(f"{peer} gave no result; its messages are above") from error

        try:
            yield ask
        finally:
            child.kill()


@contextmanager
def piped(peer: str, command: Sequence[str]) -> Iterator[Callable[[Workload], float]]:
    """Yield a function that runs a workload in the worker and returns its wall time."""
    with worker(peer, command) as ask:
        yield partial(_time, peer, ask)


def _time(peer: str, ask: Ask, workload: Workload) -> float:
    prompts = workload.draw_prompts()
    reply = ask({"prompts": prompts, "n": workload.n, "new_tokens": workload.new_tokens})
    wanted = workload.requests * workload.n * workload.new_tokens
    if reply["tokens"] != wanted:
        raise BenchError(f"asked for {wanted} new tokens, but {peer} made {reply['tokens']}")
    return float(reply["wall_s"])
