"""Routes for the server's operator."""

import dataclasses
import os
import time
from collections.abc import Collection
from typing import Annotated, Any, Literal

import msgspec
from fastapi import APIRouter, Request, Response
from pydantic import Field
from starlette.background import BackgroundTask

from saltern.contracts.errors import InvalidRequest
from saltern.contracts.operating.management import (
    DRAIN_TIMEOUT_S,
    PARTS,
    AbortRequests,
    Part,
    Sleep,
    UpdateWeights,
    Wake,
)
from saltern.contracts.option_kinds import Seconds
from saltern.contracts.state.holds import any_tenant_key, session_key
from saltern.frontends.context import ServerContext
from saltern.frontends.http.wire.access import require_operator
from saltern.frontends.http.wire.body import Body, Items, documented
from saltern.frontends.http.wire.intake import Intake
from saltern.frontends.http.wire.replies import json_response
from saltern.frontends.http.wire.router import group_router
from saltern.frontends.http.wire.upload import FolderBody, weights_source
from saltern.frontends.served import ServedModel
from saltern.frontends.wording import quote


class SleepBody(Body):
    level: Annotated[int, Field(ge=1, le=2)] = 1
    mode: Literal["abort"] = "abort"  # vLLM's


class WakeBody(Body):
    tags: Items[Part] = Field(default_factory=list)


class AbortBody(Body):
    abort_all: bool = False
    session_id: Annotated[int, Field(ge=-(2**63), lt=2**63)] = -1
    tenant: str | None = None

    def session(self, model: ServedModel) -> int | None:
        """The key of the live session that it names, or None for every request."""
        if self.abort_all:
            if self.tenant is not None:
                raise InvalidRequest("abort_all cannot be limited to a tenant", param="tenant")
            return None
        if self.session_id == -1:
            raise InvalidRequest("give a session_id, or set abort_all", param="session_id")
        key = any_tenant_key(self.session_id)
        if self.tenant is not None:
            key = session_key(self.session_id, self.tenant)
        if not model.monitor.holds.is_held(key):
            message = f"no open request has session_id {self.session_id}"
            raise InvalidRequest(message, param="session_id")
        return key


def management_router(context: ServerContext, intake: Intake) -> APIRouter:
    router = group_router("management", require_operator(context))
    _add_processes(router, context)
    _add_sleep(router, context.model, intake)
    _add_work(router, context.model, intake)
    return router


def _add_processes(router: APIRouter, context: ServerContext) -> None:
    model = context.model

    @router.get("/server_info")
    async def server_info() -> Response:
        """The options in force, the processes, and the facts about the engine."""
        facts = dataclasses.asdict(model.info)
        del facts["pid"]  # of the first engine
        processes, standing = model.monitor.processes(), model.monitor.standing
        return json_response(
            {
                "model": model.name,
                "options": msgspec.to_builtins(dict(context.options), enc_hook=str),
                "engine_pid": processes.engine_pid,
                "frontend_pids": sorted({*processes.frontend_pids, os.getpid()}),
                "engine_restarts": processes.engine_restarts,
                **facts,
                "modalities": model.modalities,
                "fingerprint": standing.fingerprint,
                "weight_updates": standing.edition,
                "asleep": standing.asleep,
                "adapters": [
                    {
                        **dataclasses.asdict(each.adapter),
                        "path": each.path,
                        "bytes": each.size_bytes,
                    }
                    for each in standing.adapters
                ],
            }
        )

    @router.get("/terminate")
    @router.post("/terminate")
    async def terminate() -> Response:
        """Answer, and then stop the whole server as SIGTERM does. Needs --allow-terminate."""
        if context.terminate is None:
            raise InvalidRequest(
                "this server may not be terminated by a client: start it with --allow-terminate, "
                "or give its ServerContext a terminate function"
            )
        return Response(background=BackgroundTask(context.terminate))


def _add_sleep(router: APIRouter, model: ServedModel, intake: Intake) -> None:
    level = _parameter("level", {"type": "integer", "enum": [1, 2]})
    tags = _parameter("tags", {"type": "array", "items": {"type": "string", "enum": PARTS}})

    @router.post("/sleep", openapi_extra=documented(SleepBody, optional=True, **level))
    async def sleep(request: Request) -> Response:
        """Abort every request, and give back the memory of the KV cache and the weights."""
        body, _ = await intake.read(request, SleepBody, optional=True)
        _refuse_unknown(request, ("level", "mode"))
        _query(request, "mode", ("abort",))
        deep = body.level == 2 or "2" in _query(request, "level", ("1", "2"))
        await model.control.call(Sleep(2 if deep else 1))
        return Response()

    @router.post("/wakeup", openapi_extra=documented(WakeBody, optional=True, **tags))
    @router.post("/wake_up", openapi_extra=documented(WakeBody, optional=True, **tags))
    async def wake_up(request: Request) -> Response:
        """Wake the parts that `tags` names, or all. The engine serves once all are awake."""
        body, _ = await intake.read(request, WakeBody, optional=True)
        _refuse_unknown(request, ("tags",))
        named = {*body.tags, *_query(request, "tags", PARTS)}
        await model.control.call(Wake(tuple(part for part in PARTS if part in named) or PARTS))
        return Response()

    @router.get("/is_sleeping")
    async def is_sleeping() -> Response:
        """Whether any part of the engine is asleep."""
        return json_response({"is_sleeping": bool(model.monitor.standing.asleep)})


def _add_work(router: APIRouter, model: ServedModel, intake: Intake) -> None:
    update = documented(FolderBody) | _parameter("drain_timeout", {"type": "number", "minimum": 0})
    binary = {"schema": {"type": "string", "format": "binary"}}
    update["requestBody"]["content"]["application/octet-stream"] = binary

    @router.post("/abort_request", openapi_extra=documented(AbortBody))
    async def abort_request(request: Request) -> Response:
        """End one session's requests, or everyone's, with the finish reason `abort`."""
        body, _ = await intake.read(request, AbortBody)
        _refuse_unknown(request, ())
        session = body.session(model)
        await model.control.call(AbortRequests(time.monotonic(), session))
        return Response()

    @router.post("/update_weights", openapi_extra=update)
    async def update_weights(request: Request) -> Response:
        """Replace weights with those of a safetensors body, or of a model folder on the server."""
        _refuse_unknown(request, ("drain_timeout",))
        timeout_s = _drain_timeout_s(request)
        async with weights_source(request, model, intake) as (path, inode):
            fingerprint = await model.control.call(UpdateWeights(path, inode, timeout_s))
        return json_response({"success": True, "system_fingerprint": fingerprint})


def _parameter(name: str, schema: dict[str, Any]) -> dict[str, Any]:
    """FastAPI would answer 422 for a bad value, so the handlers read their query themselves."""
    return {"parameters": [{"name": name, "in": "query", "schema": schema}]}


def _refuse_unknown(request: Request, known: Collection[str]) -> None:
    for name in request.query_params:
        if name not in known:
            takes = " and ".join(known) or "none"
            message = f"{quote(name)} is not a query parameter of this route, which takes {takes}"
            raise InvalidRequest(message, param=name)


def _query(request: Request, name: str, allowed: Collection[str]) -> list[str]:
    values = request.query_params.getlist(name)
    for value in values:
        if value not in allowed:
            message = f"{name} must be {' or '.join(allowed)}, got {quote(value)}"
            raise InvalidRequest(message, param=name)
    return values


def _drain_timeout_s(request: Request) -> float:
    text = request.query_params.get("drain_timeout")
    try:
        return DRAIN_TIMEOUT_S if text is None else Seconds(0).check(float(text))
    except ValueError:
        message = f"drain_timeout must be a number of seconds, up to a day, got {quote(text)}"
        raise InvalidRequest(message, param="drain_timeout") from None
