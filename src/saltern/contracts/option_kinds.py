"""The kinds of value that an option takes. Each `check` normalises one, or raises ValueError."""

import contextlib
import json
import math
import os
import re
import sys
from collections.abc import ItemsView, Mapping
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from urllib.parse import urlsplit

_SIZE = re.compile(r"(\d{1,18}(?:\.\d{1,18})?) ?(?:([kmgt])(i?))?b?", re.IGNORECASE | re.ASCII)
_ORIGIN = re.compile(r"\*|[a-z][a-z\d+.-]*://([\w.-]+|\[[\da-f:.]+\])(:\d{1,5})?", re.ASCII)
_DEFAULT_PORT = re.compile(r"^(http://.*):80$|^(https://.*):443$")
_ENDPOINT = re.compile(r"tcp://(?:(\*|[\w.-]+)|\[([\da-fA-F:.]+)\]):(\d{1,5})", re.ASCII)
_HOST = r"(?:[\w.-]+|\[[\da-fA-F:.]+\])"
_URL = re.compile(rf"(?i:https?)://{_HOST}(?::(\d{{1,5}}))?(?:/[\w.~-]+)*", re.ASCII)
_DOMAIN = re.compile(
    r"(?:((?:\*\.)?[\w-]+(?:\.[\w-]+)*)\.?|\[([\da-f:.]+)\])(?::(\d{1,5}))?", re.ASCII
)
_DAY_S = 86400


@dataclass(frozen=True, slots=True)
class Count:
    least: int = 1
    most: int = 2**31 - 1  # the kernels count in 32 bits
    step: int = 1

    def check(self, value: object) -> int:
        if type(value) is int and self.least <= value <= self.most and value % self.step == 0:
            return value
        what = "a whole number" if self.step == 1 else f"a multiple of {self.step}"
        raise ValueError(f"must be {what} from {self.least} to {self.most}, got {value!r}")


@dataclass(frozen=True, slots=True)
class Number:
    least: float
    most: float = math.inf

    def check(self, value: object) -> float:
        number = value if type(value) is int or type(value) is float else math.nan
        if self.least <= number <= min(self.most, sys.float_info.max):
            return float(number)
        end = "up" if self.most == math.inf else f"to {self.most:g}"
        raise ValueError(f"must be a number from {self.least:g} {end}, got {value!r}")


@dataclass(frozen=True, slots=True)
class Seconds:
    least: float = 0.1

    def check(self, value: object) -> float:
        if (type(value) is int or type(value) is float) and self.least <= value <= _DAY_S:
            return float(value)
        raise ValueError(f"must be from {self.least:g} to {_DAY_S} seconds, got {value!r}")


@dataclass(frozen=True, slots=True)
class Size:
    """Bytes, or text with a unit: MB counts in thousands and MiB in 1,024s."""

    def check(self, value: object) -> int:
        size_bytes = value if type(value) is int else 0
        if isinstance(value, str) and (match := _SIZE.fullmatch(value.strip())):
            number, prefix, binary = match.groups()
            power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
            size_bytes = int(Decimal(number) * (1024 if binary else 1000) ** power)
        if size_bytes < 1:
            raise ValueError(f"must be a positive size such as 512MiB or 2GB, got {value!r}")
        return size_bytes


def format_size(size_bytes: int) -> str:
    """About three digits, in a unit that `Size` reads."""
    for unit, unit_bytes in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size_bytes >= unit_bytes:
            number = size_bytes / unit_bytes
            return f"{number:.{2 if number < 10 else 1 if number < 100 else 0}f} {unit}"
    return f"{size_bytes} B"


@dataclass(frozen=True, slots=True)
class Text:
    label: str = "TEXT"  # what stands for the value in `--help`

    def check(self, value: object) -> str:
        if isinstance(value, str) and value.strip():
            return value
        raise ValueError(f"must be a string that is not empty, got {value!r}")


@dataclass(frozen=True, slots=True)
class Location(Text):
    """A path. In a config file, a relative one starts at that file's folder."""

    label: str = "FILE"
    or_text: bool = False  # it may be something else, such as a hub id

    def check(self, value: object) -> str:
        return Text.check(self, os.fspath(value) if isinstance(value, os.PathLike) else value)


@dataclass(frozen=True, slots=True)
class Endpoint(Text):
    """An address to bind. The host * is every interface, and the port 0 any free one."""

    label: str = "tcp://HOST:PORT"

    def check(self, value: object) -> str:
        self.split(value)
        return str(value)

    @staticmethod
    def split(value: object) -> tuple[str, int]:
        match = _ENDPOINT.fullmatch(value) if isinstance(value, str) else None
        if match is None or int(match[3]) > 65535:
            raise ValueError(f"must be tcp://HOST:PORT, with a port up to 65535, got {value!r}")
        return match[1] or match[2], int(match[3])

    @staticmethod
    def join(host: str, port: int) -> str:
        return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


@dataclass(frozen=True, slots=True)
class Url(Text):
    """Of an HTTP server. It is not shown when refused, since it may hold a password."""

    label: str = "URL"

    def check(self, value: object) -> str:
        match = _URL.fullmatch(value.removesuffix("/")) if isinstance(value, str) else None
        if match is None or not 0 < int(match[1] or 80) <= 65535:
            raise ValueError("must be http://HOST:PORT or https://HOST:PORT")
        urlsplit(match[0])  # it refuses a bad IPv6 address
        return match[0]


@dataclass(frozen=True, slots=True)
class Secret:
    """A key that travels in an HTTP header. Its value is never shown, not even when refused."""

    def check(self, value: object) -> str:
        if isinstance(value, str) and re.fullmatch(r"[!-~]+", value):
            return value
        raise ValueError("must not be empty, and must be printable ASCII without spaces")


@dataclass(frozen=True, slots=True)
class OneOf:
    values: tuple[str, ...]

    def check(self, value: object) -> str:
        if isinstance(value, str) and value in self.values:
            return value
        raise ValueError(f"must be {' or '.join(self.values)}, got {value!r}")


@dataclass(frozen=True, slots=True)
class SomeOf:
    """An item may list several, by commas."""

    values: tuple[str, ...]

    def check(self, value: object) -> tuple[str, ...]:
        if isinstance(value, list | tuple):
            return tuple(name for item in value for name in self.check(item))
        names = value.replace(",", " ").split() if isinstance(value, str) else None
        choice = OneOf(self.values)
        return tuple(map(choice.check, names)) if names else (choice.check(value),)


@dataclass(frozen=True, slots=True)
class Switch:
    def check(self, value: object) -> bool:
        if isinstance(value, bool):
            return value
        raise ValueError(f"must be True or False, got {value!r}")


@dataclass(frozen=True, slots=True)
class Origins:
    """Web origins, as a browser spells them. One item may list several, in JSON or by commas."""

    def check(self, value: object) -> tuple[str, ...]:
        if isinstance(value, list | tuple):
            return tuple(dict.fromkeys(origin for item in value for origin in self.check(item)))
        if isinstance(value, str):
            if value.startswith("["):
                with contextlib.suppress(json.JSONDecodeError):
                    return self.check(json.loads(value))
            origins = tuple(part.strip().lower().removesuffix("/") for part in value.split(","))
            if all(map(_ORIGIN.fullmatch, origins)):
                return tuple(_DEFAULT_PORT.sub(r"\1\2", origin) for origin in origins)
        raise ValueError(f"must be * or origins such as https://example.com, got {value!r}")


@dataclass(frozen=True, slots=True)
class Addresses:
    """One or several. An item may list several, by commas. Whoever dials them checks their form."""

    def check(self, value: object) -> tuple[str, ...]:
        items = [value] if isinstance(value, str) else value
        if isinstance(items, list | tuple) and all(isinstance(item, str) for item in items):
            return tuple(dict.fromkeys(part.strip() for item in items for part in item.split(",")))
        raise ValueError(f"must be addresses such as 10.0.0.2:50051, got {value!r}")


@dataclass(frozen=True, slots=True)
class Domains:
    """Hosts, each with a port or without. One item may list several, in JSON or by commas."""

    def check(self, value: object) -> tuple[str, ...]:
        if isinstance(value, list | tuple):
            return tuple(dict.fromkeys(domain for item in value for domain in self.check(item)))
        if isinstance(value, str) and value.startswith("["):
            with contextlib.suppress(json.JSONDecodeError):
                return self.check(json.loads(value))
        domains = re.split(r"\s*,\s*|\s+", value.strip()) if isinstance(value, str) else [value]
        for domain in domains:
            self.split(domain)
        return tuple(str(domain).lower() for domain in domains)

    @staticmethod
    def split(value: object) -> tuple[str, int | None]:
        match = _DOMAIN.fullmatch(value.lower()) if isinstance(value, str) else None
        if match is None or not 0 < int(match[3] or 80) <= 65535:
            raise ValueError(
                "must be hosts such as example.com, *.example.com or example.com:8443, "
                f"with no scheme or path, got {value!r}"
            )
        return match[1] or match[2], int(match[3]) if match[3] else None


@dataclass(frozen=True, slots=True)
class Modules:
    """Names with their folders: a mapping, pairs, or items that are NAME=PATH or vLLM's JSON."""

    def check(self, value: object) -> tuple[tuple[str, str], ...]:
        found: dict[str, str] = {}
        for name, path in self.pairs(value):
            if name in found:
                raise ValueError(f"names {name!a} twice")
            # A restarted engine must find it, wherever its caller has gone since.
            folder = Path.home() / path[2:] if path.startswith("~/") else Path(path).absolute()
            found[name] = str(folder)
        return tuple(found.items())

    def pairs(self, value: object) -> list[tuple[str, str]]:
        """With each path as it was written."""
        items = value.items() if isinstance(value, Mapping) else value
        several = items if isinstance(items, list | tuple | ItemsView) else [items]
        return [self._split(item) for item in several]

    @staticmethod
    def _split(item: object) -> tuple[str, str]:
        parts = item
        if isinstance(item, str):
            parts = item.split("=", 1)
            if item.startswith("{"):
                with contextlib.suppress(json.JSONDecodeError):
                    parts = json.loads(item)
        match parts:
            case [str(name), path] | {"name": str(name), "path": path}:
                if name and path and isinstance(path, str | os.PathLike):
                    return name, str(os.fspath(path))
        raise ValueError(f"must be NAME=PATH, got {item!a:.200}")


Several = Addresses | Domains | Modules | Origins | SomeOf
Kind = Several | Count | Number | Seconds | Size | Text | Secret | OneOf | Switch
