"""The part of the board that holds what an operator has done to the engine.

It outlives an engine, so the next one carries on from it. Only the engine writes, and each change
takes effect with a single word, so a kill leaves either the state before it or the one after.
"""

import msgspec

from saltern.contracts.adapters import Listing
from saltern.contracts.errors import Asleep
from saltern.contracts.operating.management import PARTS, Part
from saltern.contracts.state import pages

_ABORTS_KEPT = 4096
_FINGERPRINT_BYTES = 64

_ASLEEP, _LEVEL, _EDITION, _ALL_UNTIL, _ABORTS, _RING = range(6)  # in words
_WORDS_BYTES = 8 * (_RING + 2 * _ABORTS_KEPT)  # the ring has pairs: a session's key, and a time
_ADAPTERS_AT_BYTES = _WORDS_BYTES + 2 * _FINGERPRINT_BYTES
SIZE_BYTES = _ADAPTERS_AT_BYTES + pages.SIZE_BYTES


class Standing:
    def __init__(self, memory: memoryview) -> None:
        words = memory[:_WORDS_BYTES]
        self._integers, self._floats = words.cast("q"), words.cast("d")
        self._fingerprints = memory[_WORDS_BYTES:]  # the edition's lowest bit picks one
        self._adapters = pages.Pages(memory[_ADAPTERS_AT_BYTES:], _parse_adapters, None)

    # Anyone reads.

    @property
    def asleep(self) -> tuple[Part, ...]:
        bits = self._integers[_ASLEEP]
        return tuple(part for bit, part in enumerate(PARTS) if bits >> bit & 1) if bits else ()

    @property
    def sleep_level(self) -> int:
        return self._integers[_LEVEL]

    @property
    def edition(self) -> int:
        """How many times the weights have been updated."""
        return self._integers[_EDITION]

    @property
    def fingerprint(self) -> str:
        """Of the weights that compute a request made now. Empty until an engine has loaded."""
        return bytes(self._slot(self.edition)).rstrip(b"\0").decode()

    @property
    def adapters(self) -> Listing:
        """Those that a request made now may name, in the order of their loading."""
        return self._adapters.read() or ()

    @property
    def has_adapter_list(self) -> bool:
        """Whether an engine has written one, even an empty one."""
        return self._adapters.read() is not None

    @property
    def all_aborted_until_s(self) -> float:
        return self._floats[_ALL_UNTIL]

    def aborted_sessions(self) -> dict[int, float]:
        """The keys of the latest, each with the time until which its requests are aborted."""
        found: dict[int, float] = {}
        for at in range(_RING, _RING + 2 * min(self._integers[_ABORTS], _ABORTS_KEPT), 2):
            key = self._integers[at]
            found[key] = max(found.get(key, 0.0), self._floats[at + 1])
        return found

    def check_awake(self) -> None:
        if parts := self.asleep:
            raise Asleep(f"The engine is asleep ({', '.join(parts)}). POST /wakeup wakes it.")

    # The engine writes.

    def set_asleep(self, parts: tuple[Part, ...], level: int) -> None:
        self._integers[_LEVEL] = level
        self._integers[_ASLEEP] = sum(1 << bit for bit, part in enumerate(PARTS) if part in parts)

    def set_weights(self, edition: int, fingerprint: str) -> None:
        """`edition` is the present one or the next."""
        self._slot(edition)[:] = fingerprint.encode().ljust(_FINGERPRINT_BYTES, b"\0")
        self._integers[_EDITION] = edition

    def set_adapters(self, listing: Listing) -> None:
        self._adapters.write(msgspec.msgpack.encode(listing))

    def abort_all(self, until_s: float) -> None:
        self._floats[_ALL_UNTIL] = max(self.all_aborted_until_s, until_s)

    def abort_session(self, key: int, until_s: float) -> None:
        at = _RING + self._integers[_ABORTS] % _ABORTS_KEPT * 2
        self._integers[at], self._floats[at + 1] = key, until_s
        self._integers[_ABORTS] += 1

    def _slot(self, edition: int) -> memoryview:
        at = edition % 2 * _FINGERPRINT_BYTES
        return self._fingerprints[at : at + _FINGERPRINT_BYTES]


def _parse_adapters(data: bytes) -> Listing | None:
    listing: Listing = msgspec.msgpack.decode(data, type=Listing)
    return listing
