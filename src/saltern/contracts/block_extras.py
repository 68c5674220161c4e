"""What a KV block depends on besides its tokens: an adapter, and the media that it overlaps.

An engine and a router both work these out from a request, so no hash is ever taken from a caller.
"""

import hashlib
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from saltern.contracts.adapters import Adapter
from saltern.contracts.media import Media, Modality, Tile

_NUMBER = struct.Struct("<q")


class Mark(Struct, frozen=True, array_like=True):
    """Where one image, video or sound lies, from its first tile to the end of its last."""

    hash: bytes  # of its content
    start: int  # in a block's extras it counts from the block's first token, and may be negative
    length: int
    modality: Modality
    uuid: str | None = None  # the caller's word, and no part of any key

    @property
    def stop(self) -> int:
        return self.start + self.length


class Extras(Struct, frozen=True, array_like=True):
    """Those of one block. A block of plain text has None instead."""

    adapter: Adapter | None
    marks: tuple[Mark, ...]

    @property
    def key(self) -> bytes:
        """Equal for two blocks of the same prefix just if they hold the same keys and values."""
        digest = b"" if self.adapter is None else self.adapter.digest.encode(errors="surrogatepass")
        marks = (_NUMBER.pack(mark.start) + mark.hash for mark in self.marks)
        return b"".join([_NUMBER.pack(len(digest)), digest, *marks])

    def following(self, block_size: int) -> "Extras | None":
        """Those of the next block, if nothing begins in it."""
        return extras_of(self.adapter, self.marks, block_size, block_size)


def tile_hash(tile: Tile) -> bytes:
    return hashlib.sha256(tile.data).digest()


def mark_of(media: Media, tile_tokens: int, tile_hashes: Sequence[bytes] = ()) -> Mark:
    """Hash a medium's tiles and their distances, so one changed pixel changes all its blocks."""
    start, content = media.tiles[0].start, hashlib.sha256()
    for tile, digest in zip(media.tiles, tile_hashes or map(tile_hash, media.tiles), strict=True):
        content.update(_NUMBER.pack(tile.start - start) + digest)
    length = media.tiles[-1].start + tile_tokens - start
    return Mark(content.digest(), start, length, media.modality, media.uuid)


def extras_of(
    adapter: Adapter | None, marks: Sequence[Mark], start: int, block_size: int
) -> Extras | None:
    """For the block at `start` of a sequence with these marks, which are in order."""
    if adapter is None and not marks:
        return None
    first = bisect_right(marks, start, key=lambda mark: mark.stop)
    last = bisect_left(marks, start + block_size, key=lambda mark: mark.start)
    within = tuple(replace(mark, start=mark.start - start) for mark in marks[first:last])
    return Extras(adapter, within) if within or adapter is not None else None
