"""Gathers a command's options from every place that gives some, and checks them."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from saltern.contracts.errors import InvalidOption
from saltern.contracts.option_sets import Option, Options
from saltern.launch.options.commands import COMMANDS, CONFIG, Command
from saltern.launch.options.config_file import read_config
from saltern.launch.options.given import Given
from saltern.launch.options.names import commands_with, look_up, negates, why_unknown
from saltern.launch.options.peers import Other
from saltern.launch.options.values import is_accepted, is_unset, turned_round, value_of

_Set = TypeVar("_Set", bound=Options)


@dataclass(frozen=True, slots=True, repr=False)  # values may be keys
class Settings:
    """What was given, each value checked by itself. Building a set checks them together."""

    command: Command
    values: Mapping[str, Any]
    given: Mapping[str, Given]

    def get(self, name: str) -> Any:
        return self.values.get(name, self.command.options[name].default)

    def pick(self, kind: type[_Set]) -> _Set:
        try:
            return kind.pick(self.values)
        except InvalidOption as error:
            raise InvalidOption(self.explain(error)) from None

    def explain(self, error: Exception) -> str:
        """The error, and the variable or line behind each option that it mentions."""
        words = set(re.findall(r"""[^\s,;()'"`]*[^\s,;()'"`.:]""", str(error)))
        sources = []
        for name, given in self.given.items():
            flag, value = self.command.options[name].flag, self.values[name]
            paths = {value} if name in ("model", "tenants", "input", "output") else set()
            mentioned = words & {flag, f"--no-{flag[2:]}", *paths}
            if mentioned and given.origin in ("variable", "file"):
                sources.append(f"{flag} is from {given.source}")
        return f"{error} ({'; '.join(sources)})" if sources else str(error)

    def without(self, names: Iterable[str]) -> "Settings":
        kept = self.given.keys() - set(names)
        return replace(
            self,
            values={name: value for name, value in self.values.items() if name in kept},
            given={name: given for name, given in self.given.items() if name in kept},
        )


class Gathering:
    """What is added first wins, whole: lists are never merged."""

    def __init__(self, command: Command) -> None:
        self.command = command
        self.given: dict[str, Given] = {}
        self.problems: list[str] = []

    def add(self, layer: Iterable[Given]) -> None:
        seen: dict[str, Given] = {}
        for each in layer:
            given = turned_round(each) if negates(self.command, each.name) else each
            match look_up(self.command, given.name):
                case Option(name="config") if given.file:
                    self.problems.append(f"{given.label}: one file cannot name another.")
                case Option(name=name) if name in seen:
                    other = f"line {seen[name].line}" if given.file else seen[name].written
                    self.problems.append(f"{given.label} sets the same option as {other}.")
                case Option(name=name) as option:
                    seen[name] = given
                    if not is_unset(option, given):
                        self.given.setdefault(name, given)
                case Other() as other:
                    if given.value is not None and not is_accepted(other, given.value):
                        self.problems.append(f"{given.label} is not supported. {_answer(other)}")
                case None if not (given.shared and commands_with(given.name)):
                    self.problems.append(why_unknown(self.command, given))

    def add_config(self) -> None:
        """Add the file that has been named, if any."""
        given = self.given.pop(CONFIG.name, None)
        if given is None or not (path := self._checked(CONFIG, given)):
            return
        try:
            top, tables = read_config(Path(path))
        except InvalidOption as error:
            named = f" (it is named by {given.source})" if given.origin == "variable" else ""
            self.problems.append(f"{error}{named}")
            return
        self.add(tables.pop(self.command.name))
        self.add(top)
        for name, table in tables.items():  # a line added at a file's end falls into its last table
            other = Gathering(COMMANDS[name])
            other.add(table)
            self.problems += other.problems

    def finish(self) -> Settings:
        """Raise every problem at once, each on a line."""
        options = self.command.options
        values = {name: self._checked(options[name], given) for name, given in self.given.items()}
        if self.problems:
            raise InvalidOption("\n".join(self.problems))
        return Settings(self.command, values, self.given)

    def _checked(self, option: Option, given: Given) -> Any:
        try:
            return value_of(option, given)
        except ValueError as error:
            ours = given.origin != "keyword" and given.name == option.name
            self.problems.append(f"{given.label}{'' if ours else f' ({option.flag})'} {error}")
            return None


def from_keywords(command: Command, keywords: Mapping[str, object]) -> Settings:
    """For a Python caller, whom no variable reaches. A keyword beats the `config` file."""
    gathering = Gathering(command)
    gathering.add(Given(name, value, "keyword") for name, value in keywords.items())
    gathering.add_config()
    return gathering.finish()


def _answer(other: Other) -> str:
    if other.switch or not other.accepted:
        return other.answer
    return f"{other.answer} It is accepted only as {' or '.join(other.accepted)}."
