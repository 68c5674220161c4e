"""What a prefix cache says of its changes. They are enough to rebuild all that it holds.

A block is stored after its parent and removed before it. Hashes are unsigned and have 64 bits.
"""

from array import array
from typing import NamedTuple

from msgspec import Struct

from saltern.contracts.adapters import Adapter
from saltern.contracts.block_extras import Extras, Mark
from saltern.contracts.tenancy import Namespace

MEMORY, DISK = 0, 1
"""The cache levels. A block that is in both counts as in memory."""


class Created(Struct, frozen=True, array_like=True, tag=0):
    """The cache is empty: forget everything."""

    blocks_per_level: tuple[int, ...]


class _Extended(Struct, frozen=True, array_like=True, kw_only=True, omit_defaults=True):
    """Keyword fields go last on the wire, where a reader that does not know them skips them."""

    extras: tuple[Extras | None, ...] = ()  # one for each block, or none if all are plain text


class Chain(_Extended, frozen=True):
    """Blocks of one namespace, adapter and level, each the parent of the next."""

    namespace: Namespace
    parent_hash: int | None
    hashes: tuple[int, ...]
    packed_tokens: bytes  # of all its blocks, as native 32-bit integers
    level: int

    @property
    def tokens(self) -> list[int]:
        return array("i", self.packed_tokens).tolist()

    @property
    def extras_by_block(self) -> tuple[Extras | None, ...]:
        return self.extras or (None,) * len(self.hashes)

    @property
    def adapter(self) -> Adapter | None:
        first = self.extras[0] if self.extras else None
        return None if first is None else first.adapter


class Stored(Chain, frozen=True, tag=1):
    """These blocks are new."""


class Updated(Chain, frozen=True, tag=2):
    """One block has moved to `level`."""

    old_level: int


class Removed(Struct, frozen=True, array_like=True, tag=3):
    hashes: tuple[int, ...]
    level: int  # where they were


Change = Created | Stored | Updated | Removed


class Cursor(NamedTuple):
    """The last event that a reader has had."""

    epoch: int
    event_id: int


class KvEvent(Struct, frozen=True, array_like=True):
    epoch: int  # differs for each start of an engine, and is under 2**53
    event_id: int  # rises by one from 0, and goes on rising when the engine is restarted
    data: Change


class EventPage(Struct, frozen=True, array_like=True):
    """What follows a cursor. If that is no longer known, it is a snapshot instead.

    A snapshot is `Created` and then all that is cached. Its events take the ids that lead up to
    the cursor, so a reader must not resume from the middle of one.
    """

    events: list[KvEvent]
    cursor: Cursor
    snapshot: bool


def marks_in(extras: Extras | None) -> tuple[Mark, ...]:
    return () if extras is None else extras.marks


def mm_keys(extras: Extras | None) -> list[dict[str, object]]:
    """A block's media as TensorRT-LLM lists them, and where in the block each begins."""
    return [
        {
            "type": "mm_key",
            "hash": mark.hash.hex(),
            "start_offset": max(0, -mark.start),
            "position": max(0, mark.start),
            "modality": mark.modality,
            "uuid": mark.uuid,
        }
        for mark in marks_in(extras)
    ]
