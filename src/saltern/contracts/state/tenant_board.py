"""The part of the board that holds a row of statistics for each tenant.

Rows are added and never moved, and a row is complete before the count includes it. Memory and disk
are taken a row at a time, so a server without tenants pays for none.
"""

from __future__ import annotations

import logging
import os
import threading
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import fields
from pathlib import Path

from saltern.contracts.limits import MAX_TENANT_CHARACTERS, MAX_TENANTS
from saltern.contracts.state.monitor import SECONDS_BOUNDS, Histogram, TenantStatistics

logger = logging.getLogger(__name__)

# A row, in words: the name's length and UTF-8, the numbers, and the histogram's total and counts.
_NAME_WORDS = 1 + 4 * MAX_TENANT_CHARACTERS // 8
_NUMBERS = [each.name for each in fields(TenantStatistics) if each.type is int]
_AT = {name: _NAME_WORDS + index for index, name in enumerate(_NUMBERS)}
_HISTOGRAM = _NAME_WORDS + len(_NUMBERS)
_ROW_WORDS = _HISTOGRAM + 1 + len(SECONDS_BOUNDS) + 1

COUNT_BYTES = 8
SIZE_BYTES = COUNT_BYTES + 8 * _ROW_WORDS * MAX_TENANTS


class TenantBoard:
    """Writes are dropped for no tenant, and for one that came after all rows were taken."""

    def __init__(self, memory: memoryview, path: Path | None, offset_bytes: int) -> None:
        """`memory` maps `path` from `offset_bytes` on. Past its count, the file may be sparse."""
        self._bytes, self._integers, self._floats = memory, memory.cast("q"), memory.cast("d")
        self._path = path
        self._offset_bytes = offset_bytes
        self._rows: dict[str, int] = {}  # the first word of each row seen so far
        self._warned = False
        self._lock = threading.Lock()  # among this process's threads, for `_rows`

    def view(self) -> Mapping[str, TenantStatistics]:
        """The rows as they are now. One is parsed only when it is looked up."""
        with self._lock:
            self._catch_up()
            words = self._integers[: _start(len(self._rows))]
            return _View(self._rows.copy(), words.tobytes())

    def count(self, tenant: str | None, name: str, amount: int = 1) -> None:
        """Add to the number of this name in `TenantStatistics`."""
        if at := self._row(tenant):
            self._integers[at + _AT[name]] += amount

    def set(self, tenant: str | None, name: str, value: int) -> None:
        if at := self._row(tenant):
            self._integers[at + _AT[name]] = value

    def observe_first_token(self, tenant: str | None, seconds: float) -> None:
        if at := self._row(tenant):
            self._integers[at + _HISTOGRAM + 1 + bisect_left(SECONDS_BOUNDS, seconds)] += 1
            self._floats[at + _HISTOGRAM] += seconds

    def clear(self, *names: str) -> None:
        """Set these numbers to zero for every tenant."""
        for index in range(self._integers[0]):
            for name in names:
                self._integers[_start(index) + _AT[name]] = 0

    def _row(self, tenant: str | None) -> int | None:
        if tenant is None:
            return None
        if tenant not in self._rows:
            with self._lock:
                self._catch_up()
                if tenant not in self._rows:
                    self._add(tenant)
        return self._rows.get(tenant)

    def _catch_up(self) -> None:
        for index in range(len(self._rows), self._integers[0]):
            at = _start(index)
            self._rows[str(self._bytes[8 * (at + 1) :][: self._integers[at]], "utf-8")] = at

    def _add(self, tenant: str) -> None:
        if len(self._rows) == MAX_TENANTS:
            self._warn(f"{MAX_TENANTS} names have been seen since the server started")
            return
        at, text = _start(len(self._rows)), tenant.encode()
        try:
            if self._path is not None:
                with self._path.open("r+b") as file:  # or a full disk would mean SIGBUS
                    os.posix_fallocate(file.fileno(), self._offset_bytes + 8 * at, 8 * _ROW_WORDS)
        except OSError as error:
            self._warn(str(error.strerror))
            return
        self._bytes[8 * (at + 1) :][: len(text)] = text
        self._integers[at] = len(text)
        self._integers[0] += 1
        self._rows[tenant] = at

    def _warn(self, cause: str) -> None:
        if not self._warned:
            self._warned = True
            logger.warning("New tenants are served, but get no metrics of their own: %s.", cause)


class _View(Mapping[str, TenantStatistics]):
    def __init__(self, rows: dict[str, int], words: bytes) -> None:
        self._rows = rows
        self._words = words

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __getitem__(self, tenant: str) -> TenantStatistics:
        row = memoryview(self._words)[8 * self._rows[tenant] :][: 8 * _ROW_WORDS]
        integers, total_s = row.cast("q"), row.cast("d")[_HISTOGRAM]
        counts = tuple(integers[_HISTOGRAM + 1 :])
        return TenantStatistics(
            **{name: integers[at] for name, at in _AT.items()},
            first_token_time_s=Histogram(SECONDS_BOUNDS, counts, total_s),
        )


def _start(index: int) -> int:
    return COUNT_BYTES // 8 + index * _ROW_WORDS
