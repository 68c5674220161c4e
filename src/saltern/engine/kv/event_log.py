"""Numbers the cache's changes, and keeps the latest for whoever asks.

Readers pull, so none can hold the engine up. One that has fallen too far behind gets a snapshot.
"""

from __future__ import annotations

import itertools
import time
from collections import deque
from collections.abc import Iterable, Sequence

from saltern.contracts.kv_events import Chain, Change, Cursor, EventPage, KvEvent, Removed
from saltern.contracts.state.board import Board

BUFFER_BYTES = 8 * 2**20
PAGE_EVENTS = 1024

_EVENT_BYTES, _HASH_BYTES, _EXTRAS_BYTES = 300, 44, 200  # about what the Python objects take


class EventLog:
    def __init__(self, board: Board) -> None:
        self._board = board
        self._events: deque[KvEvent] = deque()
        self._size_bytes = 0
        self.cursor = Cursor(time.time_ns() // 1000, board.statistics().kv_events - 1)

    def extend(self, changes: Iterable[Change]) -> None:
        epoch, last_id = self.cursor
        for change in changes:
            last_id += 1
            self._events.append(KvEvent(epoch, last_id, change))
            self._size_bytes += _size_bytes(change)
        self._board.count("kv_events", last_id - self.cursor.event_id)
        self.cursor = Cursor(epoch, last_id)
        while self._size_bytes > BUFFER_BYTES:
            self._size_bytes -= _size_bytes(self._events.popleft().data)

    def after(self, cursor: Cursor, most: int | None = PAGE_EVENTS) -> EventPage | None:
        """None if the events that follow this cursor are not all here."""
        behind = self.cursor.event_id - cursor.event_id
        if cursor.epoch != self.cursor.epoch or not 0 <= behind <= len(self._events):
            return None
        events = list(itertools.islice(reversed(self._events), behind))[::-1][:most]
        return EventPage(events, Cursor(cursor.epoch, cursor.event_id + len(events)), False)

    def snapshot(self, changes: Sequence[Change]) -> EventPage:
        """Give ids to changes that rebuild the cache as it is now."""
        epoch, last_id = self.cursor
        numbered = enumerate(changes, last_id + 1 - len(changes))
        return EventPage([KvEvent(epoch, *each) for each in numbered], self.cursor, True)


def _size_bytes(change: Change) -> int:
    size_bytes = _EVENT_BYTES
    if isinstance(change, Chain | Removed):
        size_bytes += _HASH_BYTES * len(change.hashes)
    if isinstance(change, Chain):
        size_bytes += len(change.packed_tokens) + len(change.namespace.cache_salt or "")
        uuids = {mark.uuid or "" for each in change.extras if each for mark in each.marks}
        size_bytes += _EXTRAS_BYTES * len(change.extras) + sum(map(len, uuids))
    return size_bytes
