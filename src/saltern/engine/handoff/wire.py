"""The bytes between two engines. docs/internals/formats.md describes them."""

import hmac
import os
import socket
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, TypeVar

import msgspec
from msgspec import Struct

from saltern.contracts.handoff import TRANSFER_VERSION
from saltern.engine.handoff.trust import Subject, Trust

_T = TypeVar("_T")

_GREETING = struct.pack("<8sI", b"saltpd\r\n", TRANSFER_VERSION)
_NONCE_BYTES = _TAG_BYTES = 32
_LENGTH = struct.Struct("<Q")
_MAX_MESSAGE_BYTES = 2**16

MAX_IDS = 4096
"""So many fit one `Free`."""


class Claim(Struct, array_like=True, tag=1):
    """Asks for a run of a session's blocks. The session ends with the connection."""

    id: int
    subject: Subject
    first: int
    count: int


class Free(Struct, array_like=True, tag=2):
    ids: list[int]


class Verdict(Struct, array_like=True):
    """The answer to a claim. If it is granted, a frame for each block follows."""

    kind: Literal["granted", "unknown", "refused"]
    reason: str = ""


QUESTION: msgspec.msgpack.Decoder[Claim | Free] = msgspec.msgpack.Decoder(Claim | Free)
VERDICT = msgspec.msgpack.Decoder(Verdict)


class Channel:
    """Frames that only a holder of the fleet key can make, for this connection and in this order.

    Its methods raise OSError. Each frame may take `timeout_s`, however it trickles in.
    """

    def __init__(
        self, connection: socket.socket, trust: Trust, timeout_s: float, *, serving: bool
    ) -> None:
        self._socket = connection
        self._timeout_s = timeout_s
        self._serving = serving
        self._frames = [0, 0]  # so far, from the client and from the server
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        ours = _GREETING + os.urandom(_NONCE_BYTES)
        self._write(ours)
        theirs = bytes(self._read(bytearray(len(ours)), time.monotonic() + timeout_s))
        if not theirs.startswith(_GREETING):
            raise ConnectionError(f"it does not speak version {TRANSFER_VERSION} of the transfer")
        self._key = trust.connection_key(ours + theirs if serving else theirs + ours)
        if serving:  # it proves itself first, since a session's id is a secret
            self.send_block(b"")
        else:
            self.receive_block(bytearray())

    def send(self, message: Struct) -> None:
        self.send_block(msgspec.msgpack.encode(message))

    def receive(self, decoder: msgspec.msgpack.Decoder[_T]) -> _T:
        try:
            return decoder.decode(self._frame(None))
        except (ValueError, RecursionError):
            raise ConnectionError("it sent a malformed message") from None

    def send_block(self, data: bytes | bytearray) -> None:
        self._write(b"".join((_LENGTH.pack(len(data)), data, self._tag(self._serving, data))))

    def receive_block(self, into: bytearray) -> None:
        self._frame(into)

    def _frame(self, into: bytearray | None) -> bytearray:
        until_s = time.monotonic() + self._timeout_s
        (length,) = _LENGTH.unpack(self._read(bytearray(_LENGTH.size), until_s))
        if into is None and length <= _MAX_MESSAGE_BYTES:
            into = bytearray(length)
        if into is None or length != len(into):
            raise ConnectionError(f"it sent a frame of {length} bytes, which is out of place")
        expected = self._tag(not self._serving, self._read(into, until_s))
        if not hmac.compare_digest(expected, self._read(bytearray(_TAG_BYTES), until_s)):
            raise ConnectionError("its bytes were changed on the way, or it has another fleet key")
        return into

    def _tag(self, from_server: bool, data: bytes | bytearray) -> bytes:
        mac = hmac.new(
            self._key, struct.pack("<?Q", from_server, self._frames[from_server]), "sha256"
        )
        self._frames[from_server] += 1
        mac.update(data)
        return mac.digest()

    def _write(self, data: bytes) -> None:
        self._socket.settimeout(self._timeout_s)
        self._socket.sendall(data, socket.MSG_NOSIGNAL)

    def _read(self, into: bytearray, until_s: float) -> bytearray:
        left = memoryview(into)
        while left:
            if (left_s := until_s - time.monotonic()) <= 0:
                raise TimeoutError("timed out")
            self._socket.settimeout(left_s)
            if not (count := self._socket.recv_into(left)):
                raise ConnectionError("it closed the connection")
            left = left[count:]
        return into


@contextmanager
def dial(address: tuple[str, int], trust: Trust, timeout_s: float) -> Iterator[Channel]:
    """`address` must come from something that `trust` has checked."""
    with socket.create_connection(address, timeout_s) as connection:
        yield Channel(connection, trust, timeout_s, serving=False)
