"""What a block's file says of its adapter and media, for which the catalog has no room.

Only a block whose extras do not follow from its parent's has a note, so a start reads few.
"""

import struct
import zlib
from typing import NamedTuple

import msgspec

from saltern.contracts.block_extras import Extras

_HEAD = struct.Struct("<II")  # the length and CRC-32 of what follows


class Note(NamedTuple):
    parent: bytes
    extras: Extras | None


def pack_note(note: Note) -> bytes:
    body = msgspec.msgpack.encode(note)
    return _HEAD.pack(len(body), zlib.crc32(body)) + body


def unpack_note(data: bytes) -> tuple[Note, int] | None:
    """Return the note with which `data` begins and its size, unless it is damaged."""
    try:
        size_bytes, checksum = _HEAD.unpack_from(data)
        body = data[_HEAD.size : _HEAD.size + size_bytes]
        if zlib.crc32(body) != checksum:
            return None
        return msgspec.msgpack.decode(body, type=Note), _HEAD.size + size_bytes
    except (struct.error, msgspec.DecodeError, UnicodeDecodeError):
        return None


def inherited(parent: Extras | None, packed_tokens: bytes) -> Extras | None:
    """The extras of a block without a note, given its parent's."""
    return None if parent is None else parent.following(len(packed_tokens) // 4)
