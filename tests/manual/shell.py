"""Splits a shell example into the programs that it would start, without running any."""

import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from string import Template

_ASSIGNMENT = re.compile(r"[A-Z_][A-Z0-9_]*=")
_SUBSTITUTION = re.compile(r"\$\([^)]*\)")
_SEPARATORS = {"|", "&&", "||", ";", "&"}
_REDIRECTIONS = {"<", ">", ">>", "<<"}


@dataclass(frozen=True)
class Call:
    variables: dict[str, str]  # those set in front of it, or by it if it has no words
    words: list[str]
    piped: bool  # whether it reads another program's output


def commands(script: str) -> Iterator[str]:
    """A command may go on over lines: after a backslash or a pipe, in quotes, or as a heredoc."""
    lines = iter(script.splitlines(keepends=True))
    for text in lines:
        while _is_open(text):
            text += next(lines)
        if heredoc := re.search(r"<<\s*'?(\w+)'?", text):
            while text.splitlines()[-1] != heredoc[1]:
                text += next(lines)
        if _words(text):
            yield text


def calls(command: str, variables: Mapping[str, str]) -> list[Call]:
    if "<<" in command:
        command = command.splitlines()[0]
    words = iter(_words(_SUBSTITUTION.sub("output", command)))
    found = [Call({}, [], piped=False)]
    for word in words:
        call, word = found[-1], Template(word).safe_substitute(variables)
        if word in _SEPARATORS:
            found.append(Call({}, [], piped=word == "|"))
        elif word in _REDIRECTIONS:
            next(words)
        elif not call.words and _ASSIGNMENT.match(word):
            name, _, call.variables[name] = word.partition("=")
        elif call.words or word != "export":
            call.words.append(word)
    return [call for call in found if call.words or call.variables]


def _words(text: str) -> list[str]:
    lexer = shlex.shlex(text.replace("\\\n", " "), posix=True, punctuation_chars="|&;<>")
    lexer.whitespace_split = True
    return list(lexer)


def _is_open(text: str) -> bool:
    try:
        return text.endswith("\\\n") or _words(text)[-1:] in (["|"], ["&&"])
    except ValueError:  # inside quotes
        return True
