"""The bytes of the disk tier's files. docs/internals/formats.md describes them."""

import hashlib
import struct
import zlib
from typing import NamedTuple

from saltern.engine.disk.labels import LABEL_BYTES

FORMAT_VERSION = 1
WINDOW_FORMAT_VERSION = 2
"""For a model with windows: a file may go on with the window block, and its row says so."""

NOTE_FORMAT_VERSION = 3
"""Of one file, among those of either version: it has a note, and its row says so."""

MAX_BLOCKS = 2**18
"""Each block on disk takes memory and start-up time, however small it is."""

_MAGIC = b"saltkv\r\n"
_HEADER = struct.Struct("<8sI32s32sI")
_CHECKSUM = struct.Struct("<I")
_PAGE_BYTES = 4096
_NAME_BYTES = 160  # what a file adds to its folder
_FIRST, _WINDOWED, _NOTED = 1, 2, 4
_BASE_BYTES = 3 * _PAGE_BYTES  # two folders, and the catalog's last page

HEADER_BYTES = _HEADER.size


class Row(NamedTuple):
    """What the catalog says of a block. Its own hash follows from the first two, or is given."""

    parent: bytes  # a namespace's root hash, if it is first; its own hash, if it is noted
    packed_tokens: bytes
    first: bool
    used: int  # rises with each use of any block
    windowed: bool = False  # whether its file has the window block too
    noted: bool = False


class Layout:
    """For one model. `model` must differ whenever the bytes of a block could."""

    def __init__(
        self, model: str, block_size: int, block_bytes: int, window_bytes: int = 0
    ) -> None:
        self.block_bytes, self.window_bytes = block_bytes, window_bytes
        self._version = WINDOW_FORMAT_VERSION if window_bytes else FORMAT_VERSION
        self._model, self._block_size = model, block_size
        sizes = f"{block_bytes} {window_bytes}" if window_bytes else f"{block_bytes}"
        facts = f"{self._version} {block_size} {sizes} {model}"
        self.identity = hashlib.sha256(facts.encode()).digest()
        self._seed = zlib.crc32(self.identity)
        self._row = struct.Struct(f"<32s{4 * block_size}sBQ")
        self.row_bytes = self._row.size + _CHECKSUM.size
        window_part = window_bytes and HEADER_BYTES + window_bytes
        file_bytes = HEADER_BYTES + LABEL_BYTES + block_bytes + window_part
        pages = -(-file_bytes // _PAGE_BYTES)
        # For a label and a note together, in the pages that a block is counted for.
        self.most_lead_bytes = LABEL_BYTES + pages * _PAGE_BYTES - file_bytes
        self._cost_bytes = pages * _PAGE_BYTES + self.row_bytes + _NAME_BYTES

    @property
    def least_bytes(self) -> int:
        return _BASE_BYTES + self._cost_bytes

    def with_fingerprint(self, old: str, new: str) -> "Layout":
        """The same layout for other weights. The fingerprint is a part of `model`."""
        assert old in self._model
        model = self._model.replace(old, new)
        return Layout(model, self._block_size, self.block_bytes, self.window_bytes)

    def blocks_in(self, size_bytes: int) -> int:
        return min(max(0, size_bytes - _BASE_BYTES) // self._cost_bytes, MAX_BLOCKS)

    def header(self, digest: bytes, lead: bytes, data: bytearray, *, noted: bool = False) -> bytes:
        checksum = zlib.crc32(data, zlib.crc32(lead))
        version = NOTE_FORMAT_VERSION if noted else self._version
        return _HEADER.pack(_MAGIC, version, self.identity, digest, checksum)

    def pack_row(self, row: Row) -> bytes:
        flags = _FIRST * row.first + _WINDOWED * row.windowed + _NOTED * row.noted
        packed = self._row.pack(row.parent, row.packed_tokens, flags, row.used)
        return packed + _CHECKSUM.pack(zlib.crc32(packed, self._seed))

    def unpack_row(self, packed: bytes) -> Row | None:
        """None if it is empty, damaged or another model's."""
        body = packed[: self._row.size]
        if packed[self._row.size :] != _CHECKSUM.pack(zlib.crc32(body, self._seed)):
            return None
        parent, tokens, flags, used = self._row.unpack(body)
        first, windowed, noted = (bool(flags & each) for each in (_FIRST, _WINDOWED, _NOTED))
        return Row(parent, tokens, first, used, windowed, noted)
