"""Asks an engine for one token, to learn whether it really works."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from saltern.contracts.client import EngineClient, Health
from saltern.contracts.encoding import EncoderClient, EncodeRequest
from saltern.contracts.errors import EngineError
from saltern.contracts.limits import MIN_PRIORITY
from saltern.contracts.media import Media, MediaShape, Tile
from saltern.contracts.request import Request, Sampling
from saltern.contracts.state.monitor import EngineMonitor
from saltern.frontends.tasks import running

_LOOK_EVERY_S = 1
_GIVE_UP_S = 30


async def probe(
    engine: EngineClient,
    monitor: EngineMonitor,
    encoder: EncoderClient | None = None,
    shape: MediaShape | None = None,
) -> Health:
    """Every slot may be taken for minutes, so the steps of other requests count as proof too."""
    steps = _steps(monitor)
    async with running([_finish(_one_token(engine, encoder, shape))]) as (token,):
        for _ in range(_GIVE_UP_S // _LOOK_EVERY_S):
            await asyncio.wait([token], timeout=_LOOK_EVERY_S)
            if token.done():
                return token.result()
            if not (health := await engine.health()).ok:
                return health
            if _steps(monitor) > steps:
                return Health(True, "The engine is busy with other requests.")
    return Health(False, f"The engine has computed nothing for {_GIVE_UP_S} s.")


def _one_token(
    engine: EngineClient, encoder: EncoderClient | None, shape: MediaShape | None
) -> AsyncGenerator[object, None]:
    if encoder is not None:
        return encoder.encode(
            EncodeRequest(
                id="health", tokens=bytes(4), lengths=(1,), priority=MIN_PRIORITY, admitted=True
            )
        )
    request = Request(
        id="health",
        prompt=(0,),
        sampling=Sampling(max_tokens=1, temperature=0.0),
        priority=MIN_PRIORITY,
        admitted=True,
        probe=True,
    )
    if shape is not None and shape.leads:  # the same tile each time, so the prefix cache has it
        blank = Media(
            modality=shape.modalities[0], tiles=(Tile(start=0, data=bytes(shape.tile_bytes)),)
        )
        request = replace(request, prompt=(0,) * (shape.tile_tokens + 1), media=(blank,))
    return engine.generate(request)


async def _finish(answer: AsyncGenerator[object, None]) -> Health:
    try:
        async with aclosing(answer):
            async for _ in answer:
                pass
    except EngineError as error:
        return Health(False, str(error))
    return Health(True)


def _steps(monitor: EngineMonitor) -> int:
    totals = monitor.statistics()
    return sum(totals.step_tokens.counts) + totals.output_tokens  # a router sees only tokens
