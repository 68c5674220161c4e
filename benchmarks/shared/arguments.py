"""The options that the measuring commands share."""

import argparse

from benchmarks.shared.contenders import QUANTIZATIONS
from saltern.backends.machine import usable_cpus
from saltern.contracts.options import DEFAULT_MODEL


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def common_parser(name: str, about: str | None, *, bits: list[int]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{name}", description=about)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="default: %(default)s")
    parser.add_argument("--threads", type=count, default=usable_cpus(), help="default: %(default)s")
    parser.add_argument(
        "--bits",
        nargs="+",
        type=int,
        choices=list(QUANTIZATIONS),
        default=bits,
        help="default: %(default)s",
    )
    return parser
