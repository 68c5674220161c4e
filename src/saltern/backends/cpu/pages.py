"""Memory for the kernels, on huge pages where the system has them."""

import contextlib
import mmap

import numpy as np

from saltern.contracts.errors import InvalidOption

HUGE_PAGE_BYTES = 2 << 20


class Pages:
    """A mapping and its address. It is unmapped when the last reference to it goes."""

    def __init__(self, mapping: mmap.mmap) -> None:
        if hasattr(mmap, "MADV_HUGEPAGE"):
            with contextlib.suppress(OSError):  # only a hint, which not every kernel takes
                mapping.madvise(mmap.MADV_HUGEPAGE)
        self._mapping = mapping
        self.bytes = np.frombuffer(mapping, np.uint8)
        self.address: int = self.bytes.ctypes.data

    def touch(self) -> None:
        """Fault every page in now, rather than during the first request."""
        self.bytes[:: mmap.PAGESIZE].max()

    def release(self) -> None:
        """Give the memory back, and keep the address. All but a file's pages then read as zeros."""
        self._mapping.madvise(mmap.MADV_DONTNEED)


def zeroed_pages(size_bytes: int) -> Pages:
    """Reserve zeroed memory. A page takes up room only once it is written."""
    try:
        return Pages(mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS))
    except OSError as error:
        raise InvalidOption(
            f"The system refused {size_bytes >> 20} MiB of memory ({error.strerror}). "
            "Lower --kv-cache-size or --max-num-batched-tokens."
        ) from error
