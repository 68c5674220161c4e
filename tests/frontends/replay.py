"""An engine that replays given deltas, for orders and cuts that a model gives only by chance."""

from collections.abc import AsyncGenerator, Sequence

from saltern.contracts.request import ACCEPTED, Delta, Request


class ReplayEngine:
    def __init__(self, deltas: Sequence[Delta]) -> None:
        self.deltas = deltas
        self.running = 0

    async def generate(self, request: Request) -> AsyncGenerator[Delta, None]:
        self.running += 1
        try:
            yield ACCEPTED
            for delta in self.deltas:
                yield delta
        finally:
            self.running -= 1
