"""Publishes an engine's KV events as vLLM does, from a thread beside the engine's.

It pulls them as any reader does, so neither it nor a subscriber can hold the engine up.
"""

import logging
import math
import os
import socket
import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from pathlib import Path

import zmq

from saltern.contracts.errors import EngineLost
from saltern.contracts.host import EngineHost
from saltern.contracts.kv_events import Cursor, EventPage
from saltern.contracts.operating.cache_commands import ReadEvents
from saltern.contracts.read_pace import ReadPace
from saltern.transport.zeromq.batches import History, pack_batch, pack_batches
from saltern.transport.zeromq.sockets import EventSockets

logger = logging.getLogger(__name__)

HEARTBEAT_S = 5.0
"""After this silence comes an empty batch, whose number shows if the last ones were missed."""

_END = (-1).to_bytes(8, signed=True)


class EventPublisher:
    """It ends with its engine, and closes the sockets. If it fails, it stops the engine.

    `count_file` keeps the next sequence number for the engine that follows this one.
    """

    def __init__(self, engine: EngineHost, sockets: EventSockets, count_file: Path | None) -> None:
        self._engine = engine
        self._sockets = sockets
        self._history: History[zmq.Frame] = History()
        self._cursor: Cursor | None = None
        self._subscribed = False
        self._published_s = time.monotonic()
        self._held = ExitStack()
        self._held.callback(sockets.close)
        self._bell, self._ringer = map(self._held.enter_context, socket.socketpair())
        self._count: int | None = None  # a descriptor
        self._sequence = 0  # the next
        if count_file is not None:
            self._count = os.open(count_file, os.O_RDWR | os.O_CREAT, 0o600)
            self._held.callback(os.close, self._count)
            self._sequence = int.from_bytes(os.read(self._count, 8))
        self._first_sequence = self._sequence
        self._thread = threading.Thread(target=self._run, name="saltern-events", daemon=True)
        self._thread.start()

    def wait(self) -> None:
        """Block until the engine has stopped and the ports are free."""
        self._thread.join()

    def _run(self) -> None:
        try:
            with self._held, suppress(EngineLost):
                self._serve()
        except Exception as error:
            logger.exception("The publisher of KV events has failed.")
            self._engine.stop(f"The publisher of KV events has failed with {type(error).__name__}.")

    def _serve(self) -> None:
        self._publish_page(self._engine.call(ReadEvents()).result())
        poller = zmq.Poller()
        for each in (self._bell.fileno(), self._sockets.live, self._sockets.replay):
            poller.register(each, zmq.POLLIN)
        pace, ask_at_s = ReadPace(), 0.0
        page: Future[EventPage] | None = None  # asked for
        while True:
            pause_ms = math.ceil(1000 * (ask_at_s - time.monotonic()))
            if page is None and pause_ms <= 0:
                page = self._ask()
            ready = dict(poller.poll(pause_ms if page is None else None))
            if self._sockets.live in ready:
                self._welcome()
            if self._sockets.replay in ready:
                self._replay()
            if page is not None and self._bell.fileno() in ready:
                self._bell.recv(1)
                self._publish_page(page.result())
                if self._subscribed and time.monotonic() - self._published_s >= HEARTBEAT_S:
                    self._publish([pack_batch(())])
                if self._history.full:
                    self._shorten_history()
                ask_at_s = time.monotonic() + pace.pause_after(page.result())
                page = None

    def _ask(self) -> Future[EventPage]:
        page = self._engine.call(ReadEvents(self._cursor, HEARTBEAT_S))
        page.add_done_callback(self._ring)
        return page

    def _ring(self, page: object) -> None:
        with suppress(OSError):  # this thread has failed
            self._ringer.send(b"!")

    def _publish_page(self, page: EventPage) -> None:
        self._publish(pack_batches(page.events))
        self._cursor = page.cursor

    def _publish(self, payloads: Iterable[bytes]) -> None:
        for payload in payloads:
            sequence, self._sequence = self._sequence, self._sequence + 1
            if self._count is not None:  # first, so that a kill cannot make a number repeat
                os.pwrite(self._count, self._sequence.to_bytes(8), 0)
            frame = zmq.Frame(payload, copy=True)  # every queue shares this one copy
            self._history.add(sequence, frame)
            if self._subscribed:
                self._sockets.live.send_multipart([b"", sequence.to_bytes(8), frame])
            self._published_s = time.monotonic()

    def _welcome(self) -> None:
        """Nobody can connect in time for an engine's first batch, so that waits for somebody."""
        self._sockets.live.recv()
        if not self._subscribed and self._sequence == self._first_sequence + 1:
            ((sequence, frame),) = self._history.since(self._first_sequence)
            self._sockets.live.send_multipart([b"", sequence.to_bytes(8), frame])
        self._subscribed = True

    def _replay(self) -> None:
        *envelope, start = self._sockets.replay.recv_multipart()
        batches = self._history.since(int.from_bytes(start)) if len(start) == 8 else []
        for sequence, frame in batches:
            self._sockets.replay.send_multipart([*envelope, sequence.to_bytes(8), frame])
        self._sockets.replay.send_multipart([*envelope, _END, b""])

    def _shorten_history(self) -> None:
        """A snapshot can stand for the batches only once they have come exactly as far."""
        snapshot = self._engine.call(ReadEvents()).result()
        while self._cursor != snapshot.cursor:
            page = self._engine.call(ReadEvents(self._cursor)).result()
            if page.snapshot:
                snapshot = page
            elif page.cursor > snapshot.cursor:
                events = [e for e in page.events if e.event_id <= snapshot.cursor.event_id]
                page = EventPage(events, snapshot.cursor, False)
            self._publish_page(page)
        self._history.shorten(zmq.Frame(pack_batch(snapshot.events), copy=True))
