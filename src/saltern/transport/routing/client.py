"""The EngineClient of a router. It is also its monitor, and takes its operator's commands."""

import asyncio
import os
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing, suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import cast

from saltern.contracts.client import Health, Load
from saltern.contracts.errors import (
    SHUT_DOWN,
    EngineLost,
    InvalidRequest,
    Overloaded,
    SalternError,
)
from saltern.contracts.operating.control import Answer, Command
from saltern.contracts.operating.management import AbortRequests
from saltern.contracts.options import RouteOptions
from saltern.contracts.request import ACCEPTED, Delta, Request
from saltern.contracts.state.board import Board
from saltern.contracts.state.holds import any_tenant_key, session_key
from saltern.contracts.state.monitor import Processes, Statistics
from saltern.transport.routing.flight import Fleet, Flight
from saltern.transport.routing.node import Node
from saltern.transport.routing.placement import Placement
from saltern.transport.routing.pool import Pool
from saltern.transport.routing.prefill import Prefiller
from saltern.transport.routing.tally import Tally
from saltern.transport.routing.turns import Turns


class _Call:
    """An open request, whose wait for the next delta any thread can end."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self._loop = asyncio.get_running_loop()
        self._wait: asyncio.Timeout | None = None
        self.interrupted = False

    async def next(self, deltas: AsyncGenerator[Delta, None]) -> Delta | None:
        """None at the end, or once it has been interrupted."""
        if self.interrupted:
            return None
        try:
            async with asyncio.timeout(None) as self._wait:
                return await anext(deltas, None)
        except TimeoutError:
            if not self.interrupted:
                raise
            return None
        finally:
            self._wait = None

    def interrupt(self) -> None:
        self.interrupted = True
        with suppress(RuntimeError):  # the loop is closed
            self._loop.call_soon_threadsafe(self._end_wait)

    def _end_wait(self) -> None:
        if self._wait is not None and not self._wait.expired():
            self._wait.reschedule(0)


class RoutingEngine:
    """`start` it on an event loop that keeps running. Requests may then come from any loop."""

    def __init__(self, options: RouteOptions, changed: Callable[[], None] = lambda: None) -> None:
        """`changed` is called when what `nodes` serves may have."""
        self._options = options
        self._changed = changed
        self._board = Board()
        self.standing, self.holds = self._board.standing, self._board.holds
        ca_file = Path(options.engine_ca_file) if options.engine_ca_file else None
        self.nodes = Pool(key=options.engine_key, ca_file=ca_file, changed=self._note_change)
        self._fleet: Fleet | None = None
        self._turns = Turns(self._board)
        self._calls: set[_Call] = set()
        self._pid = os.getpid()
        self._closed = False

    async def start(self) -> None:
        """Returns once each engine has been tried. Raises InvalidOption."""
        placement = Placement(self._options.policy)
        self._fleet = Fleet(
            pool=self.nodes,
            placement=placement,
            prefiller=Prefiller(placement),
            board=self._board,
            failover_timeout_s=self._options.failover_timeout,
            check_open=self._check_open,
        )
        nodes = [self.nodes.join(each, "aggregated") for each in self._options.engine or ()]
        for address in self._options.prefill or ():
            nodes.append(self.nodes.join(address, "prefill"))
        await asyncio.gather(*map(self.nodes.first_try, nodes))

    async def generate(self, request: Request) -> AsyncGenerator[Delta, None]:
        self._check_open()
        call, tally, accepted = _Call(request), Tally(self._board, request), False
        call.interrupted = self._is_aborted(request)
        self._calls.add(call)
        try:
            async with aclosing(self._in_turn(request)) as deltas:
                while (delta := await call.next(deltas)) is not None:
                    accepted = True
                    if delta is not ACCEPTED:
                        tally.record(delta)
                    yield delta
            if call.interrupted:
                self._check_open()
                for delta in tally.aborts() if accepted else (ACCEPTED, *tally.aborts()):
                    yield delta
        except Overloaded:
            tally.end("refused_requests")
            raise
        except SalternError:
            if accepted:
                tally.end("failed_requests")
            raise
        finally:
            self._calls.discard(call)
            if accepted:
                tally.end("aborted_requests")

    async def health(self) -> Health:
        """Well while any engine can generate."""
        if self._closed:
            return Health(False, SHUT_DOWN)
        return Health(True) if self._serving() else Health(False, self.nodes.why_none())

    async def load(self) -> Load:
        """The sum over the working engines, which are all asked."""
        return self._total(await asyncio.gather(*(node.read_load() for node in self._working())))

    async def call(self, command: Command[Answer]) -> Answer:
        if not isinstance(command, AbortRequests):
            raise InvalidRequest(
                "A router has no weights, adapters or cache. Send this to each engine."
            )
        if command.session is None:
            self.standing.abort_all(command.until_s)
        else:
            self.standing.abort_session(command.session, command.until_s)
        sessions = self.standing.aborted_sessions()
        for call in self._calls.copy():
            if self._is_aborted(call.request, sessions):
                call.interrupt()
        return cast(Answer, None)

    def statistics(self) -> Statistics:
        load = self._total([node.load for node in self._working()])
        return replace(self._board.statistics(), load=load)

    def processes(self) -> Processes:
        if self._serving():
            return Processes(phase="ready")
        return Processes(phase="loading", detail=self.nodes.why_none())

    def close(self) -> None:
        """Fail the open requests and all later ones. Any thread may call it."""
        self._closed = True
        if os.getpid() == self._pid:
            for call in self._calls.copy():
                call.interrupt()

    async def aclose(self) -> None:
        """On the loop of `start`. It also stops following the engines."""
        self.close()
        if self._fleet is not None:
            await self._fleet.prefiller.finish(timeout_s=1)
        await self.nodes.aclose()

    async def _in_turn(self, request: Request) -> AsyncGenerator[Delta, None]:
        if self._fleet is None:
            raise EngineLost("The router has not been started.")
        async with (
            self._turns.turn(request),
            aclosing(Flight(request, self._fleet).deltas()) as deltas,
        ):
            async for delta in deltas:
                yield delta

    def _check_open(self) -> None:
        if os.getpid() != self._pid:
            raise EngineLost("The client belongs to the process that this one was forked from.")
        if self._closed:
            raise EngineLost(SHUT_DOWN)

    def _is_aborted(self, request: Request, sessions: dict[int, float] | None = None) -> bool:
        until_s = self.standing.all_aborted_until_s
        if (session := request.session_id) is not None:
            sessions = sessions or self.standing.aborted_sessions()
            for key in (any_tenant_key(session), session_key(session, request.namespace.tenant)):
                until_s = max(until_s, sessions.get(key, 0.0))
        return until_s > 0 and request.created_s <= until_s

    def _serving(self) -> bool:
        return any(node.role != "prefill" for node in self._working())

    def _working(self) -> list[Node]:
        return [node for node in self.nodes.members if node.state == "up"]

    def _total(self, loads: Sequence[Load | None]) -> Load:
        known = [each for each in loads if each is not None]
        sums = {
            name: sum(getattr(load, name) for load in known)
            for name in (each.name for each in fields(Load))
        }
        sums["kv_block_size"] = known[0].kv_block_size if known else 0
        sums["queued_requests"] += self._turns.waiting
        return Load(**sums)

    def _note_change(self) -> None:
        served, standing = self.nodes.served, self.standing
        if served is not None and served.info.fingerprint != standing.fingerprint:
            edition = standing.edition + bool(standing.fingerprint)
            standing.set_weights(edition, served.info.fingerprint)
        if (adapters := self.nodes.adapters()) != standing.adapters:
            standing.set_adapters(adapters)
        self._changed()
