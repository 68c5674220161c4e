"""Turns what a user wrote into an option's value. A refusal is a ValueError."""

import json
import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from saltern.contracts.option_kinds import (
    Count,
    Kind,
    Location,
    Modules,
    Number,
    OneOf,
    Seconds,
    Secret,
    Several,
    SomeOf,
    Switch,
    Text,
)
from saltern.contracts.option_sets import Option
from saltern.launch.options.given import Given, closest
from saltern.launch.options.peers import SYNONYMS, Other

GUARDS = ("config", "tenants", "ssl_certfile", "ssl_keyfile")
"""Like the keys, these protect a server: an empty one is a mistake, and never the default."""

_TRUTH = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}
_COUNT = re.compile(r"([+-]?\d(?:_?\d){0,29})([kK]?)", re.ASCII)
_KEY = r"(?:api|admin|engine|fleet|proxy)[-_]?keys?"
_RUN_IN_KEY = re.compile(rf"(?:^|\s)(?:[-\u2010-\u2015]+{_KEY}[\s=:]|(?:saltern_)?{_KEY}[=:])")
_PROSE = ("system", "chat_template")


def guards(option: Option) -> bool:
    return isinstance(option.kind, Secret) or option.name in GUARDS


def is_unset(option: Option, given: Given) -> bool:
    """Whether it leaves the option to what comes next: the file, or the default."""
    if given.origin == "keyword":
        return given.value is None and option.default is None
    empty = given.value is None or (given.origin == "variable" and given.value == "")
    return empty and not guards(option)


def turned_round(given: Given) -> Given:
    """What no-NAME says of NAME."""
    value = given.value
    if isinstance(value, str) and given.origin != "keyword":
        value = _TRUTH.get(value.strip().lower(), value)
    return replace(given, negated=True, value=not value if isinstance(value, bool) else value)


def is_accepted(other: Other, value: object) -> bool:
    if other.switch and isinstance(value, str):
        value = _TRUTH.get(value.lower())
    return isinstance(value, str | int) and str(value).lower() in other.accepted


def value_of(option: Option, given: Given) -> object:
    kind, value = option.kind, given.value
    if value in (None, "") and guards(option) and given.origin != "keyword":
        raise ValueError("is empty. Give it a value, or remove it")
    if option.name not in _PROSE and _holds_a_key(value):
        raise ValueError("has a key's option run into its value. Check quotes, dashes and indents")
    if isinstance(value, list) and not isinstance(kind, Several):
        if len(value) != 1:
            advice = ". For several keys, use --tenants" if option.name == "api_key" else ""
            raise ValueError(f"takes one value, and has {len(value)}{advice}")
        (value,) = value
    if isinstance(value, dict) and not isinstance(kind, Modules):
        raise ValueError("takes a value, not a table")
    if given.file and isinstance(kind, Text | Secret) and not isinstance(value, str):
        raise ValueError("must be text in quotes")
    if isinstance(value, str | int | list):
        word = str(value[0] if isinstance(value, list) and len(value) == 1 else value).lower()
        if word in (synonyms := SYNONYMS.get(option.name, {})) and given.origin != "keyword":
            return synonyms[word]
    if given.origin != "keyword":
        value = _anchored(kind, _parsed(kind, value, given), given)
    try:
        return kind.check(value)
    except ValueError as error:
        raise ValueError(_explained(kind, value, str(error), given)) from None


def _holds_a_key(value: object) -> bool:
    """Taken as part of another value, a key would guard nothing, and be shown with that value."""
    items = value if isinstance(value, list) else [value]
    return any(isinstance(item, str) and _RUN_IN_KEY.search(item.lower()) for item in items)


def _parsed(kind: Kind, value: object, given: Given) -> object:
    """Text that does not parse stays text, for the kind to refuse."""
    if not isinstance(value, str):
        return value
    text = value.strip()
    match kind:
        case Count() if found := _COUNT.fullmatch(text):
            return int(found[1]) * {"": 1, "k": 1000, "K": 1024}[found[2]]  # as in vLLM
        case Seconds() | Number():
            with suppress(ValueError):
                return float(text)
        case Switch():
            return _TRUTH.get(text.lower(), value)
        case OneOf(values) if text.lower() in values:
            return text.lower()
        case _ if isinstance(kind, Several):
            with suppress(ValueError, RecursionError):
                if isinstance(items := json.loads(text), list):
                    return items
            if isinstance(kind, Modules) and (given.file or text.startswith("{")):
                return value  # one item, whose path may hold spaces
            commas = "" if isinstance(kind, Modules) else ","
            return re.findall(rf"[^\s{commas}]+", text) or value
        case _ if given.name == "kv_cache_memory_bytes":  # its 4G is 4GiB, and its 4g is 4GB
            return re.sub(r"(?<=\d)([KMGT])$", r"\1iB", text)
    return value


def _anchored(kind: Kind, value: object, given: Given) -> object:
    """No shell has expanded a ~ in a variable or a file, whose paths start at its own folder."""
    if given.origin == "flag":
        return value
    if isinstance(kind, Location) and isinstance(value, str) and value.strip():
        path = _path(value, given)
        explicit = value.startswith(("./", "../", "~/"))
        return path if not kind.or_text or explicit or os.access(path, os.F_OK) else value
    if isinstance(kind, Modules):
        with suppress(ValueError):
            return [(name, _path(path, given)) for name, path in kind.pairs(value)]
    return value


def _path(text: str, given: Given) -> str:
    if text.startswith("~/"):
        return str(Path.home() / text[2:])
    if given.file is None or given.file.parent == Path():
        return text
    return str(given.file.parent / text)


def _explained(kind: Kind, value: object, reason: str, given: Given) -> str:
    rule, _, got = reason.partition(", got ")
    # A slip of indentation or quoting in a file can run a key into the value before it.
    if len(got) > 200 or (given.origin in ("file", "variable") and re.search(r"\s|\\n", got)):
        reason = rule
    if isinstance(kind, OneOf | SomeOf):
        words = [str(each) for each in (value if isinstance(value, list) else [value])]
        wrong = next((word for word in words if word not in kind.values), "")
        if meant := closest(wrong, kind.values, 0.6):
            reason += f". Did you mean {meant}?"
    return reason
