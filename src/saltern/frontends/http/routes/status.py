"""How the server is doing."""

import asyncio
import importlib.metadata
from collections.abc import Iterator

from fastapi import APIRouter, Depends, Request, Response
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from saltern.contracts.client import Health
from saltern.contracts.errors import EngineError
from saltern.frontends.callers.keys import Caller
from saltern.frontends.context import DRAINING, ServerContext
from saltern.frontends.http.wire.access import caller_of, require_api_key
from saltern.frontends.http.wire.errors import error_body
from saltern.frontends.http.wire.replies import json_response
from saltern.frontends.http.wire.router import group_router
from saltern.frontends.metrics import EngineCollector
from saltern.frontends.node_metrics import node_metrics


def installed_version() -> str:
    return importlib.metadata.version("saltern")


def health_response(verdict: Health, *, asleep: bool = False) -> Response:
    if verdict.ok:
        status = "sleeping" if asleep else "healthy"
        return json_response({"status": status, "message": verdict.detail})
    error = error_body(EngineError(verdict.detail))
    return json_response({"status": "unhealthy", **error}, status=503)


def status_router(context: ServerContext) -> APIRouter:
    router = group_router("status", guard=None)  # probes call /health without a key
    keyed = [Depends(require_api_key(context))]
    model = context.model
    probe: asyncio.Task[Health] | None = None

    async def check(*, generate: bool) -> Response:
        nonlocal probe
        if context.draining and context.draining():
            return health_response(Health(False, DRAINING))
        if not generate:
            return health_response(await model.health(), asleep=bool(model.monitor.standing.asleep))
        # Callers share one, since a probe goes past the queue and every tenant's limits.
        if probe is None or probe.done():
            probe = asyncio.create_task(model.health(generate=True))
        return health_response(await asyncio.shield(probe))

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
    async def metrics(request: Request) -> Response:
        """The engine's statistics, in Prometheus's text format. A tenant gets only its own."""
        collector = _Visible(context, caller_of(request))
        return Response(generate_latest(collector), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return router


class _Visible(Collector):
    """The series that one caller may see. Only the admin learns of tenants other than itself."""

    def __init__(self, context: ServerContext, caller: Caller) -> None:
        self._model = model = context.model
        self._nodes = context.nodes if caller.admin or context.keyring.empty else None
        tenant = None if caller.tenant is None else caller.tenant.name
        self._collector = EngineCollector(model.monitor, model.name, tenant=tenant)
        self._only_totals = tenant is None and not caller.admin

    def collect(self) -> Iterator[Metric]:
        for family in self._collector.collect():
            if not (self._only_totals and any("tenant" in each.labels for each in family.samples)):
                yield family
        if self._nodes is not None:
            yield from node_metrics(self._nodes.nodes(), self._model.name)
