"""Tells Dynamo's router what the engine holds, and how busy it is."""

import asyncio
from contextlib import aclosing
from typing import Any, NoReturn

from dynamo.llm import KvEventPublisher, WorkerMetricsPublisher
from dynamo.runtime import Endpoint

from saltern.contracts.kv_events import Change, Created, Removed, Stored
from saltern.frontends.cache_control import CacheControl
from saltern.frontends.served import ServedModel

_LOAD_PERIOD_S = 0.1


async def report_load(model: ServedModel, endpoint: Endpoint) -> NoReturn:
    publisher = WorkerMetricsPublisher()
    await publisher.create_endpoint(endpoint)
    reported = None
    while True:
        used = (await model.engine.load()).used_kv_blocks
        if used != reported:
            publisher.publish(kv_used_blocks=used)
            reported = used
        await asyncio.sleep(_LOAD_PERIOD_S)


async def report_cache(model: ServedModel, endpoint: Endpoint) -> None:
    block_size = model.info.block_size
    # From the local index, a router that starts late or misses an event catches up.
    publisher = KvEventPublisher(endpoint, kv_block_size=block_size, enable_local_indexer=True)
    mirror = _Mirror(block_size)
    try:
        async with aclosing(CacheControl(model).follow(None)) as pages:
            async for page in pages:
                if batch := [told for event in page.events if (told := mirror.tell(event.data))]:
                    publisher.publish_batch(batch)
    finally:
        publisher.shutdown()


class _Mirror:
    """Dynamo's publisher has no event that clears a cache, so each block is removed by name."""

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._held: dict[int, None] = {}  # parents first

    def tell(self, change: Change) -> dict[str, Any] | None:
        """None if there is no news: a block counts the same in memory and on disk."""
        match change:
            case Stored():
                hashes, parent = list(map(_signed, change.hashes)), change.parent_hash
                self._held.update(dict.fromkeys(hashes))
                return {
                    "type": "stored",
                    "token_ids": change.tokens,
                    "num_block_tokens": [self._block_size] * len(hashes),
                    "block_hashes": hashes,
                    "parent_hash": None if parent is None else _signed(parent),
                    "cache_salt": change.namespace.cache_salt,
                }
            case Removed():
                return self._remove(list(map(_signed, change.hashes)))
            case Created() if self._held:
                return self._remove(list(reversed(self._held)))
        return None

    def _remove(self, hashes: list[int]) -> dict[str, Any]:
        for each in hashes:
            del self._held[each]
        return {"type": "removed", "block_hashes": hashes}


def _signed(block_hash: int) -> int:
    return int.from_bytes(block_hash.to_bytes(8), signed=True)
