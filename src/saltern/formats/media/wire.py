"""What a reader and a decoder's process say to each other, a line of JSON for each message.

The reader sends a `Job`. For an image or a video the decoder answers with `Found`, takes a
`Wanted`, and sends a `Picture` for each frame. For audio it fills a file, then sends `Written`.
`Refusal` or `Large` may take the place of any answer, and is then the last.
"""

import socket
from io import BufferedIOBase

from msgspec import Struct
from msgspec.json import encode

from saltern.contracts.media import Modality

SAMPLE_RATE = 16_000
_MAX_LINE_BYTES = 2**16


class Refused(Exception):
    """What is wrong with a source, in words that can follow the name of its part."""


class NeedsRoom(Exception):
    """The file is sound so far, but only a decoder for large files may go on with it."""


class Job(Struct):
    modality: Modality
    large: bool
    memory_bytes: int
    cpu_s: int
    size_only: bool  # of an image


class Wanted(Struct):
    width: int
    height: int
    indices: list[int]


class Found(Struct, tag=True):
    width: int  # upright
    height: int
    frame_count: int = 1
    fps: float = 1.0


class Picture(Struct, tag=True):
    """Its rows follow, in RGB at the wanted size."""

    time_s: float = 0.0


class Written(Struct, tag=True):
    pass


class Refusal(Struct, tag=True):
    reason: str


class Large(Struct, tag=True):
    pass


Answer = Found | Picture | Written | Refusal | Large


def send(connection: socket.socket, message: Struct) -> None:
    connection.sendall(encode(message) + b"\n", socket.MSG_NOSIGNAL)


def receive(stream: BufferedIOBase) -> bytes:
    line = stream.readline(_MAX_LINE_BYTES)
    if not line.endswith(b"\n"):
        raise ConnectionResetError
    return line
