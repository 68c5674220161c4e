"""The options that the measuring commands share, and how each of them ends."""

import argparse
import sys
from collections.abc import Callable
from typing import NoReturn

from benchmarks.shared.contenders import QUANTIZATIONS
from saltern.backends.machine import usable_cpus
from saltern.contracts.errors import SalternError
from saltern.contracts.options import DEFAULT_MODEL

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT = "default: %(default)s"


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def model_parser(
    name: str, about: str | None, *, model: str = DEFAULT_MODEL, threads: bool = False
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{name}", description=about)
    parser.add_argument("--model", default=model, help=DEFAULT)
    if threads:
        parser.add_argument("--threads", type=count, default=usable_cpus(), help=DEFAULT)
    return parser


def common_parser(
    name: str, about: str | None, *, bits: list[int], model: str = DEFAULT_MODEL
) -> argparse.ArgumentParser:
    """With the model, the threads and the precisions."""
    parser = model_parser(name, about, model=model, threads=True)
    parser.add_argument(
        "--bits", nargs="+", type=int, choices=list(QUANTIZATIONS), default=bits, help=DEFAULT
    )
    return parser


def exit_with(main: Callable[[], int | None], *expected: type[Exception]) -> NoReturn:
    """Exit with the status that `main` returns. Expected errors, and ours, get one line."""
    errors: tuple[type[Exception], ...] = (SalternError, *expected)
    try:
        sys.exit(main())
    except errors as error:
        sys.exit(f"error: {error}")
