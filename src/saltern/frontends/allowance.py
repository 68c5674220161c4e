"""The memory that the large requests of one server may take together."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from saltern.contracts.errors import Overloaded

MAX_HELD_BYTES = 256 * 1024 * 1024  # any one request within the limits fits
FREE_BYTES = 64 * 1024  # smaller requests are not counted, so large ones cannot lock them out
FULL = (
    f"large request bodies already fill their {MAX_HELD_BYTES >> 20} MiB of memory; try again soon"
)
MAX_HELD_MEDIA_BYTES = 1024 * 1024 * 1024

# Nor can one tenant lock out the rest: one that holds little may also draw on a reserve.
_LITTLE_BYTES = 8 * 1024 * 1024
_RESERVE_BYTES = 64 * 1024 * 1024


class Allowance:
    """Use it on one event loop."""

    def __init__(self, limit_bytes: int = MAX_HELD_BYTES) -> None:
        self._limit_bytes = limit_bytes
        self._held_bytes = 0
        self._held_by: Counter[str | None] = Counter()

    def take(self, tenant: str | None, size_bytes: int) -> bool:
        """Tell whether there was room."""
        reserve_bytes = _RESERVE_BYTES if self._held_by[tenant] + size_bytes <= _LITTLE_BYTES else 0
        if self._held_bytes + size_bytes > self._limit_bytes + reserve_bytes:
            return False
        self._count(tenant, size_bytes)
        return True

    def give_back(self, tenant: str | None, size_bytes: int) -> None:
        self._count(tenant, -size_bytes)

    def _count(self, tenant: str | None, size_bytes: int) -> None:
        self._held_bytes += size_bytes
        self._held_by[tenant] += size_bytes
        if not self._held_by[tenant]:
            del self._held_by[tenant]


class MediaAllowance:
    """A short URL or a tiny file can become megabytes, which stay until the request is answered."""

    def __init__(self) -> None:
        self._allowance = Allowance(MAX_HELD_MEDIA_BYTES)
        self._lock = threading.Lock()

    @contextmanager
    def holding(self, tenant: str | None) -> Iterator[Callable[[int], None]]:
        """Gives a function that takes more bytes or raises Overloaded. Any thread may call it."""
        held_bytes, ended = 0, False

        def take(size_bytes: int) -> None:
            nonlocal held_bytes
            with self._lock:
                if ended or not self._allowance.take(tenant, size_bytes):
                    raise Overloaded(
                        f"the media of open requests already fills its {MAX_HELD_MEDIA_BYTES >> 20}"
                        " MiB of memory; try again soon"
                    )
                held_bytes += size_bytes

        try:
            yield take
        finally:
            with self._lock:
                ended = True
                self._allowance.give_back(tenant, held_bytes)
