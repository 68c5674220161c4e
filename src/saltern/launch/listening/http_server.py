"""The HTTP server of a frontend process, and of a router."""

import asyncio
import logging
import os
import socket
from contextlib import suppress
from typing import Any

import uvicorn

from saltern.contracts.options import ServerOptions
from saltern.frontends.context import LOADING
from saltern.frontends.http.gate import Gate
from saltern.frontends.http.protocol import guarded_protocol
from saltern.launch.listening.network import BACKLOG, tls_context

logger = logging.getLogger(__name__)

HANG_UP_S = 1  # for clients to read their errors


class HttpServer(uvicorn.Server):
    """It refuses with `reason` until `gate` is opened. Once `draining`, it ends when it is idle."""

    def __init__(self, options: ServerOptions, reason: str = LOADING) -> None:
        self.gate = Gate(allowed_origins=options.allowed_origins or (), reason=reason)
        self.draining = False
        tls = tls_context(options)
        super().__init__(
            uvicorn.Config(
                self.gate,
                http=guarded_protocol(options.client_timeout),
                ws="none",
                lifespan="off",
                backlog=BACKLOG,
                log_config=None,
                access_log=False,
                ssl_context_factory=None if tls is None else lambda config, default: tls,
            )
        )

    @property
    def busy(self) -> bool:
        return self.gate.open_requests > 0

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().set_exception_handler(_log_loop_error)
        await super().serve(sockets)

    async def on_tick(self, counter: int) -> bool:
        """While draining it still accepts, so that /health can say so."""
        return await super().on_tick(counter) or (self.draining and not self.busy)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if not self.gate.open_requests:
            for connection in self.server_state.connections:
                _stop_reading(connection.transport)
        await super().shutdown(sockets)


def _stop_reading(transport: asyncio.BaseTransport) -> None:
    """Closing a TLS connection waits for the client's goodbye, which an idle one never sends."""
    if shared := transport.get_extra_info("socket"):
        with suppress(OSError), socket.socket(fileno=os.dup(shared.fileno())) as copy:
            copy.shutdown(socket.SHUT_RD)


def _log_loop_error(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """The default handler prints tasks and arguments, which may hold a prompt."""
    summary = context["message"].partition("(")[0]
    logger.error("%s", summary, exc_info=context.get("exception"))
