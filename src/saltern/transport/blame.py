"""Decides whether a request is the cause of an engine's deaths.

Everyone in the step of a crash or a hang is a suspect, and is then computed alone. So the next
crash has one request in its step, and that one fails.

A kill from outside says nothing about the step. But the out-of-memory killer looks the same, so
many kills with no progress between them count as well.
"""

from collections.abc import Sequence

from saltern.contracts.state.monitor import Death

MAX_CRASHES = 2
SUSPICIOUS_KILLS = 4
MAX_KILLS = 32


class Blame:
    """The case against one request."""

    def __init__(self, key: int, earlier: Sequence[Death]) -> None:
        self.suspect = False
        self._key = key
        self._last_death = earlier[-1].number if earlier else 0
        self._crashes = 0
        self._kills = 0  # since it last made progress

    def note_progress(self) -> None:
        self.suspect, self._kills = False, 0

    def review(self, deaths: Sequence[Death]) -> str | None:
        """Weigh the deaths that are new. Return why the request must fail, if it must."""
        for death in deaths:
            if death.number <= self._last_death:
                continue
            self._last_death = death.number
            if self._key in death.keys and (verdict := self._weigh(death)):
                return verdict
        return None

    def _weigh(self, death: Death) -> str | None:
        alone = len(death.keys) == 1
        if death.cause == "killed":
            self._kills += 1
            self.suspect |= self._kills >= SUSPICIOUS_KILLS
            if alone and self._kills >= MAX_KILLS:
                return (
                    f"The engine was killed {self._kills} times in a row while it computed this "
                    "request, which may need more memory than the machine has."
                )
            return None
        self._crashes += 1
        self.suspect = True
        if alone and self._crashes >= MAX_CRASHES:
            return (
                f"The engine failed {self._crashes} times while it computed this request, "
                f"the last time with no other in the step: {death.detail}"
            )
        return None
