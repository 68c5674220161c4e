"""One request's way through the fleet: a hand-off if one helps, and another engine after a loss."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, closing, contextmanager
from dataclasses import dataclass, replace

from saltern.contracts.errors import (
    HANDOFF_ERRORS,
    Asleep,
    EngineError,
    EngineLost,
    InvalidRequest,
    Overloaded,
    SalternError,
    UnknownAdapter,
)
from saltern.contracts.request import ACCEPTED, Delta, Request
from saltern.contracts.state.board import Board
from saltern.transport.journal import Journal
from saltern.transport.routing.index import Prompt
from saltern.transport.routing.node import Node
from saltern.transport.routing.placement import Booking, Placement
from saltern.transport.routing.pool import Pool
from saltern.transport.routing.prefill import Held, Prefiller, note_failure

logger = logging.getLogger(__name__)

MAX_LOSSES = 4
"""In a row, of engines that had taken a request and sent nothing. It may be what ends them."""

_WAIT_POLL_S = 0.05


@dataclass(frozen=True, slots=True, kw_only=True)
class Fleet:
    """What all requests share."""

    pool: Pool
    placement: Placement
    prefiller: Prefiller
    board: Board
    failover_timeout_s: float
    check_open: Callable[[], None]  # raises EngineLost once the router has been closed


class Flight:
    def __init__(self, request: Request, fleet: Fleet) -> None:
        served = fleet.pool.served
        fingerprint = request.fingerprint or (served.info.fingerprint if served else "")
        # Sessions are the router's own: an engine would see one id on many requests.
        self._request = replace(request, fingerprint=fingerprint or None, session_id=None)
        self._fingerprint = fingerprint  # empty among engines that are not saltern
        self._fleet = fleet
        self._prompt = Prompt(request.prompt, request.namespace, request.adapter)
        self._media_shape = served.info.media if served else None
        self._journal = Journal(self._request)
        self._has_output = False
        self._taken = False  # by the engine being tried
        self._losses = 0
        self._may_hand_off = not (request.probe or request.hold_kv or request.kv_session)
        self._may_hand_off &= request.sampling.prompt_logprobs is None  # they need every row

    async def deltas(self) -> AsyncGenerator[Delta, None]:
        if self._request.media:
            self._prompt = await asyncio.to_thread(Prompt.of, self._request, self._media_shape)
        passed: dict[Node, SalternError] = {}  # those that did not take it, and why
        deadline_s: float | None = None
        while True:
            self._fleet.check_open()
            if not (nodes := [each for each in self._candidates() if each not in passed]):
                deadline_s = deadline_s or time.monotonic() + self._fleet.failover_timeout_s
                self._give_up_unless_owed(list(passed.values()), deadline_s)
                passed.clear()
                await asyncio.sleep(_WAIT_POLL_S)
                continue
            attempt, self._taken = self._next_try(), False
            with self._booked(nodes, attempt) as (node, booking):
                try:
                    async with aclosing(self._try(node, booking, attempt)) as deltas:
                        async for delta in deltas:
                            if (fresh := self._journal.record(delta)) is not None:
                                yield fresh
                    return
                except SalternError as error:
                    self._fleet.check_open()
                    self._weigh(node, error)
                    if self._taken:
                        passed, deadline_s = {}, None
                    else:
                        passed[node] = error

    def _candidates(self) -> list[Node]:
        nodes = self._fleet.pool.usable(self._fingerprint)
        if self._has_output or self._request.adapter is not None:
            nodes = [each for each in nodes if each.extended]
        if (adapter := self._request.adapter) is None:
            return nodes
        if any(each.lists(adapter) for each in self._fleet.pool.members if each.role != "prefill"):
            return [each for each in nodes if each.lists(adapter)]
        return nodes  # it has been unloaded: one may still hold it, and the rest say so by name

    def _next_try(self) -> Request:
        if self._has_output:
            return self._journal.next_try(suspect=False)
        return replace(self._request, admitted=True) if self._journal.accepted else self._request

    @contextmanager
    def _booked(self, nodes: list[Node], request: Request) -> Iterator[tuple[Node, Booking]]:
        accounts = {node.account: node for node in nodes}
        choices = request.open_choices if type(request.n) is int else 1
        with closing(self._fleet.placement.book(list(accounts), self._prompt, choices)) as booking:
            node = accounts[booking.account]
            node.requests += 1
            yield node, booking

    async def _try(
        self, node: Node, booking: Booking, request: Request
    ) -> AsyncGenerator[Delta, None]:
        """One engine's answer. If the hand-off fails, that engine computes the prompt itself."""
        worth = self._worth_handing_off(node, booking, request)
        if held := await self._prefill(request) if worth else None:
            pulled = False
            try:
                async with aclosing(
                    self._answer(node, booking, replace(request, kv_session=held.session))
                ) as deltas:
                    async for delta in deltas:
                        pulled |= delta is not ACCEPTED and delta.finish_reason != "abort"
                        yield delta
                return
            except HANDOFF_ERRORS as error:
                note_failure(held.holder, request, error)
                self._fleet.board.count("failed_pulls")
                request = self._next_try()
            finally:
                if not pulled:
                    self._fleet.prefiller.free(held)
        async with aclosing(self._answer(node, booking, request)) as deltas:
            async for delta in deltas:
                yield delta

    async def _answer(
        self, node: Node, booking: Booking, request: Request
    ) -> AsyncGenerator[Delta, None]:
        unfinished, checked = request.open_choices, False
        if request.probe and not node.extended:
            request = replace(request, probe=False, priority=0)  # it may be able to take neither
        try:
            async with aclosing(node.engine.generate(request)) as deltas:
                async for delta in deltas:
                    self._taken = True
                    if delta is not ACCEPTED:
                        if delta.finish_reason == "abort" and not checked:
                            checked = True
                            if (await node.describe()).info.fingerprint != self._fingerprint:
                                raise _Updated("Its weights have been updated.")
                        finished = delta.finish_reason is not None
                        booking.note_output(len(delta.tokens), finished=finished)
                        self._has_output, self._losses = True, 0
                        unfinished -= finished
                    yield delta
        except EngineLost:
            if unfinished or not self._has_output:  # or it was lost after its last delta
                raise

    def _worth_handing_off(self, node: Node, booking: Booking, request: Request) -> bool:
        if not self._may_hand_off or request.resume is not None or node.role != "decode":
            return False
        return booking.missing_tokens > node.account.cache.block_size

    async def _prefill(self, request: Request) -> Held | None:
        nodes = self._fleet.pool.usable(self._fingerprint, prefill=True)
        if request.adapter is not None:
            nodes = [each for each in nodes if each.lists(request.adapter)]
        return await self._fleet.prefiller.prefill(nodes, request, self._prompt)

    def _weigh(self, node: Node, error: SalternError) -> None:
        """Return if another engine should be tried."""
        if isinstance(error, EngineLost):
            if not isinstance(error, _Updated):
                node.failures += 1
                node.set_trouble(str(error))
            if self._taken:
                self._note_loss(node, error)
        elif isinstance(error, UnknownAdapter) and not self._taken:
            return
        elif self._taken and isinstance(error, InvalidRequest | Overloaded):
            raise EngineError(str(error)) from None  # on the try that followed a hand-off
        elif self._taken or (isinstance(error, InvalidRequest) and not self._journal.accepted):
            raise error

    def _note_loss(self, node: Node, error: EngineLost) -> None:
        self._losses += 1
        if self._losses > MAX_LOSSES:
            logger.error("Request %a has been given up. %s", self._request.id, error)
            message = f"{self._losses} engines in a row were lost while they computed this request."
            raise EngineError(message) from None
        if self._has_output and not node.extended:
            raise EngineLost("The engine was lost, and only saltern can continue an answer.")
        self._fleet.board.count("resumed_requests")
        logger.info("Request %a has lost the engine %s.", self._request.id, node.address)

    def _give_up_unless_owed(self, errors: list[SalternError], deadline_s: float) -> None:
        """A request that was accepted waits for an engine. A new one is told at once."""
        request = self._request
        if self._journal.accepted or request.resume or (request.admitted and not request.probe):
            if errors and all(isinstance(each, InvalidRequest) for each in errors):
                raise EngineError(f"The request cannot be resumed. {errors[0]}")
            if time.monotonic() < deadline_s:
                return
            raise EngineLost(
                f"No engine with the fingerprint {self._fingerprint!a} could take the request "
                f"within {self._fleet.failover_timeout_s:g} s."
            )
        for kind in (Overloaded, Asleep):
            if error := next((each for each in errors if isinstance(each, kind)), None):
                raise error
        if errors and not isinstance(errors[-1], EngineLost):
            raise errors[-1]
        raise EngineLost(self._fleet.pool.why_none())


class _Updated(EngineLost):
    """The engine works, but no longer has the weights that the request began on."""
