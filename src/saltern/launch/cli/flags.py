"""Cuts a command line into flags and arguments.

argparse would stop at the first fault, and repeat the words that it cannot place, which may be
keys. There are no abbreviations: a later flag would make one ambiguous and break its users.
"""

import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from saltern.contracts.option_kinds import Several
from saltern.contracts.option_sets import Option
from saltern.launch.options.commands import Command
from saltern.launch.options.given import Given, name_of
from saltern.launch.options.names import is_switch, look_up, negates

_FLAG = re.compile(r"(--?[^\s=\d.][^\s=:]*)(?:=(.*))?", re.DOTALL)


@dataclass(slots=True, repr=False)
class Line:
    flags: dict[str, Given] = field(default_factory=dict)  # a later one replaces its namesake
    arguments: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def split(command: Command, words: Sequence[str]) -> Line:
    line, rest = Line(), deque(words)
    while rest:
        word = rest.popleft()
        if word == "--":
            line.arguments += rest
            break
        if flag := _FLAG.fullmatch(word):
            _take(command, flag[1], flag[2], rest, line)
        elif word.startswith("--"):  # a flag and its value, quoted as one word
            line.problems.append(f"{first_word(word)} and its value must be two words, or have =.")
        else:
            line.arguments.append(word)
    return line


def first_word(text: str) -> str:
    """As much as may be shown of a word that may have run together with a key."""
    return re.split(r"[\s=:]", text.strip(), maxsplit=1)[0]


def _take(command: Command, flag: str, attached: str | None, rest: deque[str], line: Line) -> None:
    name = name_of(flag)
    meaning = look_up(command, name)
    value: object
    if negates(command, name) or is_switch(meaning):
        name = name.removeprefix("no_")
        value = True if attached is None else attached
    else:
        gathers = isinstance(meaning, Option) and isinstance(meaning.kind, Several)
        values = [] if attached is None else [attached]
        while attached is None and rest and not _is_flag(command, rest[0]):
            values.append(rest.popleft())
            if not (gathers or name == "api_keys"):
                break
        wants_one = isinstance(meaning, Option) or name.endswith(("key", "keys", "token"))
        if not values and wants_one and rest and not _is_known(command, rest[0]):
            rest.popleft()  # it may be a key, and would be shown as an unknown flag
        if not values and isinstance(meaning, Option):
            line.problems.append(f"{flag} needs a value. If it begins with -, write {flag}=VALUE.")
            return
        earlier = line.flags[name].value if gathers and name in line.flags else []
        assert isinstance(earlier, list)
        value = earlier + values
        if not gathers and len(values) < 2:
            value = "".join(values)
    line.flags[name] = Given(flag, value, "flag")


def _is_flag(command: Command, word: str) -> bool:
    """Text with a space, such as a template, is a value unless it begins with a known flag."""
    if word == "--":
        return True
    return bool(_FLAG.fullmatch(word)) and (" " not in word or _is_known(command, word))


def _is_known(command: Command, word: str) -> bool:
    return look_up(command, name_of(word.partition("=")[0])) is not None
