"""Real engines behind a real socket, on threads of the test's process, with a small supervisor."""

import asyncio
import socket
import threading
import time

from saltern.contracts.client import EngineInfo
from saltern.contracts.request import ACCEPTED
from saltern.contracts.state.board import Board
from saltern.engine.thread import EngineThread
from saltern.transport.unix.server import EngineServer
from tests.engine.rig import Answer

DEADLINE_S = 30
ROOMY = {"blocks": 256, "max_num_batched_tokens": 16}


class Dies(Exception):
    """Raised in a step, it ends that engine. Its argument is the cause to record."""


def make_info(fingerprint="fp_first"):
    numbers = {field: 1 for field, kind in EngineInfo.__annotations__.items() if kind is int}
    return EngineInfo(fingerprint=fingerprint, backend="native", cpu_tier="scalar", **numbers)


class Site:
    """`before_step` is given the slices of every step of every engine."""

    def __init__(self, folder, make_rig, *, max_queued_requests=1024, **options):
        self.path, self.board = folder / "engine.sock", Board()
        self.listener = socket.create_server(str(self.path), family=socket.AF_UNIX)
        self.info, self.options = make_info(), ROOMY | options
        self.before_step = lambda slices: None
        self.before_restart = lambda: None
        self._make_rig, self._max_queued = make_rig, max_queued_requests
        self.restarts = True
        self._lock = threading.Lock()
        self._start()
        self._supervisor = threading.Thread(target=self._supervise)
        self._supervisor.start()

    @property
    def deaths(self):
        deaths = self.board.processes().deaths
        return deaths[-1].number if deaths else 0

    def close(self):
        with self._lock:
            self.restarts = False
            self.engine.stop()
        self._supervisor.join()
        self.listener.close()

    def _start(self):
        self.rig = self._make_rig(board=self.board, **self.options)
        forward, self._cause = self.rig.runner.forward, "killed"

        def watched(slices):
            try:
                self.before_step(slices)
            except Dies as death:
                self._cause = death.args[0]
                raise
            forward(slices)

        self.rig.runner.forward = watched
        self.engine = EngineThread(self.rig.engine, max_queued_requests=self._max_queued)
        self.board.update(phase="ready")
        self.server = EngineServer(self.engine, self.info, self.listener.dup())

    def _supervise(self):
        while True:
            self.engine.wait()
            self.server.close()
            self.board.record_death(self._cause, f"it met a test's {self._cause}.")
            self.before_restart()
            with self._lock:
                if not self.restarts:
                    return
                self._start()


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 2 * DEADLINE_S))


async def collect(client, request):
    accepted, *deltas = [delta async for delta in client.generate(request)]
    assert accepted == ACCEPTED not in deltas
    return Answer(deltas)


async def collect_all(client, requests):
    """The answer to each, or its error."""
    calls = (collect(client, request) for request in requests)
    return await asyncio.gather(*calls, return_exceptions=True)


async def until(client, **wanted):
    deadline = time.monotonic() + DEADLINE_S
    while True:
        load = await client.load()
        now = {"running": load.running_requests, "queued": load.queued_requests}
        if wanted.items() <= (now | {"blocks": load.used_kv_blocks}).items():
            return
        assert time.monotonic() < deadline, load
        await asyncio.sleep(0.002)


def wait_for(condition):
    """Blocks, and so holds up the event loop that it is called on."""
    deadline = time.monotonic() + DEADLINE_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)
