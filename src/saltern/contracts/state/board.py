"""A few pages of memory on which an engine and its supervisor write, and which anyone may read.

In a file, the board outlives a killed engine. Every part has one writer, and no reader takes a
lock, so a process that is stopped or killed in mid-write holds nobody up. Numbers are aligned
8-byte words, which are written whole.
"""

from __future__ import annotations

import json
import mmap
import os
import threading
import time
from array import array
from bisect import bisect_left
from collections.abc import Collection
from dataclasses import asdict, dataclass, fields, replace
from itertools import accumulate
from pathlib import Path
from typing import Any, Self

from saltern.contracts.client import Health, Load
from saltern.contracts.state import pages, standing, tenant_board
from saltern.contracts.state.holds import Holds
from saltern.contracts.state.monitor import (
    SECONDS_BOUNDS,
    Death,
    DeathCause,
    Histogram,
    Processes,
    Statistics,
)

_TOKENS = tuple(float(digit * 10**power) for power in range(6) for digit in (1, 2, 5))
_BOUNDS = {
    each.name: SECONDS_BOUNDS if each.name.endswith("_s") else _TOKENS
    for each in fields(Statistics)
    if each.type is Histogram
}
_COUNTERS = tuple(each.name for each in fields(Statistics) if each.type is int)

_MAX_KEYS = 4096
_DEATHS_KEPT = 8
_MAX_DETAIL = 2000  # characters

# The size of each part, in words.
_PARTS = {
    "heartbeat": 3,  # when it began, when the next is due, the number of keys
    "load": 6,  # open and running requests; used, cached and total blocks; the block size
    "sessions": 1,
    **dict.fromkeys(_COUNTERS, 1),
    **{name: 1 + len(bounds) + 1 for name, bounds in _BOUNDS.items()},  # the total, the counts
    "keys": _MAX_KEYS,
}
_AT = dict(zip(_PARTS, accumulate(_PARTS.values(), initial=0), strict=False))
_HEARTBEAT, _LOAD, _KEYS = (_AT[name] for name in ("heartbeat", "load", "keys"))
_WORDS_BYTES = 8 * sum(_PARTS.values())
_STANDING_AT_BYTES = _WORDS_BYTES + pages.SIZE_BYTES
_TENANTS_AT_BYTES = _STANDING_AT_BYTES + standing.SIZE_BYTES
_SIZE_BYTES = _TENANTS_AT_BYTES + tenant_board.SIZE_BYTES


@dataclass(frozen=True, slots=True)
class Heartbeat:
    """The engine's latest sign of life. Times are on `time.monotonic`."""

    began_s: float
    due_s: float  # when the next one is, at the latest

    @property
    def overdue(self) -> bool:
        return time.monotonic() > self.due_s


class Board:
    """An EngineMonitor. It is unmapped when the last reference to it goes."""

    def __init__(self, path: Path | None = None) -> None:
        """Map the file that `create` made, or else memory of this process alone."""
        if path is None:
            self._memory = mmap.mmap(-1, _SIZE_BYTES, flags=mmap.MAP_PRIVATE)
        else:
            with path.open("r+b") as file:
                self._memory = mmap.mmap(file.fileno(), _SIZE_BYTES)
        words = memoryview(self._memory)[:_WORDS_BYTES]
        self._integers, self._floats = words.cast("q"), words.cast("d")
        rows = memoryview(self._memory)[_TENANTS_AT_BYTES:]
        self.tenants = tenant_board.TenantBoard(rows, path, _TENANTS_AT_BYTES)
        orders = memoryview(self._memory)[_STANDING_AT_BYTES:_TENANTS_AT_BYTES]
        self.standing = standing.Standing(orders)
        self.holds = Holds(self.standing, path)
        facts = memoryview(self._memory)[_WORDS_BYTES:_STANDING_AT_BYTES]
        self._facts = pages.Pages(facts, _parse, Processes())
        self._lock = threading.RLock()  # among the supervisor's threads

    @classmethod
    def create(cls, path: Path) -> Self:
        path.touch(mode=0o600, exist_ok=False)
        with path.open("r+b") as file:  # on a full disk, a write to a sparse file would be SIGBUS
            os.posix_fallocate(file.fileno(), 0, _TENANTS_AT_BYTES + tenant_board.COUNT_BYTES)
            file.truncate(_SIZE_BYTES)
        return cls(path)

    # Anyone reads.

    def health(self) -> Health:
        facts = self.processes()
        if facts.phase != "ready":
            return Health(False, facts.detail or f"The engine's state is: {facts.phase}.")
        if facts.draining:
            return Health(False, "The server is draining, and will then stop.")
        if (beat := self.heartbeat()) is not None and beat.overdue:
            silent_s = time.monotonic() - beat.began_s
            return Health(False, f"The engine is stuck: no sign of life for {silent_s:.0f} s.")
        return Health(True, "The engine is asleep." if self.standing.asleep else "")

    def heartbeat(self) -> Heartbeat | None:
        """None until an engine has loaded, and again from its death until the next has."""
        began_s, due_s = self._floats[_HEARTBEAT : _HEARTBEAT + 2]
        return Heartbeat(began_s, due_s) if due_s else None

    def load(self) -> Load:
        requests, running, used, cached, total, size = self._integers[_LOAD : _LOAD + 6].tolist()
        return Load(
            running_requests=running,
            queued_requests=max(0, requests - running),
            used_kv_blocks=used,
            cached_kv_blocks=cached,
            total_kv_blocks=total,
            kv_block_size=size,
            kv_sessions=self._integers[_AT["sessions"]],
        )

    def statistics(self) -> Statistics:
        values: dict[str, Any] = {name: self._integers[_AT[name]] for name in _COUNTERS}
        for name, bounds in _BOUNDS.items():
            at = _AT[name]
            counts = self._integers[at + 1 : at + _PARTS[name]]
            values[name] = Histogram(bounds, tuple(counts), self._floats[at])
        return Statistics(load=self.load(), tenants=self.tenants.view(), **values)

    def processes(self) -> Processes:
        return self._facts.read()

    # The engine writes.

    def beat(self, allowed_s: float, keys: Collection[int] = ()) -> None:
        """Promise another beat within `allowed_s`, and name the requests computed until then."""
        now_s = time.monotonic()
        self._floats[_HEARTBEAT], self._floats[_HEARTBEAT + 1] = now_s, now_s + allowed_s
        self._integers[_HEARTBEAT + 2] = 0
        if keys:
            words = array("q", keys)[:_MAX_KEYS]
            self._integers[_KEYS : _KEYS + len(words)] = words
            self._integers[_HEARTBEAT + 2] = len(words)

    def set_open_requests(self, count: int) -> None:
        """Those that are not running count as queued."""
        self._integers[_LOAD] = count

    def set_usage(self, running_requests: int, used_blocks: int, cached_blocks: int) -> None:
        words = self._integers
        words[_LOAD + 1], words[_LOAD + 2] = running_requests, used_blocks
        words[_LOAD + 3] = cached_blocks

    def set_sessions(self, count: int) -> None:
        self._integers[_AT["sessions"]] = count

    def clear_usage(self) -> None:
        self.set_sessions(0)
        self.set_usage(0, 0, 0)
        self.tenants.clear("running_requests", "cached_blocks")

    def set_capacity(self, total_blocks: int, block_size: int) -> None:
        self._integers[_LOAD + 4], self._integers[_LOAD + 5] = total_blocks, block_size

    def count(self, name: str, amount: int = 1) -> None:
        """Add to the counter of this name in `Statistics`."""
        self._integers[_AT[name]] += amount

    def observe(self, name: str, value: float, times: int = 1) -> None:
        """Add to the histogram of this name in `Statistics`."""
        at = _AT[name]
        self._integers[at + 1 + bisect_left(_BOUNDS[name], value)] += times
        self._floats[at] += value * times

    # The supervisor writes.

    def update(self, **changes: Any) -> None:
        """Change some fields of `Processes`. The first fatal error stays, with its detail."""
        with self._lock:
            before = self.processes()
            if "phase" in changes:
                changes.setdefault("detail", "")
            facts = replace(before, **changes)
            if before.phase == "fatal":
                facts = replace(facts, phase="fatal", detail=before.detail)
            text = json.dumps(asdict(replace(facts, detail=facts.detail[:_MAX_DETAIL]))).encode()
            self._facts.write(text)

    def record_death(self, cause: DeathCause, detail: str) -> Death:
        """Note who was in the step of an engine that has exited, and clear what it held.

        The phase becomes `restarting`, and its open requests count as queued until the next
        engine is ready. Call it before that one starts.
        """
        with self._lock:
            earlier = self.processes().deaths
            death = Death(
                number=earlier[-1].number + 1 if earlier else 1,
                cause=cause,
                detail=detail[:_MAX_DETAIL],
                keys=tuple(self._integers[_KEYS : _KEYS + self._integers[_HEARTBEAT + 2]]),
            )
            self.update(
                phase="restarting",
                detail=f"The engine is restarting: {detail}",
                engine_pid=None,
                deaths=(*earlier, death)[-_DEATHS_KEPT:],
            )
            self._floats[_HEARTBEAT + 1] = 0.0
            self._integers[_HEARTBEAT + 2] = 0
            self.clear_usage()
            return death


def _parse(text: bytes) -> Processes:
    values = json.loads(text)
    deaths = (Death(**each | {"keys": tuple(each["keys"])}) for each in values["deaths"])
    pids = tuple(values["frontend_pids"])
    return Processes(**values | {"deaths": tuple(deaths), "frontend_pids": pids})
