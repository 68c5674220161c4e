"""What a name means to a command, and what to say when it means nothing."""

from saltern.contracts.option_kinds import Switch
from saltern.contracts.option_sets import Option
from saltern.launch.options.commands import COMMANDS, Command
from saltern.launch.options.given import Given, closest
from saltern.launch.options.peers import ALIASES, ANSWERS, Other

ENVIRONMENT = ("cache", "cpu_tier", "cuda_eager")
"""SALTERN_* variables that are not options."""


def look_up(command: Command, name: str) -> Option | Other | None:
    """Our own names come first."""
    own = command.options.get(name) or command.options.get(ALIASES.get(name, ""))
    return own or ANSWERS.get(name.partition(".")[0])  # vLLM has --speculative-config.method


def is_switch(meaning: Option | Other | None) -> bool:
    if isinstance(meaning, Option):
        return isinstance(meaning.kind, Switch)
    return meaning is not None and meaning.switch


def negates(command: Command, name: str) -> bool:
    return name.startswith("no_") and is_switch(look_up(command, name.removeprefix("no_")))


def commands_with(name: str) -> list[str]:
    ours = ALIASES.get(name, name)
    negated = name.removeprefix("no_")
    return [
        each.name
        for each in COMMANDS.values()
        if ours in each.options or (negated in each.options and negates(each, name))
    ]


def why_unknown(command: Command, given: Given) -> str:
    if others := commands_with(given.name):
        names = " or ".join(f"`saltern {name}`" for name in others)
        return f"{given.label} does not apply to {command.name}. It is an option of {names}."
    if given.name in ENVIRONMENT:
        return f"{given.label} is not an option. Set the variable SALTERN_{given.name.upper()}."
    name, prefix = given.name.lstrip("-"), ""
    if name.startswith("no_"):
        name, prefix = name.removeprefix("no_"), "no_"
    elif name.startswith("disable_"):
        name, prefix = name.replace("disable_", "enable_", 1), "no_"
    extras = list(COMMANDS) if given.shared and isinstance(given.value, dict) else []
    if given.origin == "keyword" and command.name == "serve":
        extras = ["engine_in_worker_process", "attach_to"]  # those of LLM alone
    foreign = [each for each in (*ALIASES, *ANSWERS) if not each.startswith("-")]
    meant = (
        closest(name, [*extras, *command.options, *foreign], 0.85)
        or closest(name, [*extras, *command.options])
        or closest(name, foreign)
    )
    if meant is None:
        return f"{given.label} is not an option. `saltern {command.name} --help` lists them."
    meaning = None if meant in extras else look_up(command, meant)
    if isinstance(meaning, Other):
        return f"{given.label} is not an option, nor is {given.spell(meant)}. {meaning.answer}"
    if isinstance(meaning, Option):
        meant = (prefix if is_switch(meaning) else "") + meaning.name
    return f"{given.label} is not an option. Did you mean {given.spell(meant)}?"
