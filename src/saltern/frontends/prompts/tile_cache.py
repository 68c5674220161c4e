"""Keeps the tiles of recent files, since every turn of a conversation sends its images again."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass

from saltern.text.vision.idefics3 import Layout

CAPACITY_BYTES = 128 * 1024 * 1024


@dataclass(frozen=True, slots=True)
class Cut:
    layout: Layout
    tiles: tuple[bytes, ...]

    @property
    def size_bytes(self) -> int:
        return sum(map(len, self.tiles))


class TileCache:
    """Drops the least recently used. Any thread may call it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._cuts: OrderedDict[Hashable, Cut] = OrderedDict()
        self._size_bytes = 0

    def get(self, key: Hashable) -> Cut | None:
        with self._lock:
            if key in self._cuts:
                self._cuts.move_to_end(key)
            return self._cuts.get(key)

    def put(self, key: Hashable, cut: Cut) -> None:
        with self._lock:
            if key in self._cuts or cut.size_bytes > CAPACITY_BYTES:
                return
            self._cuts[key] = cut
            self._size_bytes += cut.size_bytes
            while self._size_bytes > CAPACITY_BYTES:
                self._size_bytes -= self._cuts.popitem(last=False)[1].size_bytes
