"""Sends the blocks of a prefill engine's sessions, on threads of its own."""

import logging
import socket
import threading
import time
from contextlib import suppress

from saltern.backends.runner import NO_BLOCK
from saltern.engine.handoff.sessions import Held, Sessions
from saltern.engine.handoff.trust import Trust
from saltern.engine.handoff.wire import QUESTION, Channel, Claim, Free, Verdict

logger = logging.getLogger(__name__)

_MAX_CONNECTIONS = 256  # more wait in the listener's backlog
_PAUSE_S = 0.1
_UNKNOWN = "This KV session has expired, or was pulled or freed already."


class BlockServer:
    def __init__(
        self, listener: socket.socket, sessions: Sessions, trust: Trust, timeout_s: float
    ) -> None:
        self._listener = listener
        self._sessions = sessions
        self._trust = trust
        self._timeout_s = timeout_s
        self._room = threading.Semaphore(_MAX_CONNECTIONS)
        self._closed = False
        self._thread = threading.Thread(target=self._accept, name="saltern-blocks", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Free the port. A transfer under way ends with its session."""
        self._closed = True
        self._room.release()
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._thread.join(1.0)
        self._listener.close()

    def _accept(self) -> None:
        while self._room.acquire() and not self._closed:
            try:
                connection, _ = self._listener.accept()
                threading.Thread(
                    target=self._serve, args=(connection,), name="saltern-send", daemon=True
                ).start()
            except (OSError, RuntimeError) as error:  # too many files or threads, which may pass
                self._room.release()
                if not self._closed:
                    logger.warning("A decode engine cannot be served: %s.", error)
                    time.sleep(_PAUSE_S)

    def _serve(self, connection: socket.socket) -> None:
        try:
            with connection:
                channel = Channel(connection, self._trust, self._timeout_s, serving=True)
                match channel.receive(QUESTION):
                    case Free(ids):
                        for each in ids:
                            self._sessions.end(each)
                    case Claim() as claim:
                        self._answer(channel, claim)
        except OSError as error:  # a decode engine logs its own failures
            logger.debug("A connection for KV blocks ended early: %s.", error)
        finally:
            self._room.release()

    def _answer(self, channel: Channel, claim: Claim) -> None:
        if (held := self._sessions.claim(claim.id)) is None:
            return channel.send(Verdict("unknown", _UNKNOWN))
        try:
            if reason := held.subject.mismatch(claim.subject):
                return channel.send(Verdict("refused", reason))
            channel.send(Verdict("granted"))
            self._send(channel, held, slice(claim.first, claim.first + claim.count))
        finally:
            self._sessions.end(held.id)

    def _send(self, channel: Channel, held: Held, run: slice) -> None:
        buffers = bytearray(self._trust.block_bytes), bytearray(self._trust.window_bytes)
        for pair in zip(held.blocks[run], held.window_blocks[run], strict=True):
            for block, buffer in zip(pair, buffers, strict=True):
                if block != NO_BLOCK:
                    held.runner.read_block(block, buffer)
                    if held.ended:  # so the copy may be of another's block
                        return
                    channel.send_block(buffer)
