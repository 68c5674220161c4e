"""Writes KV events to a client, in pieces small enough that a snapshot holds nobody else up."""

import asyncio
import re
from collections.abc import Callable, Iterable
from contextlib import aclosing

import msgspec
from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from saltern.contracts.client import EngineInfo
from saltern.contracts.kv_events import Cursor, EventPage, KvEvent
from saltern.frontends.cache_control import CacheControl
from saltern.frontends.context import DRAINING, ServerContext
from saltern.frontends.http.protocol import Link, link_of
from saltern.frontends.http.wire.errors import unavailable
from saltern.frontends.http.wire.replies import event
from saltern.frontends.http.wire.streams import Events, EventStream, interleave
from saltern.frontends.kv_json import event_json

_EVENT_ID = re.compile(r"(?:([0-9]{1,18})-)?([0-9]{1,18})")
_PIECE_BYTES = 128 * 1024
_LOOK_S = 0.5
_LAST_WORDS_S = 0.5


def event_list(events: list[KvEvent], info: EngineInfo) -> Response:
    def parts() -> Iterable[bytes]:
        yield b"["
        for index, each in enumerate(events):
            yield (b"," if index else b"") + msgspec.json.encode(event_json(each, info))
        yield b"]"

    return StreamingResponse(_in_pieces(parts()), media_type="application/json")


def event_stream(request: Request, control: CacheControl, context: ServerContext) -> Response:
    """It has no end of its own, so it ends as soon as the server wants to stop."""
    after, link = _resume_point(request.headers.get("last-event-id", "")), link_of(request.scope)

    def stopping() -> bool:
        return bool((context.draining and context.draining()) or (link and link.closing))

    async def pages() -> Events:
        async with aclosing(control.follow(after)) as following:
            async for page in following:
                async with aclosing(_in_pieces(_sent(page, context.model.info))) as pieces:
                    async for piece in pieces:
                        if stopping():
                            return
                        yield piece

    ending = _fail_when(stopping, link)
    return EventStream(interleave([pages(), ending], keep_alive_s=context.keep_alive_s))


def _resume_point(header: str) -> Cursor | int | None:
    if (found := _EVENT_ID.fullmatch(header)) is None:
        return None
    return int(found[2]) if found[1] is None else Cursor(int(found[1]), int(found[2]))


def _sent(page: EventPage, info: EngineInfo) -> Iterable[bytes]:
    for each in page.events:
        resumable = not page.snapshot or each is page.events[-1]
        name = b"id: %d-%d\n" % (each.epoch, each.event_id) if resumable else b""
        yield name + event(event_json(each, info))


async def _in_pieces(parts: Iterable[bytes]) -> Events:
    """The loop gets a pass between pieces. There is always a last one, which may be empty."""
    piece = bytearray()
    for part in parts:
        piece += part
        if len(piece) >= _PIECE_BYTES:
            yield bytes(piece)
            piece.clear()
            await asyncio.sleep(0)
    yield bytes(piece)


async def _fail_when(stopping: Callable[[], bool], link: Link | None) -> Events:
    while not stopping():
        await asyncio.sleep(_LOOK_S)
    if link is not None:  # a client that has stopped reading would never take the error
        asyncio.get_running_loop().call_later(_LAST_WORDS_S, link.drop_if_stalled)
    raise unavailable(DRAINING)
    yield  # a source without items
