"""Starts one of saltern's modules in a process of its own."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import IO


def spawn(
    module: str,
    argument: str,
    *,
    stdin: int | IO[bytes],
    stdout: int | None = None,
    descriptors: Sequence[int],
    defaults: Mapping[str, str] | None = None,
) -> subprocess.Popen[bytes]:
    """It inherits `descriptors`. `defaults` are variables that it gets unless they are set here."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, argument],
        stdin=stdin,
        stdout=stdout,
        pass_fds=descriptors,
        env={
            **(defaults or {}),
            **os.environ,
            "OPENBLAS_NUM_THREADS": "1",  # numpy's pool would take cores from the kernels
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),  # the same saltern as here
        },
        process_group=0,  # out of the reach of Ctrl-C, which is for its parent to act on
    )
