"""Measure what KV events cost: in CPU time, end to end, and for a snapshot.

The cost is far below what a shared machine drifts, so the count of CPU time is the finer figure.
"""

import asyncio
import gc
import hashlib
import socket
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, aclosing, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

import uvicorn
import uvloop
import zmq

from benchmarks.shared.arguments import DEFAULT, SMALL_MODEL, common_parser, count, exit_with
from benchmarks.shared.contenders import QUANTIZATIONS, Setup, saltern_command
from benchmarks.shared.process import Server, running
from benchmarks.shared.tables import print_header, print_row
from benchmarks.split import describe
from saltern import LLM, SamplingParams
from saltern.contracts.kv_events import Cursor, EventPage, KvEvent
from saltern.contracts.tenancy import Namespace
from saltern.engine.kv.governor import Governor
from saltern.engine.kv.index import Entry, PrefixIndex
from saltern.engine.local import LocalEngine
from saltern.frontends.http import ServerContext, create_app
from saltern.launch.commands.api_client import Target
from saltern.launch.commands.bench.timing import BenchError, time_workload
from saltern.launch.commands.bench.workloads import WARM_UP, WORKLOADS
from saltern.transport.unix.client import SocketEngine
from saltern.transport.unix.messages import pack_reply
from saltern.transport.unix.server import EngineServer

_BATCH = WORKLOADS["batch"]
_ANY_PORT = "tcp://127.0.0.1:0"
_SNAPSHOT_BLOCKS = 100_000
_STREAM = "/kv_cache_events/stream"


@contextmanager
def readers(url: str, endpoint: str, *, stalled: bool = False) -> Iterator[None]:
    """One of each kind. Stalled ones have the smallest buffers, and never read."""
    with zmq.Context() as context, context.socket(zmq.SUB) as subscriber, socket.socket() as sse:
        subscriber.linger = 0
        if stalled:
            subscriber.rcvhwm, subscriber.rcvbuf = 1, 1024
            sse.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
            sse.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)
        subscriber.subscribe(b"")
        subscriber.connect(endpoint)
        sse.connect(("127.0.0.1", urlsplit(url).port))
        sse.sendall(f"GET {_STREAM} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
        if not sse.recv(12).endswith(b"200"):
            raise BenchError("The event stream was refused.")
        with ThreadPoolExecutor(1) as thread:
            heard = None if stalled else thread.submit(_drain, sse)
            try:
                yield
            finally:
                sse.shutdown(socket.SHUT_RDWR)
        frames = iter(lambda: subscriber.recv() if subscriber.poll(0) else b"end", b"end")
        if heard and not (heard.result() and any(b"BlockStored" in each for each in frames)):
            raise BenchError("A reader got no stored blocks.")


def _drain(sse: socket.socket) -> bool:
    stored = False
    with suppress(ConnectionError):
        while data := sse.recv(2**20):
            stored = stored or b"stored_block" in data
    return stored


class _QuietServer(uvicorn.Server):
    async def main_loop(self) -> None:
        """uvicorn's own wakes ten times a second, with or without events."""
        while not self.should_exit:
            await asyncio.sleep(2)


@contextmanager
def frontend(llm: LLM) -> Iterator[str]:
    """As in `saltern serve` it is behind the engine's socket, but it serves nothing else."""
    engine = llm.engine
    assert isinstance(engine, LocalEngine)
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as port:
        path = Path(folder, "engine.sock")
        listener = socket.create_server(str(path), family=socket.AF_UNIX)
        client = SocketEngine(path, engine.board)
        app = create_app(ServerContext(model=replace(llm.served, control=client)))
        web = _QuietServer(uvicorn.Config(app, log_level="error"))
        job = llm.served.prepare([1], SamplingParams(max_tokens=1), request_id="held")

        async def serve() -> None:
            async with aclosing(client.generate(job.request)) as held:
                await anext(held)  # under load, open requests keep the connection open likewise
                await web.serve([port])

        thread = threading.Thread(target=uvloop.run, args=(serve(),), name="frontend", daemon=True)
        with closing(EngineServer(engine.host, llm.served.info, listener)):
            thread.start()
            url = f"http://127.0.0.1:{port.getsockname()[1]}"
            Server(url, 0).ask("/health")
            yield url
            web.should_exit = True
            thread.join()


def _thread_times_s() -> Counter[str]:
    names = {thread.native_id: thread.name for thread in threading.enumerate()}
    times: Any = Counter()
    for task in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # it has just ended
            name = names.get(int(task.name)) or (task / "comm").read_text().partition("/")[0]
            times[name] += int((task / "schedstat").read_text().split()[0]) / 1e9
    return Counter(times)


def cpu_share(llm: LLM, url: str, rounds: int) -> None:
    engine_s = 0.0

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            nonlocal engine_s
            started_s = time.thread_time()
            result = method(*arguments, **keywords)
            engine_s += time.thread_time() - started_s
            return result

        return call

    params = SamplingParams(max_tokens=_BATCH.new_tokens, temperature=0, ignore_eos=True)
    with readers(url, str(llm.served.info.kv_events_endpoint)), ExitStack() as patches:
        for owner, names in ((PrefixIndex, ("add", "remove")), (Governor, ("flush", "obey"))):
            for name in names:
                patches.enter_context(patch.object(owner, name, timed(vars(owner)[name])))
        before, started_s = _thread_times_s(), time.perf_counter()
        for _ in range(rounds):
            llm.generate(_BATCH.draw_prompts(), params)
            llm.resource_governor.evict()  # as in a full cache, each block is also removed
        wall_s = time.perf_counter() - started_s
        time.sleep(0.3)  # the last events are on their way
        spent = _thread_times_s() - before
    parts = {
        "Engine thread: noting, flushing, answering": engine_s,
        "Engine's socket thread": spent["saltern-server"],
        "Publisher, and ZeroMQ's threads at both ends": spent["saltern-events"] + spent["ZMQbg"],
        "Frontend": spent["frontend"],
    }
    print_header(f"CPU time for a batch of {wall_s / rounds:.2f} s", "ms", "Share")
    for name, seconds in (parts | {"All": sum(parts.values())}).items():
        print_row(name, f"{1000 * seconds / rounds:.1f}", f"{seconds / wall_s:.2%}")


def snapshot(llm: LLM, url: str, chain_blocks: int) -> None:
    """The cache is made up, since no model here fills so many blocks in minutes."""
    index, parent = PrefixIndex((_SNAPSHOT_BLOCKS,)), None
    for number in range(_SNAPSHOT_BLOCKS):
        digest = hashlib.sha256(b"%d" % number).digest()
        parent = parent if number % chain_blocks else None
        index.add(parent := Entry(digest, parent, Namespace(cache_salt="s"), bytes(64), number))
    index.take_changes()
    gc.freeze()
    started_s = time.thread_time()
    events = [KvEvent(1, *each) for each in enumerate(index.snapshot())]
    pack_reply(0, page := EventPage(events, Cursor(1, len(events) - 1), True))
    engine_ms = (time.thread_time() - started_s) * 1000 * 10_000 / _SNAPSHOT_BLOCKS
    answer: Future[EventPage] = Future()
    answer.set_result(page)
    server, waits_s = Server(url, 0), [0.0]

    def read() -> int:
        with server.open("/kv_cache_events", {}) as reply:
            return sum(map(len, iter(lambda: reply.read(2**20), b"")))

    assert isinstance(llm.engine, LocalEngine)
    with patch.object(llm.engine.host, "call", lambda _: answer), ThreadPoolExecutor(1) as thread:
        started_s, size_bytes = time.perf_counter(), thread.submit(read)
        while not size_bytes.done():
            asked_s = time.perf_counter()
            server.ask("/health")
            waits_s.append(time.perf_counter() - asked_s)
            time.sleep(0.005)
    print(
        f"A snapshot in chains of {chain_blocks}: {engine_ms:.1f} ms of the engine's thread per "
        f"10,000 blocks. {_SNAPSHOT_BLOCKS:,} blocks are {size_bytes.result() / 1e6:.0f} MB of "
        f"JSON, sent in {time.perf_counter() - started_s:.1f} s; "
        f"the slowest /health took {1000 * max(waits_s):.0f} ms."
    )


def end_to_end(setup: Setup, bits: int, rounds: int) -> None:
    """One server takes turns at each condition, so that all have the same memory and threads."""
    with running([*saltern_command(setup, bits=bits), "--kv-events-endpoint", _ANY_PORT]) as server:
        target, endpoint = Target(url=server.url), server.ask("/server_info")["kv_events_endpoint"]
        time_workload(target, WARM_UP)
        walls_s: dict[str, list[float]] = {"no": [], "live": [], "stalled": []}
        for number in range(rounds):
            for name in (list(walls_s) * 2)[number % 3 :][:3]:
                server.ask("/reset_prefix_cache", {})
                with ExitStack() as held:
                    if name != "no":
                        held.enter_context(readers(server.url, endpoint, stalled=name == "stalled"))
                    walls_s[name].append(time_workload(target, _BATCH).wall_s)
    for name, walls in walls_s.items():
        ratios = [wall / plain for wall, plain in zip(walls, walls_s["no"], strict=True)]
        extra = "" if name == "no" else f", extra time {describe(ratios)}"
        print(f"With {name} readers: {min(walls):.2f} to {max(walls):.2f} s{extra}")


def main() -> None:
    parser = common_parser("events", __doc__, bits=[16], model=SMALL_MODEL)
    parser.add_argument("--rounds", type=count, default=3, help=DEFAULT)
    given = parser.parse_args()
    if given.rounds < 2:
        parser.error("--rounds must be at least 2")
    sys.setswitchinterval(0.001)  # as in a frontend
    for bits in given.bits:
        options = {"device": "cpu", "threads": given.threads, "quantization": QUANTIZATIONS[bits]}
        with (
            LLM(given.model, kv_events_endpoint=_ANY_PORT, speculative="none", **options) as llm,
            frontend(llm) as url,
        ):
            llm.generate(WARM_UP.draw_prompts())
            gc.freeze()
            cpu_share(llm, url, given.rounds)
            for chain_blocks in (16, 1):
                snapshot(llm, url, chain_blocks)
        end_to_end(Setup(model=given.model, threads=given.threads), bits, given.rounds)


if __name__ == "__main__":
    exit_with(main)
