"""Answers the requests of Dynamo's frontend, in each of the three roles."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace

from dynamo.llm.exceptions import EngineShutdown, HttpError, InvalidArgument, Unknown
from dynamo.runtime import Context

from saltern.contracts.errors import (
    HANDOFF_ERRORS,
    EngineError,
    EngineLost,
    InvalidRequest,
    Overloaded,
    SalternError,
    SessionRefused,
)
from saltern.contracts.handoff import AbandonSession, KvSession
from saltern.frontends.dynamo.chunks import Chunk, cancelled_chunk, choice_chunk, prefill_chunk
from saltern.frontends.dynamo.request import Call, Prefilled, read_call, read_prefilled
from saltern.frontends.served import ServedModel

logger = logging.getLogger(__name__)

CANARY = {"_HEALTH_CHECK": True}
"""What Dynamo's runtime sends to an idle worker, if its health checks are on."""

_Send = Callable[[Chunk], None]


class Generation:
    def __init__(self, model: ServedModel) -> None:
        self._model = model
        self.open_requests = 0

    async def answer(self, request: object, context: Context) -> AsyncGenerator[Chunk, None]:
        """Dynamo finds `context` by its name.

        It may stop reading without closing this, so the work is a task that the context cancels.
        """
        chunks: asyncio.Queue[Chunk | None] = asyncio.Queue()
        work = asyncio.create_task(self._work(request, context.id(), chunks.put_nowait))
        stopped = context.async_killed_or_stopped()
        stopped.add_done_callback(lambda _: work.cancel())
        work.add_done_callback(lambda _: chunks.put_nowait(None))
        self.open_requests += 1
        try:
            while (chunk := await chunks.get()) is not None:
                yield chunk
            if not work.cancelled() and (error := work.exception()):
                raise _typed(error) from None
        finally:
            self.open_requests -= 1
            work.cancel()
            stopped.cancel()

    async def _work(self, payload: object, request_id: str, send: _Send) -> None:
        model = self._model
        if payload == CANARY:
            if not (health := await model.health(generate=True)).ok:
                raise EngineError(health.detail)
            return send({"index": 0, "token_ids": [], "finish_reason": "length"})
        prefilled = self._prefilled(payload)
        try:
            call = await asyncio.to_thread(read_call, model, payload, request_id)
        except (InvalidRequest, asyncio.CancelledError):
            if prefilled is not None:
                await model.control.call(AbandonSession(prefilled.session))
            raise
        if model.info.role == "prefill":
            return await self._prefill(call, send)
        if prefilled is not None:
            try:
                return await self._generate(call, prefilled, send)
            except HANDOFF_ERRORS as error:
                _warn_of_local_prefill(error)
        return await self._generate(call, None, send)

    def _prefilled(self, payload: object) -> Prefilled | None:
        try:
            return read_prefilled(payload) if self._model.info.role == "decode" else None
        except SessionRefused as error:
            _warn_of_local_prefill(error)
            return None

    async def _prefill(self, call: Call, send: _Send) -> None:
        request = call.job.request.for_prefill()
        session: KvSession | None = None
        async with aclosing(self._model.engine.generate(request)) as deltas:
            async for delta in deltas:
                if delta.prompt is not None and (session := delta.prompt.kv_session):
                    send(prefill_chunk(session, len(request.prompt), delta.prompt.cached_tokens))
        if session is None:
            send(cancelled_chunk(0))

    async def _generate(self, call: Call, prefilled: Prefilled | None, send: _Send) -> None:
        job = call.job
        if prefilled is not None:
            job = replace(job, request=replace(job.request, kv_session=prefilled.session))
        unfinished = set(range(job.n))
        ranked = job.request.n > job.n  # best_of: the choices are known only at the end
        try:
            async with aclosing(self._model.run(job)) as updates:
                async for output, choice in updates:
                    if prefilled is not None:  # this engine counts what it pulled as cached
                        output.cached_tokens = prefilled.cached_tokens
                    if choice is None or ranked:
                        continue
                    if choice.finish_reason is not None:
                        unfinished.remove(choice.index)
                    send(choice_chunk(output, choice, call))
        except asyncio.CancelledError:
            for index in sorted(unfinished):
                send(cancelled_chunk(index))
            raise
        if ranked:
            for choice in output.outputs:
                send(choice_chunk(output, choice, call, whole=True))


def _warn_of_local_prefill(error: SalternError) -> None:
    logger.warning("A hand-off failed, so this worker computes the prompt: %s", error)


def _typed(error: BaseException) -> Exception:
    """The frontend picks a status by the type, and migrates a request after EngineShutdown."""
    typed: Exception
    match error:
        case InvalidRequest():
            typed = InvalidArgument(str(error))
        case Overloaded():
            typed = HttpError(429, str(error))
        case EngineLost():
            typed = EngineShutdown(str(error))
        case SalternError():
            typed = Unknown(str(error))
        case _:
            logger.error("A request failed.", exc_info=error)
            typed = Unknown("The worker failed. Its log has the cause.")
    return typed
