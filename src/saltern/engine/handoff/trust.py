"""All that follows from the fleet key: signatures, and the digests in a session's reference."""

import hashlib
import hmac
from array import array
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from saltern.contracts.block_extras import Extras, Mark
from saltern.contracts.errors import InvalidRequest, SessionRefused
from saltern.contracts.handoff import TRANSFER_VERSION, KvSession
from saltern.contracts.request import Request
from saltern.engine.disk.layout import Layout
from saltern.engine.kv.hashing import root_hash

_ROUNDS = 100_000  # callers see signatures, and could try guesses of a weak key against them
_SAME_KEY = "Both engines need the same --fleet-key."
_MISMATCHES = (
    "of other weights, or another backend, block size, CPU tier or version of saltern",
    "of another tenant or cache_salt",
    "for another prompt, other media or another adapter",
)


class Subject(NamedTuple):
    """What a session's blocks were computed from. The digests are keyed, and so tell nothing."""

    model: str
    namespace: str
    prompt: str

    def mismatch(self, other: "Subject") -> str | None:
        for mine, theirs, what in zip(self, other, _MISMATCHES, strict=True):
            if mine != theirs:
                return f"This KV session is {what}."
        return None


class Trust:
    """Any thread may call it."""

    def __init__(self, key: bytes, layout_of: Callable[[str], Layout]) -> None:
        """`layout_of` takes a fingerprint."""
        salt = f"saltern fleet {TRANSFER_VERSION}".encode()
        self._key = hashlib.pbkdf2_hmac("sha256", key, salt, _ROUNDS)
        self._layout_of = layout_of
        layout = layout_of("")
        self.block_bytes, self.window_bytes = layout.block_bytes, layout.window_bytes

    def subject(self, request: Request, marks: tuple[Mark, ...], fingerprint: str) -> Subject:
        root = root_hash(request.namespace)
        purpose = b"prompt"
        if marks or request.adapter is not None:
            purpose += hashlib.sha256(Extras(request.adapter, marks).key).hexdigest().encode()
        return Subject(
            self._digest(b"model", self._layout_of(fingerprint).identity),
            self._digest(b"namespace", root),
            self._digest(purpose, root + array("i", request.prompt).tobytes()),
        )

    def signed(self, session: KvSession) -> KvSession:
        text = replace(session, signature="").token
        return replace(session, signature=self._digest(b"session", text.encode()))

    def check(self, session: KvSession) -> None:
        """Call this before anything is sent to the address in a reference."""
        try:
            genuine = _equal(self.signed(session).signature, session.signature)
        except (OverflowError, UnicodeError):
            genuine = False
        if not genuine:
            raise SessionRefused(f"This KV session is not signed with our fleet's key. {_SAME_KEY}")

    def signed_address(self, endpoint: str) -> str:
        return f"{endpoint}#{self._digest(b'address', endpoint.encode(errors='replace'))}"

    def endpoint_in(self, address: str) -> str:
        endpoint = address.rpartition("#")[0]
        if not _equal(self.signed_address(endpoint), address):
            message = f"This address is not signed with our fleet's key. {_SAME_KEY}"
            raise InvalidRequest(message, param="address")
        return endpoint

    def connection_key(self, nonces: bytes) -> bytes:
        return self._mac(b"connection", nonces)

    def _digest(self, purpose: bytes, data: bytes) -> str:
        return self._mac(purpose, data)[:16].hex()

    def _mac(self, purpose: bytes, data: bytes) -> bytes:
        return hmac.digest(self._key, purpose + b"\0" + data, "sha256")


def _equal(expected: str, given: str) -> bool:
    return given.isascii() and expected.isascii() and hmac.compare_digest(expected, given)
