"""What has arrived of one answer and is still unread, within a bound on its memory."""

import asyncio
from collections import deque

from saltern.contracts.encoding import Encoded
from saltern.contracts.errors import ReaderTooSlow, SalternError
from saltern.contracts.limits import MAX_UNREAD_BYTES
from saltern.contracts.request import Delta

# About what the Python objects take.
_DELTA_BYTES, _TOKEN_BYTES, _SCORE_BYTES, _ALTERNATIVE_BYTES = 250, 40, 150, 120


class Backlog:
    """A queue with one reader. Any one thread may `weigh`, and the reader's loop does the rest."""

    __slots__ = ("_added_bytes", "_items", "_removed_bytes", "_waiter", "loop")

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self._added_bytes = self._removed_bytes = 0
        self._items: deque[tuple[Delta | Encoded | SalternError, int]] = deque()
        self._waiter: asyncio.Future[None] | None = None

    def weigh(self, delta: Delta | Encoded) -> int:
        """Count a delta that is about to be `put`, and return its size. Raises ReaderTooSlow."""
        if self._added_bytes - self._removed_bytes > MAX_UNREAD_BYTES:
            raise ReaderTooSlow(
                f"The request was ended because over {MAX_UNREAD_BYTES >> 20} MiB of its answer "
                "was waiting to be read."
            )
        size_bytes = _size_bytes(delta)
        self._added_bytes += size_bytes
        return size_bytes

    def put(self, item: Delta | Encoded | SalternError, size_bytes: int = 0) -> None:
        self._items.append((item, size_bytes))
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    async def take(self) -> Delta | Encoded:
        """Return the oldest item, or raise it if it is an error."""
        if not self._items:
            self._waiter = self.loop.create_future()
            await self._waiter
        item, size_bytes = self._items.popleft()
        if isinstance(item, SalternError):
            raise item
        self._removed_bytes += size_bytes
        return item


def _size_bytes(delta: Delta | Encoded) -> int:
    """Prompt scores are left out: they come once, and no reader could have taken them sooner."""
    if isinstance(delta, Encoded):
        return 0  # its reader keeps every row anyway
    size_bytes = _DELTA_BYTES + _TOKEN_BYTES * len(delta.tokens) + len(delta.text)
    for score in delta.scores or ():
        size_bytes += _SCORE_BYTES + _ALTERNATIVE_BYTES * len(score.top)
    return size_bytes
