"""The help texts, fitted to the terminal."""

import shutil
import textwrap
from collections.abc import Iterable

from saltern.contracts.option_kinds import (
    Addresses,
    Count,
    Domains,
    Modules,
    Number,
    OneOf,
    Origins,
    Seconds,
    Secret,
    Size,
    SomeOf,
    Switch,
    Text,
)
from saltern.contracts.option_sets import Option
from saltern.launch.options.commands import COMMANDS, CONFIG, Command

_GROUPS = (
    "Network",
    "Access",
    "Model",
    "Compute",
    "Capacity",
    "Cache",
    "Fleet",
    "Deadlines",
    "Logs",
)
_LABELS = {
    Addresses: "HOST:PORT ...",
    Count: "N",
    Domains: "HOST ...",
    Modules: "NAME=PATH ...",
    Number: "X",
    Origins: "ORIGIN ...",
    Seconds: "SECONDS",
    Secret: "KEY",
    Size: "SIZE",
    SomeOf: "NAME ...",
}
_FIRST_STEPS = (
    ("saltern serve", "then open http://127.0.0.1:8000"),
    ("saltern chat", "or talk to a small model right here"),
    ("saltern serve --help", "the options of a command"),
    ("saltern --version", ""),
)


def overview() -> str:
    return "\n\n".join(
        [
            _wrap("usage: saltern COMMAND [options]"),
            _wrap("A fast, exact LLM inference server."),
            _table("Commands", [(each.name, each.summary) for each in COMMANDS.values()]),
            _table("First steps", _FIRST_STEPS),
        ]
    )


def command_help(command: Command, *, everything: bool) -> str:
    """The everyday options are explained. Unless `everything` is, the others are only named."""
    options = [each for name, each in command.options.items() if name not in command.arguments]
    parts = [
        _wrap(f"usage: {usage(command)}"),
        _wrap(command.summary),
        "\n".join(["Examples:", *(_wrap(each, "  ", "    ") for each in command.examples)]),
    ]
    if arguments := [command.options[name] for name in command.arguments]:
        parts.append(_table("Arguments", [(each.name.upper(), _told(each)) for each in arguments]))
    if everything or not command.everyday:
        parts += [_table(title, map(_row, group)) for title, group in grouped(options).items()]
    else:
        first = [each for each in options if each.name in (*command.everyday, CONFIG.name)]
        groups = grouped(each for each in options if each not in first)
        rows = [(title, " ".join(map(_flag, group))) for title, group in groups.items()]
        parts += [_table("Everyday options", map(_row, first))]
        parts += [_table("More options, which --help-all explains", rows)]
    parts.append(
        _wrap(
            "Each option is also a variable, such as SALTERN_API_KEY, and a key of the --config "
            "file. A flag beats a variable, which beats the file."
        )
    )
    return "\n\n".join(parts)


def usage(command: Command) -> str:
    arguments = [
        name.upper() if name in command.required else f"[{name.upper()}]"
        for name in command.arguments
    ]
    return " ".join(["saltern", command.name, *arguments, "[options]"])


def grouped(options: Iterable[Option]) -> dict[str, list[Option]]:
    """The groups that only one command has come first."""
    groups: dict[str, list[Option]] = {}
    for option in options:
        groups.setdefault(option.group, []).append(option)
    rank = {title: place for place, title in enumerate((*_GROUPS, CONFIG.group))}
    return dict(sorted(groups.items(), key=lambda group: rank.get(group[0], -1)))


def syntax(option: Option) -> str:
    match option.kind:
        case Switch():
            return f"{option.flag}, {_flag(option)}" if option.default else option.flag
        case Text(label):
            return f"{option.flag} {label}"
        case OneOf(values):
            return f"{option.flag} {'|'.join(values) if len(values) <= 4 else 'NAME'}"
        case kind:
            return f"{option.flag} {_LABELS[type(kind)]}"


def described(option: Option) -> tuple[str, str | None]:
    """Its meaning, and its default in words."""
    meaning, _, default = option.help.partition(" (default: ")
    if isinstance(option.kind, OneOf | SomeOf) and "|" not in syntax(option):
        meaning += f": {', '.join(option.kind.values)}"
    match option.default:
        case None:
            return meaning, default.removesuffix(")") or None
        case bool(on):
            return meaning, "on" if on else "off"
        case float(number):
            return meaning, f"{number:g}"
        case value:
            return meaning, str(value)


def _flag(option: Option) -> str:
    return f"--no-{option.flag[2:]}" if option.default is True else option.flag


def _row(option: Option) -> tuple[str, str]:
    return syntax(option), _told(option)


def _told(option: Option) -> str:
    meaning, default = described(option)
    return meaning if default is None else f"{meaning} (default: {default})"


def _table(title: str, pairs: Iterable[tuple[str, str]]) -> str:
    """A term too long for its column has a line of its own."""
    rows, lines = list(pairs), [_wrap(f"{title}:")]
    room = min(_width() * 2 // 5, 32)
    column = max((len(term) + 4 for term, _ in rows if len(term) + 4 <= room), default=6)
    for term, text in rows:
        if len(term) + 4 > column or not text:
            lines.append(_wrap(term, "  ", "    "))
            term = ""
        lines.append(_wrap(text, f"  {term}".ljust(column), " " * column))
    return "\n".join(filter(None, lines))


def _wrap(text: str, first: str = "", later: str = "") -> str:
    return textwrap.fill(
        text,
        _width(),
        initial_indent=first,
        subsequent_indent=later,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _width() -> int:
    return max(20, min(shutil.get_terminal_size().columns - 1, 110))
