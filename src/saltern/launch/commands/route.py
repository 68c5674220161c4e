"""`saltern route`: one process, which serves the HTTP API over remote engines."""

import gc
import logging
import signal
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

from saltern import __version__
from saltern.contracts.errors import SalternError
from saltern.contracts.options import ModelOptions, RouteOptions, ServerOptions
from saltern.launch.listening.network import (
    listen,
    occupy_standard_descriptors,
    raise_open_file_limit,
    url_of,
)
from saltern.launch.logs import log_to_stderr

if TYPE_CHECKING:
    from saltern.launch.listening.routed import RoutedServer

logger = logging.getLogger(__name__)


def route(
    model: str | None, route: RouteOptions, options: ServerOptions, model_options: ModelOptions
) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # until the server takes both
    if options.tenants is not None:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # the file has yet to be read
    occupy_standard_descriptors()
    log_to_stderr(options.log_format, options.log_level)
    raise_open_file_limit()
    sys.setswitchinterval(0.001)  # a thread that renders a template must not hold up /health
    try:
        with suppress(KeyboardInterrupt), listen(options) as listener:
            import uvloop  # the port is claimed before anything slow

            from saltern.launch.listening.routed import RoutedServer

            server = RoutedServer(model, route, options, model_options, listener)
            if options.tenants is not None:
                signal.signal(signal.SIGHUP, lambda number, frame: _reload_tenants(server))
            uvloop.run(server.answer(lambda: _announce(server, url_of(listener, options))))
    except SalternError as error:
        if options.log_format == "text":
            logging.shutdown()  # the reason is the last line
            raise
        logger.error("%s", error)
        return 1
    return 0


def _announce(server: "RoutedServer", url: str) -> None:
    gc.freeze()  # what exists now lives for good: spare the collector from walking it
    nodes = server.engine.nodes.nodes()
    logger.info(
        f"saltern {__version__} routes {server.name or 'no model yet'} at {url} "
        f"(engines up: {sum(node.up for node in nodes)} of {len(nodes)}). The console is at {url}/",
        extra={"fields": {"url": url}},
    )


def _reload_tenants(server: "RoutedServer") -> None:
    def reload() -> None:
        assert server.tenants is not None
        try:
            server.tenants.reload()
        except SalternError as error:
            logger.error("The tenants were not reloaded, and the old ones stay in force. %s", error)
        else:
            logger.info("Loaded the tenants again: %d.", len(server.tenants.table()))

    server.call_soon(reload)  # a signal handler must not take the log's lock
