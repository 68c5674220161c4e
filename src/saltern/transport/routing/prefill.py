"""Gets KV sessions from prefill engines, and frees those that nobody pulled."""

import asyncio
import logging
import uuid
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import aclosing, closing, suppress
from dataclasses import dataclass

from saltern.contracts.errors import EngineLost, SalternError
from saltern.contracts.handoff import KvSession
from saltern.contracts.request import Request
from saltern.transport.routing.index import Prompt
from saltern.transport.routing.node import Node
from saltern.transport.routing.placement import Booking, Placement

logger = logging.getLogger(__name__)

_Answer = KvSession | SalternError | None  # None if it was aborted


@dataclass(frozen=True, slots=True)
class Held:
    holder: Node
    session: KvSession


class Prefiller:
    """Make it on the router's own loop, which outlives a caller's and does the work."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._loop = asyncio.get_running_loop()
        self._errands: set[asyncio.Task[None]] = set()

    async def prefill(self, nodes: list[Node], request: Request, prompt: Prompt) -> Held | None:
        """None if no engine gave a session."""
        accounts = {node.account: node for node in nodes}
        while accounts:
            booking = self._placement.book(list(accounts), prompt, 1)
            node, call_id = accounts.pop(booking.account), uuid.uuid4().hex
            node.requests += 1
            call = asyncio.run_coroutine_threadsafe(
                _ask(node, booking, request.for_prefill(), call_id), self._loop
            )
            try:
                answer = await asyncio.shield(asyncio.wrap_future(call))
            except asyncio.CancelledError:
                self._start(self._abandon, node, call_id, call)
                raise
            if not isinstance(answer, SalternError):
                return None if answer is None else Held(node, answer)
            note_failure(node, request, answer)
            if isinstance(answer, EngineLost):
                node.set_trouble(str(answer))
                break  # it could be this prompt that ends them
        return None

    def free(self, held: Held) -> None:
        """It does not wait. If the holder cannot be told, the session is gone, or expires."""
        self._start(held.holder.engine.free_session, held.session)

    async def finish(self, timeout_s: float) -> None:
        await asyncio.sleep(0)
        if self._errands:
            await asyncio.wait(self._errands, timeout=timeout_s)

    async def _abandon(self, node: Node, call_id: str, call: Future[_Answer]) -> None:
        """Hanging up could cross a session on the wire, so the call is read to its end."""
        with suppress(SalternError):
            await node.engine.abort(call_id)
        if isinstance(answer := await asyncio.wrap_future(call), KvSession):
            await node.engine.free_session(answer)

    def _start(self, work: Callable[..., Awaitable[None]], *arguments: object) -> None:
        async def run() -> None:
            with suppress(SalternError):
                await work(*arguments)

        def begin() -> None:
            task = asyncio.create_task(run())
            self._errands.add(task)
            task.add_done_callback(self._errands.discard)

        with suppress(RuntimeError):  # the loop is closed
            self._loop.call_soon_threadsafe(begin)


def note_failure(holder: Node, request: Request, error: SalternError) -> None:
    holder.failures += 1
    logger.warning(
        "The hand-off of request %a from %s failed. %s", request.id, holder.address, error
    )


async def _ask(node: Node, booking: Booking, request: Request, call_id: str) -> _Answer:
    session = None
    try:
        with closing(booking):
            async with aclosing(node.engine.generate(request, call_id=call_id)) as deltas:
                async for delta in deltas:
                    if delta.prompt is not None and (session := delta.prompt.kv_session):
                        booking.note_output(0, finished=True)
    except SalternError as error:
        return session or error
    return session
