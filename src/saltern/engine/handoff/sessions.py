"""The sessions that a prefill engine holds."""

import secrets
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

from saltern.backends.runner import Runner
from saltern.contracts.tenancy import Namespace
from saltern.engine.handoff.trust import Subject


@dataclass(slots=True, eq=False)
class Held:
    subject: Subject
    namespace: Namespace
    runner: Runner
    blocks: list[int]
    window_blocks: list[int]  # beside those; NO_BLOCK where the last token sees none
    id: int = field(default_factory=lambda: 1 + secrets.randbelow(2**53 - 1), repr=False)
    made_s: float = field(default_factory=time.monotonic)
    claimed: bool = False
    ended: bool = False  # set before its blocks can be put to another use


class Sessions:
    """Any thread may end one. The engine's then takes it, and lets go of its blocks."""

    def __init__(self, news: threading.Event) -> None:
        self._news = news
        self._open: OrderedDict[int, Held] = OrderedDict()  # oldest first
        self._ended: list[Held] = []
        self._lock = threading.Lock()

    def __len__(self) -> int:
        """Those whose blocks are held."""
        with self._lock:
            return len(self._open) + len(self._ended)

    def add(self, held: Held) -> None:
        with self._lock:
            self._open[held.id] = held

    def claim(self, session_id: int) -> Held | None:
        """Only the first to ask gets it, and has to end it."""
        with self._lock:
            if (held := self._open.get(session_id)) is None or held.claimed:
                return None
            held.claimed = True
            return held

    def end(self, session_id: int) -> bool:
        with self._lock:
            if (held := self._open.pop(session_id, None)) is None:
                return False
            held.ended = True
            self._ended.append(held)
        self._news.set()
        return True

    def end_all(self, matches: Callable[[Held], bool]) -> None:
        with self._lock:
            doomed = list(filter(matches, self._open.values()))
        for held in doomed:
            self.end(held.id)

    def end_oldest(self, age_s: float) -> bool:
        """End one that has waited this long for its claim, if there is any."""
        with self._lock:
            held = next((each for each in self._open.values() if not each.claimed), None)
            if held is None or time.monotonic() - held.made_s < age_s:
                return False
            held.claimed = True
        return self.end(held.id)

    def take_ended(self) -> list[Held]:
        with self._lock:
            ended, self._ended = self._ended, []
        return ended
