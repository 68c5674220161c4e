"""What an operator may ask of the prefix cache.

Those that drop blocks answer with their number, once they are gone from every level. A request
that is running keeps its blocks until it ends, but nobody else finds them.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

from saltern.contracts.adapters import Adapter
from saltern.contracts.block_extras import Mark
from saltern.contracts.handoff import HandoffCommand
from saltern.contracts.kv_events import Cursor, EventPage
from saltern.contracts.operating.control import Command
from saltern.contracts.tenancy import Namespace


@dataclass(frozen=True, slots=True)
class Usage:
    namespace: Namespace
    blocks: int  # at any level
    memory_blocks: int


class Evict(Command[int], frozen=True):
    answer: ClassVar[Any] = int

    namespace: Namespace


class Truncate(Command[int], frozen=True):
    """Drop each prefix's full blocks that reach past its `keep` tokens, and all that follow."""

    answer: ClassVar[Any] = int

    namespace: Namespace
    prefixes: tuple[tuple[int, ...], ...]
    keep: tuple[int, ...]
    adapter: Adapter | None = None
    marks: tuple[Mark, ...] = ()  # the media in each of the prefixes


class Reset(Command[int], frozen=True):
    answer: ClassVar[Any] = int


class GetUsage(Command[list[Usage]], frozen=True):
    answer: ClassVar[Any] = list[Usage]


class ReadEvents(Command[EventPage], frozen=True):
    """Some of the events after a cursor, or a snapshot. It waits about `wait_s` for the first."""

    answer: ClassVar[Any] = EventPage

    after: Cursor | None = None
    wait_s: float = 0.0


class TakeEvents(Command[EventPage], frozen=True):
    """Every event since the last such command, whoever sent that."""

    answer: ClassVar[Any] = EventPage


CacheCommand = Evict | Truncate | Reset | GetUsage | ReadEvents | TakeEvents | HandoffCommand
