"""A decode engine's side: it pulls a prompt's blocks while the request sits in its slot.

All of the prompt arrives but the last token, which is computed here, since each choice is drawn
from its logits. Blocks that are cached here already are not pulled.
"""

import logging
from typing import NamedTuple

from saltern.backends.runner import Runner
from saltern.contracts.block_extras import Mark
from saltern.contracts.errors import SessionRefused
from saltern.contracts.handoff import AbandonSession, HandoffCommand, KvSession, NameSession
from saltern.contracts.option_kinds import Endpoint
from saltern.contracts.request import Request
from saltern.contracts.state.board import Board
from saltern.engine.handoff.client import Pull, Releaser
from saltern.engine.handoff.side import Failures, Member, Membership
from saltern.engine.handoff.trust import Subject
from saltern.engine.handoff.wire import Claim
from saltern.engine.kv.blocks import blocks_for
from saltern.engine.kv.cache import KvCache
from saltern.engine.kv.landing import Landing
from saltern.engine.kv.windows import block_at
from saltern.engine.sequence import Group, Sequence

logger = logging.getLogger(__name__)

_CLOSE_S = 1.0


class _Arrival(NamedTuple):
    pull: Pull
    start: int  # the tokens that it covers
    stop: int


class Decode(Member):
    role = "decode"

    def __init__(self, runner: Runner, terms: Membership, cache: KvCache, board: Board) -> None:
        super().__init__(runner, terms, cache, board)
        self._arrivals: dict[Sequence, _Arrival] = {}
        self._stranded: list[Sequence] = []
        self._releaser = Releaser(terms.trust, terms.transfer_timeout_s)

    def check(self, request: Request, marks: tuple[Mark, ...]) -> None:
        super().check(request, marks)
        if (session := request.kv_session) is None:
            return
        self._trust.check(session)
        if session.model:
            weights = request.fingerprint or self._board.standing.fingerprint
            ours = self._trust.subject(request, marks, weights or self.runner.fingerprint)
            if reason := ours.mismatch(Subject(session.model, session.namespace, session.prompt)):
                raise SessionRefused(reason)

    def obey(self, command: HandoffCommand) -> object:
        match command:
            case AbandonSession(session):
                self._trust.check(session)
                self._releaser.release(session)
                return None
            case NameSession(peer, session_id):
                return self._name(peer, session_id)
        return super().obey(command)

    def begin(self, sequence: Sequence) -> None:
        group, size = sequence.group, self._cache.block_size
        session, group.session = group.session, None
        if session is None:
            return
        start = sequence.computed  # whole blocks, from the cache
        stop = max(start, sequence.pullable)
        indices = range(start // size, blocks_for(stop, size))
        blocks = [(sequence.blocks[index], block_at(sequence, index)) for index in indices]
        subject = self._trust.subject(group.request, group.marks, self.runner.fingerprint)
        sequence.landing = Landing(self.runner)
        pull = Pull(
            session,
            Claim(session.id, subject, start // size, len(blocks)),
            blocks,
            sequence.landing,
            trust=self._trust,
            timeout_s=self._terms.transfer_timeout_s,
            news=self.news,
        )
        self._arrivals[sequence] = _Arrival(pull, start, stop)

    def forget(self, group: Group) -> None:
        session, group.session = group.session, None
        if session is not None:
            self._releaser.release(session)
        self._forget_cut_short()

    def follow_pulls(self) -> Failures:
        self._forget_cut_short()
        failures: Failures = []
        for sequence, (pull, start, stop) in tuple(self._arrivals.items()):
            group, done = sequence.group, pull.done
            self._count(sequence, min(stop, start + pull.arrived * self._cache.block_size))
            if not done:
                continue
            del self._arrivals[sequence]
            sequence.landing = None
            if pull.error is not None:
                self._board.count("failed_pulls")
                logger.warning("Request %a got no hand-off. %s", group.request.id, pull.error)
                # One that is resumed computes the rest: the lost engine may have used its session.
                if group.request.resume is None:
                    failures.append((group, pull.error))
                elif sequence.window_start:
                    group.cached_tokens = None
                    self._stranded.append(sequence)
        return failures

    def take_stranded(self) -> list[Sequence]:
        stranded, self._stranded = self._stranded, []
        return [sequence for sequence in stranded if sequence.blocks]

    def close(self) -> None:
        self._releaser.wait(_CLOSE_S)

    def _count(self, sequence: Sequence, stop: int) -> None:
        if stop > (start := sequence.computed):
            self._board.count("pulled_blocks", blocks_for(stop - start, self._cache.block_size))
            self._cache.commit(sequence, stop)
            sequence.group.cached_tokens = stop

    def _forget_cut_short(self) -> None:
        """Their sequences have ended, or were preempted and will compute what is missing."""
        for sequence in [each for each in self._arrivals if each.landing is None]:
            del self._arrivals[sequence]

    def _name(self, peer: str, session_id: int) -> KvSession:
        if not (endpoint := self._peers.endpoint(peer)):
            raise SessionRefused(
                "No prefill engine of that name is connected. "
                "An operator connects one with /distserve/p2p_connect."
            )
        host, port = Endpoint.split(endpoint)
        blank = {"model": "", "namespace": "", "prompt": ""}
        return self._trust.signed(
            KvSession(id=session_id, host=host, port=port, blocks=0, expires_at=0, **blank)
        )
