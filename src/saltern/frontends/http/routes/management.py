"""Routes for the server's operator."""

import dataclasses
import os

import msgspec
from fastapi import APIRouter, Response

from saltern.frontends.http.access import require_operator
from saltern.frontends.http.context import ServerContext
from saltern.frontends.http.replies import json_response
from saltern.frontends.http.router import group_router


def management_router(context: ServerContext) -> APIRouter:
    router = group_router("management", require_operator(context))

    @router.get("/server_info")
    async def server_info() -> Response:
        """The options in force, the processes, and the facts fixed when the engine started."""
        facts = dataclasses.asdict(context.model.info)
        del facts["pid"]  # of the first engine
        processes = context.model.monitor.processes()
        return json_response(
            {
                "model": context.model.name,
                "options": msgspec.to_builtins(dict(context.options), enc_hook=str),
                "engine_pid": processes.engine_pid,
                "frontend_pids": sorted({*processes.frontend_pids, os.getpid()}),
                "engine_restarts": processes.engine_restarts,
                **facts,
            }
        )

    return router
