"""Bounds the memory that an answer takes while its reader does not read."""

from saltern.contracts.encoding import Encoded
from saltern.contracts.errors import ReaderTooSlow
from saltern.contracts.limits import MAX_UNREAD_BYTES
from saltern.contracts.request import Delta

# About what the Python objects take.
_DELTA_BYTES, _TOKEN_BYTES, _SCORE_BYTES, _ALTERNATIVE_BYTES = 250, 40, 150, 120


class Backlog:
    """The size of one request's unread deltas. One thread may add while another removes."""

    __slots__ = ("_added_bytes", "_removed_bytes")

    def __init__(self) -> None:
        self._added_bytes = self._removed_bytes = 0

    def add(self, delta: Delta | Encoded) -> None:
        """Count a delta that is about to be queued, or raise ReaderTooSlow."""
        if self._added_bytes - self._removed_bytes > MAX_UNREAD_BYTES:
            raise ReaderTooSlow(
                f"The request was ended because over {MAX_UNREAD_BYTES >> 20} MiB of its answer "
                "was waiting to be read."
            )
        self._added_bytes += _size_bytes(delta)

    def remove(self, delta: Delta | Encoded) -> None:
        self._removed_bytes += _size_bytes(delta)


def _size_bytes(delta: Delta | Encoded) -> int:
    """Prompt scores are left out: they come once, and no reader could have taken them sooner."""
    if isinstance(delta, Encoded):
        return 0  # its reader keeps every row anyway
    size_bytes = _DELTA_BYTES + _TOKEN_BYTES * len(delta.tokens) + len(delta.text)
    for score in delta.scores or ():
        size_bytes += _SCORE_BYTES + _ALTERNATIVE_BYTES * len(score.top)
    return size_bytes
