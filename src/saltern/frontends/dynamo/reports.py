"""Tells Dynamo's router what the engine holds, and how busy it is."""

import asyncio
from contextlib import aclosing
from typing import NoReturn

from dynamo.llm import KvEventPublisher, WorkerMetricsPublisher
from dynamo.runtime import Endpoint

from saltern.frontends.cache_control import CacheControl
from saltern.frontends.dynamo.mirror import Mirror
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
    mirror = Mirror(block_size)
    try:
        async with aclosing(CacheControl(model).follow(None)) as pages:
            async for page in pages:
                if batch := [told for event in page.events if (told := mirror.tell(event.data))]:
                    publisher.publish_batch(batch)
    finally:
        publisher.shutdown()
