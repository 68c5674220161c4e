"""How the server is doing."""

import importlib.metadata

from fastapi import APIRouter, Depends, Response

from saltern.contracts.errors import EngineError
from saltern.frontends.http.access import require_api_key
from saltern.frontends.http.context import ServerContext
from saltern.frontends.http.errors import error_body
from saltern.frontends.http.replies import json_response
from saltern.frontends.http.router import group_router


def installed_version() -> str:
    return importlib.metadata.version("saltern")


def status_router(context: ServerContext) -> APIRouter:
    router = group_router("status", guard=None)  # probes call /health without a key
    keyed = [Depends(require_api_key(context))]
    engine = context.model.engine

    @router.get("/health")
    async def health() -> Response:
        """200 if the engine can answer, else 503. Needs no key."""
        verdict = await engine.health()
        if verdict.ok:
            return json_response({"status": "healthy", "message": verdict.detail})
        error = error_body(EngineError(verdict.detail))
        return json_response({"status": "unhealthy", **error}, status=503)

    @router.get("/version", dependencies=keyed)
    async def version() -> Response:
        """The version of saltern."""
        return json_response({"version": installed_version()})

    @router.get("/load", dependencies=keyed)
    async def load() -> Response:
        """Requests running and queued, and KV blocks in use."""
        return json_response(await engine.load())

    return router
