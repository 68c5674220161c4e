"""SubscribeKvEvents: the cache's changes as OpenEngine's batches, or whole for another saltern."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import aclosing
from typing import Any

from saltern.contracts.block_extras import Extras
from saltern.contracts.errors import EngineError, InvalidRequest, SalternError
from saltern.contracts.kv_events import (
    DISK,
    MEMORY,
    Chain,
    Change,
    Created,
    EventPage,
    Removed,
    Updated,
)
from saltern.contracts.openengine import extension, schema
from saltern.frontends.cache_control import CacheControl
from saltern.frontends.context import DRAINING
from saltern.frontends.grpc.call import Call
from saltern.frontends.grpc.errors import error_event
from saltern.frontends.served import ServedModel
from saltern.frontends.tasks import running

BATCH_BYTES = 1024 * 1024  # a snapshot's batch ends with the event that reaches this

_LOOK_S = 0.25
_FEW_EVENTS = 256
# To a router, "GPU" is where the engine computes from.
_MEDIA = {MEMORY: schema.StorageMedium.GPU, DISK: schema.StorageMedium.DISK}


async def subscribe(call: Call, model: ServedModel, stopping: Callable[[], bool]) -> None:
    """It has no end of its own, so it ends as soon as the server wants to stop."""
    message = await call.read(schema.SubscribeKvEventsRequest)
    if any(message.data_parallel_ranks):
        raise InvalidRequest("data_parallel_ranks: this engine has only rank 0")
    version = call.header(extension.EVENTS_HEADER)
    if version:
        extension.check_version(version)
    after = None if message.include_snapshot else min(message.start_sequence_number, 2**62) - 1
    await call.accept()
    try:
        async with running([_follow(call, model, after, bool(version))]) as (following,):
            while not stopping():
                await asyncio.wait([following], timeout=_LOOK_S)
                if following.done():
                    return following.result()
        raise EngineError(DRAINING)
    except SalternError as error:
        if version:
            await call.send(extension.write_reply(error))
        else:
            event = error_event(error, retryable=True)
            await call.reply(schema.SubscribeKvEventsResponse(error=event))


async def _follow(call: Call, model: ServedModel, after: int | None, extended: bool) -> None:
    spell = _whole if extended else batches
    async with aclosing(CacheControl(model).follow(after)) as pages:
        async for page in pages:
            small = len(page.events) <= _FEW_EVENTS
            for data in spell(page) if small else await asyncio.to_thread(spell, page):
                await _send_whole(call, data)


async def _send_whole(call: Call, data: bytes) -> None:
    """A call takes one write at a time, so the last words must wait for this one."""
    sending = asyncio.create_task(call.send(data))
    try:
        await asyncio.shield(sending)
    except asyncio.CancelledError:
        await asyncio.gather(sending, return_exceptions=True)
        raise


def _whole(page: EventPage) -> list[bytes]:
    return [extension.write_reply(page)]


def batches(page: EventPage) -> list[bytes]:
    """An event is a batch, numbered by its id. A snapshot's numbers lead up to the present one."""
    if page.snapshot:
        responses = list(_packed(page))
        first = max(0, page.cursor.event_id + 1 - len(responses))
    else:
        responses = [_response(event.data) for event in page.events]
        first = page.cursor.event_id + 1 - len(responses)
    for number, response in enumerate(responses, first):
        response.batch.sequence_number = number
        response.batch.timestamp_unix_nanos = time.time_ns()
    return [response.SerializeToString() for response in responses]


def _packed(page: EventPage) -> Iterator[schema.Message]:
    response, size_bytes = schema.SubscribeKvEventsResponse(), 0
    for event in page.events:
        if size_bytes >= BATCH_BYTES:
            yield response
            response, size_bytes = schema.SubscribeKvEventsResponse(), 0
        _add(response.batch.events, event.data)
        size_bytes += response.batch.events[-1].ByteSize()
    yield response


def _response(change: Change) -> schema.Message:
    response = schema.SubscribeKvEventsResponse()
    _add(response.batch.events, change)
    return response


def _add(events: Any, change: Change) -> None:
    match change:
        case Created():
            events.add(all_blocks_cleared={})
        case Removed():
            events.add(block_removed=_blocks(change.hashes, change.level))
        case Updated():  # in this order, a reader that ignores `medium` keeps the block
            events.add(block_removed=_blocks(change.hashes, change.old_level))
            events.add(block_stored=_stored(change))
        case _:
            events.add(block_stored=_stored(change))


def _stored(chain: Chain) -> dict[str, object]:
    tokens, tenant, salt = chain.tokens, chain.namespace.tenant, chain.namespace.cache_salt
    keys = [[] if extras is None else _extra_values(extras) for extras in chain.extras_by_block]
    fields = _blocks(chain.hashes, chain.level)
    if chain.parent_hash is not None:  # as in vLLM, it inherits its namespace through its parent
        fields["parent_block_hash"] = _hash(chain.parent_hash)
    elif tenant is not None or keys[0]:  # both go after extras, so that no salt can pass for one
        keys[0] += [tenant or "", salt or ""]
    elif salt is not None:
        keys[0] = [salt]
    if (adapter := chain.adapter) is not None:
        fields |= {"lora_id": adapter.id, "lora_name": adapter.name}
    return fields | {
        "token_ids": tokens,
        "block_size": len(tokens) // len(chain.hashes),
        "extra_keys": [{"values": values} for values in keys],
        "kv_cache_spec_kind": "full_attention",
    }


def _extra_values(extras: Extras) -> list[str]:
    values = [] if extras.adapter is None else [f"lora:{extras.adapter.digest}"]
    for mark in extras.marks:
        uuid = "" if mark.uuid is None else f":{mark.uuid}"
        values.append(f"{mark.modality}:{mark.hash.hex()}:{mark.start}{uuid}")
    return values


def _blocks(hashes: tuple[int, ...], level: int) -> dict[str, object]:
    return {"block_hashes": list(map(_hash, hashes)), "medium": _MEDIA[level]}


def _hash(block_hash: int) -> dict[str, object]:
    return {"value": block_hash.to_bytes(8), "encoding": "int64"}
