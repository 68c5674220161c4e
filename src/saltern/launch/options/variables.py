"""Reads the SALTERN_* variables."""

import difflib
import re
from collections.abc import Mapping

from saltern.contracts.errors import InvalidOption
from saltern.launch.options.commands import COMMANDS, Command
from saltern.launch.options.given import Given, closest
from saltern.launch.options.names import ENVIRONMENT, commands_with
from saltern.launch.options.peers import ALIASES, ANSWERS

# What Kubernetes sets in every pod of a namespace that has a Service named saltern or saltern-*.
_SERVICE_LINK = re.compile(
    r"\w+_(SERVICE_(HOST|PORT\w*)=|PORT_\d+_(TCP|UDP|SCTP)\w*=|PORT=(tcp|udp|sctp)://)"
)
_LOCKS = ("api_key", "admin_key", "tenants")


def read_variables(command: Command, environ: Mapping[str, str]) -> tuple[list[Given], list[str]]:
    """The command's variables, and a warning for each that no command knows."""
    found, warnings = [], []
    for variable, text in sorted(environ.items()):
        if not variable.startswith("SALTERN_") or _SERVICE_LINK.match(f"{variable}={text}"):
            continue
        given = Given(variable, text, "variable")
        takers = commands_with(given.name) if given.name not in ALIASES else []
        if not (variable.isupper() and (takers or given.name in ENVIRONMENT)):
            warnings.append(_warning(command, given, environ))
        elif command.name in takers:
            found.append(given)
    return found, warnings


def _warning(command: Command, given: Given, environ: Mapping[str, str]) -> str:
    alike = difflib.get_close_matches(given.name, _LOCKS, 1, 0.85)
    lock = next((each for each in _LOCKS if each in alike or given.name.startswith(each)), None)
    if lock and "tenants" in command.options and given.spell(lock) not in environ:
        raise InvalidOption(
            f"{given.label} is not an option, so it would guard nothing. "
            f"Did you mean {given.spell(lock)}?"
        )
    warning = f"{given.label} is not an option, and is ignored."
    if given.name in ANSWERS:
        return f"{warning} {ANSWERS[given.name].answer}"
    known = [*(name for each in COMMANDS.values() for name in each.options), *ENVIRONMENT]
    meant = ALIASES.get(given.name) or closest(given.name, known)
    return f"{warning} Did you mean {given.spell(meant)}?" if meant else warning
