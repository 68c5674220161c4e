"""Runs the `saltern` command as a user would: in a process of its own."""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.shared.process import Server

SALTERN = (sys.executable, "-m", "saltern")


@dataclass(frozen=True)
class Serving:
    process: subprocess.Popen
    log_file: Path
    temporary: Path  # its TMPDIR

    @property
    def log(self) -> str:
        return self.log_file.read_text()

    @property
    def url(self) -> str:
        """Waits until the server is ready."""

        def announced() -> re.Match[str] | None:
            running = self.process.poll() is None
            found = re.search(r" at (https?://\S+) ", self.log)
            assert found or running, f"the server did not start:\n{self.log}"
            return found

        return wait_for(announced)[1]

    def pids(self) -> list[int]:
        return Server("", self.process.pid).pids()

    def child(self, role: str) -> int:
        """Waits for a process with this on its command line."""
        return wait_for(lambda: [pid for pid in self.pids() if role in command_line(pid)])[0]

    def assert_nothing_is_left(self, pids: list[int]) -> None:
        wait_for(lambda: not any(map(alive, pids)) and not any(self.temporary.iterdir()))


def alive(pid: int) -> bool:
    """Until its last thread has closed its files, which comes after it loses its command line."""
    try:
        status = Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False
    return not re.search(r"State:\sZ.*Threads:\s1\n", status, re.DOTALL)


def command_line(pid: int) -> str:
    try:
        return Path(f"/proc/{pid}/cmdline").read_text()
    except OSError:
        return ""


def wait_for(condition: Callable[[], Any]) -> Any:
    deadline = time.monotonic() + 90
    while not (found := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return found


def saltern(*arguments: object, **keywords) -> subprocess.CompletedProcess:
    command = [*SALTERN, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **keywords)


@contextmanager
def starting(
    *arguments: object, prefix: tuple[str, ...] = (), env=os.environ, **keywords
) -> Iterator[Serving]:
    command = [*prefix, *SALTERN, "serve", "--port", "0", *map(str, arguments)]
    with (
        tempfile.NamedTemporaryFile("ab") as log,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary,
        subprocess.Popen(
            command, env=env | {"TMPDIR": temporary}, **{"stderr": log} | keywords
        ) as process,
    ):
        try:
            yield Serving(process, Path(log.name), Path(temporary))
        finally:
            process.kill()
            print(Path(log.name).read_text())  # pytest shows it if the test has failed


@contextmanager
def serving(*arguments: object, **keywords) -> Iterator[Serving]:
    with starting(*arguments, **keywords) as server:
        assert server.url
        yield server
