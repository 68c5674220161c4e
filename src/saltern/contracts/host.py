"""An engine as seen by whatever serves it to clients: callbacks, and no event loop."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Protocol

from saltern.contracts.encoding import Encoded, EncodeRequest
from saltern.contracts.errors import EngineError, InvalidRequest
from saltern.contracts.operating.control import Answer, Command
from saltern.contracts.request import Delta, Request

Work = Request | EncodeRequest  # an engine takes one kind, and answers with Delta or Encoded
Item = Delta | Encoded | EngineError | InvalidRequest

News = list[tuple[int, Item]]
"""Each item follows the number of its stream. An error is a stream's last."""

Sink = Callable[[News], None]
"""Hashable. The engine's thread calls it at most once a step. It must not block or raise."""


def awaits_verdict(request: object) -> bool:
    """Whether a request is accepted only once its grammar has compiled, which may take seconds."""
    return isinstance(request, Request) and request.sampling.grammar is not None


class EngineHost(Protocol):
    """Any thread may call it, a sink included. No call waits for a step to end."""

    def submit(self, request: Work, sink: Sink, stream: int) -> None:
        """Queue a request, or raise InvalidRequest, Overloaded, Asleep or EngineLost.

        `stream` is any number that this sink has not used before. To return is to accept: the
        sink gets no ACCEPTED, and may get news before this call returns. But if the request
        `awaits_verdict`, its first news is ACCEPTED or an error, unless an operator aborts it.
        """

    def abort(self, sink: Sink, stream: int) -> None:
        """Free a request, which may have ended. News from the step under way may still come."""

    def call(self, command: Command[Answer]) -> Future[Answer]:
        """Queue a command. Its future fails with EngineLost if the engine stops first."""

    def count_failure(self) -> None:
        """Count a request that its client has given up, for ending earlier engines."""

    def stop(self, reason: str) -> None:
        """End every request with EngineLost, after the step under way."""
