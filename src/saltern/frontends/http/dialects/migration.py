"""LMDeploy's fields for a hand-off: `with_cache` on one engine, `migration_request` on the next."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Annotated, Any

from fastapi import Request as HttpRequest
from pydantic import Field

from saltern.contracts.client import Health, Load
from saltern.contracts.errors import (
    EngineError,
    InvalidRequest,
    RoleMismatch,
    SalternError,
    SessionRefused,
    TransferFailed,
)
from saltern.contracts.handoff import AbandonSession, KvSession, NameSession
from saltern.contracts.request import ACCEPTED, Delta, Request
from saltern.frontends.http.dialects.call import CallFields
from saltern.frontends.http.wire.body import Body
from saltern.frontends.http.wire.router import when_answered
from saltern.frontends.outputs import RequestOutput
from saltern.frontends.served import Job, ServedModel

EngineId = Annotated[str, Field(min_length=1, max_length=2048)]
SessionId = Annotated[int, Field(ge=-(2**63), lt=2**63, repr=False)]
# TCP, RDMA, NVLINK. LMDeploy's proxy cannot ask for the first, which is what each of them gets.
TransferProtocol = Annotated[int, Field(ge=1, le=3)]

_FIELD = "migration_request"
_abandoning: set[asyncio.Task[None]] = set()  # a loop keeps only weak references


class Migration(Body):
    """`remote_token_id` and `remote_block_ids` pass: the session and the request say it all."""

    remote_engine_id: EngineId
    remote_session_id: SessionId
    protocol: TransferProtocol = 1
    is_dummy_prefill: bool = False


class MigrationFields(CallFields):
    with_cache: bool = False
    preserve_cache: bool | None = None
    migration_request: Migration | None = None

    def for_handoff(self, jobs: Sequence[Job], model: ServedModel) -> Sequence[Job]:
        """Check these fields against the rest of the request, and apply `with_cache`."""
        name = "with_cache" if self.with_cache else _FIELD if self.migration_request else None
        if name and len(jobs) > 1:
            raise InvalidRequest(f"{name} takes one prompt, got {len(jobs)}", param=name)
        if self.preserve_cache not in (None, self.with_cache):
            message = "preserve_cache must equal with_cache: blocks are named only if they are kept"
            raise InvalidRequest(message, param="preserve_cache")
        if not self.with_cache:
            return jobs
        _require_role(model, "prefill", "with_cache")
        if self.stream:
            raise InvalidRequest("with_cache cannot be streamed", param="stream")
        request = replace(jobs[0].request, hold_kv=True)
        if self.model_fields_set.isdisjoint(("max_tokens", "max_completion_tokens")):
            request = replace(request, sampling=replace(request.sampling, max_tokens=1))
        return [replace(jobs[0], request=request)]


def held_fields(result: RequestOutput) -> dict[str, Any]:
    """What `with_cache` adds to a reply. LMDeploy's proxy reads the id as the session's."""
    if (session := result.kv_session) is None:
        raise EngineError("The request was aborted before its prompt had been computed.")
    return {
        "id": str(session.id),
        "cache_block_ids": list(range(session.blocks)),
        "remote_token_ids": result.outputs[0].token_ids,
    }


async def migrated(call: HttpRequest, model: ServedModel, body: CallFields) -> ServedModel:
    """The model for one call. If that names a session, its request pulls it."""
    if not isinstance(body, MigrationFields) or (migration := body.migration_request) is None:
        return model
    _require_role(model, "decode", _FIELD)
    if migration.is_dummy_prefill:
        message = f"{_FIELD}.is_dummy_prefill is not supported: an answer needs its prompt's blocks"
        raise InvalidRequest(message, param=_FIELD)
    command = NameSession(migration.remote_engine_id, migration.remote_session_id)
    try:
        engine = _Pulling(model, await model.control.call(command))
    except SessionRefused as error:
        raise _respelled(error) from None
    when_answered(call, engine.abandon_if_unused)
    return replace(model, engine=engine)


class _Pulling:
    """An EngineClient. It accepts only once the blocks are here, so a refusal is a status.

    LMDeploy's proxy does not try again, so after a failed transfer the prompt is computed here.
    """

    def __init__(self, model: ServedModel, session: KvSession) -> None:
        self._engine, self._control = model.engine, model.control
        self._session: KvSession | None = session

    async def generate(self, request: Request) -> AsyncGenerator[Delta, None]:
        session, self._session = self._session, None
        try:
            async with aclosing(
                self._engine.generate(replace(request, kv_session=session))
            ) as deltas:
                async for delta in deltas:
                    if delta.prompt is not None:
                        yield ACCEPTED
                    if delta != ACCEPTED:
                        yield delta
            return
        except SessionRefused as error:
            raise _respelled(error) from None
        except TransferFailed:
            pass  # the engine has logged and counted it
        async with aclosing(self._engine.generate(replace(request, admitted=True))) as deltas:
            async for delta in deltas:
                yield delta

    async def health(self) -> Health:
        return await self._engine.health()

    async def load(self) -> Load:
        return await self._engine.load()

    def abandon_if_unused(self) -> None:
        if self._session is not None:
            _abandoning.add(task := asyncio.create_task(self._abandon(self._session)))
            task.add_done_callback(_abandoning.discard)

    async def _abandon(self, session: KvSession) -> None:
        with suppress(SalternError):  # then it expires
            await self._control.call(AbandonSession(session))


def _require_role(model: ServedModel, role: str, name: str) -> None:
    if model.info.role != role:
        raise RoleMismatch(
            f"{name} needs an engine that was started with --role {role}", param=name
        )


def _respelled(error: SessionRefused) -> SessionRefused:
    return SessionRefused(f"{_FIELD} is refused. {error}", param=_FIELD)
