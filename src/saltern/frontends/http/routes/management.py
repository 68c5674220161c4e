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
        return json_response(
            {
                "model": context.model.name,
                "options": msgspec.to_builtins(dict(context.options), enc_hook=str),
                "engine_pid": facts.pop("pid"),
                "frontend_pids": [os.getpid()],
                "engine_restarts": 0,  # an engine that shares our process is never restarted
                **facts,
            }
        )

    return router
