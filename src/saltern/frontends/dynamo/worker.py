"""A worker's life in a Dynamo cluster: it joins, serves, and leaves without losing a request."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from typing import NoReturn

from dynamo.runtime import DistributedRuntime, Endpoint
from prometheus_client import CollectorRegistry, generate_latest

from saltern.contracts.errors import SHUT_DOWN, EngineError, SalternError
from saltern.frontends.cache_control import CacheControl
from saltern.frontends.dynamo.card import Card, register
from saltern.frontends.dynamo.cluster import Cluster
from saltern.frontends.dynamo.generation import CANARY, Generation
from saltern.frontends.dynamo.reports import report_cache, report_load
from saltern.frontends.metrics import EngineCollector
from saltern.frontends.served import ServedModel
from saltern.frontends.tasks import running

logger = logging.getLogger(__name__)

_LOOK_S = 0.05
_NOTICE_S = 1.0  # for routers to learn that this worker is leaving
_LAST_WORDS_S = 1.0  # for errors to reach the frontend


class Worker:
    def __init__(
        self, model: ServedModel, card: Card, cluster: Cluster, stop_engine: Callable[[str], None]
    ) -> None:
        """`stop_engine` fails the open requests, which the frontend may then migrate."""
        self._model = model
        self._card = card
        self._cluster = cluster
        self._stop_engine = stop_engine
        self._generation = Generation(model)
        self._leave_at_s: float | None = None

    def drain(self, timeout_s: float) -> None:
        """Leave discovery, and stop when the open requests have ended or the time is up."""
        leave_at_s = asyncio.get_running_loop().time() + timeout_s
        self._leave_at_s = min(leave_at_s, self._leave_at_s or leave_at_s)

    async def run(self, runtime: DistributedRuntime, on_ready: Callable[[int], None]) -> None:
        """`on_ready` gets the worker's id. Raises SalternError, unless it was told to drain."""
        endpoint = runtime.endpoint(self._cluster.path())
        try:
            await register(self._model, self._card, endpoint)
        except Exception as error:  # Dynamo raises nothing narrower
            raise SalternError(f"Dynamo has refused the model: {error}") from None
        registry = CollectorRegistry()
        registry.register(EngineCollector(self._model.monitor, self._model.name))
        endpoint.metrics.register_prometheus_expfmt_callback(
            lambda: generate_latest(registry).decode()
        )
        work = [
            self._leave_when_told(endpoint),
            self._watch_engine(),
            _answer(endpoint, self._generation.answer, canary=CANARY),
            _answer(runtime.endpoint(self._cluster.path("clear_kv_blocks")), self._clear),
            report_load(self._model, endpoint),
        ]
        if self._card.prefix_caching:
            work.append(report_cache(self._model, endpoint))
        async with running(work) as tasks:
            on_ready(endpoint.connection_id())
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            self._stop_engine(SHUT_DOWN)
            if self._generation.open_requests:
                await asyncio.sleep(_LAST_WORDS_S)
            for task in done:
                task.result()

    async def _leave_when_told(self, endpoint: Endpoint) -> None:
        while self._leave_at_s is None:
            await asyncio.sleep(_LOOK_S)
        now = asyncio.get_running_loop().time
        logger.info("Stopping. Open requests have %.0f s to finish.", self._leave_at_s - now())
        with suppress(Exception):  # if discovery is down, open requests should still finish
            await asyncio.wait_for(endpoint.unregister_endpoint_instance(), _NOTICE_S)
        noticed_s = now() + _NOTICE_S
        while now() < self._leave_at_s and (now() < noticed_s or await self._busy()):
            await asyncio.sleep(_LOOK_S)

    async def _busy(self) -> bool:
        """Blocks outlive a prefill request, until a decode worker has pulled them."""
        load = await self._model.engine.load()
        return bool(self._generation.open_requests or load.kv_sessions)

    async def _watch_engine(self) -> NoReturn:
        while (processes := self._model.monitor.processes()).phase != "fatal":
            await asyncio.sleep(_LOOK_S)
        raise EngineError(processes.detail)

    async def _clear(self, request: object) -> AsyncGenerator[dict[str, object], None]:
        yield {"status": "success", "blocks": await CacheControl(self._model).reset()}


async def _answer(
    endpoint: Endpoint, handler: Callable[..., object], *, canary: object = None
) -> NoReturn:
    try:
        await endpoint.serve_endpoint(handler, health_check_payload=canary)
    except Exception as error:
        raise SalternError(f"Dynamo's runtime has failed: {error}") from None
    raise SalternError("Dynamo's runtime has stopped. Its lease in discovery may have run out.")
