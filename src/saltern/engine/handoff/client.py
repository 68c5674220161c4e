"""What a decode engine asks of prefill engines, on threads of its own."""

import logging
import threading
import time

from saltern.backends.runner import NO_BLOCK
from saltern.contracts.errors import SessionNotFound, SessionRefused, TransferFailed
from saltern.contracts.handoff import KvSession
from saltern.contracts.option_kinds import Endpoint
from saltern.engine.handoff.trust import Trust
from saltern.engine.handoff.wire import MAX_IDS, VERDICT, Claim, Free, dial
from saltern.engine.kv.landing import Landing

logger = logging.getLogger(__name__)

_Address = tuple[str, int]


class Pull:
    """Fills `blocks` in order. It starts at once, and the engine's thread reads its fields."""

    def __init__(
        self,
        session: KvSession,
        claim: Claim,
        blocks: list[tuple[int, int]],  # each with its window block, or NO_BLOCK
        landing: Landing,
        *,
        trust: Trust,
        timeout_s: float,
        news: threading.Event,
    ) -> None:
        self.arrived = 0
        self.error: SessionRefused | TransferFailed | None = None
        self.done = False  # set last
        self._address = session.host, session.port
        self._claim = claim
        self._blocks = blocks
        self._landing = landing
        self._trust = trust
        self._timeout_s = timeout_s
        self._news = news
        try:
            threading.Thread(target=self._run, name="saltern-pull", daemon=True).start()
        except RuntimeError as error:
            self._fail(error)
            self.done = True

    def _run(self) -> None:
        try:
            self._receive()
        except OSError as error:
            self._fail(error.strerror or error)
        except Exception as error:
            logger.exception("A pull of KV blocks has failed.")
            self._fail(type(error).__name__)
        finally:
            self.done = True
            self._news.set()

    def _receive(self) -> None:
        """It claims the session even if the landing is closed by then, since that frees it."""
        with dial(self._address, self._trust, self._timeout_s) as channel:
            channel.send(self._claim)
            if (verdict := channel.receive(VERDICT)).kind != "granted":
                kind = SessionNotFound if verdict.kind == "unknown" else SessionRefused
                self.error = kind(verdict.reason)
                return
            buffers = bytearray(self._trust.block_bytes), bytearray(self._trust.window_bytes)
            for pair in self._blocks:
                if self._landing.closed:
                    return
                for block, buffer in zip(pair, buffers, strict=True):
                    if block != NO_BLOCK:
                        channel.receive_block(buffer)
                        self._landing.write(block, buffer)
                self.arrived += 1

    def _fail(self, cause: object) -> None:
        self.error = TransferFailed(
            f"The pull of KV blocks from {Endpoint.join(*self._address)} failed "
            f"after {self.arrived} of {len(self._blocks)}: {cause}."
        )


class Releaser:
    """Tells holders which sessions nobody will pull. What it cannot tell them, they let expire."""

    def __init__(self, trust: Trust, timeout_s: float) -> None:
        self._trust = trust
        self._timeout_s = timeout_s
        self._untold: dict[_Address, set[int]] = {}  # each has a thread
        self._threads: dict[_Address, threading.Thread] = {}
        self._lock = threading.Lock()

    def release(self, session: KvSession) -> None:
        address = session.host, session.port
        with self._lock:
            if len(ids := self._untold.setdefault(address, set())) < MAX_IDS:
                ids.add(session.id)
            if address not in self._threads:
                thread = threading.Thread(
                    target=self._tell, args=(address,), name="saltern-release", daemon=True
                )
                try:
                    thread.start()
                except RuntimeError:
                    return
                self._threads[address] = thread

    def wait(self, timeout_s: float) -> None:
        until_s = time.monotonic() + timeout_s
        with self._lock:
            threads = list(self._threads.values())
        for thread in threads:
            thread.join(max(0.0, until_s - time.monotonic()))

    def _tell(self, address: _Address) -> None:
        while True:
            with self._lock:
                if not (ids := self._untold.pop(address, None)):
                    del self._threads[address]
                    return
            try:
                with dial(address, self._trust, self._timeout_s) as channel:
                    channel.send(Free(list(ids)))
            except (OSError, UnicodeError) as error:
                logger.debug("KV sessions at %s are left to expire: %s.", address, error)
