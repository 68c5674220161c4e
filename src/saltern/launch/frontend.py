"""An HTTP process. It is told when the model is prepared and loaded, and when to leave."""

import asyncio
import gc
import logging
import os
import signal
import socket
import sys
import threading
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any

import uvicorn
import uvloop

from saltern.contracts.errors import SHUT_DOWN
from saltern.contracts.options import ServerOptions
from saltern.frontends.http import ServerContext
from saltern.frontends.http.gate import Gate
from saltern.frontends.http.protocol import guarded_protocol
from saltern.frontends.served import ServedModel
from saltern.launch.directory import Directory
from saltern.launch.joining import Attachment
from saltern.launch.logs import log_to_stderr
from saltern.launch.network import BACKLOG, tls_context
from saltern.launch.parent import Parent, leave
from saltern.launch.tenants import PublishedTenants

logger = logging.getLogger(__name__)

_HANG_UP_S = 1  # for clients to read their errors


def main(parent: Parent) -> int:
    options = ServerOptions(**parent.settings["server_options"])
    log_to_stderr(options.log_format, options.log_level)
    if options.tenants is not None:  # `systemctl kill` sends a reload to every process
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    sys.setswitchinterval(0.001)  # a thread that renders a template must not hold up /health
    with parent.reporting_errors():
        server = _Server(parent, options)
    uvloop.run(server.answer())
    return 0


class _Server(uvicorn.Server):
    def __init__(self, parent: Parent, options: ServerOptions) -> None:
        self._parent = parent
        self._options = options
        self._directory = Directory(Path(parent.settings["directory"]))
        self._listener = socket.socket(fileno=parent.settings["listener"])
        self._host = self._listener.getsockname()[0]
        self._gate = Gate(allowed_origins=options.allowed_origins or ())
        self._attachment: Attachment | None = None
        self._draining = False
        tls = tls_context(options)
        super().__init__(
            uvicorn.Config(
                self._gate,
                http=guarded_protocol(options.client_timeout),
                ws="none",
                lifespan="off",
                backlog=BACKLOG,
                log_config=None,
                access_log=False,
                ssl_context_factory=None if tls is None else lambda config, default: tls,
            )
        )

    async def answer(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._loop.set_exception_handler(_log_loop_error)
        # A latecomer loads first. Its clients had better wait than hear that the model is loading.
        for order in self._parent.settings["orders"]:
            self._obey(order)
        threading.Thread(target=self._take_orders, name="saltern-orders", daemon=True).start()
        await self.serve([self._listener])

    async def on_tick(self, counter: int) -> bool:
        """While draining it still accepts, so that /health can say so."""
        return await super().on_tick(counter) or (self._draining and not self._gate.open_requests)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if not self._gate.open_requests:
            for connection in self.server_state.connections:
                _stop_reading(connection.transport)
        await super().shutdown(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A signal to this process alone: it takes no more clients, finishes, and is replaced."""
        self.should_exit = True
        timeout_s = self._options.shutdown_timeout
        self._loop.call_soon_threadsafe(self._loop.call_later, timeout_s, self._stop, SHUT_DOWN)

    def _take_orders(self) -> None:
        while True:
            self._obey(self._parent.receive())

    def _obey(self, order: object) -> None:
        with self._parent.reporting_errors():
            match order:
                case "prepared":
                    self._attachment = Attachment(self._directory)
                case "loaded":
                    self._open()
                case "drain":
                    self._draining = True
                case {"stop": str(reason)}:
                    self._loop.call_soon_threadsafe(self._stop, reason)

    def _open(self) -> None:
        assert self._attachment is not None
        model, board, options = self._attachment.served(), self._attachment.board, self._options
        tenants = PublishedTenants(self._directory.tenants).table if options.tenants else None
        self._gate.open(
            ServerContext(
                model=model,
                api_key=options.api_key,
                admin_key=options.admin_key,
                tenants=tenants,
                host=self._host,
                options=self._parent.settings["shown"] | _resolved(model),
                allowed_origins=options.allowed_origins or (),
                draining=lambda: board.processes().draining,
                terminate=self._terminate if options.allow_terminate else None,
                client_timeout_s=options.client_timeout,
            )
        )
        gc.freeze()  # what exists now lives for good: spare the collector from walking it
        self._parent.send(ready=True)

    def _terminate(self) -> None:
        """The launcher is alive, since this process would have been killed with it."""
        os.kill(self._parent.settings["parent"], signal.SIGTERM)

    def _stop(self, reason: str) -> None:
        """End the requests before hanging up, so that an open stream ends with an error event."""
        self.should_exit = True
        if self._attachment is not None:
            self._attachment.engine.close(reason)
        self._loop.call_later(_HANG_UP_S, leave, 0)


def _stop_reading(transport: asyncio.BaseTransport) -> None:
    """Closing a TLS connection waits for the client's goodbye, which an idle one never sends."""
    if shared := transport.get_extra_info("socket"):
        with suppress(OSError), socket.socket(fileno=os.dup(shared.fileno())) as copy:
            copy.shutdown(socket.SHUT_RD)


def _log_loop_error(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """The default handler prints tasks and arguments, which may hold a prompt."""
    summary = context["message"].partition("(")[0]
    logger.error("%s", summary, exc_info=context.get("exception"))


def _resolved(model: ServedModel) -> dict[str, object]:
    """The values in force of the options whose defaults depend on the model or the machine."""
    info = model.info
    return {
        "served_model_name": model.name,
        "threads": info.threads,
        "max_model_len": info.max_model_len,
        "max_num_seqs": info.max_num_seqs,
        "max_num_batched_tokens": info.max_num_batched_tokens,
        "kv_cache_size": info.kv_cache_bytes,
        "block_size": info.block_size,
        **({"speculative": "none", "enable_prefix_caching": False} if model.encoder else {}),
    }
