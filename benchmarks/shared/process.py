"""Runs a server as a child process, for as long as it is measured."""

import json
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPResponse
from pathlib import Path
from typing import Any

from saltern.launch.commands.bench.timing import BenchError

_HOST = "127.0.0.1"
_START_S = 900  # a first start may download and pack a model
_STOP_S = 30


@dataclass(frozen=True, slots=True)
class Server:
    url: str
    pid: int
    key: str | None = None

    @property
    def headers(self) -> dict[str, str]:
        keyed = {} if self.key is None else {"Authorization": f"Bearer {self.key}"}
        return {"Content-Type": "application/json", **keyed}

    def open(self, path: str, body: object = None) -> HTTPResponse:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, self.headers)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        response: HTTPResponse = direct.open(request, timeout=_START_S)
        return response

    def ask(self, path: str, body: object = None) -> Any:
        with self.open(path, body) as response:
            return json.loads(response.read() or "null")

    def open_requests(self) -> int:
        load = self.ask("/load")
        return int(load["running_requests"] + load["queued_requests"])

    def pids(self) -> list[int]:
        """The server's first process and all its descendants."""
        parents = {}
        for path in Path("/proc").glob("[0-9]*/stat"):
            with suppress(OSError):  # it has just exited
                parents[int(path.parent.name)] = int(
                    path.read_bytes().rpartition(b")")[2].split()[1]
                )
        family = [self.pid]
        for pid in family:
            family.extend(child for child, parent in parents.items() if parent == pid)
        return family

    def peak_mib(self) -> float:
        """The sum of each process's peak resident memory. Shared pages count once in each."""
        statuses = "".join(Path(f"/proc/{pid}/status").read_text() for pid in self.pids())
        return sum(map(int, re.findall(r"VmHWM:\s*(\d+) kB", statuses))) / 1024

    def reset_peak(self) -> None:
        for pid in self.pids():
            Path(f"/proc/{pid}/clear_refs").write_text("5")


def serve_on_cpu(model: str) -> list[str]:
    """The command of a server that leaves any GPU alone, as the recorded figures did."""
    return [sys.executable, "-m", "saltern", "serve", model, "--device", "cpu"]


def free_port() -> int:
    with socket.create_server((_HOST, 0)) as probe:
        return int(probe.getsockname()[1])


def wait_for(
    condition: Callable[[], object], what: str, *, patience_s: float, poll_s: float = 0.05
) -> None:
    """A server that refuses, as with a 503, is waited for too."""
    deadline_s = time.monotonic() + patience_s
    while time.monotonic() < deadline_s:
        with suppress(OSError):
            if condition():
                return
        time.sleep(poll_s)
    raise BenchError(f"Waited {patience_s} s for {what}.")


@contextmanager
def running(command: Sequence[str]) -> Iterator[Server]:
    """Yield the server once it is healthy, and end it afterwards."""
    port = free_port()
    with tempfile.TemporaryFile() as log:
        child = subprocess.Popen(
            [*command, "--host", _HOST, "--port", str(port)], stdout=log, stderr=log
        )
        try:
            server = Server(f"http://{_HOST}:{port}", child.pid)
            if not _wait_until_healthy(server, child):
                log.seek(0)
                output = log.read()[-2000:].decode(errors="replace")
                raise BenchError(f"{' '.join(command)} did not start:\n{output}")
            yield server
        finally:
            child.terminate()
            try:
                child.wait(_STOP_S)
            except subprocess.TimeoutExpired:
                child.kill()
                child.wait()


def _wait_until_healthy(server: Server, child: subprocess.Popen[bytes]) -> bool:
    deadline = time.monotonic() + _START_S
    while child.poll() is None and time.monotonic() < deadline:
        try:
            server.ask("/health")
        except OSError:
            time.sleep(0.05)
        else:
            return True
    return False
