"""A value of any length on the board. It is written to one of two pages, while the other stands."""

import struct
import zlib
from collections.abc import Callable
from typing import Generic, TypeVar

_T = TypeVar("_T")

_VERSION_BYTES = 8
_PAGE_BYTES = 2**20
_HEADER = struct.Struct("=II")  # the length and CRC of what follows
SIZE_BYTES = _VERSION_BYTES + 2 * _PAGE_BYTES


class Pages(Generic[_T]):
    """One writer at a time. A write takes effect with a single word, and no reader waits."""

    def __init__(self, memory: memoryview, parse: Callable[[bytes], _T], first: _T) -> None:
        self._version = memory[:_VERSION_BYTES].cast("q")  # its lowest bit picks the page
        self._pages = memory[_VERSION_BYTES:SIZE_BYTES]
        self._parse = parse
        self._known = (0, first)  # as last read, after its version

    def read(self) -> _T:
        known, value = self._known
        version = self._version[0]
        while version != known:
            page = self._page(version)
            length, crc = _HEADER.unpack_from(page)
            data = bytes(page[_HEADER.size : _HEADER.size + length])
            latest = self._version[0]
            if latest == version and length and zlib.crc32(data) == crc:
                self._known = known, value = version, self._parse(data)
            elif latest == version:
                break  # the page is not yet visible here, so the older value stands
            version = latest
        return value

    def write(self, data: bytes) -> None:
        version = self._version[0] + 1
        page = _HEADER.pack(len(data), zlib.crc32(data)) + data
        self._page(version)[: len(page)] = page
        self._version[0] = version

    def _page(self, version: int) -> memoryview:
        at = version % 2 * _PAGE_BYTES
        return self._pages[at : at + _PAGE_BYTES]
