"""OpenEngine's Health, and gRPC's standard one. Both answer while the model loads."""

import asyncio
from collections.abc import Callable

from grpc import StatusCode
from grpc_health.v1 import health_pb2

from saltern.contracts.client import Health
from saltern.contracts.errors import Asleep, InvalidRequest
from saltern.contracts.openengine import schema
from saltern.frontends.context import DRAINING, LOADING, ServerContext
from saltern.frontends.grpc.call import Call
from saltern.frontends.grpc.errors import Refusal, check_model

_STATE, _STANDARD = schema.HealthState, health_pb2.HealthCheckResponse
_INFERENCE = schema.METHODS["Generate"].service
_SERVICES = ("", _INFERENCE, schema.METHODS["Health"].service)
_LOOK_S = 0.25


class HealthChecks:
    def __init__(self, stopping: Callable[[], bool]) -> None:
        self.context: ServerContext | None = None  # once the model has loaded
        self._stopping = stopping
        self._probe: asyncio.Task[Health] | None = None

    async def health(self, call: Call) -> None:
        message, response = await call.read(schema.HealthRequest), schema.HealthResponse()
        response.checks.add(name="grpc", state=_STATE.READY)
        if (context := self.context) is None:
            response.state = _STATE.STARTING
            response.checks.add(name="model", state=_STATE.STARTING, message=LOADING)
            return await call.reply(response)
        if message.include_inference_probe or message.model or message.role:
            call.require_key(context)
        checks = {
            "scheduler": await self._alive(),
            "model": _model_check(context, message.model),
            "role": _role_check(context, message.role),
        }
        if message.include_inference_probe:
            well = all(check.ok for check in checks.values())
            skipped = Health(False, "It was not tried, since another check has failed.")
            checks["inference_probe"] = await self._prove(context) if well else skipped
        for name, check in checks.items():
            response.checks.add(name=name, state=_state(check.ok), message=check.detail)
        response.state = _state(all(check.ok for check in checks.values()))
        return await call.reply(response)

    async def check(self, call: Call) -> None:
        service = (await call.read(health_pb2.HealthCheckRequest)).service
        if service not in _SERVICES:
            raise Refusal(StatusCode.NOT_FOUND, f"there is no service {service[:100]!r}")
        await call.reply(await self._standard(service))

    async def watch(self, call: Call) -> None:
        service, last = (await call.read(health_pb2.HealthCheckRequest)).service, None
        while True:
            stopping = self._stopping()
            if (response := await self._standard(service)) != last:
                await call.reply(last := response)
            if stopping:
                raise Refusal(StatusCode.UNAVAILABLE, DRAINING)
            await asyncio.sleep(_LOOK_S)

    async def _standard(self, service: str) -> schema.Message:
        """A sleeping server is alive, as /health says, and only its Inference does not serve."""
        if service not in _SERVICES:
            return _STANDARD(status=_STANDARD.SERVICE_UNKNOWN)
        ok = (await self._alive()).ok
        if self.context is not None and service == _INFERENCE:
            ok = ok and _model_check(self.context, "").ok
        return _STANDARD(status=_STANDARD.SERVING if ok else _STANDARD.NOT_SERVING)

    async def _alive(self) -> Health:
        if self.context is None:
            return Health(False, LOADING)
        return Health(False, DRAINING) if self._stopping() else await self.context.model.health()

    async def _prove(self, context: ServerContext) -> Health:
        """Callers share one probe, since it goes past the queue and every tenant's limits."""
        if self._probe is None or self._probe.done():
            self._probe = asyncio.create_task(context.model.health(generate=True))
        return await asyncio.shield(self._probe)


def _model_check(context: ServerContext, name: str) -> Health:
    try:
        check_model(name, context.model.name)
        context.model.monitor.standing.check_awake()
    except (InvalidRequest, Asleep) as error:
        return Health(False, str(error))
    return Health(True)


def _role_check(context: ServerContext, wanted: int) -> Health:
    role, roles = context.model.info.role, schema.EngineRole
    others = {each for each in roles if each.name not in ("UNSPECIFIED", role.upper())}
    return Health(False, f"This engine's role is {role}.") if wanted in others else Health(True)


def _state(ok: bool) -> int:
    return int(_STATE.READY if ok else _STATE.NOT_READY)
