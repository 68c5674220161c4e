"""An engine's side of the hand-off. The base class is that of an engine which takes no part."""

from __future__ import annotations

import socket
import threading
from dataclasses import dataclass
from pathlib import Path

from saltern.backends.runner import Runner
from saltern.contracts.block_extras import Mark
from saltern.contracts.errors import RoleMismatch, SessionRefused, TransferFailed
from saltern.contracts.handoff import (
    ConnectPeer,
    DropPeer,
    FreeSession,
    GetAddress,
    HandoffCommand,
    KvSession,
)
from saltern.contracts.request import Request
from saltern.contracts.state.board import Board
from saltern.contracts.tenancy import Namespace
from saltern.engine.handoff.peers import Peers
from saltern.engine.handoff.trust import Trust
from saltern.engine.kv.cache import KvCache
from saltern.engine.sequence import Group, Sequence

Failures = list[tuple[Group, SessionRefused | TransferFailed]]


@dataclass(frozen=True, slots=True, kw_only=True)
class Membership:
    """What an engine needs to be a prefill engine, or without a listener a decode engine."""

    trust: Trust
    session_timeout_s: float
    transfer_timeout_s: float
    listener: socket.socket | None = None
    advertised: str = ""  # tcp://HOST:PORT, at which others reach the listener
    peers_file: Path | None = None


class Side:
    """The engine's thread calls it. Any may call `check`."""

    role = "aggregated"

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.news = threading.Event()  # set when another thread has something for the engine's

    def check(self, request: Request, marks: tuple[Mark, ...]) -> None:
        """Raises RoleMismatch or SessionRefused."""
        if request.hold_kv and self.role != "prefill":
            raise self._needs("prefill", "holds KV blocks for another", "with_cache")
        if request.kv_session is not None and self.role != "decode":
            raise self._needs("decode", "pulls KV blocks", "kv_session")

    def obey(self, command: HandoffCommand) -> object:
        """Return the answer. Raises InvalidRequest."""
        if isinstance(command, FreeSession):
            return False
        if isinstance(command, GetAddress | ConnectPeer | DropPeer):
            raise self._needs("prefill or --role decode", "has peers", None)
        raise self._needs("decode", "pulls KV blocks", "kv_session")

    def begin(self, sequence: Sequence) -> None:
        """A sequence has been given its blocks and a slot."""

    def hold(self, sequence: Sequence) -> KvSession | None:
        """A request's prompt is computed, and its first delta is about to go out."""
        return None

    def forget(self, group: Group) -> None:
        """A request has ended, in whichever way."""

    def follow_pulls(self) -> Failures:
        """Count the blocks that have arrived. Return the requests that have to fail."""
        return []

    def take_stranded(self) -> list[Sequence]:
        """Those whose pull has ended short of their window blocks, and that have to start over."""
        return []

    def tidy(self) -> bool:
        """Let go of the sessions that have ended, and tell whether there were any."""
        return False

    def give_way(self) -> bool:
        """Free a session for a prompt that finds no room, if one has had its chance."""
        return False

    def drop(self, namespace: Namespace | None = None) -> None:
        """Free every session, or those of one namespace."""

    def close(self) -> None:
        """Call it once no request is open."""

    def _needs(self, role: str, does: str, param: str | None) -> RoleMismatch:
        message = f"Only an engine with --role {role} {does}, and this one's role is {self.role}."
        return RoleMismatch(message, param=param)


class Member(Side):
    """What the two roles have in common."""

    def __init__(self, runner: Runner, terms: Membership, cache: KvCache, board: Board) -> None:
        super().__init__(runner)
        self._terms = terms
        self._trust = terms.trust
        self._cache = cache
        self._board = board
        self._peers = Peers(terms.peers_file)

    def obey(self, command: HandoffCommand) -> object:
        match command:
            case GetAddress():
                return self._trust.signed_address(self._terms.advertised)
            case ConnectPeer(name, address):
                self._peers.add(name, self._trust.endpoint_in(address))
                return None
            case DropPeer(name):
                return self._peers.drop(name)
        return super().obey(command)
