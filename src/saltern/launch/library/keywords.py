"""Reads the keywords of `LLM`, and starts its engine where they ask."""

import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from saltern.contracts.errors import InvalidOption
from saltern.contracts.options import (
    EngineOptions,
    ModelOptions,
    ProcessOptions,
    ProxyOptions,
    ServerOptions,
)
from saltern.launch.library.hosting import Hosted, in_a_server, in_a_worker, in_this_process
from saltern.launch.options.commands import COMMANDS, names_in
from saltern.launch.options.settings import Settings, from_keywords
from saltern.launch.processes.supervisor import Plan
from saltern.launch.progress import show_progress

logger = logging.getLogger(__name__)


def host(model: object, worker: object, options: Mapping[str, object]) -> Hosted:
    keywords = {
        name: value
        for name, value in {"model": model, **options}.items()
        if not (value is None and name in ("model", "port"))
    }
    settings = from_keywords(COMMANDS["serve"], keywords)
    plan = Plan(
        model=settings.get("model"),
        model_options=settings.pick(ModelOptions),
        engine_options=settings.pick(EngineOptions),
        process_options=settings.pick(ProcessOptions),
        progress=show_progress,
    )
    if "port" in settings.given and options.get("port", 0) is not None:
        _wants_worker(worker, "port")
        return in_a_server(plan, _server_options(settings), settings.pick(ProxyOptions))
    _refuse_server_keywords(settings)
    frontends = plan.process_options.frontends
    if _wants_worker(worker, f"frontends={frontends}" if frontends > 1 else None):
        return in_a_worker(plan)
    return in_this_process(plan)


def _wants_worker(asked: object, needed_by: str | None) -> bool:
    if asked is None:
        return needed_by is not None
    if not isinstance(asked, bool):
        raise InvalidOption(f"engine_in_worker_process must be True or False, got {asked!r}")
    if needed_by and not asked:
        raise InvalidOption(f"{needed_by} needs engine_in_worker_process=True.")
    return asked


def _refuse_server_keywords(settings: Settings) -> None:
    """Accepting a key that guards nothing would be worse than refusing it."""
    names = names_in(ServerOptions, ProxyOptions)
    if idle := [
        each.written for name, each in settings.given.items() if name in names and not each.file
    ]:
        raise InvalidOption(
            f"{', '.join(idle)} would do nothing without a port. Add port=8000, or port=0 for any "
            "free one. To serve from your own web server, give its keys to a ServerContext."
        )


def _server_options(settings: Settings) -> ServerOptions:
    options = settings.pick(ServerOptions)
    for name in ("api_key", "admin_key", "tenants"):
        variable = settings.command.options[name].variable
        if variable in os.environ and name not in settings.given:
            logger.warning("LLM does not read %s. To use it, pass %s=.", variable, name)
    # These are read again, wherever the program has gone by then.
    files: dict[str, Any] = {
        name: str(Path(path).absolute())
        for name in ("tenants", "ssl_certfile", "ssl_keyfile")
        if (path := settings.get(name))
    }
    return replace(options, **files)
