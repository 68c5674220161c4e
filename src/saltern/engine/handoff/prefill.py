"""A prefill engine's side: it keeps each prompt's blocks under a session until they are pulled."""

import math
import time

from saltern.backends.runner import NO_BLOCK, Runner
from saltern.contracts.block_extras import Mark
from saltern.contracts.errors import RoleMismatch
from saltern.contracts.handoff import FreeSession, HandoffCommand, KvSession
from saltern.contracts.option_kinds import Endpoint
from saltern.contracts.request import Request
from saltern.contracts.state.board import Board
from saltern.contracts.tenancy import Namespace
from saltern.engine.handoff.server import BlockServer
from saltern.engine.handoff.sessions import Held, Sessions
from saltern.engine.handoff.side import Member, Membership
from saltern.engine.kv.blocks import blocks_for
from saltern.engine.kv.cache import KvCache
from saltern.engine.kv.windows import block_at
from saltern.engine.sequence import Sequence

MAX_SESSIONS = 2**14  # the pool is no bound, since those of equal prompts share their blocks


class Prefill(Member):
    role = "prefill"

    def __init__(self, runner: Runner, terms: Membership, cache: KvCache, board: Board) -> None:
        super().__init__(runner, terms, cache, board)
        assert terms.listener is not None
        self._host, self._port = Endpoint.split(terms.advertised)
        self._sessions = Sessions(self.news)
        self._server = BlockServer(
            terms.listener, self._sessions, terms.trust, terms.transfer_timeout_s
        )

    def check(self, request: Request, marks: tuple[Mark, ...]) -> None:
        super().check(request, marks)
        if not (request.hold_kv or request.probe):
            raise RoleMismatch(
                "This engine has --role prefill, and only computes prompts for a decode engine. "
                "Send the request to a router or a decode engine, or set with_cache."
            )
        if (count := request.sampling.max_tokens) > 1:
            message = f"On an engine with --role prefill, max_tokens can be at most 1, got {count}."
            raise RoleMismatch(message, param="max_tokens")

    def obey(self, command: HandoffCommand) -> object:
        if not isinstance(command, FreeSession):
            return super().obey(command)
        known = self._sessions.end(command.id)
        self._release()
        return known

    def hold(self, sequence: Sequence) -> KvSession | None:
        group = sequence.group
        if not group.request.hold_kv:
            return None
        if len(self._sessions) >= MAX_SESSIONS:
            self._drop_oldest(0.0)
        count = blocks_for(len(group.request.prompt), self._cache.block_size)
        subject = self._trust.subject(group.request, group.marks, self.runner.fingerprint)
        blocks = sequence.blocks[:count].tolist()
        window_blocks = [block_at(sequence, index) for index in range(count)]
        held = Held(subject, group.namespace, self.runner, blocks, window_blocks)
        self._cache.pool.share(blocks)
        self._cache.pool.windows.share(block for block in window_blocks if block != NO_BLOCK)
        self._sessions.add(held)
        self._board.set_sessions(len(self._sessions))
        session = KvSession(
            id=held.id,
            host=self._host,
            port=self._port,
            blocks=count,
            expires_at=math.ceil(time.time() + self._terms.session_timeout_s),
            **subject._asdict(),
        )
        return self._trust.signed(session)

    def tidy(self) -> bool:
        expired = False
        while self._drop_oldest(self._terms.session_timeout_s):
            expired = True
        return self._release() or expired

    def give_way(self) -> bool:
        return self._release() or self._drop_oldest(self._terms.transfer_timeout_s)

    def drop(self, namespace: Namespace | None = None) -> None:
        self._sessions.end_all(lambda held: namespace in (None, held.namespace))
        self._release()

    def close(self) -> None:
        self.drop()
        self._server.close()

    def _drop_oldest(self, age_s: float) -> bool:
        if dropped := self._sessions.end_oldest(age_s):
            self._board.count("dropped_sessions")
            self._release()
        return dropped

    def _release(self) -> bool:
        for held in (ended := self._sessions.take_ended()):
            self._cache.pool.release(held.blocks)
            self._cache.pool.windows.release([b for b in held.window_blocks if b != NO_BLOCK])
        if ended:
            self._board.set_sessions(len(self._sessions))
        return bool(ended)
