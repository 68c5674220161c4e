"""Carries out the commands for the prefix cache, and hands its events to those who ask."""

from __future__ import annotations

import time
from array import array
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from saltern.contracts.block_extras import extras_of
from saltern.contracts.errors import InvalidRequest
from saltern.contracts.kv_events import MEMORY, Cursor, EventPage
from saltern.contracts.operating.cache_commands import (
    CacheCommand,
    Evict,
    GetUsage,
    ReadEvents,
    Reset,
    TakeEvents,
    Truncate,
    Usage,
)
from saltern.contracts.state.board import Board
from saltern.engine.kv.blocks import BlockPool
from saltern.engine.kv.event_log import PAGE_EVENTS, EventLog
from saltern.engine.kv.hashing import block_hash, root_hash

_LONGEST_WAIT_S = 60


class _Reader(NamedTuple):
    """It has had every event, and waits for the next."""

    until_s: float
    answer: Future[EventPage]


class Governor:
    """The engine's thread calls it, between steps."""

    def __init__(
        self, pool: BlockPool, block_size: int, board: Board, post_usage: Callable[[], None]
    ) -> None:
        self._pool = pool
        self._block_size = block_size
        self._post_usage = post_usage
        self._log = EventLog(board)
        self._taken = self._log.cursor
        self._readers: list[_Reader] = []

    def obey(self, command: CacheCommand, answer: Future[Any]) -> None:
        """Set the answer, now or later. Raises InvalidRequest."""
        self.flush()
        match command:
            case Evict(namespace):
                self._pool.wake(namespace)
                dropped = sum(map(self._pool.drop, self._pool.index.roots(namespace)))
                self._report(dropped, answer)
            case Truncate():
                self._report(self._truncate(command), answer)
            case Reset():
                self._report(self._pool.reset(), answer)
            case GetUsage():
                answer.set_result(self._usage())
            case ReadEvents(after, wait_s) if after == self._log.cursor and wait_s > 0:
                until_s = time.monotonic() + min(wait_s, _LONGEST_WAIT_S)
                self._readers.append(_Reader(until_s, answer))
            case ReadEvents(after):
                answer.set_result(self._read(after, PAGE_EVENTS))
            case TakeEvents():
                page = self._read(self._taken, None)
                self._taken = page.cursor
                answer.set_result(page)

    def flush(self) -> None:
        """Turn the pool's changes into events, and answer the readers that have waited enough."""
        before = self._log.cursor
        if changes := self._pool.index.take_changes():
            self._log.extend(changes)
        if self._readers and (changes or self._readers_are_due()):
            readers, self._readers = self._readers, []
            page = self._read(before, PAGE_EVENTS)
            for reader in readers:
                reader.answer.set_result(page)

    def announce(self) -> None:
        """Make a change between steps known, as events and as load."""
        self.flush()
        self._post_usage()

    def _readers_are_due(self) -> bool:
        return min(reader.until_s for reader in self._readers) <= time.monotonic()

    def _read(self, after: Cursor | None, most: int | None) -> EventPage:
        page = None if after is None else self._log.after(after, most)
        return self._log.snapshot(self._pool.index.snapshot()) if page is None else page

    def _report(self, dropped: int, answer: Future[int]) -> None:
        self.announce()
        if self._pool.disk is None:
            answer.set_result(dropped)
        else:
            self._pool.disk.confirm(dropped, answer)

    def _truncate(self, command: Truncate) -> int:
        if len(command.prefixes) != len(command.keep) or min(command.keep, default=0) < 0:
            raise InvalidRequest("Each prefix needs a number of tokens to keep.", param="keep")
        try:
            prefixes = [array("i", prefix) for prefix in command.prefixes]
        except (OverflowError, TypeError):
            raise InvalidRequest("prefixes must hold token ids.", param="prefixes") from None
        self._pool.wake(command.namespace)
        size, dropped, root = self._block_size, 0, root_hash(command.namespace)
        for tokens, keep in zip(prefixes, command.keep, strict=True):
            digest = root
            for stop in range(size, len(tokens) + 1, size):
                extras = extras_of(command.adapter, command.marks, stop - size, size)
                digest = block_hash(digest, tokens[stop - size : stop], extras)
                if (entry := self._pool.index.find(digest)) is None:
                    break
                if stop > keep:
                    dropped += self._pool.drop(entry)
                    break
        return dropped

    def _usage(self) -> list[Usage]:
        blocks = Counter(entry.namespace for entry in self._pool.index)
        in_memory = Counter(entry.namespace for entry in self._pool.index if entry.level == MEMORY)
        return [Usage(each, count, in_memory[each]) for each, count in blocks.most_common()]
