"""OpenEngine's own cache events as ours, for a server that is not saltern."""

import hashlib
import secrets
from array import array

from saltern.contracts.errors import InvalidRequest
from saltern.contracts.kv_events import (
    DISK,
    MEMORY,
    Change,
    Created,
    Cursor,
    EventPage,
    KvEvent,
    Removed,
    Stored,
)
from saltern.contracts.openengine import schema
from saltern.contracts.tenancy import Namespace


class StandardEvents:
    """One subscription. It leaves out blocks that no request of ours could find."""

    def __init__(self) -> None:
        self._epoch, self._count = secrets.randbits(52), 0
        self._namespaces: dict[int, Namespace] = {}  # only a prefix's first block has its salt

    def start(self) -> EventPage:
        return self._page([Created(())], snapshot=True)

    def add(self, batch: schema.Message) -> EventPage:
        changes = (self._change(event) for event in batch.events)
        return self._page([each for each in changes if each is not None], snapshot=False)

    def _page(self, changes: list[Change], *, snapshot: bool) -> EventPage:
        events = [KvEvent(self._epoch, at, each) for at, each in enumerate(changes, self._count)]
        self._count += len(events)
        return EventPage(events, Cursor(self._epoch, self._count - 1), snapshot)

    def _change(self, event: schema.Message) -> Change | None:
        match event.WhichOneof("event"):
            case "all_blocks_cleared":
                self._namespaces.clear()
                return Created(())
            case "block_stored":
                return self._stored(event.block_stored)
            case "block_removed":
                hashes = map(_hash, event.block_removed.block_hashes)
                known = tuple(each for each in hashes if self._namespaces.pop(each, None))
                return Removed(known, _level(event.block_removed)) if known else None
        return None

    def _stored(self, stored: schema.Message) -> Stored | None:
        hashes = tuple(map(_hash, stored.block_hashes))
        whole = 0 < len(stored.token_ids) == len(hashes) * stored.block_size
        if not whole or stored.lora_name or stored.lora_id or stored.group_idx:
            return None
        parent = _hash(stored.parent_block_hash) if stored.parent_block_hash.value else None
        try:
            namespace = _root_namespace(stored) if parent is None else self._namespaces[parent]
            tokens = array("i", stored.token_ids).tobytes()
        except (KeyError, OverflowError, InvalidRequest):
            return None
        self._namespaces.update(dict.fromkeys(hashes, namespace))
        return Stored(namespace, parent, hashes, tokens, _level(stored))


def _root_namespace(stored: schema.Message) -> Namespace:
    keys = stored.extra_keys[0].values if stored.extra_keys else ()
    return Namespace(cache_salt=keys[-1] if keys else None)


def _hash(block_hash: schema.Message) -> int:
    """Its bytes are the server's own affair, and may be of any length."""
    return int.from_bytes(hashlib.blake2b(block_hash.value, digest_size=8).digest())


def _level(event: schema.Message) -> int:
    far = (schema.StorageMedium.DISK, schema.StorageMedium.EXTERNAL)
    return DISK if event.medium in far else MEMORY
