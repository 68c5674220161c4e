"""The gRPC server of a frontend process: its methods, who may call each, and its life."""

import logging
import uuid
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

import grpc

from saltern.contracts.errors import EngineError, InvalidOption
from saltern.contracts.limits import MAX_BODY_BYTES, MAX_HEAD_BYTES
from saltern.contracts.openengine import schema
from saltern.contracts.option_kinds import Endpoint
from saltern.frontends.adapters import Adapters
from saltern.frontends.context import DRAINING, LOADING, ServerContext
from saltern.frontends.grpc import events, reflection
from saltern.frontends.grpc.aborts import Aborts, Recent
from saltern.frontends.grpc.adapters import Loras
from saltern.frontends.grpc.call import Call
from saltern.frontends.grpc.control import Control
from saltern.frontends.grpc.generation import Generation
from saltern.frontends.grpc.health import HealthChecks
from saltern.frontends.grpc.uploads import Uploads

Method = Callable[[Call], Awaitable[None]]

_PATHS = {name: method.path for name, method in schema.METHODS.items()}
_LOGGED = {_PATHS[name] for name in ("Generate", "Abort", "SubscribeKvEvents")}  # the rest poll
_PENDING_CALLS = 65536  # gRPC would cancel those past 1,000 that come at once


class GrpcServer:
    """Use it on one event loop. Until `open`, it answers only health checks."""

    def __init__(self, *, client_timeout_s: float = 30.0) -> None:
        self.open_requests = 0
        self._timeout_s = client_timeout_s
        self._context: ServerContext | None = None
        self._stopped = False
        self._control_uploads = Uploads()
        self._health = HealthChecks(self._stopping)
        self._methods: dict[str, Method] = {
            _PATHS["Health"]: self._health.health,
            "/grpc.health.v1.Health/Check": self._health.check,
            "/grpc.health.v1.Health/Watch": self._health.watch,
        }

    async def start(
        self, host: str, port: int, *, tls: tuple[bytes, bytes] | None = None, shared: bool = False
    ) -> int:
        """Return the port. `tls` is a key and its chain. Others may serve a shared port too."""
        logging.getLogger("grpc._cython.cygrpc").addFilter(_is_not_a_hang_up)
        self._server = grpc.aio.server(options=_options(self._timeout_s, shared))
        for path in {*_PATHS.values(), *reflection.PATHS, *self._methods}:
            service, name = path[1:].split("/")
            handlers: Any = {name: grpc.stream_stream_rpc_method_handler(self._handler(path))}
            self._server.add_generic_rpc_handlers(
                [grpc.method_handlers_generic_handler(service, handlers)]
            )
        address = Endpoint.join(host, port).removeprefix("tcp://")
        try:
            if tls is None:
                port = self._server.add_insecure_port(address)
            else:
                port = self._server.add_secure_port(address, grpc.ssl_server_credentials([tls]))
        except RuntimeError:
            raise InvalidOption(f"cannot serve gRPC on {host} port {port}.") from None
        self._endpoint = Endpoint.join(host, port)
        await self._server.start()
        return port

    def open(
        self,
        context: ServerContext,
        *,
        model_id: str | None = None,
        instance_id: str | None = None,
        ids_file: Path | None = None,
    ) -> None:
        """Any thread may call this, after `start`. The frontends of one engine share a file."""
        model = context.model
        model.info.require("generator", "transcriber")
        aborts = Aborts(context, Recent(ids_file))
        control = Control(
            model=model,
            model_id=model_id or model.name,
            instance_id=instance_id or uuid.uuid4().hex,
            endpoint=self._endpoint,
        )
        loras = Loras(Adapters(model))
        subscribe = partial(events.subscribe, model=model, stopping=self._stopping)
        for_callers: dict[str, Method] = {
            _PATHS["Generate"]: partial(self._work, Generation(context, aborts).generate),
            _PATHS["Abort"]: aborts.abort,
            _PATHS["GetServerInfo"]: control.server_info,
            _PATHS["GetModelInfo"]: control.model_info,
            _PATHS["GetLoad"]: control.load,
            _PATHS["ListLoras"]: loras.list,
            **dict.fromkeys(reflection.PATHS, reflection.reflect),
        }
        for_operators: dict[str, Method] = {
            _PATHS["GetKvEventSources"]: control.event_sources,
            _PATHS["SubscribeKvEvents"]: subscribe,
            _PATHS["LoadLora"]: loras.load,
            _PATHS["UnloadLora"]: loras.unload,
        }
        self._methods = self._methods | {
            path: partial(_guarded, guard, context, method)
            for guard, methods in (
                (Call.require_key, for_callers),
                (Call.require_operator, for_operators),
            )
            for path, method in methods.items()
        }
        self._context = self._health.context = context

    async def stop(self, grace_s: float) -> None:
        """Take no more calls, and give the open ones this long."""
        self._stopped = True
        await self._server.stop(grace_s)

    def _handler(self, path: str) -> Any:
        level = logging.INFO if path in _LOGGED else logging.DEBUG
        # Health needs no key, so what its callers send must not take the room of prompts.
        uploads = Uploads() if path == _PATHS["Generate"] else self._control_uploads

        async def handle(_: object, rpc: object) -> None:
            call = Call(path, rpc, self._timeout_s, uploads)
            await call.run(self._methods.get(path, _say_loading), level)

        return handle

    async def _work(self, method: Method, call: Call) -> None:
        if self._stopping():
            raise EngineError(DRAINING)
        self.open_requests += 1
        try:
            await method(call)
        finally:
            self.open_requests -= 1

    def _stopping(self) -> bool:
        draining = self._context and self._context.draining
        return self._stopped or bool(draining and draining())


async def _guarded(
    guard: Callable[[Call, ServerContext], None], context: ServerContext, method: Method, call: Call
) -> None:
    guard(call, context)
    await method(call)


async def _say_loading(call: Call) -> None:
    raise EngineError(LOADING)


def _is_not_a_hang_up(record: logging.LogRecord) -> bool:
    """gRPC logs an error if a client leaves just as its status is being sent."""
    return not str(record.msg).startswith("ExecuteBatchError raised in core")


def _options(timeout_s: float, shared: bool) -> list[tuple[str, int]]:
    timeout_ms = round(timeout_s * 1000)
    return [
        ("grpc.so_reuseport", int(shared)),
        ("grpc.max_receive_message_length", MAX_BODY_BYTES),
        ("grpc.max_metadata_size", MAX_HEAD_BYTES),
        ("grpc.absolute_max_metadata_size", MAX_HEAD_BYTES),
        ("grpc.server.max_pending_requests", _PENDING_CALLS),
        ("grpc.server.max_pending_requests_hard_limit", _PENDING_CALLS),
        ("grpc.server_handshake_timeout_ms", timeout_ms),
        # These find a client that has vanished, and let a router look for us in the same way.
        ("grpc.keepalive_time_ms", timeout_ms),
        ("grpc.keepalive_timeout_ms", timeout_ms),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ]
