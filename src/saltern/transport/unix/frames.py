"""Cuts a byte stream into frames: the magic, a version, a length, and then that many bytes."""

import struct

from saltern.contracts.errors import EngineError

VERSION = 3
"""Rises with any change to the frames, the messages, or the contracts that they carry."""

MAX_FRAME_BYTES = 256 * 2**20  # enough to resume 128 choices of 400,000 tokens each

_MAGIC = b"sa"
_HEADER = struct.Struct("<2sHI")


class ProtocolError(EngineError):
    """What was read from the engine's socket, or is to be written to it, is not a valid frame."""


def pack_frame(payload: bytes) -> bytes:
    _check_size(len(payload))
    return _HEADER.pack(_MAGIC, VERSION, len(payload)) + payload


class FrameReader:
    """Holds only the bytes that have arrived, whatever length a header claims."""

    def __init__(self) -> None:
        self._pending = bytearray()

    def feed(self, data: bytes | memoryview) -> list[bytearray]:
        """Return the payloads that these bytes complete."""
        pending, payloads = self._pending, []
        pending += data
        while len(pending) >= _HEADER.size:
            magic, version, size_bytes = _HEADER.unpack_from(pending)
            if magic != _MAGIC:
                raise ProtocolError(f"A frame must begin with {_MAGIC!r}, got {magic!r}.")
            if version != VERSION:
                raise ProtocolError(
                    f"The other process speaks version {version} of the engine's protocol, and "
                    f"this one version {VERSION}. Run the same saltern in both."
                )
            _check_size(size_bytes)
            end = _HEADER.size + size_bytes
            if len(pending) < end:
                break
            payloads.append(pending[_HEADER.size : end])
            del pending[:end]
        return payloads


def _check_size(size_bytes: int) -> None:
    if size_bytes > MAX_FRAME_BYTES:
        raise ProtocolError(
            f"A frame has {size_bytes:,} bytes, and the limit is {MAX_FRAME_BYTES:,}."
        )
