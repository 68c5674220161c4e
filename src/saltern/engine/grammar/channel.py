"""How the engine starts a grammar's process and talks to it, without ever blocking."""

from __future__ import annotations

import select
import socket
import tempfile
from contextlib import suppress

from msgspec.msgpack import Decoder, encode

from saltern.contracts.spawning import spawn
from saltern.engine.grammar.wire import READ_BYTES, Reply, Words, framed, take_frame

_REPLY = Decoder(Reply)


class Channel:
    """The socket to one grammar's process, which ends when this is closed."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.lost = False
        self._socket = connection
        self._unsent = bytearray()
        self._unread = bytearray()

    def send(self, message: object) -> None:
        """It leaves with the next `flush`."""
        self._unsent += framed(message)

    def flush(self) -> None:
        if not self._unsent:
            return
        try:
            del self._unsent[: self._socket.send(self._unsent, socket.MSG_NOSIGNAL)]
        except OSError:  # the socket is full, or `receive` will find it closed
            return

    def watch(self, poller: select.poll) -> None:
        poller.register(self._socket, select.POLLIN | (select.POLLOUT if self._unsent else 0))

    def receive(self) -> list[Reply]:
        """Return what has arrived, and set `lost` if that is the last."""
        unread, size = self._unread, READ_BYTES
        try:
            while size == READ_BYTES:
                unread += (data := self._socket.recv(READ_BYTES))
                size = len(data)
            self.lost = not size
        except BlockingIOError:
            pass
        except OSError:
            self.lost = True
        replies = []
        while unread and (payload := take_frame(unread)) is not None:
            replies.append(_REPLY.decode(payload))
        return replies

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # a fork of this process may hold a copy
        self._socket.close()


class Forker:
    """Runs `worker.py`, from the first grammar on."""

    def __init__(self, words: Words) -> None:
        self._control, theirs = socket.socketpair()
        with theirs, tempfile.TemporaryFile() as vocabulary:
            vocabulary.write(encode(words))
            vocabulary.seek(0)
            self._process = spawn(
                "saltern.engine.grammar.worker",
                str(theirs.fileno()),
                stdin=vocabulary,
                descriptors=[theirs.fileno()],
            )
        self._control.setblocking(False)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def fork(self) -> Channel:
        """Raises OSError."""
        ours, theirs = socket.socketpair()
        with theirs, suppress(OSError):  # the channel is then lost, like one whose fork failed
            socket.send_fds(self._control, [b"!"], [theirs.fileno()])
        return Channel(ours)

    def close(self) -> None:
        self._control.close()
        self._process.kill()
        self._process.wait()
