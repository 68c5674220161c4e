"""Fills the tables of the options page and the moving page. The prose around them is kept."""

import re

from saltern.launch.cli.help import described, grouped, syntax, usage
from saltern.launch.options.commands import COMMANDS
from saltern.launch.options.peers import OTHER, PEERS, SAME, SYNONYMS
from tests.manual.pages import ROOT

BLOCK = re.compile(r"(<!-- generated: ([^>]+) -->\n).*?(<!-- end -->)", re.DOTALL)
SERVE = COMMANDS["serve"].options


def pages() -> dict[str, str]:
    return {
        page: BLOCK.sub(fill, (ROOT / page).read_text())
        for page in ("docs/options.md", "docs/moving.md")
    }


def fill(block):
    kind, *arguments = block[2].split()
    return f"{block[1]}{TABLES[kind](*arguments)}\n{block[3]}"


def table(header, rows):
    lines = [" | ".join(cell.replace("|", "\\|") for cell in row) for row in (header, *rows)]
    lines.insert(1, " | ".join("---" for _ in header))
    return "\n".join(f"| {line} |" for line in lines)


def code(words):
    return ", ".join(f"`{word}`" for word in words)


def prose(text):
    """Flags, variables and routes become code."""
    word = r"(?<![\w`/-])(--[a-z][\w-]*|[A-Z]+_[A-Z_]+(?:=1)?|/\w+|\*|\w+://[A-Z:]*)"
    return re.sub(word, r"`\1`", text)


def sentence(text):
    first = text.split()[0]
    plain = first.removesuffix("'s").isalpha() and first not in (
        "auto",
        "ngram",
        "json",
        "portable",
    )
    return prose(text[0].upper() + text[1:] if plain else text).removesuffix(".") + "."


def option_table(options, command):
    rows = []
    for option in options:
        meaning, default = described(option)
        literal = option.default is not None and not isinstance(option.default, bool)
        form = code(syntax(option).split(", "))
        if option.name in command.arguments:
            form = f"`{option.name.upper()}`, or `{option.flag}`"
        shown = f"`{default}`" if literal else prose(default or "none")
        if option.name in command.required:
            shown = "required"
        rows.append((form, f"`{option.variable}`", shown, sentence(meaning)))
    return table(("Option", "Variable", "Default", "Meaning"), rows)


def commands():
    rows = [(f"[`{usage(c)}`](#saltern-{c.name})", c.summary) for c in COMMANDS.values()]
    return table(("Command", "Does"), rows)


def serve(*groups):
    found = grouped(SERVE.values())
    return option_table([option for group in groups for option in found[group]], COMMANDS["serve"])


def command(name):
    """Its own options in a table, and those that it shares with serve by name."""
    options = COMMANDS[name].options.values()
    own = [each for each in options if SERVE.get(each.name) != each]
    shared = grouped(each for each in options if each not in own)
    whole = grouped(SERVE.values())
    parts = [option_table(own, COMMANDS[name])] if own else []
    names = [some_of(group, members, whole[group]) for group, members in shared.items()]
    return "\n\n".join([*parts, f"It takes these options of `serve`: {'; '.join(names)}."])


def some_of(group, members, whole):
    others = [each for each in whole if each not in members and each.name != "model"]
    if len(members) <= len(others) + 1:
        return code(each.flag for each in members)
    return f"all under {group}" + (f" but {code(each.flag for each in others)}" if others else "")


def same():
    rows = []
    for each in SAME:
        spellings = dict(each.by_peer())
        ours = f"`--{each.ours.replace('_', '-')}`"
        if each.ours not in SERVE:
            ours += " of " + code(c.name for c in COMMANDS.values() if each.ours in c.options)
        rows.append((ours, *(code(spellings.get(peer, ())) for peer in PEERS)))
    return table(("saltern", *PEERS), rows)


def synonyms():
    rows = []
    for name, words in SYNONYMS.items():
        for ours in dict.fromkeys(words.values()):
            theirs = code(word for word in words if words[word] == ours)
            rows.append((f"`{SERVE[name].flag}`", theirs, f"`{ours}`" if ours else "the default"))
    return table(("Option", "Value", "Means"), rows)


def other():
    rows = []
    for each in OTHER:
        flags = "<br>".join(f"{peer}: {code(spellings)}" for peer, spellings in each.by_peer())
        accepted = code(each.accepted)
        if each.switch and each.accepted:
            accepted = "on" if each.accepted == ("true",) else "off"
        rows.append((flags, accepted or "never", prose(each.answer)))
    return table(("Flags", "Accepted as", "Answer"), rows)


TABLES = {each.__name__: each for each in (commands, serve, command, same, synonyms, other)}
