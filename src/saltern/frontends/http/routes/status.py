"""How the server is doing."""

import importlib.metadata

from fastapi import APIRouter, Depends, Response
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from saltern.contracts.client import Health
from saltern.contracts.errors import EngineError
from saltern.frontends.http.access import DRAINING, require_api_key
from saltern.frontends.http.context import ServerContext
from saltern.frontends.http.errors import error_body
from saltern.frontends.http.replies import json_response
from saltern.frontends.http.router import group_router
from saltern.frontends.metrics import EngineCollector


def installed_version() -> str:
    return importlib.metadata.version("saltern")


def health_response(verdict: Health) -> Response:
    if verdict.ok:
        return json_response({"status": "healthy", "message": verdict.detail})
    error = error_body(EngineError(verdict.detail))
    return json_response({"status": "unhealthy", **error}, status=503)


def status_router(context: ServerContext) -> APIRouter:
    router = group_router("status", guard=None)  # probes call /health without a key
    keyed = [Depends(require_api_key(context))]
    model = context.model
    collector = EngineCollector(model.monitor, model.name)

    async def check(*, generate: bool) -> Response:
        if context.draining and context.draining():
            return health_response(Health(False, DRAINING))
        return health_response(await model.health(generate=generate))

    @router.get("/health")
    async def health() -> Response:
        """503 while loading, stuck, restarting or draining, and else 200. Needs no key."""
        return await check(generate=False)

    @router.get("/health_generate", dependencies=keyed)
    async def health_generate() -> Response:
        """As /health, but the engine must also compute a token."""
        return await check(generate=True)

    @router.get("/version", dependencies=keyed)
    async def version() -> Response:
        """The version of saltern."""
        return json_response({"version": installed_version()})

    @router.get("/load", dependencies=keyed)
    async def load() -> Response:
        """Requests running and queued, and KV blocks in use."""
        return json_response(await model.engine.load())

    @router.get("/metrics", dependencies=keyed, response_class=Response)
    async def metrics() -> Response:
        """The engine's statistics, in Prometheus's text format."""
        return Response(generate_latest(collector), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return router
