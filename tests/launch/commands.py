"""Runs the `saltern` command as a user would: in a process of its own."""

import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

SALTERN = (sys.executable, "-m", "saltern")


@dataclass(frozen=True)
class Serving:
    process: subprocess.Popen
    url: str
    log: str  # up to and including the start-up line


def saltern(*arguments: object, **keywords) -> subprocess.CompletedProcess:
    command = [*SALTERN, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **keywords)


@contextmanager
def serving(*arguments: object, prefix: tuple[str, ...] = (), **keywords) -> Iterator[Serving]:
    command = [*prefix, *SALTERN, "serve", "--port", "0", *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **keywords) as process:
        try:
            log = ""
            while not (url := re.search(r" at (http://\S+)", log)):
                line = process.stderr.readline()
                assert line, f"the server did not start:\n{log}"
                log += line
            yield Serving(process, url[1], log)
        finally:
            process.kill()
