"""The places where an `LLM`'s engine can be: this process, a worker of its own, or another's."""

import os
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from saltern import __version__
from saltern.contracts.errors import EngineError, InvalidOption
from saltern.contracts.options import EngineOptions, ModelOptions, ProcessOptions, ServerOptions
from saltern.engine.local import LocalEngine
from saltern.formats.checkpoint import Checkpoint, open_checkpoint
from saltern.frontends.served import ServedModel
from saltern.launch.assembly.preparing import prepare_model
from saltern.launch.assembly.publishing import Publishing
from saltern.launch.assembly.served_model import Attachment, serve_model
from saltern.launch.assembly.wiring import load_engine
from saltern.launch.processes.directory import Directory, Lease
from saltern.launch.processes.supervisor import Plan, Supervisor
from saltern.launch.progress import show_progress


@dataclass(frozen=True, slots=True, kw_only=True)
class Hosted:
    served: ServedModel
    checkpoint: Checkpoint
    directory: Directory | None  # a worker's
    stop: Callable[[str], None]  # fails open and later requests with this reason, at once
    wait: Callable[[], None]  # until what `stop` began is done


def host(model: str, worker: object, options: Mapping[str, Any]) -> Hosted:
    _check_names(options)
    plan = Plan(
        model=model,
        model_options=ModelOptions.pick(options),
        engine_options=EngineOptions.pick(options),
        process_options=ProcessOptions.pick(options),
        progress=show_progress,
    )
    if _wants_worker(worker, plan.process_options.frontends):
        return in_a_worker(plan)
    return in_this_process(plan)


def _check_names(options: Mapping[str, object]) -> None:
    # Accepting a key that guards nothing would be worse than refusing it.
    if network := [each.name for each in ServerOptions.describe() if each.name in options]:
        raise InvalidOption(
            f"LLM serves no HTTP, so {', '.join(network)} would do nothing. Use `saltern serve`, "
            "or run saltern.frontends.http.create_app(ServerContext(model=llm.served, "
            "api_key=..., admin_key=...)) in your own web server."
        )
    sets = (ProcessOptions, ModelOptions, EngineOptions)
    known = [option.name for each in sets for option in each.describe()]
    if unknown := sorted(options.keys() - known):
        raise InvalidOption(
            f"LLM has no option {', '.join(unknown)}. Its options are {', '.join(known)}."
        )


def _wants_worker(asked: object, frontends: int) -> bool:
    if asked is None:
        return frontends > 1
    if not isinstance(asked, bool):
        raise InvalidOption(f"engine_in_worker_process must be True or False, got {asked!r}")
    if frontends > 1 and not asked:
        raise InvalidOption(f"frontends={frontends} needs engine_in_worker_process=True.")
    return asked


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
            prepared.manifest, prepared.tokenizer, info, engine, engine, engine, engine
        ),
        checkpoint=prepared.checkpoint,
        directory=None,
        stop=engine.stop,
        wait=wait,
    )


def in_a_worker(plan: Plan) -> Hosted:
    supervisor = Supervisor(plan)
    started: Future[None] = Future()
    owner = os.getpid()

    def supervise() -> None:
        try:
            supervisor.run(lambda: started.set_result(None))
        except Exception as error:
            if not started.done():  # a later error is on the board
                started.set_exception(error)

    def stop(reason: str) -> None:
        attached.stop(reason)
        if os.getpid() == owner:  # a forked copy must leave the worker alone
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
