"""How often a follower of KV events asks for more.

Under load nearly every step has an event, and waking for each costs more than all the encoding.
"""

import time

from saltern.contracts.kv_events import EventPage

_PERIOD_S = 0.5
_BURST = 8  # reads that need not wait, after a quiet spell
_BACKLOG_EVENTS = 256  # a page this long is worth a read by itself


class ReadPace:
    def __init__(self) -> None:
        self._due_s = 0.0  # of the next read, if there were no bursts

    def pause_after(self, page: EventPage) -> float:
        """The seconds to let events gather, before the next read."""
        if len(page.events) >= _BACKLOG_EVENTS:
            return 0.0
        now_s = time.monotonic()
        self._due_s = max(self._due_s, now_s) + _PERIOD_S
        return max(self._due_s - now_s - _BURST * _PERIOD_S, 0.0)
