"""Real `saltern serve` and `saltern route` processes on loopback, which a test may kill."""

import os
import re
import signal
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx

from benchmarks.shared.process import Server, free_port
from tests.launch.commands import SALTERN, alive, wait_for

NAME = "acme/tiny"


class Node:
    """It starts at once, and `ready` waits. So several can load side by side."""

    def __init__(self, arguments, *, grpc: bool, env=None):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=self.url, timeout=90, trust_env=False)
        self._command = [*SALTERN, *map(str, arguments), "--port", str(self.port)]
        if grpc:
            self.grpc = f"127.0.0.1:{free_port()}"
            self._command += ["--grpc-port", self.grpc.rpartition(":")[2]]
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._env = os.environ | (env or {}) | {"TMPDIR": self._folder.name}
        self._log_file = Path(self._folder.name, "log")
        self._start()

    @property
    def pid(self) -> int:
        return self.process.pid

    @property
    def log(self) -> str:
        """Since the last start."""
        return self._log_file.read_text()

    def pids(self) -> list[int]:
        return Server("", self.pid).pids()

    def ready(self) -> "Node":
        def announced():
            assert self.process.poll() is None, f"it did not start:\n{self.log}"
            return re.search(r" at https?://", self.log)

        wait_for(announced)
        return self

    def load(self) -> dict:
        return self.http.get("/load").json()

    def is_idle(self) -> bool:
        load = self.load()
        return load["running_requests"] == load["queued_requests"] == load["used_kv_blocks"] == 0

    def signal(self, number: int) -> list[int]:
        """Send it to each of its processes, and return them."""
        pids = self.pids() if self.process.poll() is None else []
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, number)
        return pids

    def kill(self) -> None:
        """Like a power cut."""
        pids = self.signal(signal.SIGKILL)
        self.process.wait()
        wait_for(lambda: not any(map(alive, pids)))

    def restart(self) -> "Node":
        """On the same ports. It does not wait."""
        self.kill()
        self._start()
        return self

    def stop(self) -> int:
        self.process.terminate()
        return self.process.wait(60)

    def close(self) -> None:
        self.kill()
        print(self._command, self.log, sep="\n")  # pytest shows it if the test has failed
        self.http.close()
        self._folder.cleanup()

    def _start(self) -> None:
        with self._log_file.open("wb") as log:
            self.process = subprocess.Popen(self._command, env=self._env, stderr=log)


class Fleet(ExitStack):
    """Ends its nodes when it is closed."""

    def __init__(self, model: Path):
        super().__init__()
        self.model = model

    def serve(self, *flags, env=None) -> Node:
        small = ("--threads", 1, "--served-model-name", NAME)
        return self._keep(Node(("serve", self.model, *small, *flags), grpc=True, env=env))

    def route(self, *flags, env=None) -> Node:
        return self._keep(Node(("route", *flags), grpc=False, env=env))

    def _keep(self, node: Node) -> Node:
        self.callback(node.close)
        return node
