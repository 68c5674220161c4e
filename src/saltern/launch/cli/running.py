"""Shows help, or runs one command and turns its end into an exit status."""

import logging
import os
import pkgutil
import sys
from collections.abc import Sequence
from itertools import takewhile

import saltern
from saltern.contracts.errors import SalternError
from saltern.contracts.option_sets import Option
from saltern.launch.cli.help import command_help, overview
from saltern.launch.cli.reading import UsageError, find_command, read_command
from saltern.launch.logs import log_to_stderr
from saltern.launch.options.settings import Settings

logger = logging.getLogger(__name__)

_INTERRUPTED = 130  # what a shell reports for SIGINT
_HELP = {"-h", "--help"}
_HELP_ALL = {"--help-all", "--help=all"}


def main(argv: Sequence[str] | None = None) -> int:
    # numpy starts this pool on import, and it would take cores from the kernels.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    logging.basicConfig(format="%(message)s", level=logging.WARNING)
    logging.getLogger("saltern").setLevel(logging.INFO)

    words = list(sys.argv[1:] if argv is None else argv)
    try:
        if text := _asked_for(words):
            print(text)
            return 0
        return _run(*read_command(words, os.environ))
    except SalternError as error:
        return _fail(str(error), 2 if isinstance(error, UsageError) else 1)
    except KeyboardInterrupt:
        return _INTERRUPTED


def _asked_for(words: list[str]) -> str | None:
    """The help or the version. A broken variable or file does not stand in their way."""
    flags = set(takewhile("--".__ne__, words))
    if words[:1] == ["--version"]:
        return f"saltern {saltern.__version__}"
    if words and words[0] != "help" and not flags & (_HELP | _HELP_ALL):
        return None
    named = [word for word in words if word not in {"help", *_HELP, *_HELP_ALL}]
    if not named:
        return overview()
    return command_help(find_command(named[0]), everything=bool(flags & _HELP_ALL))


def _run(settings: Settings, warnings: Sequence[str]) -> int:
    command = settings.command
    if warnings and "log_format" in command.options:
        log_to_stderr(settings.get("log_format"), settings.get("log_level"))
    for warning in warnings:
        logger.warning("%s", warning)
    for handler in logging.getLogger().handlers:
        handler.flush()
    parameters = [
        settings.get(each.name) if isinstance(each, Option) else settings.pick(each)
        for each in command.parameters
    ]
    module, _, function = command.function.rpartition(".")
    try:
        return int(
            pkgutil.resolve_name(f"saltern.launch.commands.{module}:{function}")(*parameters)
        )
    except SalternError as error:
        return _fail(settings.explain(error), 1)


def _fail(message: str, status: int) -> int:
    for line in message.split("\n"):
        shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in line)
        print(f"saltern: error: {shown}", file=sys.stderr)
    return status
