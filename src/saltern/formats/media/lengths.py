"""Tells from a container's own lengths that it was cut short. FFmpeg would read what is there.

A recorder that writes as it goes leaves those lengths open, and its files pass.
"""

import os
import struct
from collections.abc import Callable
from typing import IO

from saltern.formats.media.wire import Refused

_Read = Callable[[int, int], bytes]  # from an offset, so many bytes; zeros past the end
_OPEN_LENGTH = 0x7E000000  # writers to a pipe put nearly 2**31 or 2**32
_SLACK_BYTES = 128  # some writers count a header or a tag too many


def check_whole(file: IO[bytes]) -> None:
    size = os.fstat(file.fileno()).st_size

    def read(start: int, count: int) -> bytes:
        return os.pread(file.fileno(), count, min(start, size)).ljust(count, b"\0")

    head = read(0, 12)
    if head[:4] in (b"RIFF", b"FORM"):
        length = int.from_bytes(head[4:8], "little" if head[:4] == b"RIFF" else "big")
        promised = 8 + length if length < _OPEN_LENGTH else 0
    elif head[4:8] == b"ftyp":
        promised = _boxes_end(read, size)
    elif head[:4] == b"\x1a\x45\xdf\xa3":
        promised = _segment_end(read)
    elif head[:4] == b"OggS":
        promised = _pages_end(read)
    else:
        promised = _mp3_end(read)
    if promised > size + _SLACK_BYTES:
        raise Refused(f"the file is cut short: it has {size} bytes of at least {promised}")


def _boxes_end(read: _Read, size: int) -> int:
    start = end = 0
    while start < size:
        length, kind, long_length = struct.unpack(">I4sQ", read(start, 16))
        length = long_length if length == 1 else length
        if length < 8:  # 0 is to the end of the file
            break
        start += length
        if kind in (b"mdat", b"moov", b"moof"):  # phones append things that are not boxes
            end = start
    return end


def _segment_end(read: _Read) -> int:
    """Matroska is two elements, each with an id of four bytes: a header, and then the rest."""
    end = 0
    for _ in range(2):
        field = read(end + 4, 8)
        width = 9 - field[0].bit_length()
        unknown = 2 ** (7 * width) - 1
        length = int.from_bytes(field[:width]) & unknown
        if width > 8 or length == unknown:
            return 0
        end += 4 + width + length
    return end


def _pages_end(read: _Read) -> int:
    end = 0
    while (page := read(end, 27 + 255)).startswith(b"OggS"):
        end += 27 + page[26] + sum(page[27 : 27 + page[26]])
    return end


def _mp3_end(read: _Read) -> int:
    """Most encoders put the stream's length in a Xing header, within the first frame."""
    start, head = 0, read(0, 10)
    if head.startswith(b"ID3"):
        start = 10 + sum(byte << 7 * place for place, byte in enumerate(reversed(head[6:])))
    frame = read(start, 52)
    for offset in (13, 21, 36):  # by MPEG version and channel count
        tag, flags, _, length = struct.unpack_from(">4sIII", frame, offset)
        if frame[0] == 0xFF and tag in (b"Xing", b"Info") and flags & 3 == 3:
            return max(start, int(length))  # encoders differ on whether it counts the tags
    return start
