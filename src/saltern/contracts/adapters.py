"""LoRA adapters, and an operator's commands about them."""

import hashlib
import reprlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

from saltern.contracts.errors import InvalidRequest, UnknownAdapter
from saltern.contracts.operating.control import Command

MAX_ADAPTERS = 256
MAX_NAME_BYTES = 256
MAX_PATH_BYTES = 2048


@dataclass(frozen=True, slots=True, kw_only=True)
class Adapter:
    """One that is loaded. Another may later take its name, but never its digest."""

    name: str
    id: int  # positive
    digest: str  # of its weights and settings


@dataclass(frozen=True, slots=True, kw_only=True)
class Listed:
    """An adapter that new requests may name."""

    adapter: Adapter
    path: str  # from which it was copied
    size_bytes: int  # in the engine's memory
    created: int  # in Unix seconds


Listing = tuple[Listed, ...]


class LoadAdapter(Command[tuple[Listed, bool]], frozen=True):
    """It answers with the adapter, and whether that was loaded already. The engine keeps a copy."""

    answer: ClassVar[Any] = tuple[Listed, bool]

    name: str
    path: str  # absolute
    id: int | None = None  # by OpenEngine's rule, then no other may have this id or path
    inplace: bool = False  # read it again, and replace any adapter of this name


class UnloadAdapter(Command[None], frozen=True):
    """Take a name off the list, if it is there. Open calls keep their adapter."""

    answer: ClassVar[Any] = None

    name: str


AdapterCommand = LoadAdapter | UnloadAdapter


def check_source(name: object, path: object) -> None:
    """Raises InvalidRequest, which names the field as vLLM does."""
    for param, value, most in (
        ("lora_name", name, MAX_NAME_BYTES),
        ("lora_path", path, MAX_PATH_BYTES),
    ):
        if not isinstance(value, str) or not value.strip():
            raise InvalidRequest(f"{param} must be a string that is not empty", param=param)
        data = value.encode(errors="replace")
        if len(data) > most:
            message = f"{param} may have at most {most} bytes, got {len(data)}"
            raise InvalidRequest(message, param=param)
        if data.decode() != value or "\0" in value:
            raise InvalidRequest(f"{param} must be valid Unicode, with no NUL", param=param)


def find(listing: Iterable[Listed], name: str) -> Listed | None:
    return next((each for each in listing if each.adapter.name == name), None)


def not_loaded(name: object, param: str = "model") -> UnknownAdapter:
    shortener = reprlib.Repr()
    shortener.maxstring = 100
    return UnknownAdapter(f"the adapter {shortener.repr(name)} is not loaded", param=param)


def stamp(listing: Listing) -> str:
    """Short, and different for different listings."""
    return hashlib.sha256(ascii(listing).encode()).hexdigest()[:16] if listing else ""
