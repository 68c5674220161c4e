"""`saltern serve`: the launcher. It claims the port and supervises, and imports nothing heavy."""

import logging
import os
import signal
from contextlib import suppress
from types import FrameType

from saltern import __version__
from saltern.contracts.client import EngineInfo
from saltern.contracts.errors import SalternError
from saltern.contracts.option_kinds import format_size
from saltern.contracts.options import (
    EngineOptions,
    ModelOptions,
    ProcessOptions,
    ProxyOptions,
    ServerOptions,
)
from saltern.launch.assembly.manifest import Manifest, read_facts
from saltern.launch.listening.network import occupy_standard_descriptors, raise_open_file_limit
from saltern.launch.listening.ports import Ports, open_ports
from saltern.launch.logs import log_to_stderr
from saltern.launch.processes.directory import Directory
from saltern.launch.processes.supervisor import Plan, Supervisor
from saltern.launch.processes.tenants import publish_tenants, reload_tenants
from saltern.launch.progress import log_progress, show_progress

logger = logging.getLogger(__name__)

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def serve(
    name: str,
    options: ServerOptions,
    process_options: ProcessOptions,
    model_options: ModelOptions,
    engine_options: EngineOptions,
    proxy_options: ProxyOptions,
) -> int:
    for number in _STOP_SIGNALS:  # a container's first process never gets a signal it leaves alone
        signal.signal(number, signal.default_int_handler)
    if options.tenants is not None:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # the file has yet to be read
    occupy_standard_descriptors()
    log_to_stderr(options.log_format, options.log_level)
    raise_open_file_limit()
    as_text = options.log_format == "text"
    plan = Plan(
        model=name,
        model_options=model_options,
        engine_options=engine_options,
        process_options=process_options,
        progress=show_progress if as_text and os.isatty(2) else log_progress,
        owns_process=True,
    )
    try:
        with suppress(KeyboardInterrupt), open_ports(plan, options, proxy_options) as ports:
            _supervise(ports)
    except SalternError as error:
        if as_text:
            logging.shutdown()  # the reason is the last line
            raise
        logger.error("%s", error)
        return 1
    return 0


def _supervise(ports: Ports) -> None:
    supervisor, options = Supervisor(ports.plan), ports.options
    handled, signalled, timeout_s = list(_STOP_SIGNALS), False, options.shutdown_timeout

    def drain(number: int, frame: FrameType | None) -> None:
        nonlocal signalled
        # Only Ctrl-C hurries, since `timeout` and others send SIGTERM twice at once.
        supervisor.drain(0 if signalled and number == signal.SIGINT else timeout_s)
        signalled = True

    def ready() -> None:
        _announce(supervisor.directory, ports.url, options.grpc_port)
        ports.register()

    for number in _STOP_SIGNALS:
        signal.signal(number, drain)
    if options.tenants is not None:
        _follow_tenants(supervisor, options)
        handled.append(signal.SIGHUP)
    try:
        supervisor.run(ready)
    finally:
        for number in handled:  # Python restores the defaults as it exits
            signal.signal(number, signal.SIG_IGN)


def _follow_tenants(supervisor: Supervisor, options: ServerOptions) -> None:
    asked = False  # signals that come faster than the file is read share one reload

    def reload() -> None:
        nonlocal asked
        asked = False
        reload_tenants(options, supervisor.directory)

    def ask(number: int, frame: FrameType | None) -> None:
        nonlocal asked
        if not asked:
            asked = True
            supervisor.call(reload)

    supervisor.call(lambda: publish_tenants(options, supervisor.directory))
    signal.signal(signal.SIGHUP, ask)


def _announce(directory: Directory, url: str, grpc_port: int | None) -> None:
    model = read_facts(directory.manifest, Manifest)
    info = read_facts(directory.engine_info, EngineInfo)
    quantization = f"quantization {model.quantization}, " if model.quantization else ""
    cache = "" if model.encoder else f" + KV cache up to {format_size(info.kv_cache_bytes)}"
    grpc = "" if grpc_port is None else f"and gRPC on port {grpc_port} "
    compute = f"CPU tier {info.cpu_tier}" if info.backend == "native" else f"torch on {info.device}"
    logger.info(
        f"saltern {__version__} serves {model.name} at {url} {grpc}"
        f"({compute}, threads {info.threads}, context {info.max_model_len}, "
        f"{quantization}memory: weights {format_size(info.weight_bytes)}{cache}). "
        f"The console is at {url}/",
        extra={"fields": {"url": url} | ({"grpc_port": grpc_port} if grpc else {})},
    )
