"""Serves an engine on a Unix socket.

The engine's own thread writes each step's news, once per client and without blocking. The server's
thread wakes only to admit or abort a request, or to finish a write that did not fit.
"""

import logging
import select
import socket
import threading
import time
from contextlib import suppress

from saltern.contracts.client import EngineInfo
from saltern.contracts.host import EngineHost
from saltern.transport.unix import messages
from saltern.transport.unix.messages import Hello
from saltern.transport.unix.peer import READ_BYTES, Peer

logger = logging.getLogger(__name__)

_ACCEPT_PAUSE_S = 0.1


class EngineServer:
    """Serves until it is closed or its engine is lost. Then it closes `listener` and hangs up.

    If it fails, it stops the engine, which would otherwise look healthy and serve nobody.
    """

    def __init__(self, engine: EngineHost, info: EngineInfo, listener: socket.socket) -> None:
        self._engine = engine
        self._hello = messages.pack(Hello(info))
        self._listener = listener
        self._peers: dict[int, Peer] = {}  # by descriptor
        self._closing = False
        self._bell, self._ringer = socket.socketpair()
        self._ringer_lock = threading.Lock()  # its descriptor must not be reused under a write
        for each in (listener, self._bell, self._ringer):
            each.setblocking(False)
        self._thread = threading.Thread(target=self._run, name="saltern-server", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Abort every request. The engine stays open."""
        self._closing = True
        self._wake()
        self._thread.join()

    def _wake(self) -> None:
        with self._ringer_lock, suppress(OSError):  # it is ringing already, or closed
            self._ringer.send(b"!")

    def _run(self) -> None:
        try:
            while not self._closing and not any(p.engine_lost for p in self._peers.values()):
                self._turn()
        except Exception as error:
            logger.exception("The engine's socket server has failed.")
            self._engine.stop(f"The engine's socket server has failed with {type(error).__name__}.")
        finally:
            self._listener.close()  # first, so that a client which dials again finds the next one
            for peer in self._peers.values():
                peer.close()
            with self._ringer_lock:
                self._ringer.close()
            self._bell.close()

    def _turn(self) -> None:
        poller = select.poll()
        poller.register(self._listener, select.POLLIN)
        poller.register(self._bell, select.POLLIN)
        for descriptor, peer in self._peers.items():
            poller.register(descriptor, select.POLLIN | (select.POLLOUT if peer.behind else 0))
        for descriptor, _ in poller.poll():
            if descriptor == self._listener.fileno():
                self._accept()
            elif descriptor == self._bell.fileno():
                self._bell.recv(READ_BYTES)
            elif not (peer := self._peers[descriptor]).serve() and not peer.engine_lost:
                self._peers.pop(descriptor).close()

    def _accept(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:  # such as too many open files, which may pass
            logger.warning("The engine cannot accept a client: %s.", error.strerror)
            time.sleep(_ACCEPT_PAUSE_S)
            return
        self._peers[connection.fileno()] = peer = Peer(connection, self._engine, self._wake)
        peer.write(self._hello)
