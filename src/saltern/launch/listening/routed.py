"""A router's HTTP server over its routing client. It follows what the engines say of the model."""

import asyncio
import dataclasses
import logging
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import cast

from saltern.contracts.client import EngineInfo
from saltern.contracts.errors import InvalidOption, ModelError, SalternError
from saltern.contracts.limits import MAX_ROUTED_TILE_BYTES
from saltern.contracts.options import ModelOptions, RouteOptions, ServerOptions
from saltern.formats.checkpoint import open_checkpoint
from saltern.formats.gguf.files import has_gguf_name
from saltern.formats.hub import find_model
from saltern.formats.media.reader import require_extra
from saltern.frontends.callers.tenants_file import TenantsFile
from saltern.frontends.http import ServerContext
from saltern.frontends.http.routes.nodes import nodes_router
from saltern.frontends.http.wire.intake import Intake
from saltern.frontends.served import ServedModel
from saltern.launch.assembly.preparing import Prepared, prepare_text
from saltern.launch.assembly.served_model import serve_model
from saltern.launch.listening.http_server import HANG_UP_S, HttpServer
from saltern.models.registry import find_vocab_size

logger = logging.getLogger(__name__)


class RoutedServer(HttpServer):
    """Making it checks the options, and loads the tokenizer if `model` names one."""

    def __init__(
        self,
        model: str | None,
        route: RouteOptions,
        options: ServerOptions,
        model_options: ModelOptions,
        listener: socket.socket,
    ) -> None:
        try:
            from saltern.transport.routing.client import RoutingEngine
        except ModuleNotFoundError as error:
            raise InvalidOption(
                f"A router needs {error.name}, which is not installed. "
                'In a clone of saltern, run: pip install ".[grpc]"'
            ) from None
        super().__init__(options, "The router is waiting for an engine.")
        self.name = ""  # of the model, once it is served
        self.tenants = None
        if options.tenants is not None:
            keys = {"api_key": options.api_key, "admin_key": options.admin_key}
            self.tenants = TenantsFile(options.tenants, **keys)
        self._options, self._model_options, self._listener = options, model_options, listener
        self._shown: dict[str, object] = {"model": model}
        for each in (route, options, model_options):
            self._shown |= each.public()
        self._host, self._shown["port"] = listener.getsockname()[:2]
        self._stale, self._refreshing = asyncio.Event(), asyncio.Lock()
        self._facts: tuple[object, ...] = ()  # that the routes were made from
        self._loop: asyncio.AbstractEventLoop | None = None
        route = dataclasses.replace(route, engine_key=route.engine_key or options.admin_key)
        # A request on another loop may be the first to learn of a loss.
        self.engine = RoutingEngine(route, lambda: self.call_soon(self._stale.set))
        self.engine.nodes.on_added = self._refresh
        self.engine.nodes.held_up = "The router has no model to serve yet."
        self._prepared = None if model is None else self._prepare(model)

    async def answer(self, started: Callable[[], None]) -> None:
        """Serve until drained. `started` is called once each engine has been tried."""
        self._loop = asyncio.get_running_loop()
        # The first engine may come by /nodes/add, which needs nothing of a model.
        context = self._context(cast(ServedModel, None))
        intake = Intake(context.client_timeout_s)
        self.gate.open_part("/nodes/", nodes_router(context, self.engine.nodes, intake))
        follower = asyncio.create_task(self._follow(started))
        try:
            await self.serve([self._listener])
        finally:
            follower.cancel()
            await self.engine.aclose()
        with suppress(asyncio.CancelledError):
            await follower

    def drain(self, timeout_s: float) -> None:
        """Refuse new work, and end what is still open after this time. Any thread may call it."""
        self.draining = True
        self.call_soon(lambda: asyncio.get_running_loop().call_later(timeout_s, self._stop))

    def call_soon(self, callback: Callable[[], object]) -> None:
        """From any thread, or a signal handler. Nothing is called unless it is serving."""
        if self._loop is not None:
            with suppress(RuntimeError):  # the loop is closed
                self._loop.call_soon_threadsafe(callback)

    def _stop(self) -> None:
        """End the requests before hanging up, so that an open stream ends with an error event."""
        self.should_exit = True
        self.engine.close()
        asyncio.get_running_loop().call_later(HANG_UP_S, self._hang_up)

    def _hang_up(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        self.force_exit = True

    async def _follow(self, started: Callable[[], None]) -> None:
        try:
            await self.engine.start()
            await self._refresh()
            started()
            while await self._stale.wait():
                self._stale.clear()
                try:
                    await self._refresh()
                except SalternError as error:  # --model may yet appear on disk, or another engine
                    if str(error) != self.engine.nodes.held_up:
                        logger.error("%s", error)
                    self.engine.nodes.held_up = str(error)
        except Exception:
            self._stop()
            raise

    async def _refresh(self) -> None:
        """Make the routes again if their facts have changed. Open requests keep the old ones."""
        async with self._refreshing:
            pool = self.engine.nodes
            if self._prepared is None and pool.served is not None:
                self._prepared = await asyncio.to_thread(self._prepare, pool.served.tokenizer, True)
            if self._prepared is None:
                return
            if pool.vocab_size is None:
                pool.vocab_size = self._prepared.manifest.vocab_size
                pool.review()
            if (served := pool.served) is None:
                return
            info = dataclasses.replace(
                served.info,
                vocab_size=pool.vocab_size,
                max_num_seqs=served.info.max_num_seqs or 64,  # only saltern is sure to say
                role="aggregated",  # the hand-off is the router's own affair
                pid=0,
            )
            name = self._model_options.served_model_name or served.model
            facts = name, info.fingerprint, info.max_model_len, info.max_num_seqs
            if facts != self._facts:
                await asyncio.to_thread(self._open, self._prepared, name, info)
                self._facts, self.name, pool.held_up = facts, name, ""

    def _prepare(self, model: str, from_engine: bool = False) -> Prepared:
        try:
            revision, whole = self._model_options.revision, has_gguf_name(model)
            source = find_model(model, revision=revision, weights=whole)
            checkpoint = open_checkpoint(source, weights=False)
            vocab_size = find_vocab_size(checkpoint)
            if type(vocab_size) is not int or not 0 < vocab_size < 2**31:
                raise ModelError(f"{checkpoint.config_name} of {model} gives no vocab_size.")
            prepared = prepare_text(model, checkpoint, vocab_size, self._model_options)
        except ModelError as error:
            if not from_engine:
                raise
            advice = "Give --model, with a hub id or a folder on this machine."
            raise ModelError(f"The engines' tokenizer cannot be loaded. {error} {advice}") from None
        if prepared.manifest.transcriber:  # every recording comes as a file
            require_extra()
        if not from_engine:
            self.engine.nodes.vocab_size = vocab_size
        return prepared

    def _open(self, prepared: Prepared, name: str, info: EngineInfo) -> None:
        manifest, engine = dataclasses.replace(prepared.manifest, name=name), self.engine
        model = serve_model(
            manifest, prepared.tokenizer, prepared.chat_template, info, engine, engine, engine, None
        )
        if model.vision is not None:
            vision = dataclasses.replace(model.vision, max_tile_bytes=MAX_ROUTED_TILE_BYTES)
            model = dataclasses.replace(model, vision=vision)
        self._shown["served_model_name"] = name
        self.gate.open(self._context(model))

    def _context(self, model: ServedModel) -> ServerContext:
        options = self._options

        def terminate() -> None:
            self.drain(options.shutdown_timeout)

        return ServerContext(
            model=model,
            api_key=options.api_key,
            admin_key=options.admin_key,
            tenants=None if self.tenants is None else self.tenants.table,
            host=self._host,
            options=self._shown,
            allowed_origins=options.allowed_origins or (),
            draining=lambda: self.draining,
            terminate=terminate if options.allow_terminate else None,
            nodes=self.engine.nodes,
            client_timeout_s=options.client_timeout,
        )

    def handle_exit(self, sig: int, frame: object) -> None:
        """Only Ctrl-C hurries, since `timeout` and others send SIGTERM twice at once."""
        hurry = self.draining and sig == signal.SIGINT
        self.drain(0 if hurry else self._options.shutdown_timeout)
