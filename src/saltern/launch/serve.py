"""`saltern serve`: claim the port, load the model, and answer until told to stop."""

import asyncio
import gc
import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import closing, suppress

import uvicorn

from saltern import __version__
from saltern.contracts.errors import InvalidOption
from saltern.contracts.options import EngineOptions, ModelOptions, ServerOptions, format_size
from saltern.frontends.http import ServerContext, create_app
from saltern.frontends.served import ServedModel
from saltern.launch.progress import show_progress
from saltern.launch.wiring import LoadedModel, load_model

_BACKLOG = 2048
_FINISH_S = 3  # after a signal, open requests have this long before they get an error
_HANG_UP_S = 5  # and clients that are still connected after this long are cut off
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def serve(
    name: str, options: ServerOptions, model_options: ModelOptions, engine_options: EngineOptions
) -> int:
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.default_int_handler)
    with suppress(KeyboardInterrupt), _listen(options) as listener:
        loaded = load_model(name, model_options, engine_options, show_progress)
        with closing(loaded.engine):
            address, port = listener.getsockname()[:2]
            given = options.public() | model_options.public() | engine_options.public()
            context = ServerContext(
                model=loaded.served,
                api_key=options.api_key,
                admin_key=options.admin_key,
                host=address,
                options={"model": name} | given | {"port": port} | _resolved(loaded.served),
            )
            server = _Server(context, stop_engine=loaded.engine.close)
            # uvicorn raises a signal again once it has stopped. These handlers absorb that.
            for number in _STOP_SIGNALS:
                signal.signal(number, server.handle_exit)
            gc.freeze()  # what exists now lives for good: spare the collector from walking it
            print(_start_line(loaded, address, port), file=sys.stderr, flush=True)
            server.run([listener])
    return 0


class _Server(uvicorn.Server):
    """Stops the engine before hanging up, so that an open stream ends with an error event."""

    def __init__(self, context: ServerContext, *, stop_engine: Callable[[], None]) -> None:
        super().__init__(
            uvicorn.Config(
                create_app(context),
                loop="uvloop",
                http="httptools",
                ws="none",
                backlog=_BACKLOG,
                log_config=None,
                access_log=False,
                timeout_graceful_shutdown=_HANG_UP_S,
            )
        )
        self._stop_engine = stop_engine

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(_FINISH_S, self._stop_engine)
        await super().shutdown(sockets)


def _listen(options: ServerOptions) -> socket.socket:
    """A client that connects while the model loads waits in this socket's backlog."""
    try:
        found = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise InvalidOption(f"--host {options.host} cannot be resolved: {error}") from None
    family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    try:
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except OSError as error:
        raise InvalidOption(
            f"cannot listen on {options.host} port {options.port}: "
            f"{os.strerror(error.errno or 0)}. Choose another --port or --host."
        ) from None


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
    }


def _start_line(loaded: LoadedModel, address: str, port: int) -> str:
    model, info = loaded.served, loaded.served.info
    quantization = f"quantization {loaded.quantization}, " if loaded.quantization else ""
    host = f"[{address}]" if ":" in address else address
    return (
        f"saltern {__version__} serves {model.name} at http://{host}:{port} "
        f"(CPU tier {info.cpu_tier}, threads {info.threads}, context {info.max_model_len}, "
        f"{quantization}memory: weights {format_size(info.weight_bytes)} "
        f"+ KV cache up to {format_size(info.kv_cache_bytes)})"
    )
