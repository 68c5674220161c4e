"""The hand-off of a computed prompt from a prefill engine to a decode engine."""

import base64
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import msgspec

from saltern.contracts.errors import SessionRefused
from saltern.contracts.operating.control import Command

Role = Literal["aggregated", "prefill", "decode"]

TRANSFER_BACKEND = "saltern-tcp"
TRANSFER_VERSION = 1  # of a reference, and of the bytes between two engines

_PREFIX = f"kv{TRANSFER_VERSION}."
_MAX_TOKEN_CHARACTERS = 2048


@dataclass(frozen=True, slots=True, kw_only=True)
class KvSession:
    """Names the blocks that a prefill engine holds for one prompt. It serves one request.

    The signature covers every other field. Whoever has the id can end the session.
    """

    id: int = field(repr=False)  # random, and below 2**53, so that any JSON reader keeps it whole
    host: str
    port: int
    blocks: int
    # Digests: of the fingerprint and a block's layout, of the tenant and salt, and of the tokens.
    # They are empty where only the id was passed on, and the prefill engine alone checks them.
    model: str
    namespace: str
    prompt: str
    expires_at: int  # in Unix seconds
    signature: str = field(default="", repr=False)

    @property
    def token(self) -> str:
        """The whole reference as one short ASCII string."""
        return _PREFIX + base64.urlsafe_b64encode(msgspec.msgpack.encode(self)).decode()

    @classmethod
    def from_token(cls, token: object) -> "KvSession":
        """Raises SessionRefused. Only an engine can tell whether it is genuine."""
        if isinstance(token, str) and len(token) <= _MAX_TOKEN_CHARACTERS:
            try:
                packed = base64.urlsafe_b64decode(token.removeprefix(_PREFIX))
                if (session := msgspec.msgpack.decode(packed, type=cls)).token == token:
                    return session
            except (ValueError, RecursionError):
                pass
        raise SessionRefused("This is not a KV session that a saltern prefill engine gave out.")


class FreeSession(Command[bool], frozen=True):
    """Free a session that this engine holds, and tell whether it did hold it."""

    answer: ClassVar[Any] = bool

    id: int


class AbandonSession(Command[None], frozen=True):
    """Have a decode engine tell a session's holder that nobody will pull it. It does not wait.

    An engine does this unasked for each request that it refuses, or that is aborted.
    """

    answer: ClassVar[Any] = None

    session: KvSession


class GetAddress(Command[str], frozen=True):
    """Where this engine's blocks can be pulled, signed, for another's `ConnectPeer`."""

    answer: ClassVar[Any] = str


class ConnectPeer(Command[None], frozen=True):
    """Know another engine by a name, from now on and after a restart."""

    answer: ClassVar[Any] = None

    name: str
    address: str


class DropPeer(Command[bool], frozen=True):
    """It tells whether the name was known."""

    answer: ClassVar[Any] = bool

    name: str


class NameSession(Command[KvSession], frozen=True):
    """Make the reference to a connected peer's session, of which only the id is known."""

    answer: ClassVar[Any] = KvSession

    peer: str
    id: int


HandoffCommand = FreeSession | AbandonSession | GetAddress | ConnectPeer | DropPeer | NameSession
