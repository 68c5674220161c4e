"""What an engine and a grammar's process say to each other: msgpack, each after its length.

The engine sends a grammar's text, then asks. The process greets the text with an empty `Reply`,
then gives one for the start of an answer, and then one for each `Ask`, in order. Another grammar's
text takes the place of the first.
"""

import struct

from msgspec import Struct
from msgspec.msgpack import encode

_LENGTH = struct.Struct("=I")
READ_BYTES = 2**16
MAX_CPU_S = 10
"""For compiling a grammar, and for each ask."""
MAX_MEMORY_BYTES = 2**30
SLOW_S = 0.02
"""A process whose replies take more CPU time than this may lower its priority for good."""


class Words(Struct, array_like=True):
    """A model's vocabulary."""

    pieces: list[bytes]
    special: list[int]  # no text matches these, so a grammar has to name them


class Ask(Struct, array_like=True, tag=1):
    """With a draft, for the mask after each of its tokens. Without, for the next mask."""

    cursor: int  # a new number starts at the beginning
    tokens: list[int]  # those since its last ask
    draft: list[int]  # they do not move the cursor


class Forget(Struct, array_like=True, tag=2):
    cursor: int


class Mask(Struct, array_like=True):
    bits: bytes  # as in `Draw.mask`; at least one is set
    complete: bool  # whether the answer may end here instead


class Reply(Struct, array_like=True):
    masks: list[Mask]  # they end where nothing can follow, or where the draft is not allowed
    error: str | None = None
    cpu_s: float = 0.0
    peak_bytes: int = 0  # of the whole process


def framed(message: object) -> bytes:
    payload = encode(message)
    return _LENGTH.pack(len(payload)) + payload


def take_frame(unread: bytearray) -> bytearray | None:
    """Remove the first message and return it, if all of it has come."""
    if len(unread) < _LENGTH.size:
        return None
    if len(unread) < (end := _LENGTH.size + _LENGTH.unpack_from(unread)[0]):
        return None
    payload = unread[_LENGTH.size : end]
    del unread[:end]
    return payload
