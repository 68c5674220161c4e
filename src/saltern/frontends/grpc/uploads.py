"""Bounds the memory of messages that are on their way, and of those that are being parsed."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from saltern.contracts.errors import Overloaded
from saltern.contracts.limits import MAX_BODY_BYTES
from saltern.frontends.allowance import FREE_BYTES, FULL, Allowance

# The grace is counted in looks, so that a stall of our own loop makes no client seem slow.
_LOOKS, _LOOK_S = 10, 0.05


class Uploads:
    """Its methods raise Overloaded."""

    def __init__(self) -> None:
        self._allowance = Allowance()

    @asynccontextmanager
    async def arriving(self, tenant: str | None) -> AsyncIterator[None]:
        """gRPC tells a size only once a message is whole, so a slow one counts as the largest."""
        loop, held_bytes = asyncio.get_running_loop(), 0
        timer: asyncio.TimerHandle

        def look(left: int) -> None:
            nonlocal timer, held_bytes
            if left:
                timer = loop.call_later(_LOOK_S, look, left - 1)
            elif self._allowance.take(tenant, MAX_BODY_BYTES):
                held_bytes = MAX_BODY_BYTES
            else:
                cutoff.reschedule(loop.time())

        timer = loop.call_later(_LOOK_S, look, _LOOKS - 1)
        try:
            async with asyncio.timeout(None) as cutoff:
                yield
        except TimeoutError:
            raise Overloaded(FULL) from None
        finally:
            timer.cancel()
            self._allowance.give_back(tenant, held_bytes)

    @contextmanager
    def holding(self, tenant: str | None, size_bytes: int) -> Iterator[None]:
        held_bytes = size_bytes if size_bytes > FREE_BYTES else 0
        if held_bytes and not self._allowance.take(tenant, held_bytes):
            raise Overloaded(FULL)
        try:
            yield
        finally:
            self._allowance.give_back(tenant, held_bytes)
