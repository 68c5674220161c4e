"""A frontend process. It is told when the model is prepared and loaded, and when to leave."""

import asyncio
import gc
import hashlib
import os
import signal
import socket
import sys
import threading
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING

import uvloop

from saltern.contracts.errors import SHUT_DOWN, InvalidOption
from saltern.contracts.options import ServerOptions
from saltern.formats.media.reader import require_extra
from saltern.frontends.http import ServerContext
from saltern.frontends.served import ServedModel
from saltern.launch.assembly.served_model import Attachment
from saltern.launch.listening.http_server import HANG_UP_S, HttpServer
from saltern.launch.logs import log_to_stderr
from saltern.launch.processes.directory import Directory
from saltern.launch.processes.parent import Parent, leave
from saltern.launch.processes.tenants import PublishedTenants

if TYPE_CHECKING:
    from saltern.frontends.grpc import GrpcServer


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


class _Server(HttpServer):
    def __init__(self, parent: Parent, options: ServerOptions) -> None:
        super().__init__(options)
        self._parent = parent
        self._options = options
        self._directory = Directory(Path(parent.settings["directory"]))
        self._listener = socket.socket(fileno=parent.settings["listener"])
        self._host = self._listener.getsockname()[0]
        self._attachment: Attachment | None = None
        self._grpc: GrpcServer | None = None

    @property
    def busy(self) -> bool:
        return super().busy or bool(self._grpc and self._grpc.open_requests)

    async def answer(self) -> None:
        self._loop = asyncio.get_running_loop()
        if self._options.grpc_port is not None:
            with self._parent.reporting_errors():
                self._grpc = await _start_grpc(self._host, self._options.grpc_port, self._options)
        # A latecomer loads first. Its clients had better wait than hear that the model is loading.
        for order in self._parent.settings["orders"]:
            self._obey(order)
        threading.Thread(target=self._take_orders, name="saltern-orders", daemon=True).start()
        await self.serve([self._listener])

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        endings = [super().shutdown(sockets)]
        if self._grpc is not None:
            grace_s = self._options.shutdown_timeout if self._grpc.open_requests else 0
            endings.append(self._grpc.stop(grace_s + HANG_UP_S))
        await asyncio.gather(*endings)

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
                    if self._grpc is not None and self._attachment.manifest.encoder:
                        raise InvalidOption("--grpc-port needs a model that generates text.")
                    if self._attachment.manifest.transcriber:  # every recording comes as a file
                        require_extra()
                case "loaded":
                    self._open()
                case "drain":
                    self.draining = True
                case {"stop": str(reason)}:
                    self._loop.call_soon_threadsafe(self._stop, reason)

    def _open(self) -> None:
        assert self._attachment is not None
        model, board, options = self._attachment.served(), self._attachment.board, self._options
        tenants = PublishedTenants(self._directory.tenants).table if options.tenants else None
        context = ServerContext(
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
        self.gate.open(context)
        if self._grpc is not None:
            given = self._parent.settings["model"]
            self._grpc.open(
                context,
                model_id=str(Path(given).absolute()) if Path(given).exists() else given,
                instance_id=hashlib.sha256(bytes(self._directory.path)).hexdigest()[:32],
                ids_file=self._directory.request_ids,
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
        self._loop.call_later(HANG_UP_S, leave, 0)


async def _start_grpc(host: str, port: int, options: ServerOptions) -> "GrpcServer":
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its core would write lines of its own
    from saltern.frontends.grpc import GrpcServer

    tls = None
    if (chain := options.ssl_certfile) is not None:
        tls = Path(options.ssl_keyfile or chain).read_bytes(), Path(chain).read_bytes()
    server = GrpcServer(client_timeout_s=options.client_timeout)
    await server.start(host, port, tls=tls, shared=True)
    return server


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
