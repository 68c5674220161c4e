"""The places where an `LLM`'s engine can be: this process, a worker, a server, or another's."""

import os
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from saltern import __version__
from saltern.contracts.errors import SHUT_DOWN, EngineError, InvalidOption
from saltern.contracts.options import ProxyOptions, ServerOptions
from saltern.engine.local import LocalEngine
from saltern.formats.checkpoint import Checkpoint, open_checkpoint
from saltern.frontends.served import ServedModel
from saltern.launch.assembly.preparing import prepare_model
from saltern.launch.assembly.publishing import Publishing
from saltern.launch.assembly.served_model import Attachment, serve_model
from saltern.launch.assembly.wiring import load_engine
from saltern.launch.listening.ports import Ports, open_ports
from saltern.launch.processes.directory import Directory, Lease
from saltern.launch.processes.supervisor import Plan, Supervisor
from saltern.launch.processes.tenants import publish_tenants


@dataclass(frozen=True, slots=True, kw_only=True)
class Hosted:
    served: ServedModel
    checkpoint: Checkpoint
    directory: Directory | None  # a worker's
    stop: Callable[[str], None]  # fails open and later requests with this reason, at once
    wait: Callable[[], None]  # until what `stop` began is done
    ports: Ports | None = None  # a server's


def in_this_process(plan: Plan) -> Hosted:
    publishing = Publishing(plan.engine_options)
    owner, leases = os.getpid(), ExitStack()

    @cache
    def home() -> Path:
        return leases.enter_context(closing(Lease())).directory.path

    try:
        prepared = prepare_model(plan.model, plan.model_options, plan.engine_options, plan.progress)
        core, info, editions = load_engine(
            prepared.manifest,
            prepared.checkpoint,
            prepared.tokenizer.vocabulary,
            plan.engine_options,
            plan.progress,
            hang_timeout_s=plan.process_options.hang_timeout,
            home=home,
        )
    except BaseException:
        publishing.cancel()
        leases.close()
        raise
    info = publishing.noted_in(info)
    queued = plan.engine_options.max_queued_requests
    engine = LocalEngine(core, max_queued_requests=queued, editions=editions)
    wait_for_publisher = publishing.start(engine.host)

    def wait() -> None:
        engine.close()
        wait_for_publisher()
        if os.getpid() == owner:  # a forked copy must leave the files alone
            leases.close()

    return Hosted(
        served=serve_model(
            prepared.manifest,
            prepared.tokenizer,
            prepared.chat_template,
            info,
            engine,
            engine,
            engine,
            engine,
        ),
        checkpoint=prepared.checkpoint,
        directory=None,
        stop=engine.stop,
        wait=wait,
    )


def in_a_worker(plan: Plan) -> Hosted:
    return _supervised(Supervisor(plan), ExitStack())


def in_a_server(plan: Plan, options: ServerOptions, proxy: ProxyOptions) -> Hosted:
    """A worker with the frontends of `saltern serve`."""
    with ExitStack() as held:
        ports = held.enter_context(open_ports(plan, options, proxy))
        supervisor = Supervisor(ports.plan)
        if options.tenants is not None:
            supervisor.call(lambda: publish_tenants(options, supervisor.directory))
        hosted = _supervised(supervisor, held.pop_all(), options.shutdown_timeout)
    ports.register()
    return replace(hosted, ports=ports)


def _supervised(supervisor: Supervisor, held: ExitStack, drain_s: float | None = None) -> Hosted:
    """`held` is closed when the last process has gone."""
    started: Future[None] = Future()
    owner = os.getpid()

    def supervise() -> None:
        try:
            with held:
                supervisor.run(lambda: started.set_result(None))
        except Exception as error:
            if not started.done():  # a later error is on the board
                started.set_exception(error)

    def stop(reason: str) -> None:
        attached.stop(reason)
        if os.getpid() != owner:  # a forked copy must leave the worker alone
            return
        if drain_s is not None and reason == SHUT_DOWN:
            supervisor.drain(drain_s)
        else:
            supervisor.stop(reason)

    thread = threading.Thread(target=supervise, name="saltern-supervisor", daemon=True)
    thread.start()
    try:
        started.result()
        attached = _attach(supervisor.directory)
    except BaseException:
        supervisor.stop()
        thread.join()
        raise
    return replace(attached, stop=stop, wait=thread.join)


def attach_info(directory: Directory) -> dict[str, str]:
    return {"ipc_dir": str(directory.path), "version": __version__}


def in_anothers_worker(info: Mapping[str, str]) -> Hosted:
    if not (isinstance(info, Mapping) and isinstance(info.get("ipc_dir"), str)):
        raise InvalidOption("attach_to must be what multi_frontend_attach_info() returned.")
    if info.get("version") != __version__:
        raise InvalidOption(
            f"That engine is of saltern {info.get('version')}, and this is {__version__}."
        )
    directory = Directory(Path(info["ipc_dir"]))
    try:
        # Once it is gone, anybody could make another of that name and be sent our prompts.
        if directory.path.lstat().st_uid != os.geteuid():
            raise InvalidOption(f"{directory.path} belongs to another user.")
        return _attach(directory)
    except OSError as error:
        raise EngineError(
            f"Cannot attach to {directory.path}: {error.strerror}. Its engine may have stopped."
        ) from None


def _attach(directory: Directory) -> Hosted:
    attachment = Attachment(directory)
    return Hosted(
        served=attachment.served(),
        checkpoint=open_checkpoint(Path(attachment.manifest.source)),
        directory=directory,
        stop=attachment.engine.close,
        wait=lambda: None,
    )
