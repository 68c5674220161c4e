"""`saltern route` for a Python program."""

import os
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any, Self

import uvloop

from saltern.contracts.client import EngineClient
from saltern.contracts.operating.nodes import NodeStatus
from saltern.contracts.options import ModelOptions, RouteOptions, ServerOptions
from saltern.launch.listening.network import listen, url_of
from saltern.launch.listening.routed import RoutedServer
from saltern.launch.options.commands import COMMANDS
from saltern.launch.options.settings import from_keywords


class Router:
    """Serves on a thread until `shutdown`. Each flag of `saltern route` is a keyword."""

    def __init__(
        self,
        engine: str | Sequence[str] = (),
        *,
        model: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        """It returns once each engine has been tried."""
        settings = from_keywords(
            COMMANDS["route"], {"engine": engine or None, "model": model, **options}
        )
        self._options = settings.pick(ServerOptions)
        with ExitStack() as stack:
            self._listener = stack.enter_context(listen(self._options))
            self._address = url_of(self._listener, self._options)
            self._server = RoutedServer(
                settings.get("model"),
                settings.pick(RouteOptions),
                self._options,
                settings.pick(ModelOptions),
                self._listener,
            )
            self._started = Future[None]()
            self._thread = threading.Thread(target=self._run, name="saltern-router", daemon=True)
            self._thread.start()
            stack.callback(self.shutdown)
            self._started.result()
            stack.pop_all()

    @property
    def address(self) -> str:
        """The URL that it listens at, with the real port if 0 was asked for."""
        return self._address

    @property
    def engine(self) -> EngineClient:
        return self._server.engine

    def nodes(self) -> list[NodeStatus]:
        return self._server.engine.nodes.nodes()

    def shutdown(self) -> None:
        """Open requests get `shutdown_timeout` to finish. The engines keep running."""
        self._server.drain(self._options.shutdown_timeout)
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.shutdown()

    def _run(self) -> None:
        try:
            with self._listener:
                uvloop.run(self._server.answer(lambda: self._started.set_result(None)))
        except Exception as error:
            if self._started.done():
                raise
            self._started.set_exception(error)
        finally:
            self._started.cancel()  # if it was stopped before it had started
