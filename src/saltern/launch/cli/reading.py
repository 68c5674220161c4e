"""From a command line and the environment to a command's settings."""

from collections.abc import Mapping, Sequence

from saltern.contracts.errors import InvalidOption
from saltern.contracts.options import EngineOptions, ModelOptions
from saltern.launch.cli.flags import first_word, split
from saltern.launch.cli.help import usage
from saltern.launch.options.commands import COMMANDS, Command, names_in
from saltern.launch.options.given import Given, closest
from saltern.launch.options.settings import Gathering, Settings
from saltern.launch.options.variables import read_variables

_THEIR_COMMANDS = {
    "run-batch": "batch",
    "api_server": "serve",
    "proxy": "route",
    "run": "chat",
    "collect-env": "doctor",
    "check_env": "doctor",
}


class UsageError(InvalidOption):
    """A command line that cannot be understood."""


def find_command(word: str) -> Command:
    if word in COMMANDS:
        return COMMANDS[word]
    word = first_word(word)
    if word in COMMANDS:
        raise UsageError(f"{word} and what follows it must be separate words.")
    if word.startswith("-"):
        flag = closest(word, ("--help", "--version"))
        advice = f"Did you mean {flag}?" if flag else "Options follow a command: saltern serve ..."
        raise UsageError(f"{word} is not a command. {advice}")
    meant = _THEIR_COMMANDS.get(word) or closest(word, COMMANDS, 0.6)
    if "/" in word or word.endswith(".gguf"):
        meant = f"serve {word}"
    advice = f"Did you mean `saltern {meant}`?" if meant else f"They are {', '.join(COMMANDS)}."
    raise UsageError(f"{word} is not a command. {advice}")


def read_command(words: Sequence[str], environ: Mapping[str, str]) -> tuple[Settings, list[str]]:
    """The settings, and warnings. A flag beats a variable, which beats the config file."""
    command = find_command(words[0])
    line = split(command, words[1:])
    gathering = Gathering(command)
    gathering.problems += line.problems
    gathering.add(line.flags.values())
    understood = not gathering.problems

    variables, warnings = read_variables(command, environ)
    gathering.add(variables)
    gathering.add_config()
    if not gathering.problems:  # else a stray word may be the value of an unknown flag
        _place(line.arguments, gathering)
    try:
        settings = gathering.finish()
    except InvalidOption as error:
        raise (error if understood else UsageError(str(error))) from None
    return _for_chat(settings) if command.name == "chat" else settings, warnings


def _place(arguments: list[str], gathering: Gathering) -> None:
    """No stray word is shown, since it may be a second key."""
    command, given = gathering.command, gathering.given
    if command.name == "serve" and arguments[:1] == ["api_server"] and len(arguments) == 2:
        arguments = arguments[1:]  # as in `lmdeploy serve api_server MODEL`
    free = [name for name in command.arguments if name not in given or given[name].origin != "flag"]
    for name in [name for name in free if name in given]:
        if len(arguments) < len(free):  # `batch INPUT OUTPUT`, with the model set elsewhere
            free.remove(name)
    if len(arguments) > len(free):
        raise UsageError(f"There are too many arguments. The form is: {usage(command)}")
    for name, word in zip(free, arguments, strict=False):
        given[name] = Given(name.upper(), word, "flag")
    if missing := [name.upper() for name in command.required if name not in given]:
        raise UsageError(
            f"Missing but required: {', '.join(missing)}. The form is: {usage(command)}"
        )


def _for_chat(settings: Settings) -> Settings:
    """With a URL there is no model here, so what was set for a local one does not apply."""
    local, given = names_in(ModelOptions, EngineOptions), settings.given
    if "url" not in given:
        if "api_key" in given and given["api_key"].origin == "flag":
            raise UsageError(f"{given['api_key'].written} would do nothing without --url.")
        return settings
    flags = [
        each.written for name, each in given.items() if name in local and each.origin == "flag"
    ]
    if flags:
        raise UsageError(
            f"{', '.join(flags)} would do nothing: the model runs on the server that "
            f"{given['url'].source} names."
        )
    inherited = "model" in given and (given["model"].shared or given["model"].origin == "variable")
    return settings.without(local | {"model"} if inherited else local)
