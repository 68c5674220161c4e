"""Check the torch backend on a GPU, and time it against vLLM, or else against transformers.

The exit status is 1 if a check fails. Speed is reported beside its target, and fails nothing.
"""

import argparse
import shutil
import subprocess
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

from benchmarks.gpu.checks import Finding, Subject, check_answers, check_exactness
from benchmarks.gpu.speed import measure_speed
from benchmarks.shared.arguments import DEFAULT, count, exit_with, model_parser
from saltern.backends.choice import choose
from saltern.backends.machine import cpu_name
from saltern.contracts.options import EngineOptions
from saltern.formats.hub import find_model

_PARTS = ("tests", "answers", "exactness", "speed")
_TESTS = ("tests/gpu", "tests/triton_kernels")


def parse_arguments(words: list[str]) -> argparse.Namespace:
    parser = model_parser("gpu", __doc__, threads=True)
    add = parser.add_argument
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu tries out this command")
    add("--parts", nargs="+", choices=_PARTS, default=_PARTS, help="default: all")
    add("--rounds", type=count, default=3, help=DEFAULT)
    add(
        "--vllm",
        default=shutil.which("vllm") or "none",
        metavar="COMMAND",
        help="the path of vLLM's command, or none for transformers (default: %(default)s)",
    )
    arguments = parser.parse_args(words)
    if arguments.vllm != "none" and shutil.which(arguments.vllm) is None:
        parser.error(f"--vllm: {arguments.vllm} is not a command")
    return arguments


def run_tests(device: str) -> Iterator[Finding]:
    words = [*(["--gpu"] if device == "cuda" else []), *_TESTS]
    command = [sys.executable, "-m", "pytest", "-q", "-rs", *words]
    status = subprocess.run(command, cwd=Path(__file__).parents[2], stdout=sys.stderr).returncode
    yield Finding(f"pytest {' '.join(words)}", f"exit status {status}", status == 0)


def main(words: list[str]) -> int:
    arguments = parse_arguments(words)
    choose(EngineOptions(backend="torch", device=arguments.device))  # raises, with the remedy
    import torch

    subject = Subject(find_model(arguments.model), arguments.device, arguments.threads)
    vllm = None if arguments.vllm == "none" else arguments.vllm
    parts = {
        "tests": run_tests(subject.device),
        "answers": check_answers(subject),
        "exactness": check_exactness(subject),
        "speed": measure_speed(subject, vllm, arguments.rounds),
    }
    name = torch.cuda.get_device_name() if subject.device == "cuda" else f"{cpu_name()} (no GPU)"
    print(f"{arguments.model} on {name}, torch {torch.__version__}", flush=True)
    status = 0
    for part in arguments.parts:
        for finding in _guarded(part, parts[part]):
            verdict = {True: "pass", False: "FAIL", None: ""}[finding.passed]
            print(f"{part:<10}{verdict:<5}{finding.subject}: {finding.result}", flush=True)
            status |= finding.passed is False
    return status


def _guarded(part: str, findings: Iterator[Finding]) -> Iterator[Finding]:
    """Time on a GPU is scarce, so one part's failure does not stop the others."""
    try:
        yield from findings
    except Exception as error:  # Triton's errors share no narrower base with torch's
        traceback.print_exc()
        yield Finding(f"{part} stopped with {type(error).__name__}", str(error), False)


if __name__ == "__main__":
    exit_with(lambda: main(sys.argv[1:]))
