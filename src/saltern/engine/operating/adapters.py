"""The LoRA adapters that an engine holds.

The board lists those that new requests may name. One that has left the list stays until no call
holds it and no request uses it. Each is copied before it is listed, and a restart reads the copies.
"""

import hashlib
import logging
import math
import time
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import NamedTuple, Protocol

from saltern.backends.lora import Lora
from saltern.contracts.adapters import (
    MAX_ADAPTERS,
    Adapter,
    Listed,
    Listing,
    LoadAdapter,
    check_source,
    find,
    not_loaded,
)
from saltern.contracts.errors import AdapterClash, InvalidOption, InvalidRequest, ModelError
from saltern.contracts.option_kinds import format_size
from saltern.contracts.state.board import Board
from saltern.engine.operating.adapter_files import AdapterFiles
from saltern.formats.checkpoint import Checkpoint
from saltern.formats.peft import open_peft
from saltern.models.lora import read_lora

logger = logging.getLogger(__name__)

_VALUE_BYTES = 2
_MAX_ID = 2**31 - 1  # of those that are made here, so that every reader can hold them


class Slots(Protocol):
    """The part of a runner that takes adapters. Any thread may call it."""

    def load_adapter(self, slot: int, lora: Lora) -> None: ...

    def unload_adapter(self, slot: int) -> None: ...


class _Resident(NamedTuple):
    slot: int  # the same in every runner of this engine
    size_bytes: int


class Adapters:
    """One thread at a time may change it, and any may call `slot`."""

    def __init__(
        self, board: Board, home: Callable[[], Path], *, model_name: str, limit_bytes: int
    ) -> None:
        self._board = board
        self._files = AdapterFiles(home)
        self._model_name = model_name
        self._limit_bytes = limit_bytes
        self._residents: dict[str, _Resident] = {}  # by digest
        self._last_slot = 0
        self.unlisted: frozenset[str] = frozenset()  # the digests of those that wait to be freed

    def start(self, modules: Iterable[tuple[str, str]], weights: Checkpoint) -> None:
        """Check and copy those of --lora-modules, unless an earlier engine has. `fill` follows."""
        if self._board.standing.has_adapter_list:
            for digest in self._files.digests():
                self._note(digest, self._files.read(digest).size_bytes)
            self._list(self._board.standing.adapters)
            return
        listing: Listing = ()
        for name, path in modules:
            try:
                command = LoadAdapter(name, path)
                self._check(command, listing)
                lora = self._read(command, weights)
                if lora.digest not in self._residents:
                    self._files.write(lora)
                    self._note(lora.digest, lora.size_bytes)
            except InvalidRequest as error:
                raise InvalidOption(f"lora_modules (--lora-modules): {error}") from None
            listing += (_entry(command, lora, listing),)
        self._list(listing)

    def fill(self, runner: Slots) -> None:
        """Give a new runner all that the engine holds."""
        for digest, resident in self._residents.items():
            runner.load_adapter(resident.slot, self._files.read(digest))

    def slot(self, adapter: Adapter) -> int:
        """Raises UnknownAdapter."""
        if (resident := self._residents.get(adapter.digest)) is None:
            raise not_loaded(adapter.name)
        return resident.slot

    def load(self, command: LoadAdapter, weights: Checkpoint, runner: Slots) -> tuple[Listed, bool]:
        """A failure changes nothing. Raises InvalidRequest or EngineError."""
        listing = self._board.standing.adapters
        if known := self._check(command, listing):
            return known, True
        lora = self._read(command, weights)
        if lora.digest not in self._residents:
            self._files.write(lora)
            try:
                runner.load_adapter(self._last_slot + 1, lora)
            except BaseException:
                self._files.remove(lora.digest)
                raise
            self._note(lora.digest, lora.size_bytes)
        old = find(listing, command.name)
        new = _entry(command, lora, [each for each in listing if each is not old])
        replaced = tuple(new if each is old else each for each in listing)
        self._list(replaced if old else (*listing, new))
        logger.info("The adapter %a has been loaded. Its digest is %s.", command.name, lora.digest)
        return new, False

    def unload(self, name: str) -> None:
        listing = self._board.standing.adapters
        if old := find(listing, name):
            self._list(tuple(each for each in listing if each is not old))
            logger.info("The adapter %a has been unloaded.", name)

    def free_unused(self, in_use: Collection[str], runner: Slots) -> None:
        """`in_use` has the digests of the open requests. No other may open meanwhile."""
        for digest in self.unlisted.difference(in_use):
            if not self._board.holds.adapter_is_held(digest):
                self.unlisted -= {digest}
                runner.unload_adapter(self._residents.pop(digest).slot)
                self._files.remove(digest)

    def _check(self, command: LoadAdapter, listing: Listing) -> Listed | None:
        """Return the adapter if this very command has been carried out already."""
        name = command.name
        check_source(name, command.path)
        if name == self._model_name:
            raise AdapterClash(f"{name!a} is the name of the model itself", param="lora_name")
        old = find(listing, name)
        if old is not None and not command.inplace:
            if old.path == command.path and command.id in (None, old.adapter.id):
                return old
            raise AdapterClash(f"another adapter has the name {name!a}", param="lora_name")
        for other in () if command.id is None else listing:
            if other is not old and (other.adapter.id == command.id or other.path == command.path):
                what = "id" if other.adapter.id == command.id else "path"
                message = f"the adapter {other.adapter.name!a} has the same {what}"
                raise AdapterClash(message, param=f"lora_{what}")
        if old is None and len(listing) >= MAX_ADAPTERS:
            raise _refusal(name, f"the limit is {MAX_ADAPTERS} adapters. Unload one.")
        return None

    def _read(self, command: LoadAdapter, weights: Checkpoint) -> Lora:
        folder = Path(command.path)
        try:
            factors = open_peft(folder).factors.values()
            values = sum(math.prod(each.down.shape) + math.prod(each.up.shape) for each in factors)
            if values * _VALUE_BYTES > self._limit_bytes:  # before it takes any memory
                raise self._too_large(command.name, values * _VALUE_BYTES)
            lora = read_lora(folder, weights)
        except ModelError as error:
            raise _refusal(command.name, str(error)) from None
        new = lora.digest not in self._residents
        if new and self._used_bytes + lora.size_bytes > self._limit_bytes:
            raise self._too_large(command.name, lora.size_bytes)
        return lora

    @property
    def _used_bytes(self) -> int:
        return sum(each.size_bytes for each in self._residents.values())

    def _too_large(self, name: str, size_bytes: int) -> InvalidRequest:
        waiting = ", some of it until their open requests end" if self.unlisted else ""
        return _refusal(
            name,
            f"it takes {format_size(size_bytes)}, the limit for all is "
            f"{format_size(self._limit_bytes)}, and the others take "
            f"{format_size(self._used_bytes)}{waiting}. Unload some, or raise --lora-memory.",
        )

    def _note(self, digest: str, size_bytes: int) -> None:
        self._last_slot += 1
        self._residents[digest] = _Resident(self._last_slot, size_bytes)

    def _list(self, listing: Listing) -> None:
        self._board.standing.set_adapters(listing)
        self.unlisted = frozenset(self._residents) - {each.adapter.digest for each in listing}


def _entry(command: LoadAdapter, lora: Lora, others: Iterable[Listed]) -> Listed:
    """An id that is made here follows from the name and the digest, so a fleet agrees on it."""
    number, taken = command.id, {each.adapter.id for each in others}
    if number is None:
        seed = hashlib.sha256(f"{lora.digest} {command.name}".encode()).digest()
        number = int.from_bytes(seed) % _MAX_ID + 1
        while number in taken:
            number = number % _MAX_ID + 1
    return Listed(
        adapter=Adapter(name=command.name, id=number, digest=lora.digest),
        path=command.path,
        size_bytes=lora.size_bytes,
        created=int(time.time()),
    )


def _refusal(name: str, reason: str) -> InvalidRequest:
    reason = reason.encode(errors="backslashreplace").decode()  # a tensor's name can be anything
    return InvalidRequest(f"The adapter {name!a} was not loaded: {reason}", param="lora_path")
