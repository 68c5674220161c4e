"""`saltern dynamo`: this process is Dynamo's worker, and supervises the engine's."""

import asyncio
import atexit
import importlib
import logging
import os
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import uvloop

from saltern import __version__
from saltern.contracts.errors import SHUT_DOWN, InvalidOption, ModelError
from saltern.contracts.options import (
    DynamoOptions,
    EngineOptions,
    ModelOptions,
    ProcessOptions,
    ServerOptions,
)
from saltern.launch.assembly.manifest import Manifest, read_facts
from saltern.launch.library.hosting import Hosted, in_a_worker
from saltern.launch.listening.network import raise_open_file_limit
from saltern.launch.logs import log_to_stderr
from saltern.launch.processes.supervisor import Plan
from saltern.launch.progress import log_progress

if TYPE_CHECKING:
    from dynamo.runtime import DistributedRuntime

    from saltern.frontends.dynamo.card import Card
    from saltern.frontends.dynamo.cluster import Cluster

logger = logging.getLogger(__name__)

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def dynamo(
    name: str,
    options: DynamoOptions,
    server_options: ServerOptions,
    process_options: ProcessOptions,
    model_options: ModelOptions,
    engine_options: EngineOptions,
) -> int:
    log_to_stderr(server_options.log_format, server_options.log_level)
    if engine_options.lora_modules or engine_options.lora_memory:
        raise InvalidOption(
            "A Dynamo worker serves no LoRA adapters, so it takes neither --lora-modules nor "
            "--lora-memory. Use `saltern serve`, behind `saltern route` for a fleet."
        )
    raise_open_file_limit()
    if host := os.environ.get("DYN_TCP_RPC_HOST"):  # blocks are served where requests are
        server_options = replace(server_options, host=host)
    plan = Plan(
        model=name,
        model_options=model_options,
        engine_options=engine_options.under(server_options),
        process_options=process_options,
        progress=log_progress,
    )
    # Dynamo's threads outlive its shutdown, and may crash an interpreter that is being taken apart.
    # Hooks run last to first, so Dynamo's own still runs before this one.
    status = 1
    atexit.register(lambda: os._exit(status))
    try:
        with suppress(KeyboardInterrupt), ExitStack() as stack:
            _load_runtime(server_options)
            cluster = _cluster(options, engine_options.role)
            runner = stack.enter_context(asyncio.Runner(loop_factory=uvloop.new_event_loop))
            _on_stop_signals(signal.SIG_DFL)  # no handler of ours could run during the next call
            runtime = cluster.connect(runner.get_loop())  # before loading, so it can answer probes
            stack.callback(runtime.shutdown)
            _on_stop_signals(signal.default_int_handler)
            hosted = in_a_worker(plan)
            try:
                card = _card(hosted, plan)
                runner.run(_work(hosted, card, cluster, runtime, server_options.shutdown_timeout))
            finally:
                _on_stop_signals(signal.SIG_IGN)
                hosted.stop(SHUT_DOWN)
                hosted.wait()
    finally:
        logging.shutdown()  # an error's reason is the last line
    status = 0
    return status


def _on_stop_signals(handler: Callable[..., object] | signal.Handlers) -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, handler)


def _load_runtime(options: ServerOptions) -> None:
    """It writes a log of its own, which follows our options unless its variables are set."""
    os.environ.setdefault("DYN_LOG", {"warning": "warn"}.get(options.log_level, options.log_level))
    if options.log_format == "json":
        os.environ.setdefault("DYN_LOGGING_JSONL", "1")
    if not sys.stderr.isatty():
        os.environ.setdefault("DYN_SDK_DISABLE_ANSI_LOGGING", "1")
    try:
        importlib.import_module("dynamo.runtime")
    except ImportError:
        raise InvalidOption(
            "saltern dynamo needs Dynamo's runtime. "
            'In a clone of saltern, run: pip install ".[dynamo]"'
        ) from None


def _cluster(options: DynamoOptions, role: str) -> "Cluster":
    """What no flag sets comes from the variables that Dynamo's Kubernetes operator sets."""
    from saltern.frontends.dynamo.cluster import Cluster

    variables = {
        name: os.environ.get(f"DYN_{name.upper()}")
        for name in ("discovery_backend", "event_plane", "namespace")
    }
    options = DynamoOptions(
        **{name: value or variables.get(name) or None for name, value in vars(options).items()}
    )
    suffix = os.environ.get("DYN_NAMESPACE_WORKER_SUFFIX")
    return Cluster(
        discovery_backend=options.discovery_backend or "etcd",
        event_plane=options.event_plane or "zmq",
        namespace=(options.namespace or "dynamo") + (f"-{suffix}" if suffix else ""),
        component=options.component or ("prefill" if role == "prefill" else "backend"),
    )


def _card(hosted: Hosted, plan: Plan) -> "Card":
    from saltern.frontends.dynamo.card import Card

    assert hosted.directory is not None
    manifest = read_facts(hosted.directory.manifest, Manifest)
    if manifest.encoder or manifest.transcriber:
        kind = "an encoder" if manifest.encoder else "a speech recognition model"
        raise ModelError(f"A Dynamo worker generates text, and {plan.model} is {kind}.")
    if not (folder := Path(manifest.source)).is_dir():
        raise ModelError(
            f"Dynamo's frontend reads the tokenizer from a model's folder, and {plan.model} is a "
            "GGUF file. Name the original model, with --quantization."
        )
    template_file = None
    if plan.model_options.chat_template is not None:
        template_file = hosted.directory.path / "chat_template.jinja"
        template_file.write_text(manifest.chat_template or "")
    return Card(
        folder=folder,
        template_file=template_file,
        tool_call_parser=manifest.tool_call_parser,
        reasoning_parser=manifest.reasoning_parser,
        prefix_caching=plan.engine_options.enable_prefix_caching,
    )


async def _work(
    hosted: Hosted,
    card: "Card",
    cluster: "Cluster",
    runtime: "DistributedRuntime",
    timeout_s: float,
) -> None:
    from saltern.frontends.dynamo.worker import Worker

    worker, signalled = Worker(hosted.served, card, cluster, hosted.stop), False

    def drain(number: int) -> None:
        nonlocal signalled
        # Only Ctrl-C hurries, since `timeout` and others send SIGTERM twice at once.
        worker.drain(0 if signalled and number == signal.SIGINT else timeout_s)
        signalled = True

    def announce(worker_id: int) -> None:
        for number in _STOP_SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, drain, number)
        logger.info(
            f"saltern {__version__} serves {hosted.served.name} at dyn://{cluster.path()} "
            f"(worker {worker_id}, role {hosted.served.info.role})",
            extra={"fields": {"worker_id": worker_id}},
        )

    await worker.run(runtime, announce)
