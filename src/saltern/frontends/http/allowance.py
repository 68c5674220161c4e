"""The memory that the large requests of one server may take together."""

from collections import Counter

MAX_HELD_BYTES = 256 * 1024 * 1024  # any one request within the limits fits
FREE_BYTES = 64 * 1024  # smaller requests are not counted, so large ones cannot lock them out
FULL = (
    f"large request bodies already fill their {MAX_HELD_BYTES >> 20} MiB of memory; try again soon"
)

# Nor can one tenant lock out the rest: one that holds little may also draw on a reserve.
_LITTLE_BYTES = 8 * 1024 * 1024
_RESERVE_BYTES = 64 * 1024 * 1024


class Allowance:
    """Use it on one event loop."""

    def __init__(self) -> None:
        self._held_bytes = 0
        self._held_by: Counter[str | None] = Counter()

    def take(self, tenant: str | None, size_bytes: int) -> bool:
        """Tell whether there was room."""
        reserve_bytes = _RESERVE_BYTES if self._held_by[tenant] + size_bytes <= _LITTLE_BYTES else 0
        if self._held_bytes + size_bytes > MAX_HELD_BYTES + reserve_bytes:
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
