"""An EngineClient whose requests outlive the engine."""

import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from saltern.contracts.errors import EngineError, EngineLost, InvalidRequest
from saltern.contracts.host import Work
from saltern.contracts.operating.control import Answer, Command
from saltern.contracts.request import ACCEPTED, Request
from saltern.transport.blame import Blame
from saltern.transport.journal import Journal, RowJournal
from saltern.transport.unix.client import SocketEngine

logger = logging.getLogger(__name__)

_CALL_TRIES = 8  # in case it is the command that ends the engine


class ResumingEngine(SocketEngine):
    """When the engine is lost, each request continues on the next, with the bits it would have had.

    It raises EngineLost only once no engine is to come.
    """

    def _answer(self, request: Work) -> AsyncGenerator[Any, None]:
        return self._resumed(request) if request.fingerprint else self._pinned(request)

    async def _pinned(self, request: Work) -> AsyncGenerator[Any, None]:
        """Keep a request to one set of weights, since the next engine may have others."""
        self._check_running()  # a forked copy of this process must not touch its holds
        adapter = request.adapter if isinstance(request, Request) else None
        # The fingerprint is empty if no engine has loaded yet.
        with self.holds.weights() as fingerprint, self.holds.adapter(adapter):
            pinned = replace(request, fingerprint=fingerprint or None)
            async with aclosing(self._resumed(pinned)) as deltas:
                async for delta in deltas:
                    yield delta

    async def _resumed(self, request: Work) -> AsyncGenerator[Any, None]:
        journal = Journal(request) if isinstance(request, Request) else RowJournal(request)
        blame = Blame(request.key, self.processes().deaths)
        while True:
            taken = False  # by this engine
            try:
                async with self._connected() as connection:
                    # An engine has greeted us, so the deaths of all before it are on the board.
                    if verdict := blame.review(self.processes().deaths):
                        logger.error("Request %a has been given up. %s", request.id, verdict)
                        connection.report_given_up()
                        raise EngineError(verdict)
                    attempt = journal.next_try(suspect=blame.suspect)
                    async with aclosing(connection.answer(attempt)) as deltas:
                        async for delta in deltas:
                            taken = True
                            if delta is not ACCEPTED:
                                blame.note_progress()
                            if (fresh := journal.record(delta)) is not None:
                                yield fresh
                return
            except EngineLost:
                self._check_running()
            except InvalidRequest as error:
                if taken or not journal.accepted:
                    raise
                # The new engine may have found less memory, and so a shorter context.
                raise EngineError(f"The request cannot be resumed. {error}") from None

    async def call(self, command: Command[Answer]) -> Answer:
        for _ in range(_CALL_TRIES):
            try:
                return await super().call(command)
            except EngineLost:
                self._check_running()
        raise EngineError(f"The engine was lost {_CALL_TRIES} times before it could answer.")
