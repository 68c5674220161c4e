"""Chooses a CPU tier and loads its kernels."""

import ctypes
import functools
import os
import weakref
from importlib import metadata
from pathlib import Path

from saltern.backends.cpu import abi
from saltern.contracts.errors import InvalidOption, SalternError

_REINSTALL = "Install saltern again: run `pip install .` in its folder."


def available_tiers() -> tuple[str, ...]:
    """The tiers that this CPU runs, best last."""
    return tuple(load_kernels("scalar").saltern_tiers().decode().split())


def choose_tier() -> str:
    tiers = available_tiers()
    tier = os.environ.get("SALTERN_CPU_TIER") or tiers[-1]
    if tier not in tiers:
        raise InvalidOption(
            f"SALTERN_CPU_TIER is {tier!r}, but this CPU runs only: {', '.join(tiers)}"
        )
    return tier


def kernels_path(tier: str) -> Path:
    # Not beside this file: an editable install keeps built files apart from the sources.
    name = f"saltern/backends/cpu/kernels-{tier}.so"
    return Path(str(metadata.distribution("saltern").locate_file(name)))


@functools.cache
def load_kernels(tier: str) -> ctypes.CDLL:
    path = kernels_path(tier)
    try:
        kernels = ctypes.CDLL(str(path))
    except OSError as error:
        raise SalternError(f"The {tier} kernels do not load: {error}. {_REINSTALL}") from error
    found = (ctypes.c_int32 * len(abi.EXPECTED_ABI))()
    kernels.saltern_abi(found)
    if tuple(found) != abi.EXPECTED_ABI:
        raise SalternError(f"{path} was built from other sources than this code. {_REINSTALL}")
    for name, (result, arguments) in abi.FUNCTIONS.items():
        function = getattr(kernels, name)
        function.restype, function.argtypes = result, arguments
    return kernels


class ThreadPool:
    """The kernels' threads. The thread that calls a kernel counts as one of them."""

    def __init__(self, kernels: ctypes.CDLL, threads: int) -> None:
        self.kernels, self.threads = kernels, threads
        self.address: int = kernels.saltern_pool_open(threads)
        if not self.address:
            raise InvalidOption(f"The system refused to start {threads} threads. Lower --threads.")
        self.close = weakref.finalize(self, kernels.saltern_pool_close, self.address)
        self.close.atexit = False  # a daemon thread may still be inside a kernel
