"""KV events as vLLM's msgpack batches, and the record of them that replay draws on."""

import time
from collections import deque
from collections.abc import Iterable, Iterator, Sized
from typing import Generic, TypeVar

from msgspec import Raw
from msgspec.msgpack import encode

from saltern.contracts.kv_events import (
    DISK,
    MEMORY,
    Chain,
    Created,
    KvEvent,
    Removed,
    Updated,
    marks_in,
    mm_keys,
)

BATCH_BYTES = 32 * 1024  # a batch ends with the event that reaches this
REPLAY_BYTES = 16 * 2**20
REPLAY_BATCHES = 10_000

_MEDIA = {MEMORY: "GPU", DISK: "DISK"}  # to a router, "GPU" is where the engine computes from

Payload = TypeVar("Payload", bound=Sized)


def pack_batches(events: Iterable[KvEvent]) -> Iterator[bytes]:
    """Batches of a bounded size, since ZeroMQ bounds a queue only by its number of messages."""
    parts: list[Raw] = []
    size_bytes = 0
    for part in _encoded(events):
        parts.append(part)
        size_bytes += len(part)
        if size_bytes >= BATCH_BYTES:
            yield _batch(parts)
            parts, size_bytes = [], 0
    if parts:
        yield _batch(parts)


def pack_batch(events: Iterable[KvEvent]) -> bytes:
    return _batch(list(_encoded(events)))


class History(Generic[Payload]):
    """The latest batches. Whatever is asked for, the answer leads to the present cache."""

    def __init__(self) -> None:
        self._batches: deque[tuple[int, Payload]] = deque()
        self._size_bytes = 0
        self._summary: tuple[int, Payload] | None = None  # stands for all batches up to its number

    @property
    def full(self) -> bool:
        return self._holds_over(1)

    def add(self, sequence: int, payload: Payload) -> None:
        self._batches.append((sequence, payload))
        self._size_bytes += len(payload)

    def shorten(self, snapshot: Payload) -> None:
        """Forget the older half, given a batch that rebuilds the cache as the newest left it."""
        self._summary = self._batches[-1][0], snapshot
        while self._holds_over(0.5):
            self._size_bytes -= len(self._batches.popleft()[1])

    def since(self, start: int) -> list[tuple[int, Payload]]:
        if self._summary is not None:
            oldest = self._batches[0][0] if self._batches else self._summary[0] + 1
            if start < oldest:
                return [self._summary, *self.since(self._summary[0] + 1)]
        return [batch for batch in self._batches if batch[0] >= start]

    def _holds_over(self, share: float) -> bool:
        count = len(self._batches)
        return self._size_bytes > share * REPLAY_BYTES or count > share * REPLAY_BATCHES


def _batch(parts: list[Raw]) -> bytes:
    return encode([time.time(), parts, 0])  # the last is the data-parallel rank


def _encoded(events: Iterable[KvEvent]) -> Iterator[Raw]:
    for event in events:
        match change := event.data:
            case Created():
                yield Raw(encode({"type": "AllBlocksCleared"}))
            case Removed():
                yield _removed(change.hashes, change.level)
            case Updated():  # in this order, a reader that ignores `medium` keeps the block
                yield _removed(change.hashes, change.old_level)
                yield _stored(change)
            case _:
                yield _stored(change)


def _stored(chain: Chain) -> Raw:
    tokens, salt, parent = chain.tokens, chain.namespace.cache_salt, chain.parent_hash
    adapter = chain.adapter
    fields: dict[str, object] = {
        "type": "BlockStored",
        "block_hashes": list(map(_signed, chain.hashes)),
        "parent_block_hash": None if parent is None else _signed(parent),
        "token_ids": tokens,
        "block_size": len(tokens) // len(chain.hashes),
        "lora_id": adapter and adapter.id,
        "medium": _MEDIA[chain.level],
        "lora_name": adapter and adapter.name,
        "extra_keys": _extra_keys(chain),
        "cache_salt": salt,
        "tenant": chain.namespace.tenant,
    }
    if adapter is not None:
        fields["lora_digest"] = adapter.digest
    if any(map(marks_in, chain.extras)):
        fields["mm_keys"] = list(map(mm_keys, chain.extras))
    return Raw(encode(fields))


def _extra_keys(chain: Chain) -> list[tuple[object, ...] | None]:
    """Only what vLLM has there: readers take any other 64 hex digits for a medium's hash."""
    keys: list[tuple[object, ...] | None] = [None] * len(chain.hashes)
    name = () if chain.adapter is None else (chain.adapter.name,)
    for index, extras in enumerate(chain.extras):
        keys[index] = (*name, *((mark.hash.hex(), mark.start) for mark in marks_in(extras))) or None
    salt = chain.namespace.cache_salt
    if salt is not None and chain.parent_hash is None:  # the rest inherit it through their parents
        keys[0] = (*(keys[0] or ()), salt)
    return keys


def _removed(hashes: Iterable[int], level: int) -> Raw:
    signed = list(map(_signed, hashes))
    return Raw(encode({"type": "BlockRemoved", "block_hashes": signed, "medium": _MEDIA[level]}))


def _signed(block_hash: int) -> int:
    return block_hash - (block_hash >> 63 << 64)
