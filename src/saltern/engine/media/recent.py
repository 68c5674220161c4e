"""The rows of the tiles that were encoded last. Like blocks, they stay within a namespace."""

from collections import OrderedDict

from saltern.contracts.tenancy import Namespace
from saltern.engine.sequence import Rows

TileKey = tuple[Namespace, bytes]


class RecentRows:
    """The least recently used go first."""

    def __init__(self, most_bytes: int) -> None:
        self._rows: OrderedDict[TileKey, Rows] = OrderedDict()
        self._free_bytes = most_bytes

    def find(self, key: TileKey) -> Rows | None:
        if (rows := self._rows.get(key)) is not None:
            self._rows.move_to_end(key)
        return rows

    def keep(self, key: TileKey, rows: Rows) -> None:
        if self.find(key) is None:
            self._rows[key] = rows
            self._free_bytes -= rows.nbytes
            while self._free_bytes < 0:
                self._free_bytes += self._rows.popitem(last=False)[1].nbytes

    def drop(self, namespace: Namespace | None) -> None:
        for key in [key for key in self._rows if namespace in (None, key[0])]:
            self._free_bytes += self._rows.pop(key).nbytes
